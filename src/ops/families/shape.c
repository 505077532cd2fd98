/* Reading shapes, changing them, and making tensors from them. */
#include <inttypes.h>
#include <math.h>

#include "ops/algebra.h"

static int64_t bounded_axis(int64_t axis, int64_t rank)
{
    return axis < 0 ? max_i64(0, axis + rank) : min_i64(axis, rank);
}

static void lower_shape(Op *op)
{
    const Shape *shape = &op->in[0]->shape;
    const int64_t start = bounded_axis(node_int(op->node, "start", 0), shape->rank);
    const int64_t end = bounded_axis(node_int(op->node, "end", shape->rank), shape->rank);
    op_output(op, 0, constant_ints(op->p, shape->dims + start, (int)max_i64(0, end - start)));
}

static void lower_size(Op *op)
{
    op_output(op, 0, prim_integer(op->p, KILN_I64, shape_count(&op->in[0]->shape)));
}

static void lower_reshape(Op *op)
{
    const Shape *from = &op->in[0]->shape, asked = shape_from_ints(op_ints(op, 1));
    Shape shape = asked;
    int free_axis = -1;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (!shape.dims[axis] && axis < from->rank && !node_int(op->node, "allowzero", 0))
            shape.dims[axis] = from->dims[axis];
        if (shape.dims[axis] == -1 && free_axis < 0)
            shape.dims[free_axis = axis] = 1;
    }
    shape = checked_shape(shape);
    if (free_axis >= 0 && shape_count(&shape)) {
        shape.dims[free_axis] = shape_count(from) / shape_count(&shape);
    } else if (free_axis >= 0) {
        /* With an empty axis on both sides, the other extents decide. */
        int64_t have = 1, used = 1;
        for (int axis = 0; axis < MAX_RANK; axis++) {
            have *= max_i64(from->dims[axis], 1);
            used *= max_i64(shape.dims[axis], 1);
        }
        shape.dims[free_axis] = have / used;
    }
    if (shape_count(&shape) != shape_count(from))
        raise_error(KILN_BAD_MODEL, "cannot reshape %s to %s", shape_text(from).chars, shape_text(&asked).chars);
    op_output(op, 0, reshape_to(op->p, op->in[0], shape));
}

static void lower_flatten(Op *op)
{
    const Shape *shape = &op->in[0]->shape;
    int64_t axis = node_int(op->node, "axis", 1);
    axis = axis == shape->rank ? axis : normal_axis(axis, shape->rank);
    op_output(op, 0,
              reshape_to(op->p, op->in[0], SHAPE(shape_span(shape, 0, axis), shape_span(shape, axis, shape->rank))));
}

static void lower_squeeze(Op *op)
{
    Shape shape = op->in[0]->shape;
    const uint32_t axes = axes_mask(op_ints(op, 1), shape.rank);
    for (int axis = (int)shape.rank - 1; axis >= 0; axis--) {
        if (axes >> axis & 1 && shape.dims[axis] != 1)
            raise_error(KILN_BAD_MODEL, "cannot squeeze axis %d of %s", axis, shape_text(&op->in[0]->shape).chars);
        if (axes ? axes >> axis & 1 : shape.dims[axis] == 1)
            shape = shape_remove(shape, axis);
    }
    op_output(op, 0, reshape_to(op->p, op->in[0], shape));
}

static void lower_unsqueeze(Op *op)
{
    Shape shape = op->in[0]->shape;
    const Ints listed = op_ints(op, 1);
    const uint32_t axes = axes_mask(listed, shape.rank + listed.count);
    for (int axis = 0; axes >> axis; axis++)
        if (axes >> axis & 1)
            shape = shape_insert(shape, axis, 1);
    op_output(op, 0, reshape_to(op->p, op->in[0], shape));
}

static void lower_expand(Op *op)
{
    const Shape asked = op_shape(op, 1), shape = checked_shape(broadcast_shapes(&op->in[0]->shape, &asked));
    op_output(op, 0, prim_broadcast(op->p, op->in[0], &shape));
}

