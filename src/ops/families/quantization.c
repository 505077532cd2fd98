/* Quantizing and dequantizing, and the products that work on quantized integers. */
#include "ops/window.h"

/* ---- Scales and zero points ---- */

static Prim *repeat_blocks(Op *op, Prim *values, const char *name, const Shape *shape, int axis)
{
    Program *p = op->p;
    const int64_t extent = shape->dims[axis], block = min_i64(op_count(op, "block_size", 0), max_i64(extent, 1));
    const int64_t blocks = ceil_div(extent, block);
    expect_shape(values, name, shape_with(*shape, axis, blocks));
    const Shape repeated = checked_shape(shape_insert(values->shape, axis + 1, block));
    values = prim_broadcast(p, unsqueeze(p, values, axis + 1), &repeated);
    return prim_slice(p, reshape_to(p, values, shape_with(*shape, axis, blocks * block)), axis, 0, extent, 1);
}

/* A scale or a zero point in `type`, shaped to broadcast to the first input. Null stays null. */
static Prim *spread(Op *op, Prim *values, const char *name, DType type)
{
    Program *p = op->p;
    if (!values)
        return NULL;
    const Shape *shape = &op->in[0]->shape;
    values = prim_cast(p, values, type);
    if (shape_count(&values->shape) == 1)
        return reshape_to(p, values, (Shape){0});
    const int axis = shape->rank == 1 ? 0 : normal_axis(node_int(op->node, "axis", 1), shape->rank);
    if (node_int(op->node, "block_size", 0) != 0)
        return repeat_blocks(op, values, name, shape, axis);
    return along_axis(p, expect_shape(values, name, SHAPE(shape->dims[axis])), axis, shape->rank);
}

static Prim *unless_zero(Program *p, Prim *zero_point)
{
    return is_known_zero(p, zero_point) ? NULL : zero_point;
}

/* From a float that has been divided by its scale. The zero point may be null. */
static Prim *round_to(Program *p, Prim *scaled, Prim *zero_point, DType type, bool saturates)
{
    if (!dtype_is_float(type))
        scaled = prim_unary(p, SCALAR_ROUND, scaled);
    if (zero_point)
        scaled = add(p, scaled, prim_cast(p, zero_point, scaled->type));
    return prim_cast_by(p, saturates || !dtype_is_float(type) ? SCALAR_CAST_SATURATE : SCALAR_CAST, scaled, type);
}

/* ---- QuantizeLinear and its kin ---- */

static DType quantized_type(const Node *node, int output)
{
    (void)output;
    const DType declared = (DType)node_int(node, "output_dtype", KILN_NO_TYPE);
    if (node_input(node, 2))
        return input_type(node, 2);
    return declared != KILN_NO_TYPE ? declared : KILN_U8;
}

static void lower_quantize(Op *op)
{
    Program *p = op->p;
    const DType type = quantized_type(op->node, 0);
    const int64_t declared = node_int(op->node, "output_dtype", 0), asked = node_int(op->node, "precision", 0);
    if (declared != 0 && declared != type)
        raise_error(KILN_BAD_MODEL, "output_dtype is %s, but the zero point is %s", dtype_name((int)declared),
                    dtype_name(type));
    if (asked != 0 && asked != KILN_F32 && asked != KILN_F16 && asked != KILN_BF16 && asked != KILN_F64)
        raise_error(KILN_BAD_MODEL, "precision is %s, but must be a float type", dtype_name((int)asked));
    const DType precision = asked != 0 ? (DType)asked : KILN_F32;
    Prim *x = prim_cast(p, op->in[0], precision);
    Prim *scaled = widen(p, divide(p, x, spread(op, op->in[1], "y_scale", precision)));
    Prim *zero_point = spread(op, unless_zero(p, op_input(op, 2)), "y_zero_point", scaled->type);
    op_output(op, 0, round_to(p, scaled, zero_point, type, node_int(op->node, "saturate", 1)));
}

