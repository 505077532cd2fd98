/* Widens the pieces of a concatenation, where the widened whole is an output and the narrow one has other readers. That
 * is a cache which is passed in and out in FP32: one kernel then reads it, and writes it in both types. */
#include "passes/passes.h"

Prim *widen_pieces(Rewriter *r, Prim *prim)
{
    if (!is_exact_cast(prim) || prim->in[0]->kind != PRIM_CONCAT || use_count(r, prim->in[0]) == 1)
        return prim;
    const Prim *concat = prim->in[0], *first = concat->in[0];
    const Prims readers = original_readers(r, r->original);
    const bool was_narrowed =
        first->kind == PRIM_MAP && scalar_changes_type(first->attr.op) && first->in[0]->kind == PRIM_INPUT;
    if (!was_narrowed || readers.count > 1 || readers.items[0])
        return prim;
    Prim **pieces = NEW_ARRAY(r->p->arena, Prim *, concat->in_count);
    for (int i = 0; i < concat->in_count; i++)
        pieces[i] = prim_cast(r->p, concat->in[i], prim->type);
    return prim_concat(r->p, pieces, concat->in_count, concat->attr.axis);
}
