/* Gathering and scattering. */
#include <string.h>

#include "ops/algebra.h"
#include "ops/indices.h"

static int chosen_axis(const Op *op, int64_t fallback)
{
    return normal_axis(node_int(op->node, "axis", fallback), op->in[0]->shape.rank);
}

static void lower_gather(Op *op)
{
    const int axis = chosen_axis(op, 0);
    Prim *indices = op_checked_indices(op, op->in[1], op->in[0]->shape.dims[axis]);
    op_output(op, 0, take(op->p, op->in[0], indices, axis));
}

static void lower_gather_elements(Op *op)
{
    const int axis = chosen_axis(op, 0);
    Prim *indices = op_checked_indices(op, op->in[1], op->in[0]->shape.dims[axis]);
    op_output(op, 0, take_along(op->p, op->in[0], indices, axis));
}

/* Where the indices of an axis lie in the node's first input. */
static Prim *offsets_along(Op *op, Prim *indices, int axis)
{
    const Shape *shape = &op->in[0]->shape;
    return with_integer(op->p, SCALAR_MUL, op_checked_indices(op, indices, shape->dims[axis]),
                        shape_span(shape, axis + 1, shape->rank));
}

/* The slices that tuples of indices pick: where each starts, and how to walk the batch axes and the slice. */
typedef struct Slices {
    Prim *offsets; /* ready to broadcast to `shape` */
    Shape shape;
    Access access;
} Slices;

static Slices find_slices(Op *op, int64_t batch_rank)
{
    Program *p = op->p;
    Prim *x = op->in[0], *tuples = op_input_of_rank(op, 1, 1, MAX_MODEL_RANK);
    const int last = (int)tuples->shape.rank - 1;
    const int64_t depth = tuples->shape.dims[last];
    const bool fits = batch_rank >= 0 && batch_rank <= last && batch_rank + depth <= x->shape.rank &&
                      !memcmp(tuples->shape.dims, x->shape.dims, batch_rank * sizeof(int64_t));
    if (!fits)
        raise_error(KILN_BAD_MODEL, "indices of shape %s do not fit data of shape %s", shape_text(&tuples->shape).chars,
                    shape_text(&x->shape).chars);
    Slices slices = {.shape = shape_remove(tuples->shape, last)};
    slices.offsets = prim_fill(p, KILN_I64, &slices.shape, 0);
    for (int i = 0; i < depth; i++)
        slices.offsets = add(p, slices.offsets, offsets_along(op, pick(p, tuples, last, i), (int)batch_rank + i));
    const Access dense = access_dense(&x->shape);
    for (int axis = 0; axis < batch_rank; axis++)
        slices.access.strides[axis] = dense.strides[axis];
    for (int64_t axis = batch_rank + depth; axis < x->shape.rank; axis++) {
        const int at = (int)slices.shape.rank;
        slices.shape = shape_insert(slices.shape, at, x->shape.dims[axis]);
        slices.access.strides[at] = dense.strides[axis];
        slices.offsets = unsqueeze(p, slices.offsets, at);
    }
    return slices;
}

static void lower_gather_nd(Op *op)
{
    const Slices slices = find_slices(op, node_int(op->node, "batch_dims", 0));
    op_output(op, 0, prim_gather(op->p, op->in[0], slices.offsets, &slices.shape, &slices.access));
}

/* The element that was there counts too. Integers round down. */
static Prim *scatter_mean(Program *p, Prim *x, Prim *offsets, Prim *updates)
{
    const DType type = scalar_type(x->type);
    Prim *sums = prim_scatter(p, SCALAR_ADD, prim_cast(p, x, type), offsets, prim_cast(p, updates, type));
    Prim *counts =
        prim_scatter(p, SCALAR_ADD, prim_fill(p, type, &x->shape, 1), offsets, prim_fill(p, type, &offsets->shape, 1));
    Prim *mean = divide(p, sums, counts);
    if (!dtype_is_float(type))
        mean = subtract(p, mean, prim_cast(p, prim_binary(p, SCALAR_LESS, sums, multiply(p, mean, counts)), type));
    return prim_cast(p, mean, x->type);
}