static DType dequantized_type(const Node *node, int output)
{
    (void)output;
    const DType declared = (DType)node_int(node, "output_dtype", KILN_NO_TYPE);
    return declared != KILN_NO_TYPE ? declared : input_type(node, 1);
}

static void lower_dequantize(Op *op)
{
    Program *p = op->p;
    const DType type = dequantized_type(op->node, 0);
    /* A byte, or the difference of two, is exact in every float type that can be asked for. */
    const bool is_exact = dtype_size(op->in[0]->type) == 1 && expect_float(op->in[1], "x_scale")->type == type;
    const DType precision = is_exact ? type : KILN_F32;
    Prim *x = prim_cast(p, op->in[0], precision);
    Prim *zero_point = spread(op, unless_zero(p, op_input(op, 2)), "x_zero_point", precision);
    if (zero_point)
        x = subtract(p, x, zero_point);
    op_output(op, 0, prim_cast(p, multiply(p, x, spread(op, op->in[1], "x_scale", precision)), type));
}

static DType dynamic_quantize_type(const Node *node, int output)
{
    (void)node;
    return output == 1 ? KILN_F32 : KILN_U8;
}

/* The least or greatest of zero and the elements, of rank 0. */
static Prim *extreme(Program *p, ScalarOp op, Prim *x)
{
    Prim *found = reshape_to(p, prim_reduce(p, op, x, axes_between(0, x->shape.rank)), (Shape){0});
    return prim_with_number(p, op, found, 0);
}

static void lower_dynamic_quantize(Op *op)
{
    Program *p = op->p;
    Prim *x = prim_cast(p, expect_float(op->in[0], "x"), KILN_F32);
    Prim *lowest = extreme(p, SCALAR_MIN, x), *highest = extreme(p, SCALAR_MAX, x);
    Prim *step = prim_with_number(p, SCALAR_DIV, subtract(p, highest, lowest), UINT8_MAX);
    Prim *scale = keep_where(p, prim_binary(p, SCALAR_LESS, lowest, highest), step, 1);
    Prim *zero_point = round_to(p, subtract_from(p, 0, divide(p, lowest, scale)), NULL, KILN_U8, true);
    op_output(op, 0, round_to(p, divide(p, x, scale), zero_point, KILN_U8, true));
    op_output(op, 1, scale);
    op_output(op, 2, zero_point);
}

/* ---- Products of integers ----
 * They run on INT8, and the zero points are taken out afterwards:
 * sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a). */

typedef struct Signed {
    Prim *values;     /* INT8 */
    Prim *zero_point; /* INT32, or null for zero */
} Signed;

static Signed to_signed(Program *p, Prim *x, Prim *zero_point)
{
    if ((x->type != KILN_I8 && x->type != KILN_U8) || (zero_point && zero_point->type != x->type))
        raise_error(KILN_BAD_MODEL, "an operand is %s and its zero point %s, but both must be int8 or both uint8",
                    dtype_name(x->type), dtype_name(zero_point ? zero_point->type : x->type));
    zero_point = zero_point ? prim_cast(p, zero_point, KILN_I32) : prim_integer(p, KILN_I32, 0);
    if (x->type == KILN_U8) {
        x = prim_cast(p, with_integer(p, SCALAR_XOR, x, 128), KILN_I8);
        zero_point = shift_by(p, zero_point, -128);
    }
    return (Signed){x, unless_zero(p, zero_point)};
}

/* sum(b - zb). */
static Prim *centered_sum(Program *p, Signed b, uint32_t axes)
{
    Prim *values = prim_cast(p, b.values, KILN_I32);
    return sum_over(p, b.zero_point ? subtract(p, values, prim_broadcast(p, b.zero_point, &values->shape)) : values,
                    axes);
}

/* One value may come as a vector; so may one for each index of an axis. Null stays null. */
static Prim *for_axis(Program *p, Prim *values, int axis, int64_t rank)
{
    if (values && shape_count(&values->shape) == 1)
        return reshape_to(p, values, (Shape){0});
    return values && values->shape.rank == 1 ? along_axis(p, values, axis, rank) : values;
}

