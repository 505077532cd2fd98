/* Operators that choose elements by their values. But for TopK, the data decides the shape of the result. */
#include <inttypes.h>

#include "ops/algebra.h"

static void lower_top_k(Op *op)
{
    Program *p = op->p;
    const int axis = normal_axis(node_int(op->node, "axis", -1), op->in[0]->shape.rank);
    const int last = (int)op->in[0]->shape.rank - 1;
    const int64_t k = op_int(op, 1, 0);
    if (k < 0 || k > op->in[0]->shape.dims[axis])
        raise_error(KILN_BAD_MODEL, "k is %" PRId64 ", but the axis has %" PRId64, k, op->in[0]->shape.dims[axis]);
    Prim *x = prim_move_axis(p, op->in[0], axis, last);
    Prim *indices = first_in_order(p, x, k, node_int(op->node, "largest", 1));
    op_output(op, 0, prim_move_axis(p, take_along(p, x, indices, last), last, axis));
    op_output(op, 1, prim_move_axis(p, indices, last, axis));
}

static Prim *flattened(Program *p, Prim *x)
{
    return reshape_to(p, x, SHAPE(shape_count(&x->shape)));
}

/* The index along one axis of each of the row-major positions. */
static Prim *coordinate(Program *p, Prim *positions, const Shape *shape, int axis)
{
    Prim *outer = with_integer(p, SCALAR_DIV, positions, shape_span(shape, axis + 1, shape->rank));
    return with_integer(p, SCALAR_REM, outer, shape->dims[axis]);
}

static void lower_non_zero(Op *op)
{
    Program *p = op->p;
    const Shape shape = op->in[0]->shape.rank ? op->in[0]->shape : SHAPE(1);
    Prim *positions = true_positions(op, prim_cast(p, op->in[0], KILN_BOOL)), *rows[MAX_RANK];
    for (int axis = 0; axis < shape.rank; axis++)
        rows[axis] = coordinate(p, positions, &shape, axis);
    op_output(op, 0, stack(p, rows, (int)shape.rank, 0));
}

/* Without the attribute, the input is flattened. */
static Prim *input_and_axis(Op *op, int *axis)
{
    Prim *x = node_attribute(op->node, "axis", ATTRIBUTE_INT) ? op->in[0] : flattened(op->p, op->in[0]);
    *axis = normal_axis(node_int(op->node, "axis", 0), x->shape.rank);
    return x;
}

static void lower_compress(Op *op)
{
    int axis;
    Prim *x = input_and_axis(op, &axis), *condition = op_input_of_rank(op, 1, 1, 1);
    condition = prim_slice(op->p, condition, 0, 0, min_i64(condition->shape.dims[0], x->shape.dims[axis]), 1);
    op_output(op, 0, take(op->p, x, true_positions(op, prim_cast(op->p, condition, KILN_BOOL)), axis));
}

/* Stable sorts by each column, the last first, put rows in dictionary order. */
static Prim *order_rows(Program *p, Prim *rows)
{
    Prim *order = counting(p, KILN_I64, rows->shape.dims[0], 0, 1);
    for (int64_t column = rows->shape.dims[1] - 1; column >= 0; column--)
        order = take(p, order, sorted_order(p, take(p, pick(p, rows, 1, column), order, 0), false), 0);
    return order;
}

