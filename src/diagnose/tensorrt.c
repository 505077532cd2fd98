#include "diagnose/tensorrt.h"

#include "graph/rewrite.h"
#include "ops/traits.h"

/* A QuantizeLinear or DequantizeLinear node. Tensors are null where they are left out or computed. */
typedef struct Scaler {
    const Node *node;
    const UseIndex *uses;
    DType codes;
    const Tensor *scale, *zero_point;
    const Tensor *weight; /* what it reads, directly or through a Q */
} Scaler;

int weight_axis(const Node *layer, int index, int rank)
{
    if (index != 1 || !node_has(layer, OP_LAYER))
        return -1;
    return node_is(layer, "MatMul") ? rank - 1 : !node_is(layer, "Conv") && !node_int(layer, "transB", 0);
}

static const Tensor *constant_behind(const Value *value, const char *through)
{
    while (value && node_is_any(value->producer, through))
        value = node_input(value->producer, 0);
    return value ? value->constant : NULL;
}

static bool has_axis(const Scaler *s)
{
    return s->scale && shape_count(&s->scale->shape) > 1;
}

static int64_t block_size(const Scaler *s)
{
    return node_int(s->node, "block_size", 0);
}

static int64_t axis_of(const Scaler *s)
{
    const int64_t axis = node_int(s->node, "axis", 1);
    return axis < 0 ? axis + s->weight->shape.rank : axis;
}

/* ---- The rules. Each says whether it is broken. ---- */

static bool has_zero_point(const Scaler *s)
{
    if (!s->zero_point || dtype_is_float(s->codes))
        return false;
    bool has = false;
    for (int64_t i = 0; i < shape_count(&s->zero_point->shape); i++)
        has |= tensor_get(s->zero_point, i) != 0;
    return has;
}

static bool is_unsigned(const Scaler *s)
{
    return s->codes == KILN_U8;
}

static bool is_int32(const Scaler *s)
{
    return s->codes == KILN_I32;
}

static bool has_other_type(const Scaler *s)
{
    return !is_unsigned(s) && !is_int32(s) && s->codes != KILN_I8 && s->codes != KILN_E4M3 &&
           !(s->codes == KILN_I4 && s->weight);
}

static bool has_bad_scale(const Scaler *s)
{
    if (!s->scale)
        return false;
    bool is_bad = !shape_count(&s->scale->shape);
    for (int64_t i = 0; i < shape_count(&s->scale->shape); i++)
        is_bad |= !(tensor_get(s->scale, i) > 0);
    return is_bad;
}

static bool is_computed(const Scaler *s)
{
    return !s->scale || (node_input(s->node, 2) && !s->zero_point);
}

static bool lacks_zero_point(const Scaler *s)
{
    return !node_input(s->node, 2) && (s->codes == KILN_I8 || s->codes == KILN_U8);
}

static bool lacks_axis(const Scaler *s)
{
    return has_axis(s) && !node_attribute(s->node, "axis", ATTRIBUTE_INT);
}

static bool has_activation_axis(const Scaler *s)
{
    return has_axis(s) && !s->weight;
}

static bool has_wrong_axis(const Scaler *s)
{
    if (!has_axis(s) || !s->weight || block_size(s))
        return false;
    const Uses uses = value_uses(s->uses, node_output(s->node, 0));
    bool is_wrong = false;
    for (int i = 0; i < uses.count; i++) {
        const int wanted = weight_axis(uses.items[i].node, uses.items[i].index, (int)s->weight->shape.rank);
        is_wrong |= wanted >= 0 && wanted != axis_of(s);
    }
    return is_wrong;
}

static bool has_bad_blocks(const Scaler *s)
{
    if (block_size(s) <= 0 || !s->weight)
        return false;
    const Shape *shape = &s->weight->shape;
    const int64_t axis = axis_of(s);
    return s->codes == KILN_I8 || axis < max_i64(0, shape->rank - 2) || axis >= shape->rank ||
           shape->dims[axis] % block_size(s) != 0;
}

static bool has_other_scale_type(const Scaler *s)
{
    return node_has(s->node, OP_QUANTIZES) && node_input(s->node, 0)->type != node_input(s->node, 1)->type;
}

static bool has_output_dtype(const Scaler *s)
{
    return node_has(s->node, OP_DEQUANTIZES) && node_input(s->node, 2) && node_int(s->node, "output_dtype", 0);
}

