/* ONNX Runtime's activations, and its products with something fused before or after them. */
#include <string.h>

#include "onnx/onnx.h"
#include "ops/expand/expansion.h"

enum { GELU_OPSET = 20, GRID_SAMPLE_OPSET = 20 };

/* ---- Activations ---- */

static Value *fast_gelu(Expansion *e, Value *x)
{
    return with_string(e, EMIT(e, "Gelu", x), "approximate", "tanh");
}

static Value *swish(Expansion *e, Value *x, double alpha)
{
    return EMIT(e, "Mul", x, EMIT(e, "Sigmoid", emit_scaled(e, x, alpha)));
}

static void expand_gelu(Expansion *e)
{
    give(e, 0, EMIT(e, "Gelu", emit_add(e, operand(e, 0), operand(e, 1))));
}

static void expand_fast_gelu(Expansion *e)
{
    give(e, 0, fast_gelu(e, emit_add(e, operand(e, 0), operand(e, 1))));
}

static void expand_quick_gelu(Expansion *e)
{
    give(e, 0, swish(e, operand(e, 0), node_float(e->node, "alpha", 1.702F)));
}

static void expand_bias_split_gelu(Expansion *e)
{
    Value *halves[2];
    emit_split(e, emit_add(e, operand(e, 0), operand(e, 1)), -1, 2, halves);
    give(e, 0, EMIT(e, "Mul", halves[0], EMIT(e, "Gelu", halves[1])));
}

static void expand_scaled_silu(Expansion *e)
{
    Value *x = operand(e, 0), *scale = operand(e, 1);
    if (scale)
        give(e, 0, swish(e, EMIT(e, "Mul", x, emit_cast(e, scale, x->type)), 1));
    else
        give(e, 0, swish(e, emit_scaled(e, x, node_float(e->node, "alpha", 1)), 1));
}

static void expand_swiglu(Expansion *e)
{
    Value *halves[] = {operand(e, 0), operand(e, 1)};
    if (!halves[1])
        emit_split(e, halves[0], -1, 2, halves);
    Value *gate = halves[0], *up = halves[1];
    const double limit = node_float(e->node, "limit", 0), beta = node_float(e->node, "activation_beta", 0);
    if (limit > 0) {
        gate = emit_with_number(e, "Min", gate, limit);
        up = emit_with_number(e, "Max", emit_with_number(e, "Min", up, limit), -limit);
    }
    if (beta != 0)
        up = emit_with_number(e, "Add", up, beta);
    give(e, 0, EMIT(e, "Mul", swish(e, gate, node_float(e->node, "activation_alpha", 1)), up));
}

static void expand_bias_add(Expansion *e)
{
    give(e, 0, emit_add(e, emit_add(e, operand(e, 0), operand(e, 1)), operand(e, 2)));
}

static void expand_gated_add(Expansion *e)
{
    give(e, 0, emit_add(e, operand(e, 0), EMIT(e, "Mul", operand(e, 1), operand(e, 2))));
}

/* The bias has fewer rows than x. Each serves a run of neighbours, or else all of them repeat in turn. */
static void expand_bias_softmax(Expansion *e)
{
    Value *x = operand(e, 0);
    Value *rows = with_int(e, EMIT(e, "Flatten", x), "axis", node_int(e->node, "axis", 1));
    Value *width = emit_extent(e, rows, 1), *rest = INTS(e, -1), *one = INTS(e, 1);
    Value *count = EMIT(e, "Div", EMIT(e, "Size", operand(e, 1)), width);
    const bool is_inner = node_int(e->node, "is_inner_broadcast", 0);
    rows = EMIT(e, "Reshape", rows, CONCAT(e, 0, is_inner ? count : rest, is_inner ? rest : count, width));
    Value *bias =
        EMIT(e, "Reshape", operand(e, 1), CONCAT(e, 0, is_inner ? count : one, is_inner ? one : count, width));
    give(e, 0, emit_reshape(e, EMIT(e, "Softmax", emit_add(e, rows, bias)), EMIT(e, "Shape", x)));
}

/* ---- Products ---- */