static void lower_unique(Op *op)
{
    Program *p = op->p;
    int axis;
    Prim *x = input_and_axis(op, &axis);
    const int64_t n = x->shape.dims[axis];
    const Shape slice = shape_remove(x->shape, axis);
    Prim *rows = reshape_to(p, prim_move_axis(p, x, axis, 0), SHAPE(n, shape_count(&slice)));
    Prim *order = op_carry(op, order_rows(p, rows)), *sorted = take(p, rows, order, 0);
    Prim *alike = prim_binary(p, SCALAR_EQUAL, sorted, pad_axis(p, sorted, 0, 1, -1, prim_number(p, x->type, 0)));
    Prim *repeats =
        prim_binary(p, SCALAR_AND, flattened(p, prim_reduce(p, SCALAR_MIN, alike, 2)), counting(p, KILN_BOOL, n, 0, 1));
    Prim *is_first = prim_unary(p, SCALAR_NOT, repeats), *starts = true_positions(op, is_first);
    Prim *firsts = take(p, order, starts, 0);
    Prim *counts = subtract(p, pad_axis(p, starts, 0, -1, 1, prim_integer(p, KILN_I64, n)), starts);
    Prim *groups = shift_by(p, prim_scan(p, SCALAR_ADD, prim_cast(p, is_first, KILN_I64)), -1);
    if (!node_int(op->node, "sorted", 1)) {
        Prim *by_appearance = sorted_order(p, firsts, false);
        firsts = take(p, firsts, by_appearance, 0);
        counts = take(p, counts, by_appearance, 0);
        groups = take(p, sorted_order(p, by_appearance, false), groups, 0);
    }
    op_output(op, 0, take(p, x, firsts, axis));
    op_output(op, 1, firsts);
    op_output(op, 2, prim_scatter(p, SCALAR_CAST, prim_fill(p, KILN_I64, &order->shape, 0), order, groups));
    op_output(op, 3, counts);
}

static Prim *ordered_corners(const Op *op, Prim *boxes)
{
    Program *p = op->p;
    Prim *a = prim_slice(p, boxes, 2, 0, 2, 1), *b = prim_slice(p, boxes, 2, 2, 2, 1);
    if (node_int(op->node, "center_point_box", 0))
        return prim_concat(p, (Prim *[]){subtract(p, a, scale_by(p, b, 0.5)), add(p, a, scale_by(p, b, 0.5))}, 2, 2);
    return prim_concat(p, (Prim *[]){prim_binary(p, SCALAR_MIN, a, b), prim_binary(p, SCALAR_MAX, a, b)}, 2, 2);
}

static void lower_non_max_suppression(Op *op)
{
    Program *p = op->p;
    Prim *scores = prim_cast(p, op_input_of_rank(op, 1, 3, 3), KILN_F32);
    const Shape all = scores->shape;
    const int64_t batch = all.dims[0], classes = all.dims[1], n = all.dims[2];
    const int64_t limit = max_i64(0, op_int(op, 2, 0));
    const float overlap = (float)op_number(op, 3, 0);
    Prim *boxes = ordered_corners(op, prim_cast(p, expect_shape(op->in[0], "boxes", SHAPE(batch, n, 4)), KILN_F32));
    Prim *order = op_carry(op, sorted_order(p, scores, true));
    Prim *places = unsqueeze(p, reshape_to(p, order, SHAPE(batch, classes * n)), 2);
    boxes = take_along(p, boxes, prim_broadcast(p, places, &SHAPE(batch, classes * n, 4)), 1);
    Prim *candidates = prim_fill(p, KILN_BOOL, &all, true);
    if (op_input(op, 4))
        candidates =
            prim_binary(p, SCALAR_LESS, prim_cast(p, op_scalar(op, 4), KILN_F32), take_along(p, scores, order, 2));
    Prim *kept = prim_suppress(p, reshape_to(p, boxes, SHAPE(batch * classes, n, 4)),
                               reshape_to(p, candidates, SHAPE(batch * classes, n)), overlap, limit);
    Prim *positions = true_positions(op, kept);
    Prim *columns[] = {coordinate(p, positions, &all, 0), coordinate(p, positions, &all, 1),
                       take(p, flattened(p, order), positions, 0)};
    op_output(op, 0, stack(p, columns, 3, 1));
}

static const Operator operators[] = {
    {"Compress", 2, 2, 1, lower_compress, .bf16_since = NOT_YET},
    {"NonMaxSuppression", 2, 5, 1, lower_non_max_suppression, type_is_int64, .traits = OP_FIXED_TYPES},
    {"NonZero", 1, 1, 1, lower_non_zero, type_is_int64},
    {"TopK", 2, 2, 2, lower_top_k, type_then_indices, .bf16_since = NOT_YET,
     .note = "Always sorted; of equal elements, the first comes first."},
    {"Unique", 1, 1, 4, lower_unique, type_then_indices, .bf16_since = NOT_YET},
};

const OperatorFamily selection_family = {"Selection", operators, COUNT_OF(operators)};