static void scatter(Op *op, Slices slices, Prim *updates)
{
    static const char *const reductions[] = {"none", "add", "mul", "max", "min", "mean", NULL};
    static const ScalarOp combinations[] = {SCALAR_CAST, SCALAR_ADD, SCALAR_MUL, SCALAR_MAX, SCALAR_MIN};
    Program *p = op->p;
    expect_shape(updates, "updates", slices.shape);
    for (int axis = 0; axis < slices.shape.rank; axis++) {
        Prim *index = index_along(p, slices.shape.dims[axis], axis, slices.shape.rank);
        if (slices.access.strides[axis])
            slices.offsets = add(p, slices.offsets, with_integer(p, SCALAR_MUL, index, slices.access.strides[axis]));
    }
    Prim *offsets = prim_broadcast(p, slices.offsets, &slices.shape);
    const int reduction = op_choice(op, "reduction", reductions);
    op_output(op, 0,
              reduction < COUNT_OF(combinations) ? prim_scatter(p, combinations[reduction], op->in[0], offsets, updates)
                                                 : scatter_mean(p, op->in[0], offsets, updates));
}

static void lower_scatter_nd(Op *op)
{
    scatter(op, find_slices(op, 0), op->in[2]);
}

static void scatter_along(Op *op, Prim *indices, Prim *updates, int axis)
{
    check_element_indices(op->in[0], indices, axis);
    Slices elements = {offsets_along(op, indices, axis), indices->shape, access_dense(&op->in[0]->shape)};
    elements.access.strides[axis] = 0;
    scatter(op, elements, updates);
}

static void lower_scatter_elements(Op *op)
{
    scatter_along(op, op->in[1], op->in[2], chosen_axis(op, 0));
}

static void lower_tensor_scatter(Op *op)
{
    static const char *const modes[] = {"linear", "circular", NULL};
    Program *p = op->p;
    const int axis = chosen_axis(op, -2), rank = (int)op->in[0]->shape.rank;
    Prim *update = op_input_of_rank(op, 1, rank, rank), *indices = index_along(p, update->shape.dims[axis], axis, rank);
    if (op_input(op, 2))
        indices = add(p, indices, along_axis(p, op->in[2], 0, rank));
    if (op_choice(op, "mode", modes))
        indices = with_integer(p, SCALAR_REM, indices, op->in[0]->shape.dims[axis]);
    indices = op_checked_range(op, indices, op->in[0]->shape.dims[axis]);
    scatter_along(op, prim_broadcast(p, indices, &update->shape), update, axis);
}

static DType type_of_values(const Node *node, int output)
{
    (void)output;
    return input_type(node, 2);
}

static void lower_one_hot(Op *op)
{
    Program *p = op->p;
    const int64_t depth = op_int(op, 1, 0), rank = op->in[0]->shape.rank + 1;
    const int axis = normal_axis(node_int(op->node, "axis", -1), rank);
    Prim *values = expect_shape(op->in[2], "values", SHAPE(2));
    Prim *indices = unsqueeze(p, from_the_start(p, prim_cast(p, op->in[0], KILN_I64), depth), axis);
    Prim *is_hot = prim_binary(p, SCALAR_EQUAL, indices, counting(p, KILN_I64, depth, axis, rank));
    op_output(op, 0, prim_select(p, is_hot, pick(p, values, 0, 1), pick(p, values, 0, 0)));
}

static const Operator operators[] = {
    {"Gather", 2, 2, 1, lower_gather, .traits = OP_PICKS | OP_KEEPS_CODES},
    {"GatherElements", 2, 2, 1, lower_gather_elements, .traits = OP_PICKS},
    {"GatherND", 2, 2, 1, lower_gather_nd, .traits = OP_PICKS},
    {"OneHot", 3, 3, 1, lower_one_hot, type_of_values, .own_types = INPUT_BIT(0) | INPUT_BIT(1), .bf16_since = NOT_YET,
     .note = "As ONNX defines it, an index beyond the depth sets nothing."},
    {"ScatterElements", 3, 3, 1, lower_scatter_elements, .note = "Also as Scatter."},
    {"ScatterND", 3, 3, 1, lower_scatter_nd},
    {"TensorScatter", 2, 3, 1, lower_tensor_scatter},
};

const OperatorFamily indexing_family = {"Gathering and scattering", operators, COUNT_OF(operators)};