/* Its parameters are a list, or else attributes of their own. */
static const float *activation_parameter(const Expansion *e, int index, const char *name)
{
    const Attribute *list = node_attribute(e->node, "activation_params", ATTRIBUTE_FLOATS);
    if (list && index < list->count)
        return &list->floats[index];
    const Attribute *single = node_attribute(e->node, name, ATTRIBUTE_FLOAT);
    return single ? single->floats : NULL;
}

static Value *activated(Expansion *e, Value *x)
{
    const char *name = node_string(e->node, "activation", "");
    const float *alpha = activation_parameter(e, 0, "activation_alpha");
    const float *beta = activation_parameter(e, 1, "activation_beta");
    const float *gamma = activation_parameter(e, 2, "activation_gamma");
    if (!*name)
        return x;
    if (!strcmp(name, "Clip") && alpha && beta)
        return EMIT(e, "Clip", x, emit_number(e, x->type, *alpha), emit_number(e, x->type, *beta));
    Value *y = EMIT(e, name, x);
    if (!node_is_any(y->producer, " Elu HardSigmoid HardSwish LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh "
                                  "ThresholdedRelu "))
        raise_error(KILN_UNSUPPORTED, "its activation %s is not supported", name);
    if (alpha && node_is_any(y->producer, " Elu HardSigmoid LeakyRelu Selu ThresholdedRelu "))
        with_float(e, y, "alpha", *alpha);
    if (beta && node_is(y->producer, "HardSigmoid"))
        with_float(e, y, "beta", *beta);
    if (gamma && node_is(y->producer, "Selu"))
        with_float(e, y, "gamma", *gamma);
    return y;
}

#define CONV_ATTRIBUTES " auto_pad dilations group kernel_shape pads strides "
#define GEMM_ATTRIBUTES " alpha beta transA transB "
#define MATMUL_ATTRIBUTES " alpha transA transB transBatchA transBatchB "

static void expand_fused_conv(Expansion *e)
{
    Value *y = with_attributes(e, EMIT(e, "Conv", operand(e, 0), operand(e, 1), operand(e, 2)), CONV_ATTRIBUTES);
    give(e, 0, activated(e, emit_add(e, y, operand(e, 3))));
}

/* Its weights too have their channels last. */
static void expand_nhwc_conv(Expansion *e)
{
    Value *x = TRANSPOSE(e, operand(e, 0), 0, 3, 1, 2), *w = TRANSPOSE(e, operand(e, 1), 0, 3, 1, 2);
    give(e, 0, TRANSPOSE(e, with_attributes(e, EMIT(e, "Conv", x, w, operand(e, 2)), CONV_ATTRIBUTES), 0, 2, 3, 1));
}

static void expand_fused_gemm(Expansion *e)
{
    Value *y = EMIT(e, "Gemm", operand(e, 0), operand(e, 1), operand(e, 2));
    give(e, 0, activated(e, with_attributes(e, y, GEMM_ATTRIBUTES)));
}

/* With `moves_batch` the first axis holds the rows. Then the rows and the columns may swap. */
static Value *matmul_operand(Expansion *e, Value *x, bool moves_batch, bool swaps)
{
    const int rank = known_rank(x);
    if ((!moves_batch && !swaps) || rank == 0 || rank == 1)
        return x;
    if (rank < 0) {
        const char *equation =
            arena_format(e->model->arena, "%s->...%s", moves_batch ? "i...j" : "...ij", swaps ? "ji" : "ij");
        return with_string(e, EMIT(e, "Einsum", x), "equation", equation);
    }
    int64_t order[MAX_RANK];
    for (int axis = 0; axis < rank - 2; axis++)
        order[axis] = axis + moves_batch;
    order[rank - 2 + swaps] = moves_batch ? 0 : rank - 2;
    order[rank - 1 - swaps] = rank - 1;
    return emit_transpose(e, x, order, rank);
}

