/* A kernel gives each row of a reduction to one team of threads, so a few long rows leave most of a device idle, as in
 * an instance normalisation of one large image. Such rows are reduced in pieces first. */
#include "passes/passes.h"

enum { ENOUGH_TEAMS = 128, FEWEST_PIECES = 4, ROWS_SIDE_BY_SIDE = 32, SHORT_STRETCH = 128 };

/* Lengths of rows and of pieces, where their elements lie apart and where they lie together. */
enum {
    LONG_APART = 4096,
    PIECE_APART = 256,
    MOST_PIECES_APART = 1024,
    LONG_TOGETHER = 1 << 17,
    PIECE_TOGETHER = 1 << 14
};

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
    for (int axis = best; axis < shape->rank; axis++)
        if (axes >> axis & 1 && shape->dims[axis] > shape->dims[best] && shape->dims[best] * FEWEST_PIECES < pieces)
            best = axis;
    return best;
}

/* Near `most`, and a divisor of the extent if there is one. */
static int64_t count_pieces(int64_t extent, int64_t most)
{
    for (int64_t pieces = most; pieces >= max_i64(2, ceil_div(most, FEWEST_PIECES)); pieces--)
        if (extent % pieces == 0)
            return pieces;
    return most;
}

/* A row that is short stretches with other rows between them, as a group of channels is, is first reduced across the
 * stretches. Gives the axes without those of a stretch. */
static uint32_t without_stretches(const Prim *reduce)
{
    const Shape *from = &reduce->in[0]->shape;
    int first = (int)from->rank;
    while (first > 0 && reduce->shape.dims[first - 1] == 1)
        first--;
    const int64_t stretch = shape_span(from, first, from->rank),
                  stretches = shape_span(from, 0, first) / shape_count(&reduce->shape);
    return stretch <= SHORT_STRETCH && stretches >= LONG_APART ? reduce->attr.reduce.axes & ((1U << first) - 1)
                                                               : reduce->attr.reduce.axes;
}

typedef struct Split {
    int axis;
    int64_t pieces, each;          /* a few elements may be left over */
    uint32_t first_axes, all_axes; /* of the reduction within each piece, and of the whole */
} Split;

/* The pieces become the first axis, so that rows which were neighbours still are. */
static Prim *in_pieces(Program *p, Prim *x, const Split *split)
{
    const Access dense = access_dense(&x->shape);
    Shape shape = {x->shape.rank + 1, {split->pieces}};
    Access access = {0, {dense.strides[split->axis] * split->each}};
    for (int at = 0; at < x->shape.rank; at++) {
        shape.dims[at + 1] = at == split->axis ? split->each : x->shape.dims[at];
        access.strides[at + 1] = dense.strides[at];
    }
    return prim_view(p, x, &shape, &access);
}

static Prim *left_over(Program *p, Prim *x, const Split *split)
{
    const int64_t start = split->each * split->pieces;
    return prim_slice(p, x, split->axis, start, x->shape.dims[split->axis] - start, 1);
}

static Prim *squared_difference(Program *p, Prim *a, Prim *b)
{
    Prim *difference = prim_binary(p, SCALAR_SUB, a, b);
    return prim_binary(p, SCALAR_MUL, difference, difference);
}

typedef struct Deviation {
    Prim *x, *centre;
} Deviation;

/* Whether a reduction sums the squares of `x - centre`, with one centre along the given axes. */
static bool sums_deviations(Program *p, const Prim *reduce, uint32_t axes, Deviation *deviation)
{
    Prim *operand = reduce->in[0];
    const Prim *square = is_reshape(operand) ? operand->in[0] : operand;
    if (reduce->attr.reduce.op != SCALAR_ADD || reduce->type != KILN_F32 || !is_map(square, SCALAR_MUL) ||
        square->in[0] != square->in[1] || !is_map(square->in[0], SCALAR_SUB))
        return false;
    *deviation = (Deviation){prim_reshape(p, square->in[0]->in[0], &operand->shape),
                             prim_reshape(p, square->in[0]->in[1], &operand->shape)};
    bool is_one = deviation->centre->kind == PRIM_VIEW;
    for (int axis = 0; axis < operand->shape.rank; axis++)
        is_one &= !(axes >> axis & 1 && deviation->centre->attr.view.strides[axis]);
    return is_one;
}

static bool has_few_digits(const Prim *x)
{
    x = under_views(x);
    return is_exact_cast(x) && dtype_size(x->in[0]->type) <= 2;
}

/* The sum of squares less what the mean accounts for. In FP32 that loses less than rounding to 16 bits already has. */
static Prim *squares_in_one_pass(Program *p, Prim *x, Prim *sums, Prim *means)
{
    Prim *squares = prim_reduce(p, SCALAR_ADD, prim_binary(p, SCALAR_MUL, x, x), sums->attr.reduce.axes);
    return prim_with_number(p, SCALAR_MAX, prim_binary(p, SCALAR_SUB, squares, prim_binary(p, SCALAR_MUL, sums, means)),
                            0);
}

/* A piece's squares about the centre are those about its own mean, plus n (mean - centre)^2. So one kernel gives both
 * moments of each piece, and the tensor is read once, with no loss to a large mean. */
