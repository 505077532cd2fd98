#include "passes/shared_heads.h"

#include "primitives/in_place.h"

enum { QUERIES, KEYS, VALUES };
enum { MOST_QUERIES = 16 }; /* a mask is then repeated for the group, and must stay smaller than the cache */

/* [..., heads, keys, size] with only the first head of each group. Null unless it is state, and the others repeat. */
static Prim *without_repeats(Program *p, Prim *x, int64_t group)
{
    const int axis = (int)x->shape.rank - 3;
    Shape fewer = x->shape, apart = {x->shape.rank + 1};
    fewer.dims[axis] /= group;
    for (int i = 0; i < apart.rank; i++)
        apart.dims[i] = i == axis + 1 ? group : fewer.dims[i - (i > axis)];
    Prim *split = prim_reshape(p, x, &apart);
    if (split->kind != PRIM_VIEW || split->attr.view.strides[axis + 1] || !is_in_place(split->in[0]))
        return NULL;
    return prim_reshape(p, prim_slice(p, split, axis + 1, 0, 1, 1), &fewer);
}

static Prim *as_more_queries(Program *p, Prim *x, int64_t group)
{
    Shape shape = x->shape;
    shape.dims[shape.rank - 3] /= group;
    shape.dims[shape.rank - 2] *= group;
    return prim_reshape(p, x, &shape);
}

static bool is_view_of_state(const Prim *prim)
{
    while (prim->kind == PRIM_VIEW)
        prim = prim->in[0];
    return is_in_place(prim);
}

void share_key_heads(Program *p, Prim **in, int count)
{
    const Shape *shape = &in[QUERIES]->shape;
    if (shape->rank < 3 || shape->rank == MAX_RANK || from_last(shape, 1) > MOST_QUERIES || !is_view_of_state(in[KEYS]))
        return;
    const int64_t heads = from_last(shape, 2);
    for (int64_t group = heads; group > 1; group--) {
        if (heads % group)
            continue;
        Prim *keys = without_repeats(p, in[KEYS], group), *values = without_repeats(p, in[VALUES], group);
        if (!keys || !values)
            continue;
        for (int i = 0; i < count; i++)
            if (i != KEYS && i != VALUES)
                in[i] = as_more_queries(p, in[i], group);
        in[KEYS] = keys;
        in[VALUES] = values;
        return;
    }
}
