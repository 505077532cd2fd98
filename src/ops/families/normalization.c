/* Normalisations and softmax. Each computes in FP32 at least, and rounds once at the end. */
#include <inttypes.h>

#include "ops/window.h"

static Prim *wide_input(Op *op, int lowest_rank)
{
    return widen(op->p, expect_float(op_input_of_rank(op, 0, lowest_rank, MAX_MODEL_RANK), "the input"));
}

static void give(Op *op, Prim *y)
{
    op_output(op, 0, prim_cast(op->p, y, op->in[0]->type));
}

static int chosen_axis(const Op *op)
{
    return normal_axis(node_int(op->node, "axis", -1), op->in[0]->shape.rank);
}

static Prim *inverse_deviation(Op *op, Prim *variance)
{
    Prim *guarded_variance = shift_by(op->p, variance, node_float(op->node, "epsilon", 1e-5F));
    return reciprocal(op->p, prim_unary(op->p, SCALAR_SQRT, guarded_variance));
}

typedef struct MeanAndVariance {
    Prim *mean, *centered, *variance;
} MeanAndVariance;

/* In two passes, so that a large mean does not swamp the variance. */
static MeanAndVariance moments(Program *p, Prim *x, uint32_t axes)
{
    Prim *mean = mean_over(p, x, axes), *centered = subtract(p, x, mean);
    return (MeanAndVariance){mean, centered, mean_over(p, multiply(p, centered, centered), axes)};
}

/* The scale and the bias, which may be null, are broadcast to x. */
static Prim *scale_and_shift(Program *p, Prim *x, Prim *scale, Prim *bias)
{
    x = multiply(p, x, prim_broadcast(p, prim_cast(p, scale, x->type), &x->shape));
    return bias ? add(p, x, prim_broadcast(p, prim_cast(p, bias, x->type), &x->shape)) : x;
}

static DType layer_norm_type(const Node *node, int output)
{
    return output == 0 ? input_type(node, 0) : (DType)node_int(node, "stash_type", KILN_F32);
}

static void lower_layer_norm(Op *op)
{
    Program *p = op->p;
    Prim *x = wide_input(op, 1);
    const MeanAndVariance m = moments(p, x, axes_between(chosen_axis(op), x->shape.rank));
    Prim *inverse = inverse_deviation(op, m.variance);
    give(op, scale_and_shift(p, multiply(p, m.centered, inverse), op->in[1], op_input(op, 2)));
    if (op_wants_output(op, 1))
        op_output(op, 1, prim_cast(p, m.mean, layer_norm_type(op->node, 1)));
    if (op_wants_output(op, 2))
        op_output(op, 2, prim_cast(p, inverse, layer_norm_type(op->node, 2)));
}

static void lower_rms_norm(Op *op)
{
    Program *p = op->p;
    Prim *x = wide_input(op, 1);
    Prim *mean_square = mean_over(p, multiply(p, x, x), axes_between(chosen_axis(op), x->shape.rank));
    Prim *y = scale_and_shift(p, multiply(p, x, inverse_deviation(op, mean_square)), op->in[1], NULL);
    op_output(op, 0, prim_cast(p, y, op->in[1]->type));
}

/* An input with one value for each channel of the first. */
static Prim *per_channel(Op *op, int index, const char *name)
{
    Prim *values = expect_shape(op->in[index], name, SHAPE(op->in[0]->shape.rank > 1 ? op->in[0]->shape.dims[1] : 1));
    return prim_cast(op->p, values, wide_type(op->in[0]->type));
}

static void lower_instance_norm(Op *op)
{
    Program *p = op->p;
    Prim *x = channels_last(p, wide_input(op, 2));
    const MeanAndVariance m = moments(p, x, axes_between(1, x->shape.rank - 1));
    Prim *factor = multiply(p, inverse_deviation(op, m.variance), per_channel(op, 1, "scale"));
    give(op, channels_first(p, scale_and_shift(p, m.centered, factor, per_channel(op, 2, "B"))));
}

