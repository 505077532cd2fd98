/* Quantizes the pieces of a concatenation instead of the whole, so that their producers write 8 bits into it. */
#include "plan/rewriter.h"

/* Of a map whose other operands are constants. */
static Prim *only_variable(const Prim *map)
{
    Prim *found = NULL;
    for (int i = 0; i < map->in_count; i++) {
        if (found && !map->in[i]->is_constant)
            return NULL;
        found = map->in[i]->is_constant ? found : map->in[i];
    }
    return found;
}

static Prim *applied(Program *p, Prim *chain, const Prim *concat, Prim *piece, int64_t start)
{
    if (chain == concat)
        return piece;
    const int axis = concat->attr.axis;
    Prim *in[3];
    for (int i = 0; i < chain->in_count; i++)
        in[i] = chain->in[i]->is_constant ? prim_slice(p, chain->in[i], axis, start, piece->shape.dims[axis], 1)
                                          : applied(p, chain->in[i], concat, piece, start);
    return prim_rebuild(p, chain, in);
}

Prim *quantize_pieces(Rewriter *r, Prim *prim)
{
    enum { LONGEST_CHAIN = 8 };
    if (!is_map(prim, SCALAR_CAST_SATURATE) || dtype_size(prim->type) != 1)
        return prim;
    const Prim *source = prim->in[0];
    for (int i = 0; i < LONGEST_CHAIN && source && source->kind == PRIM_MAP && use_count(r, source) == 1; i++)
        source = only_variable(source);
    if (!source || source->kind != PRIM_CONCAT || use_count(r, source) > 1)
        return prim;
    Prim **pieces = NEW_ARRAY(r->p->arena, Prim *, source->in_count);
    int64_t start = 0;
    for (int i = 0; i < source->in_count; start += source->in[i++]->shape.dims[source->attr.axis])
        pieces[i] = quantize_pieces(r, applied(r->p, prim, source, source->in[i], start));
    return prim_concat(r->p, pieces, source->in_count, source->attr.axis);
}