static Prim *squares_of_pieces(Program *p, const Deviation *deviation, const Split *split)
{
    Prim *x = in_pieces(p, deviation->x, split), *centres = in_pieces(p, deviation->centre, split);
    Prim *sums = prim_reduce(p, SCALAR_ADD, x, split->first_axes << 1);
    const int64_t length = shape_count(&x->shape) / shape_count(&sums->shape);
    Prim *means = prim_with_number(p, SCALAR_DIV, sums, (double)length);
    Prim *own = has_few_digits(deviation->x)
                    ? squares_in_one_pass(p, x, sums, means)
                    : prim_reduce(p, SCALAR_ADD, squared_difference(p, x, means), split->first_axes << 1);
    /* Spelled with the sums, which are stored anyway, and not with the means. */
    const Access dense = access_dense(&centres->shape);
    Prim *centre = prim_with_number(p, SCALAR_MUL, prim_view(p, centres, &sums->shape, &dense), (double)length);
    Prim *apart = prim_binary(p, SCALAR_SUB, sums, centre);
    return prim_binary(p, SCALAR_ADD, own,
                       prim_binary(p, SCALAR_MUL, apart, prim_with_number(p, SCALAR_DIV, apart, (double)length)));
}

static Prim *reduce_in_pieces(Program *p, const Prim *reduce, const Split *split)
{
    const ScalarOp op = reduce->attr.reduce.op;
    Deviation deviation;
    const bool is_variance = sums_deviations(p, reduce, split->first_axes, &deviation);
    Prim *x = reduce->in[0];
    if (dtype_is_float(x->type) && dtype_size(x->type) < dtype_size(KILN_F32))
        x = prim_cast(p, x, KILN_F32);
    Prim *parts = is_variance ? squares_of_pieces(p, &deviation, split)
                              : prim_reduce(p, op, in_pieces(p, x, split), split->first_axes << 1);
    Prim *total = prim_reshape(p, prim_reduce(p, op, parts, split->all_axes << 1 | 1), &reduce->shape);
    if (split->each * split->pieces < x->shape.dims[split->axis]) {
        Prim *rest =
            is_variance ? squared_difference(p, left_over(p, deviation.x, split), left_over(p, deviation.centre, split))
                        : left_over(p, x, split);
        total = prim_binary(p, op, total, prim_reduce(p, op, rest, split->all_axes));
    }
    return prim_cast(p, total, reduce->type);
}

/* Neighbouring axes of a tensor in its own order can be cut as one. */
static Prim *with_axes_merged(Program *p, Prim *reduce)
{
    Prim *x = reduce->in[0];
    const uint32_t given = reduce->attr.reduce.axes;
    if (x->kind == PRIM_VIEW && !is_reshape(x))
        return reduce;
    Shape shape = {0};
    uint32_t axes = 0;
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (!(axis > 0 && (given >> (axis - 1) & 3) == 3))
            shape.dims[shape.rank++] = 1;
        shape.dims[shape.rank - 1] *= x->shape.dims[axis];
        axes |= (given >> axis & 1) << (shape.rank - 1);
    }
    return prim_reduce(p, reduce->attr.reduce.op, prim_reshape(p, x, &shape), axes);
}

/* One kernel does such a group norm, with a cluster for each group. It wastes part of what it loads. */
static bool fits_clusters(const Prim *reduce, int64_t stretch)
{
    enum { SHORTEST_STRETCH = 8, LONGEST_ROW = 1 << 16, FEWEST_ROWS = 16, MOST_ELEMENTS = 3 << 20 };
    const int64_t count = shape_count(&reduce->in[0]->shape), rows = shape_count(&reduce->shape);
    return stretch >= SHORTEST_STRETCH && count <= MOST_ELEMENTS && rows >= FEWEST_ROWS && count / rows <= LONGEST_ROW;
}

Prim *split_reductions(Rewriter *r, Prim *given)
{
    if (given->kind != PRIM_REDUCE || given->shape.rank > MAX_MODEL_RANK)
        return given;
    Prim *prim = with_axes_merged(r->p, given);
    const Prim *x = prim->in[0];
    Split split = {.first_axes = without_stretches(prim), .all_axes = prim->attr.reduce.axes};
    int innermost = 0;
    int64_t length = 1, stretch = shape_count(&x->shape) / shape_count(&prim->shape);
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (split.first_axes >> axis & 1 && x->shape.dims[axis] > 1) {
            innermost = axis;
            length *= x->shape.dims[axis];
        }
    }
    stretch /= length;
    const bool is_apart = lies_apart(x, innermost);
    const int64_t teams = shape_count(&prim->shape) / (is_apart ? ROWS_SIDE_BY_SIDE : 1);
    /* Short stretches waste most of what they load, however many rows there are. */
    if (length < (is_apart ? LONG_APART : LONG_TOGETHER) || (teams >= ENOUGH_TEAMS && stretch == 1) ||
        (r->has_clusters && fits_clusters(prim, stretch)))
        return given;
    const int64_t wanted = is_apart ? min_i64(length / PIECE_APART, MOST_PIECES_APART) : length / PIECE_TOGETHER;
    split.axis = axis_to_cut(&x->shape, split.first_axes, wanted);
    split.pieces = count_pieces(x->shape.dims[split.axis], min_i64(wanted, x->shape.dims[split.axis]));
    split.each = x->shape.dims[split.axis] / split.pieces;
    return prim_reshape(r->p, reduce_in_pieces(r->p, prim, &split), &given->shape);
}