static void expand_fused_matmul(Expansion *e)
{
    const Node *node = e->node;
    Value *a = matmul_operand(e, operand(e, 0), node_int(node, "transBatchA", 0), node_int(node, "transA", 0));
    Value *b = matmul_operand(e, operand(e, 1), node_int(node, "transBatchB", 0), node_int(node, "transB", 0));
    give(e, 0, activated(e, emit_scaled(e, EMIT(e, "MatMul", a, b), node_float(node, "alpha", 1))));
}

static void expand_gemm_fast_gelu(Expansion *e)
{
    give(e, 0, fast_gelu(e, emit_add(e, EMIT(e, "MatMul", operand(e, 0), operand(e, 1)), operand(e, 2))));
}

static void expand_matmul_integer_to_float(Expansion *e)
{
    Value *sums = EMIT(e, "MatMulInteger", operand(e, 0), operand(e, 1), operand(e, 4), operand(e, 5));
    Value *scale = EMIT(e, "Mul", emit_cast(e, operand(e, 2), KILN_F32), emit_cast(e, operand(e, 3), KILN_F32));
    Value *y = emit_cast(e, EMIT(e, "Mul", emit_cast(e, sums, KILN_F32), scale), operand(e, 2)->type);
    give(e, 0, emit_add(e, y, operand(e, 6)));
}

static void expand_dynamic_quantize_matmul(Expansion *e)
{
    Value *codes = EMIT(e, "DynamicQuantizeLinear", operand(e, 0));
    Value *scale = further_output(e, codes), *zero_point = further_output(e, codes);
    Value *sums = emit_cast(e, EMIT(e, "MatMulInteger", codes, operand(e, 1), zero_point, operand(e, 3)), KILN_F32);
    give(e, 0, emit_add(e, EMIT(e, "Mul", sums, EMIT(e, "Mul", scale, operand(e, 2))), operand(e, 4)));
}

/* ---- Embeddings in blocks of a few bits ---- */

/* Some rows of a table of codes, as floats. Each byte of a UINT8 table holds several, the first in its low bits. */
static Value *code_rows(Expansion *e, Value *table, Value *rows, int64_t bits, DType type)
{
    if (table->type != KILN_U8)
        return emit_cast(e, EMIT(e, "Gather", emit_cast(e, table, KILN_I8), rows), type);
    Tensor shifts = tensor_create(e->model->arena, KILN_U8, &SHAPE(8 / bits));
    for (int i = 0; i < 8 / bits; i++)
        tensor_set(&shifts, i, (double)(i * bits));
    Value *bytes = EMIT(e, "Unsqueeze", EMIT(e, "Gather", table, rows), INTS(e, -1));
    Value *codes = with_string(e, EMIT(e, "BitShift", bytes, emit_tensor(e, &shifts)), "direction", "RIGHT");
    codes = emit_with_number(e, "BitwiseAnd", codes, (1 << bits) - 1);
    Value *width = emit_scaled(e, emit_extent(e, table, 1), (double)shifts.shape.dims[0]);
    return emit_cast(e, emit_reshape(e, codes, CONCAT(e, 0, EMIT(e, "Shape", rows), width)), type);
}

static void expand_gather_block_quantized(Expansion *e)
{
    enum { TABLE, ROWS, SCALES, ZERO_POINTS };
    Value *table = operand(e, TABLE), *rows = operand(e, ROWS);
    const int64_t bits = node_int(e->node, "bits", 4), block = node_int(e->node, "block_size", 128);
    const int64_t gathered = node_int(e->node, "gather_axis", 0), quantized = node_int(e->node, "quantize_axis", 1);
    if (known_rank(table) != 2 || (gathered != 0 && gathered != -2) || (quantized != 1 && quantized != -1) ||
        dtype_is_float(table->type) || block < 1 || (bits != 2 && bits != 4 && bits != 8))
        raise_error(KILN_UNSUPPORTED,
                    "it must gather rows from a matrix of integers of 2, 4 or 8 bits, in blocks along the rows");
    const DType type = operand(e, SCALES)->type;
    Value *codes = code_rows(e, table, rows, bits, type);
    Value *blocks = emit_with_number(e, "Div", emit_range(e, emit_extent(e, codes, -1)), (double)block);
    if (operand(e, ZERO_POINTS)) {
        Value *zero_points = code_rows(e, operand(e, ZERO_POINTS), rows, bits, type);
        codes = EMIT(e, "Sub", codes, with_int(e, EMIT(e, "Gather", zero_points, blocks), "axis", -1));
    } else if (table->type == KILN_U8) {
        codes = emit_with_number(e, "Sub", codes, 1 << (bits - 1));
    }
    Value *scales = EMIT(e, "Gather", operand(e, SCALES), rows);
    give(e, 0, EMIT(e, "Mul", codes, with_int(e, EMIT(e, "Gather", scales, blocks), "axis", -1)));
}