static void lower_group_norm(Op *op)
{
    Program *p = op->p;
    const int64_t groups = op_count(op, "num_groups", 0);
    Prim *x = channels_last(p, wide_input(op, 2));
    const int64_t size = divide_evenly(from_last(&x->shape, 0), "channels", groups, "num_groups");
    const Shape grouped = SHAPE(x->shape.dims[0], shape_span(&x->shape, 1, x->shape.rank - 1), groups, size);
    const MeanAndVariance m = moments(p, reshape_to(p, x, grouped), 1U << 1 | 1U << 3);
    Prim *y = reshape_to(p, multiply(p, m.centered, inverse_deviation(op, m.variance)), x->shape);
    give(op, channels_first(p, scale_and_shift(p, y, per_channel(op, 1, "scale"), per_channel(op, 2, "bias"))));
}

static DType batch_norm_type(const Node *node, int output)
{
    return input_type(node, output == 0 ? 0 : 3);
}

static void update_running_statistic(Op *op, int output, Prim *running, Prim *current)
{
    Program *p = op->p;
    const double momentum = node_float(op->node, "momentum", 0.9F);
    Prim *kept = scale_by(p, running, momentum);
    op_output(op, output, prim_cast(p, add(p, kept, scale_by(p, current, 1 - momentum)), op->in[3]->type));
}

static void lower_batch_norm(Op *op)
{
    Program *p = op->p;
    Prim *x = wide_input(op, 1), *mean = per_channel(op, 3, "input_mean"), *variance = per_channel(op, 4, "input_var");
    const int64_t rank = x->shape.rank;
    if (node_int(op->node, "training_mode", 0)) {
        const MeanAndVariance m = moments(p, x, axes_between(0, rank) & ~2U);
        Prim *batch_mean = reshape_to(p, m.mean, mean->shape), *batch_variance = reshape_to(p, m.variance, mean->shape);
        update_running_statistic(op, 1, mean, batch_mean);
        update_running_statistic(op, 2, variance, batch_variance);
        mean = batch_mean;
        variance = batch_variance;
    } else if (op_wants_output(op, 1) || op_wants_output(op, 2)) {
        raise_error(KILN_BAD_MODEL, "the running mean and variance are outputs only with training_mode=1");
    }
    Prim *factor = multiply(p, inverse_deviation(op, variance), per_channel(op, 1, "scale"));
    Prim *shift = subtract(p, per_channel(op, 2, "B"), multiply(p, mean, factor));
    const int axis = rank > 1 ? 1 : 0;
    factor = along_axis(p, factor, axis, rank);
    give(op, scale_and_shift(p, x, factor, along_axis(p, shift, axis, rank)));
}

static void lower_mean_variance_norm(Op *op)
{
    static const int64_t all_but_channels[] = {0, 2, 3};
    Program *p = op->p;
    Prim *x = wide_input(op, 0);
    const bool has_axes = node_attribute(op->node, "axes", ATTRIBUTE_INTS);
    const Ints axes = has_axes ? op_attribute_ints(op, "axes") : (Ints){all_but_channels, 3};
    const MeanAndVariance m =
        moments(p, x, axes.count ? axes_mask(axes, x->shape.rank) : axes_between(0, x->shape.rank));
    Prim *deviation = shift_by(p, prim_unary(p, SCALAR_SQRT, m.variance), node_float(op->node, "epsilon", 1e-9F));
    give(op, divide(p, m.centered, deviation));
}

static Prim *one_for_zero(Program *p, Prim *x)
{
    return prim_select(p, prim_with_number(p, SCALAR_EQUAL, x, 0), prim_number(p, x->type, 1), x);
}

static void lower_lp_norm(Op *op)
{
    Program *p = op->p;
    const int64_t order = node_int(op->node, "p", 2);
    if (order != 1 && order != 2)
        raise_error(KILN_BAD_MODEL, "p is %" PRId64 ", but must be 1 or 2", order);
    Prim *x = wide_input(op, 1);
    const uint32_t axes = 1U << chosen_axis(op);
    /* Scaling by the largest element first keeps the sum from overflowing or vanishing. */
    x = divide(p, x, one_for_zero(p, prim_reduce(p, SCALAR_MAX, prim_unary(p, SCALAR_ABS, x), axes)));
    Prim *total = sum_over(p, power(p, prim_unary(p, SCALAR_ABS, x), (double)order), axes);
    give(op, divide(p, x, one_for_zero(p, power(p, total, 1 / (double)order))));
}