static Prim *for_rows(Program *p, Prim *values)
{
    return for_axis(p, values, 0, 2);
}

static Prim *take_out(Program *p, Prim *sums, Prim *zero_point, Prim *other_sums)
{
    return subtract(p, sums, prim_broadcast(p, multiply(p, zero_point, other_sums), &sums->shape));
}

static Prim *integer_matmul(Program *p, Prim *left, Prim *left_zero, Prim *right, Prim *right_zero)
{
    const int left_rank = (int)left->shape.rank, right_rank = (int)right->shape.rank;
    if (right_rank == 1)
        return squeeze(p, integer_matmul(p, left, left_zero, unsqueeze(p, right, 1), right_zero), left_rank - 1);
    if (left_rank == 1 && right_rank > 1)
        return squeeze(p, integer_matmul(p, unsqueeze(p, left, 0), left_zero, right, right_zero), right_rank - 2);
    const Signed a = to_signed(p, left, for_rows(p, left_zero)), b = to_signed(p, right, right_zero);
    Prim *y = matrix_product(p, a.values, b.values, KILN_I32);
    if (a.zero_point)
        y = take_out(p, y, a.zero_point, centered_sum(p, b, 1U << (right_rank - 2)));
    if (b.zero_point)
        y = take_out(p, y, b.zero_point, sum_over(p, prim_cast(p, a.values, KILN_I32), 1U << (left_rank - 1)));
    return y;
}

static Prim *one_value(Program *p, Prim *x, const char *name)
{
    if (x && shape_count(&x->shape) != 1)
        raise_error(KILN_BAD_MODEL, "%s has shape %s, but must be one value", name, shape_text(&x->shape).chars);
    return x ? reshape_to(p, x, (Shape){0}) : NULL;
}

/* The result is channels-last. */
static Prim *integer_conv(Op *op, Prim *image, Prim *image_zero, Prim *filters, Prim *filters_zero)
{
    Program *p = op->p;
    Convolution steps = convolution_window(op, image, filters).steps;
    const int64_t rank = image->shape.rank;
    Signed x = to_signed(p, channels_last(p, image), one_value(p, image_zero, "x_zero_point"));
    const Signed w = to_signed(p, channels_last(p, filters), for_axis(p, filters_zero, 0, rank));
    if (x.zero_point) {
        Prim *fill = prim_cast(p, x.zero_point, KILN_I8);
        for (int i = 0; i < rank - 2; i++) {
            x.values = pad_axis(p, x.values, i + 1, steps.pads_before[i], steps.pads_after[i], fill);
            steps.pads_before[i] = steps.pads_after[i] = 0;
        }
    }
    Prim *y = prim_conv(p, x.values, w.values, &steps, KILN_I32);
    if (x.zero_point)
        y = take_out(p, y, x.zero_point,
                     reshape_to(p, centered_sum(p, w, axes_between(1, rank)), SHAPE(filters->shape.dims[0])));
    if (w.zero_point) {
        Prim *window_sums = window_totals(p, x.values, &w.values->shape, &steps);
        y = take_out(p, y, reshape_to(p, w.zero_point, SHAPE(shape_count(&w.zero_point->shape))), window_sums);
    }
    return y;
}

static DType type_is_int32(const Node *node, int output)
{
    (void)node, (void)output;
    return KILN_I32;
}

static void lower_matmul_integer(Op *op)
{
    op_output(op, 0, integer_matmul(op->p, op->in[0], op_input(op, 2), op->in[1], op_input(op, 3)));
}

static void lower_conv_integer(Op *op)
{
    op_output(op, 0, channels_first(op->p, integer_conv(op, op->in[0], op_input(op, 2), op->in[1], op_input(op, 3))));
}

enum { A, A_SCALE, A_ZERO, B, B_SCALE, B_ZERO, Y_SCALE, Y_ZERO, BIAS }; /* the inputs of the QLinear operators */