/* ---- Standard operators under other names ---- */

static void expand_copy(Expansion *e)
{
    give(e, 0, operand(e, 0));
}

static void expand_as_standard(Expansion *e)
{
    give(e, 0,
         with_attributes(e, emit_node(e, e->node->op_type, e->node->inputs.items, e->node->inputs.count), " upper "));
}

static void expand_grid_sample(Expansion *e)
{
    const char *mode = node_string(e->node, "mode", "bilinear");
    Value *y = with_attributes(e, EMIT(e, "GridSample", operand(e, 0), operand(e, 1)), " align_corners padding_mode ");
    give(e, 0, with_string(e, y, "mode", strncmp(mode, "bi", 2) != 0 ? mode : mode + 2));
}

static const Vendor operators[] = {
    {"BiasAdd", 3, 3, "", expand_bias_add},
    {"BiasGelu", 2, 2, "", expand_gelu, GELU_OPSET},
    {"BiasSoftmax", 2, 2, " axis is_inner_broadcast ", expand_bias_softmax},
    {"BiasSplitGelu", 2, 2, "", expand_bias_split_gelu, GELU_OPSET},
    {"DynamicQuantizeMatMul", 3, 5, "", expand_dynamic_quantize_matmul},
    {"FastGelu", 1, 2, "", expand_fast_gelu, GELU_OPSET},
    {"FusedConv", 2, 4, CONV_ATTRIBUTES "activation activation_params ", expand_fused_conv},
    {"FusedGemm", 2, 3, GEMM_ATTRIBUTES "activation activation_alpha activation_beta activation_gamma ",
     expand_fused_gemm},
    {"FusedMatMul", 2, 2, MATMUL_ATTRIBUTES, expand_fused_matmul},
    {"FusedMatMulActivation", 2, 2, MATMUL_ATTRIBUTES "activation activation_alpha activation_beta activation_gamma ",
     expand_fused_matmul},
    {"GatedAdd", 3, 3, "", expand_gated_add, .note = "Without gate_weight."},
    {"GatherBlockQuantized", 3, 4, " bits block_size gather_axis quantize_axis ", expand_gather_block_quantized,
     FOUR_BIT_OPSET, "Rows of a matrix of integers."},
    {"Gelu", 1, 1, "", expand_gelu, GELU_OPSET},
    {"GemmFastGelu", 2, 3, "", expand_gemm_fast_gelu, GELU_OPSET},
    {"GridSample", 2, 2, " align_corners mode padding_mode ", expand_grid_sample, GRID_SAMPLE_OPSET},
    {"MatMulIntegerToFloat", 4, 7, "", expand_matmul_integer_to_float},
    {"MemcpyFromHost", 1, 1, "", expand_copy, .is_any_domain = true},
    {"MemcpyToHost", 1, 1, "", expand_copy, .is_any_domain = true},
    {"NhwcConv", 2, 3, CONV_ATTRIBUTES, expand_nhwc_conv},
    {"QuickGelu", 1, 1, " alpha ", expand_quick_gelu},
    {"ScaledSiLU", 1, 2, " alpha ", expand_scaled_silu},
    {"SwiGLU", 1, 2, " activation_alpha activation_beta limit round_activation ", expand_swiglu},
    {"TransposeMatMul", 2, 2, MATMUL_ATTRIBUTES, expand_fused_matmul},
    {"Trilu", 1, 2, " upper ", expand_as_standard},
};

const VendorFamily vendor_layers = {"ONNX Runtime's layers", operators, COUNT_OF(operators)};
