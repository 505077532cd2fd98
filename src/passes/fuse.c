/* Prepares for the fusion. Where layers read ever longer concatenations of the same tensors, as in a dense block, each
 * is spelled as the one before it and the new pieces. Then all lie in one buffer, and nothing is copied. */
#include "passes/passes.h"

/* Where the pieces of `shorter` lie, side by side, among those of `longer`; or -1. */
static int find_run(const Prim *longer, const Prim *shorter)
{
    for (int start = 0; start + shorter->in_count <= longer->in_count; start++) {
        int same = 0;
        while (same < shorter->in_count && shorter->in[same] == longer->in[start + same])
            same++;
        if (same == shorter->in_count)
            return start;
    }
    return -1;
}

Prim *nest_concatenations(Rewriter *r, Prim *prim)
{
    const Prim *longer = r->original, *best = NULL;
    if (prim->kind != PRIM_CONCAT)
        return prim;
    for (int end = 0; end < 2; end++) {
        const Prims readers = original_readers(r, longer->in[end ? longer->in_count - 1 : 0]);
        for (int i = 0; i < readers.count; i++) {
            const Prim *other = readers.items[i];
            if (other && other->kind == PRIM_CONCAT && other->attr.axis == longer->attr.axis &&
                other->id < longer->id && other->in_count < longer->in_count &&
                (!best || other->in_count > best->in_count) && find_run(longer, other) >= 0)
                best = other;
        }
    }
    if (!best)
        return prim;
    const int start = find_run(longer, best);
    Prims pieces = {0};
    for (int i = 0; i < prim->in_count; i += i == start ? best->in_count : 1) {
        Prim *piece = i == start ? rewritten(r, best) : prim->in[i];
        PUSH(r->p->arena, pieces, piece);
    }
    return prim_concat(r->p, pieces.items, pieces.count, prim->attr.axis);
}