static DType requantized_type(const Node *node, int output)
{
    (void)output;
    return input_type(node, Y_ZERO);
}

static Prim *requantize(Op *op, Prim *sums, Prim *a_scale)
{
    Program *p = op->p;
    Prim *b_scale = widen(p, for_axis(p, op->in[B_SCALE], 0, 1));
    Prim *factor = multiply(p, widen(p, a_scale), b_scale);
    factor = divide(p, factor, widen(p, one_value(p, op->in[Y_SCALE], "y_scale")));
    Prim *scaled = multiply(p, prim_cast(p, sums, KILN_F32), prim_broadcast(p, factor, &sums->shape));
    Prim *zero_point = unless_zero(p, one_value(p, op->in[Y_ZERO], "y_zero_point"));
    return round_to(p, scaled, zero_point, op->in[Y_ZERO]->type, true);
}

static Prim *centered_float(Program *p, Prim *x, Prim *zero_point)
{
    x = prim_cast(p, x, KILN_F32);
    return subtract(p, x, prim_broadcast(p, prim_cast(p, zero_point, KILN_F32), &x->shape));
}

static void lower_qlinear_matmul(Op *op)
{
    Program *p = op->p;
    Prim *sums;
    if (dtype_is_float(op->in[A]->type) || dtype_is_float(op->in[B]->type)) {
        Prim *a = centered_float(p, op->in[A], for_rows(p, op->in[A_ZERO]));
        sums = matrix_product(p, a, centered_float(p, op->in[B], op->in[B_ZERO]), KILN_F32);
    } else {
        sums = integer_matmul(p, op->in[A], op->in[A_ZERO], op->in[B], op->in[B_ZERO]);
    }
    op_output(op, 0, requantize(op, sums, for_rows(p, op->in[A_SCALE])));
}

static void lower_qlinear_conv(Op *op)
{
    Program *p = op->p;
    Prim *sums = integer_conv(op, op->in[A], op->in[A_ZERO], op->in[B], op->in[B_ZERO]);
    Prim *bias = expect_shape(op_input(op, BIAS), "the bias", SHAPE(op->in[B]->shape.dims[0]));
    if (bias)
        sums = add(p, sums, bias);
    op_output(op, 0, channels_first(p, requantize(op, sums, one_value(p, op->in[A_SCALE], "x_scale"))));
}

static const Operator operators[] = {
    {"ConvInteger", 2, 4, 1, .lower = lower_conv_integer, .type = type_is_int32, .traits = OP_SUMS_CODES},
    {"DequantizeLinear", 2, 3, 1, .lower = lower_dequantize, .type = dequantized_type,
     .traits = OP_TAKES_TINY_CONSTANTS | OP_FIXED_TYPES | OP_DEQUANTIZES},
    {"DynamicQuantizeLinear", 1, 1, 3, .lower = lower_dynamic_quantize, .type = dynamic_quantize_type,
     .traits = OP_FIXED_TYPES | OP_FINDS_SCALE},
    {"MatMulInteger", 2, 4, 1, .lower = lower_matmul_integer, .type = type_is_int32, .traits = OP_SUMS_CODES},
    {"QLinearConv", 8, 9, 1, .lower = lower_qlinear_conv, .type = requantized_type,
     .traits = OP_FIXED_TYPES | OP_REQUANTIZES},
    {"QLinearMatMul", 8, 8, 1, .lower = lower_qlinear_matmul, .type = requantized_type,
     .traits = OP_FIXED_TYPES | OP_REQUANTIZES},
    {"QuantizeLinear", 2, 3, 1, .lower = lower_quantize, .type = quantized_type,
     .traits = OP_TAKES_TINY_CONSTANTS | OP_FIXED_TYPES | OP_QUANTIZES,
     .note = "Divides in FP32 unless `precision` names another type."},
};

const OperatorFamily quantization_family = {"Quantization", operators, COUNT_OF(operators)};
