/* A kernel gives each row of a reduction to one team of threads, so a few long rows leave most of a device idle, as in
 * an instance normalisation of one large image. Such rows are reduced in pieces first. */
#include "passes/passes.h"

enum { ENOUGH_TEAMS = 128, FEWEST_PIECES = 4, ROWS_SIDE_BY_SIDE = 32 };

/* Whether the elements along an axis will lie apart in memory, as pixels do when the channels are last. */
static bool lies_apart(const Prim *x, int axis)
{
    while (x->kind == PRIM_MAP)
        x = x->in[x->in_count > 1 && x->in[0]->kind == PRIM_VIEW && !x->in[0]->attr.view.strides[axis]];
    return (x->kind == PRIM_VIEW ? x->attr.view.strides[axis] : shape_span(&x->shape, axis + 1, x->shape.rank)) > 1;
}

/* The outermost that is long enough, so that each piece lies together; or else the longest. */
static int axis_to_cut(const Shape *shape, uint32_t axes, int64_t pieces)
{
    int best = __builtin_ctz(axes);
    for (int axis = best; axis < shape->rank && shape->dims[best] * FEWEST_PIECES < pieces; axis++)
        best = axes >> axis & 1 && shape->dims[axis] > shape->dims[best] ? axis : best;
    return best;
}

/* Near `most`, and a divisor of the extent if there is one. */
static int64_t count_pieces(int64_t extent, int64_t most)
{
    for (int64_t pieces = most; pieces * FEWEST_PIECES >= most && pieces > 1; pieces--)
        if (extent % pieces == 0)
            return pieces;
    return most;
}

/* The pieces become the first axis, so that rows which were neighbours still are. */
static Prim *reduce_in_pieces(Program *p, const Prim *reduce, Prim *x, int axis, int64_t pieces)
{
    const ScalarOp op = reduce->attr.reduce.op;
    const uint32_t axes = reduce->attr.reduce.axes;
    const int64_t each = x->shape.dims[axis] / pieces, left = x->shape.dims[axis] % pieces;
    const Access dense = access_dense(&x->shape);
    Shape shape = {x->shape.rank + 1, {pieces}};
    Access access = {0, {dense.strides[axis] * each}};
    for (int at = 0; at < x->shape.rank; at++) {
        shape.dims[at + 1] = at == axis ? each : x->shape.dims[at];
        access.strides[at + 1] = shape.dims[at + 1] > 1 ? dense.strides[at] : 0;
    }
    Prim *parts = prim_reduce(p, op, prim_view(p, x, &shape, &access), axes << 1);
    Prim *total = prim_reshape(p, prim_reduce(p, op, parts, 1), &reduce->shape);
    return left ? prim_binary(p, op, total, prim_reduce(p, op, prim_slice(p, x, axis, each * pieces, left, 1), axes))
                : total;
}

Prim *split_reductions(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_REDUCE || prim->shape.rank > MAX_MODEL_RANK)
        return prim;
    Prim *x = prim->in[0];
    int innermost = (int)x->shape.rank - 1;
    while (innermost > 0 && x->shape.dims[innermost] == prim->shape.dims[innermost])
        innermost--;
    const bool is_apart = lies_apart(x, innermost);
    const int64_t rows = shape_count(&prim->shape), piece = is_apart ? 512 : 16384,
                  wanted = shape_count(&x->shape) / rows / piece;
    if (wanted < 2 * (int64_t)FEWEST_PIECES || rows / (is_apart ? ROWS_SIDE_BY_SIDE : 1) >= ENOUGH_TEAMS)
        return prim;
    const int axis = axis_to_cut(&x->shape, prim->attr.reduce.axes, wanted);
    const int64_t pieces = count_pieces(x->shape.dims[axis], min_i64(wanted, x->shape.dims[axis]));
    if (dtype_is_float(x->type) && dtype_size(x->type) < dtype_size(KILN_F32))
        x = prim_cast(r->p, x, KILN_F32);
    return prim_cast(r->p, reduce_in_pieces(r->p, prim, x, axis, pieces), prim->type);
}