typedef struct TensorRtRule {
    bool (*is_broken)(const Scaler *s);
    const char *name, *problem, *fix, *message;
} TensorRtRule;

static const char EXACTLY[] = "kiln repair mends this, with no data", AFRESH[] = "quantize afresh: kiln repair --data";

static const TensorRtRule RULES[] = {
    {has_zero_point, "symmetric", "a zero point is not zero", AFRESH,
     "Non-zero zero point is not supported (in 8.6 and 10.1: TensorRT only supports symmetric quantization)"},
    {is_unsigned, "no-uint8", "the codes are UINT8", "kiln repair, with --data unless the zero points are 128",
     "Found unsupported input type of UINT8"},
    {is_int32, "float-bias", "it dequantizes INT32, as for a bias", EXACTLY,
     "input has type Int32 but must have type (in version 8: only activation types allowed as input to this layer)"},
    {has_other_type, "quantized-types", "the codes are not INT8, E4M3, or INT4 weights", AFRESH},
    {has_bad_scale, "positive-scales", "a scale is not above zero", AFRESH, "Scale coefficients must all be positive"},
    {is_computed, "constant-scales", "its scale or zero point is computed", AFRESH},
    {lacks_zero_point, "explicit-zero-point", "it has no zero point, which TensorRT and ONNX read differently",
     EXACTLY},
    {lacks_axis, "explicit-axis", "it has no axis, which TensorRT and ONNX read differently", EXACTLY},
    {has_activation_axis, "one-activation-scale", "an activation has several scales", AFRESH},
    {has_wrong_axis, "output-channel-axis", "a weight's scales are not for its output channels", AFRESH},
    {has_bad_blocks, "blocks", "blocks must be of INT4 or FP8, and divide one of the last two axes", AFRESH},
    {has_other_scale_type, "scale-type", "the scale's type is not the input's", AFRESH},
    {has_output_dtype, "no-output-dtype", "a DequantizeLinear has output_dtype", AFRESH},
};

static const TensorRtRule QOPERATOR = {
    NULL, "no-qoperator",
    "TensorRT takes none of ONNX Runtime's own operators, and quantization only as standard Q and DQ nodes", EXACTLY};
static const TensorRtRule DYNAMIC = {NULL, "no-dynamic", "TensorRT has no dynamic quantization or integer products",
                                     AFRESH};

/* ---- Applying them ---- */

typedef struct Inspection {
    UseIndex uses;
    json_t *refusals;
} Inspection;

static void refuse(const Inspection *inspection, const Node *node, const TensorRtRule *rule)
{
    json_array_append_new(inspection->refusals,
                          json_pack("{so so ss ss ss? ss}", "node", json_name(node->name), "operator",
                                    json_name(node->respelled ? node->respelled : node->op_type), "rule", rule->name,
                                    "problem", rule->problem, "message", rule->message, "fix", rule->fix));
}

static Status inspect_node(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    const Inspection *inspection = state;
    if (node->respelled || node_has(node, OP_REQUANTIZES))
        refuse(inspection, node, &QOPERATOR);
    if (node_has(node, OP_SUMS_CODES | OP_FINDS_SCALE))
        refuse(inspection, node, &DYNAMIC);
    if (!node_has(node, OP_QUANTIZES | OP_DEQUANTIZES) || !node_output(node, 0))
        return KILN_OK;
    const Scaler scaler = {node,
                           &inspection->uses,
                           (node_has(node, OP_QUANTIZES) ? node_output(node, 0) : node_input(node, 0))->type,
                           constant_behind(node_input(node, 1), " Cast Identity "),
                           constant_behind(node_input(node, 2), " Cast Identity "),
                           constant_behind(node_input(node, 0), " Cast Identity QuantizeLinear ")};
    for (const TensorRtRule *rule = RULES; rule < RULES + COUNT_OF(RULES); rule++)
        if (rule->is_broken(&scaler))
            refuse(inspection, node, rule);
    return KILN_OK;
}

json_t *tensorrt_refusals(Arena *arena, const Model *model)
{
    Inspection inspection = {model_find_uses(arena, model), json_owned(arena, json_array())};
    graph_visit(model->graph, inspect_node, &inspection, &(Error){0});
    return inspection.refusals;
}
