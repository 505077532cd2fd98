/* Matrix products, and what else is linear algebra. */
#include "ops/algebra.h"
#include "ops/indices.h"

static void lower_matmul(Op *op)
{
    op_output(op, 0, matrix_product(op->p, op->in[0], op->in[1], op->in[0]->type));
}

static void lower_gemm(Op *op)
{
    Program *p = op->p;
    Prim *a = op_input_of_rank(op, 0, 1, MAX_MODEL_RANK), *b = op_input_of_rank(op, 1, 2, 2);
    const double alpha = node_float(op->node, "alpha", 1), beta = node_float(op->node, "beta", 1);
    Prim *c = beta == 0 ? NULL : op_input(op, 2);
    const DType type = a->type;
    if (node_int(op->node, "transA", 0) && a->shape.rank > 1)
        a = swap_last_axes(p, a);
    if (node_int(op->node, "transB", 0))
        b = swap_last_axes(p, b);

    const bool has_more_steps = c || alpha != 1;
    Prim *y = matrix_product(p, a, b, has_more_steps ? wide_type(type) : type);
    if (!dtype_is_float(type) && (alpha != 1 || (c && beta != 1)))
        y = prim_cast(p, y, KILN_F64); /* the factors may be fractions */
    y = scale_by(p, y, alpha);
    if (c)
        y = add(p, y, prim_broadcast(p, scale_by(p, prim_cast(p, c, y->type), beta), &y->shape));
    op_output(op, 0, prim_cast(p, y, type));
}

static void lower_grouped_matmul(Op *op)
{
    Program *p = op->p;
    Prim *tokens = op_input_of_rank(op, 0, 2, 2), *weights = op_input_of_rank(op, 1, 3, 3);
    Prim *choices = op_input_of_rank(op, 2, 2, 2);
    if (node_int(op->node, "transB", 0))
        weights = swap_last_axes(p, weights);
    const int64_t rows = tokens->shape.dims[0], picks = choices->shape.dims[1];
    const int64_t groups = weights->shape.dims[0], columns = weights->shape.dims[2];
    choices = op_checked_range(op, expect_shape(choices, "group_indices", SHAPE(rows, picks)), groups);
    Prim *bias = widen(p, expect_shape(op_input(op, 3), "bias", SHAPE(groups, columns)));

    /* Every group's product is taken, which costs less than copying a matrix for each token. */
    Prim *all = prim_move_axis(p, matrix_product(p, tokens, weights, wide_type(tokens->type)), 0, 1);
    const Shape shape = checked_shape(SHAPE(rows, picks, columns));
    Prim *y = take_along(p, all, prim_broadcast(p, unsqueeze(p, choices, 2), &shape), 1);
    op_output(op, 0, prim_cast(p, bias ? add(p, y, take(p, bias, choices, 0)) : y, tokens->type));
}

/* One step of Gaussian elimination on [batch, n, n]. Gives the rest, and multiplies the signed pivot in. */
static Prim *eliminate_first_column(Program *p, Prim *matrices, Prim **determinants)
{
    const int64_t batch = matrices->shape.dims[0], n = matrices->shape.dims[1];
    Prim *sizes = prim_unary(p, SCALAR_ABS, pick(p, matrices, 2, 0));
    Prim *best = unsqueeze(p, first_in_order(p, sizes, 1, true), 2);
    Prim *pivot_row = take_along(p, matrices, prim_broadcast(p, best, &SHAPE(batch, 1, n)), 1);
    Prim *pivot = prim_slice(p, pivot_row, 2, 0, 1, 1);
    Prim *is_in_place = prim_with_number(p, SCALAR_EQUAL, best, 0);
    *determinants = multiply(p, *determinants, prim_select(p, is_in_place, pivot, prim_unary(p, SCALAR_NEGATE, pivot)));

    Prim *was_best = prim_binary(p, SCALAR_EQUAL, shift_by(p, counting(p, KILN_I64, n - 1, 1, 3), 1), best);
    Prim *first_row = prim_slice(p, matrices, 1, 0, 1, 1);
    Prim *others = prim_select(p, was_best, first_row, prim_slice(p, matrices, 1, 1, n - 1, 1));
    Prim *is_regular = prim_unary(p, SCALAR_NOT, prim_with_number(p, SCALAR_EQUAL, pivot, 0));
    Prim *factors = divide(p, prim_slice(p, others, 2, 0, 1, 1), keep_where(p, is_regular, pivot, 1));
    return prim_slice(p, subtract(p, others, multiply(p, factors, pivot_row)), 2, 1, n - 1, 1);
}

static void lower_det(Op *op)
{
    Program *p = op->p;
    Prim *x = expect_float(op_input_of_rank(op, 0, 2, MAX_MODEL_RANK), "X");
    const int last = (int)x->shape.rank - 1;
    const int64_t n = x->shape.dims[last];
    expect_shape(x, "X", shape_with(x->shape, last - 1, n));
    const Shape batch = shape_remove(shape_remove(x->shape, last), last - 1);
    Prim *matrices = reshape_to(p, widen(p, x), SHAPE(shape_count(&batch), n, n));
    Prim *determinants = prim_fill(p, matrices->type, &SHAPE(shape_count(&batch), 1, 1), 1);
    while (shape_count(&matrices->shape) > 0)
        matrices = eliminate_first_column(p, matrices, &determinants);
    op_output(op, 0, prim_cast(p, reshape_to(p, determinants, batch), x->type));
}

static const Operator operators[] = {
    {"Det", 1, 1, 1, .lower = lower_det, .traits = OP_ACCUMULATES, .bf16_since = 22},
    {"Gemm", 2, 3, 1, .lower = lower_gemm, .traits = OP_PRODUCT | OP_LAYER, .first_parameter = 2},
    {"GroupedMatMul", 3, 4, 1, .lower = lower_grouped_matmul, .note = "Costs as much as choosing every group."},
    {"MatMul", 2, 2, 1, .lower = lower_matmul, .traits = OP_PRODUCT | OP_LAYER},
};

const OperatorFamily product_family = {"Matrix products", operators, COUNT_OF(operators)};