static void lower_lrn(Op *op)
{
    Program *p = op->p;
    const int64_t size = op_count(op, "size", 0);
    Prim *x = channels_last(p, wide_input(op, 2));
    const int last = (int)x->shape.rank - 1;
    const Shape channels = SHAPE(x->shape.dims[last]);
    const Window window = {.in = channels,
                           .taps = SHAPE(size),
                           .out = channels,
                           .steps = {.strides = {1}, .dilations = {1}, .pads_before = {(size - 1) / 2}}};
    Prim *squares = window_slide(p, multiply(p, x, x), last, &window, 0, prim_number(p, x->type, 0));
    Prim *energy = squeeze(p, mean_over(p, squares, 1U << (last + 1)), last + 1);
    energy = shift_by(p, scale_by(p, energy, node_float(op->node, "alpha", 1e-4F)), node_float(op->node, "bias", 1));
    give(op, channels_first(p, divide(p, x, power(p, energy, node_float(op->node, "beta", 0.75F)))));
}

static void lower_softmax(Op *op)
{
    give(op, softmax(op->p, op->in[0], chosen_axis(op)));
}

static void lower_log_softmax(Op *op)
{
    give(op, log_softmax(op->p, op->in[0], chosen_axis(op)));
}

static void lower_hardmax(Op *op)
{
    Program *p = op->p;
    Prim *x = wide_input(op, 1);
    const int axis = chosen_axis(op);
    Prim *is_largest = prim_binary(p, SCALAR_EQUAL, x, prim_reduce(p, SCALAR_MAX, x, 1U << axis));
    is_largest = prim_binary(p, SCALAR_OR, is_largest, prim_unary(p, SCALAR_IS_NAN, x));
    Prim *index = prim_iota(p, &x->shape, axis);
    Prim *first = prim_reduce(p, SCALAR_MIN, keep_where(p, is_largest, index, (double)x->shape.dims[axis]), 1U << axis);
    give(op, prim_binary(p, SCALAR_EQUAL, index, first));
}

static const Operator operators[] = {
    {"BatchNormalization", 5, 5, 3, .lower = lower_batch_norm, .type = batch_norm_type,
     .traits = OP_TAKES_TINY_CONSTANTS | OP_ABSORBS_RELU, .first_parameter = 1},
    {"GroupNormalization", 3, 3, 1, .lower = lower_group_norm, .first_parameter = 1},
    {"Hardmax", 1, 1, 1, .lower = lower_hardmax},
    {"InstanceNormalization", 3, 3, 1, .lower = lower_instance_norm, .traits = OP_ABSORBS_RELU, .bf16_since = 22,
     .first_parameter = 1},
    {"LayerNormalization", 2, 3, 3, .lower = lower_layer_norm, .type = layer_norm_type,
     .traits = OP_TAKES_TINY_CONSTANTS, .first_parameter = 1},
    {"LogSoftmax", 1, 1, 1, .lower = lower_log_softmax, .traits = OP_BOUNDED},
    {"LpNormalization", 1, 1, 1, .lower = lower_lp_norm, .bf16_since = 22},
    {"LRN", 1, 1, 1, .lower = lower_lrn},
    {"MeanVarianceNormalization", 1, 1, 1, .lower = lower_mean_variance_norm, .traits = OP_ONLY_FP32},
    {"RMSNormalization", 2, 2, 1, .lower = lower_rms_norm, .type = type_of_second_input},
    {"Softmax", 1, 1, 1, .lower = lower_softmax, .traits = OP_BOUNDED},
};

const OperatorFamily normalization_family = {"Normalisations and softmax", operators, COUNT_OF(operators)};