static void lower_transpose(Op *op)
{
    const int rank = (int)op->in[0]->shape.rank;
    const Ints perm = op_attribute_ints(op, "perm");
    if (perm.count && perm.count != rank)
        raise_error(KILN_BAD_MODEL, "perm has %d axes, and the input %d", perm.count, rank);
    int order[MAX_RANK] = {0};
    for (int axis = 0; axis < rank; axis++)
        order[axis] = perm.count ? normal_axis(perm.items[axis], rank) : rank - 1 - axis;
    op_output(op, 0, prim_transpose(op->p, op->in[0], order));
}

static DType type_of_value(const Node *node, int output)
{
    (void)output;
    const Attribute *value = node_attribute(node, "value", ATTRIBUTE_TENSOR);
    return value ? value->tensor->type : KILN_F32;
}

static void lower_constant_of_shape(Op *op)
{
    Program *p = op->p;
    const Attribute *value = node_attribute(op->node, "value", ATTRIBUTE_TENSOR);
    const Shape shape = op_shape(op, 0);
    Prim *number = value ? reshape_to(p, prim_constant(p, value->tensor), (Shape){0}) : prim_number(p, KILN_F32, 0);
    op_output(op, 0, prim_broadcast(p, number, &shape));
}

static void lower_range(Op *op)
{
    Program *p = op->p;
    Prim *start = widen(p, op_scalar(op, 0)), *limit = widen(p, op_scalar(op, 1)), *delta = widen(p, op_scalar(op, 2));
    Prim *span = subtract(p, dtype_is_float(start->type) ? limit : prim_cast(p, limit, KILN_I64),
                          dtype_is_float(start->type) ? start : prim_cast(p, start, KILN_I64));
    Prim *steps = prim_unary(p, SCALAR_CEIL, divide(p, prim_cast(p, span, KILN_F64), prim_cast(p, delta, KILN_F64)));
    const double count = tensor_get(op_value(op, steps), 0);
    if (!(count < 0x1p48) || isinf(count))
        raise_error(KILN_BAD_MODEL, "its step is zero, or it is too long");
    Prim *offsets = multiply(p, counting(p, start->type, (int64_t)fmax(count, 0), 0, 1), delta);
    op_output(op, 0, prim_cast(p, add(p, start, offsets), op->in[0]->type));
}

static DType eye_type(const Node *node, int output)
{
    (void)output;
    return type_attribute(node, "dtype", input_type(node, 0));
}

static void lower_eye_like(Op *op)
{
    Program *p = op->p;
    Prim *diagonals = diagonal_numbers(p, &op_input_of_rank(op, 0, 2, 2)->shape);
    op_output(
        op, 0,
        prim_cast(p, with_integer(p, SCALAR_EQUAL, diagonals, node_int(op->node, "k", 0)), eye_type(op->node, 0)));
}

static const Operator operators[] = {
    {"ConstantOfShape", 1, 1, 1, lower_constant_of_shape, type_of_value, .traits = OP_PASSES_EXTREMES},
    {"Expand", 2, 2, 1, lower_expand, .traits = OP_PICKS | OP_KEEPS_CODES},
    {"EyeLike", 1, 1, 1, lower_eye_like, eye_type, .bf16_since = 22},
    {"Flatten", 1, 1, 1, lower_flatten, .traits = OP_REARRANGES},
    {"Range", 3, 3, 1, lower_range, .traits = OP_STEPS | OP_FIXED_TYPES},
    {"Reshape", 2, 2, 1, lower_reshape, .traits = OP_REARRANGES},
    {"Shape", 1, 1, 1, lower_shape, type_is_int64, .traits = OP_READS_SHAPE},
    {"Size", 1, 1, 1, lower_size, type_is_int64, .traits = OP_READS_SHAPE},
    {"Squeeze", 1, 2, 1, lower_squeeze, .traits = OP_REARRANGES},
    {"Transpose", 1, 1, 1, lower_transpose, .traits = OP_REARRANGES},
    {"Unsqueeze", 2, 2, 1, lower_unsqueeze, .traits = OP_REARRANGES},
};

const OperatorFamily shape_family = {"Shapes and generators", operators, COUNT_OF(operators)};
