/* TensorRT's operators for NVFP4 and MXFP8, as ModelOpt exports them. FP4 codes are held in E4M3, which has them all.
 */
#include <math.h>

#include "onnx/onnx.h"
#include "ops/expand/expansion.h"

enum { EXPONENT_BIAS = 127, EXPONENT_CODES = 256 };

/* In FP32, with the last axis split into blocks and their elements. */
static Value *split_into_blocks(Expansion *e, Value *x)
{
    const int64_t axis = node_int(e->node, "axis", -1), size = count_attribute(e, "block_size");
    if (axis != -1 && (known_rank(x) < 1 || axis != known_rank(x) - 1))
        raise_error(KILN_UNSUPPORTED, "its blocks must lie along the last axis");
    Value *outer = with_int(e, EMIT(e, "Shape", x), "end", -1);
    Value *count = emit_with_number(e, "Div", emit_extent(e, x, -1), (double)size);
    return emit_reshape(e, emit_cast(e, x, KILN_F32), CONCAT(e, 0, outer, count, INTS(e, size)));
}

static Value *largest_in_blocks(Expansion *e, Value *blocks)
{
    return EMIT(e, "ReduceMax", EMIT(e, "Abs", blocks), INTS(e, -1));
}

static Value *clipped(Expansion *e, Value *x, double lowest, double highest)
{
    return EMIT(e, "Clip", x, emit_number(e, x->type, lowest), emit_number(e, x->type, highest));
}

static void give_codes_and_scales(Expansion *e, Value *codes, Value *scales, DType scale_type)
{
    give(e, 0, emit_cast(e, emit_reshape(e, codes, EMIT(e, "Shape", operand(e, 0))), KILN_E4M3));
    give(e, 1, emit_cast(e, EMIT(e, "Squeeze", scales, INTS(e, -1)), scale_type));
}

/* ---- NVFP4 ---- */

/* Its magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. */
static Value *nearest_fp4(Expansion *e, Value *x)
{
    Value *magnitude = EMIT(e, "Abs", x), *step = emit_number(e, KILN_F32, 2);
    step = EMIT(e, "Where", emit_with_number(e, "Less", magnitude, 4), emit_number(e, KILN_F32, 1), step);
    step = EMIT(e, "Where", emit_with_number(e, "Less", magnitude, 2), emit_number(e, KILN_F32, 0.5), step);
    return clipped(e, EMIT(e, "Mul", EMIT(e, "Round", EMIT(e, "Div", x, step)), step), -6, 6);
}

/* The blocks' scales are themselves quantized, to E4M3, with the scale that is given. */
static void expand_fp4_quantize(Expansion *e)
{
    if (node_int(e->node, "scale_type", KILN_E4M3) != KILN_E4M3)
        raise_error(KILN_UNSUPPORTED, "its scale_type must be E4M3");
    Value *blocks = split_into_blocks(e, operand(e, 0)), *overall = emit_cast(e, operand(e, 1), KILN_F32);
    Value *exact = EMIT(e, "Div", emit_with_number(e, "Div", largest_in_blocks(e, blocks), 6), overall);
    Value *scales = emit_cast(e, emit_cast(e, exact, KILN_E4M3), KILN_F32), *steps = EMIT(e, "Mul", scales, overall);
    steps = EMIT(e, "Where", emit_with_number(e, "Greater", steps, 0), steps, emit_number(e, KILN_F32, 1));
    give_codes_and_scales(e, nearest_fp4(e, EMIT(e, "Div", blocks, steps)), scales, KILN_E4M3);
}

/* ---- MXFP8 ---- */

/* What E8M0 codes stand for, exactly. */
static Value *powers_of_two(Expansion *e, Value *codes)
{
    Tensor table = tensor_create(e->model->arena, KILN_F32, &SHAPE(EXPONENT_CODES));
    for (int code = 0; code < EXPONENT_CODES; code++)
        tensor_set(&table, code, code == EXPONENT_CODES - 1 ? NAN : ldexp(1, code - EXPONENT_BIAS));
    return EMIT(e, "Gather", emit_tensor(e, &table), emit_cast(e, codes, KILN_I32));
}

/* A block's scale is the least power of two that clips nothing. The logarithm only finds the nearest. */
static void expand_mxfp8_quantize(Expansion *e)
{
    if (node_int(e->node, "output_dtype", KILN_E4M3) != KILN_E4M3)
        raise_error(KILN_UNSUPPORTED, "its output_dtype must be E4M3");
    Value *blocks = split_into_blocks(e, operand(e, 0));
    Value *exact = emit_with_number(e, "Div", largest_in_blocks(e, blocks), dtype_highest(KILN_E4M3));
    Value *nearest = EMIT(e, "Round", emit_scaled(e, EMIT(e, "Log", exact), M_LOG2E));
    Value *codes = clipped(e, emit_with_number(e, "Add", nearest, EXPONENT_BIAS), 1, EXPONENT_CODES - 3);
    codes = EMIT(e, "Add", codes, emit_cast(e, EMIT(e, "Less", powers_of_two(e, codes), exact), KILN_F32));
    give_codes_and_scales(e, EMIT(e, "Div", blocks, powers_of_two(e, codes)), codes, KILN_U8);
}

static void expand_mxfp8_dequantize(Expansion *e)
{
    if (operand(e, 0)->type != KILN_E4M3 || operand(e, 1)->type != KILN_U8)
        raise_error(KILN_UNSUPPORTED, "its codes must be E4M3, and its scales exponents in UINT8");
    Value *values = EMIT(e, "DequantizeLinear", operand(e, 0), powers_of_two(e, operand(e, 1)));
    with_int(e, values, "axis", node_int(e->node, "axis", -1));
    with_int(e, values, "block_size", count_attribute(e, "block_size"));
    give(e, 0, emit_cast(e, values, (DType)node_int(e->node, "output_dtype", KILN_F32)));
}

static const Vendor operators[] = {
    {"TRT_FP4DynamicQuantize", 2, 2, " axis block_size scale_type ", expand_fp4_quantize, FOUR_BIT_OPSET,
     "Along the last axis.", true},
    {"TRT_MXFP8DequantizeLinear", 2, 2, " axis block_size output_dtype ", expand_mxfp8_dequantize, FOUR_BIT_OPSET,
     .is_any_domain = true},
    {"TRT_MXFP8DynamicQuantize", 1, 1, " axis block_size output_dtype ", expand_mxfp8_quantize, FOUR_BIT_OPSET,
     "Along the last axis.", true},
};

const VendorFamily vendor_block_floats = {"TensorRT's NVFP4 and MXFP8", operators, COUNT_OF(operators)};
