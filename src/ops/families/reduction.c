/* Reductions and running totals. Narrow floats are summed in FP32. */
#include <math.h>

#include "ops/algebra.h"

typedef enum Reduction { SUM, PRODUCT, MINIMUM, MAXIMUM, MEAN, SUM_OF_SQUARES, L1, L2, LOG_SUM, LOG_SUM_EXP } Reduction;

static Prim *finite_or_zero(Program *p, Prim *x)
{
    return keep_where(p, prim_with_number(p, SCALAR_LESS, prim_unary(p, SCALAR_ABS, x), INFINITY), x, 0);
}

static Prim *reduce(Program *p, Reduction kind, Prim *x, uint32_t axes)
{
    static const ScalarOp plain[] = {SCALAR_ADD, SCALAR_MUL, SCALAR_MIN, SCALAR_MAX};
    if (kind >= L2 && !dtype_is_float(x->type))
        x = prim_cast(p, x, KILN_F64);
    switch (kind) {
    case MEAN:
        return mean_over(p, dtype_is_float(x->type) ? x : prim_cast(p, x, scalar_type(x->type)), axes);
    case SUM_OF_SQUARES:
        return sum_over(p, multiply(p, x, x), axes);
    case L1:
        return sum_over(p, prim_unary(p, SCALAR_ABS, x), axes);
    case L2:
        return prim_unary(p, SCALAR_SQRT, reduce(p, SUM_OF_SQUARES, x, axes));
    case LOG_SUM:
        return prim_unary(p, SCALAR_LOG, sum_over(p, x, axes));
    case LOG_SUM_EXP: {
        Prim *shift = finite_or_zero(p, prim_reduce(p, SCALAR_MAX, x, axes));
        return add(p, reduce(p, LOG_SUM, prim_unary(p, SCALAR_EXP, subtract(p, x, shift)), axes), shift);
    }
    default:
        return prim_reduce(p, plain[kind], x, axes);
    }
}

static Prim *drop_axes_unless_kept(const Op *op, Prim *x, uint32_t axes)
{
    Shape shape = x->shape;
    for (int axis = (int)shape.rank - 1; axis >= 0; axis--)
        if (axes >> axis & 1 && !node_int(op->node, "keepdims", 1))
            shape = shape_remove(shape, axis);
    return reshape_to(op->p, x, shape);
}

static void lower_reduce(Op *op)
{
    Prim *x = op->in[0];
    uint32_t axes = axes_mask(op_ints(op, 1), x->shape.rank);
    if (!axes && !node_int(op->node, "noop_with_empty_axes", 0))
        axes = axes_between(0, x->shape.rank);
    Prim *y = prim_cast(op->p, reduce(op->p, op->variant, widen(op->p, x), axes), x->type);
    op_output(op, 0, drop_axes_unless_kept(op, y, axes));
}

static void lower_arg_extreme(Op *op)
{
    Program *p = op->p;
    Prim *x = widen(p, op->in[0]);
    const int axis = normal_axis(node_int(op->node, "axis", 0), x->shape.rank);
    const bool wants_last = node_int(op->node, "select_last_index", 0);
    Prim *is_extreme = prim_binary(p, SCALAR_EQUAL, x, prim_reduce(p, op->variant, x, 1U << axis));
    if (dtype_is_float(x->type))
        is_extreme = prim_binary(p, SCALAR_OR, is_extreme, prim_unary(p, SCALAR_IS_NAN, x));
    Prim *places = keep_where(p, is_extreme, prim_iota(p, &x->shape, axis), wants_last ? -1 : 0x1p62);
    op_output(op, 0,
              drop_axes_unless_kept(op, prim_reduce(p, wants_last ? SCALAR_MAX : SCALAR_MIN, places, 1U << axis),
                                    1U << axis));
}

static void lower_running_total(Op *op)
{
    Program *p = op->p;
    const int axis = normal_axis(op_int(op, 1, 0), op->in[0]->shape.rank), last = (int)op->in[0]->shape.rank - 1;
    const bool is_reversed = node_int(op->node, "reverse", 0);
    Prim *x = prim_move_axis(p, widen(p, op->in[0]), axis, last);
    if (is_reversed)
        x = reverse_axis(p, x, last);
    if (node_int(op->node, "exclusive", 0))
        x = pad_axis(p, x, last, 1, -1, prim_number(p, x->type, op->variant == SCALAR_MUL));
    x = prim_scan(p, op->variant, x);
    op_output(op, 0,
              prim_cast(p, prim_move_axis(p, is_reversed ? reverse_axis(p, x, last) : x, last, axis), op->in[0]->type));
}

/* No one shift suits every prefix, so each step joins two spans of the same length by their own larger value. */
static void lower_log_cum_sum_exp(Op *op)
{
    Program *p = op->p;
    Prim *x = widen(p, expect_float(op->in[0], "X"));
    const int axis = normal_axis(node_int(op->node, "axis", 0), x->shape.rank);
    for (int64_t span = 1; span < x->shape.dims[axis]; span *= 2) {
        Prim *earlier = pad_axis(p, x, axis, span, -span, prim_number(p, x->type, -INFINITY));
        Prim *high = prim_binary(p, SCALAR_MAX, x, earlier), *low = prim_binary(p, SCALAR_MIN, x, earlier);
        Prim *ratio = prim_unary(p, SCALAR_EXP, subtract(p, low, finite_or_zero(p, high)));
        x = add(p, high, prim_unary(p, SCALAR_LOG1P, ratio));
    }
    op_output(op, 0, prim_cast(p, x, op->in[0]->type));
}

static const Operator operators[] = {
    {"ArgMax", 1, 1, 1, lower_arg_extreme, type_is_int64, SCALAR_MAX},
    {"ArgMin", 1, 1, 1, lower_arg_extreme, type_is_int64, SCALAR_MIN},
    {"CumProd", 2, 2, 1, lower_running_total, .variant = SCALAR_MUL, .traits = OP_ACCUMULATES},
    {"CumSum", 2, 2, 1, lower_running_total, .variant = SCALAR_ADD, .traits = OP_ACCUMULATES, .fp16_since = 14},
    {"LogCumSumExp", 1, 1, 1, lower_log_cum_sum_exp},
    {"ReduceL1", 1, 2, 1, lower_reduce, .variant = L1, .traits = OP_SUMS},
    {"ReduceL2", 1, 2, 1, lower_reduce, .variant = L2, .traits = OP_SUMS},
    {"ReduceLogSum", 1, 2, 1, lower_reduce, .variant = LOG_SUM, .traits = OP_SUMS},
    {"ReduceLogSumExp", 1, 2, 1, lower_reduce, .variant = LOG_SUM_EXP, .traits = OP_AVERAGES},
    {"ReduceMax", 1, 2, 1, lower_reduce, .variant = MAXIMUM},
    {"ReduceMean", 1, 2, 1, lower_reduce, .variant = MEAN, .traits = OP_SUMS},
    {"ReduceMin", 1, 2, 1, lower_reduce, .variant = MINIMUM},
    {"ReduceProd", 1, 2, 1, lower_reduce, .variant = PRODUCT},
    {"ReduceSum", 1, 2, 1, lower_reduce, .variant = SUM, .traits = OP_SUMS},
    {"ReduceSumSquare", 1, 2, 1, lower_reduce, .variant = SUM_OF_SQUARES, .traits = OP_SUMS},
};

const OperatorFamily reduction_family = {"Reductions", operators, COUNT_OF(operators)};
