#include "measure/kinds.h"

#include <string.h>

enum { MOST_STEPS_BACK = 4 };

#define COPIES " Cast DequantizeLinear Identity QuantizeLinear "
#define RESHAPINGS " Flatten Reshape Squeeze Unsqueeze "

/* The first node, going backwards, that is none of `op_types`. Null if the value comes from no node. */
static const Node *producer_behind(const Value *value, const char *op_types)
{
    const Node *node = value->producer;
    while (node_is_any(node, op_types))
        node = node_input(node, 0)->producer;
    return node;
}

/* A linear layer with its bias, scale or mask, or a convolution that is pooled into one score for each class. */
static bool is_linear_head(const Value *value, int steps)
{
    const Node *node = value ? producer_behind(value, COPIES RESHAPINGS "Gather Slice ") : NULL;
    if (!node || !steps)
        return false;
    if (node_is_any(node, " Gemm MatMul QGemm QLinearMatMul "))
        return true;
    if (node_is(node, "GlobalAveragePool"))
        return node_is(producer_behind(node_input(node, 0), COPIES), "Conv");
    if (node_is(node, "Conv"))
        return node_is(producer_behind(node_input(node, 0), COPIES "Clip HardSwish Relu "), "GlobalAveragePool");
    if (!node_is_any(node, " Add Div Mul QLinearAdd Sub Where "))
        return false;
    for (int i = 0; i < node->inputs.count; i++)
        if (is_linear_head(node_input(node, i), steps - 1))
            return true;
    return false;
}

static bool is_normalised(const Value *value)
{
    const Node *node = producer_behind(value, COPIES RESHAPINGS "Gather Slice ");
    if (node_is(node, "Div"))
        return node_is_any(producer_behind(node_input(node, 1), COPIES "Add Clip Expand Max "), " Pow ReduceL2 Sqrt ");
    return node_is_any(node, " LayerNormalization LpNormalization RMSNormalization ");
}

/* Such as an image in bytes: a rounded float, of which a neighbouring integer is nearly right. */
static bool is_quantity(const Value *value)
{
    const Node *node = producer_behind(value, RESHAPINGS "Clip Concat Identity Slice Transpose ");
    if (node_is(node, "Cast"))
        return dtype_is_float(node_input(node, 0)->type) || is_quantity(node_input(node, 0));
    return node && (node->op_type[0] == 'Q' || strstr(node->op_type, "Integer") || strstr(node->op_type, "Quantize"));
}

Meaning find_meaning(const Value *value, int opset, bool is_ranked)
{
    enum { LAST_AXIS_BY_DEFAULT = 13 };
    if (!dtype_is_float(value->type))
        return (Meaning){is_quantity(value) ? KIND_VALUES : KIND_LABELS, -1};
    const Node *node = producer_behind(value, COPIES);
    if (node_is_any(node, " LogSoftmax Softmax "))
        return (Meaning){node_is(node, "Softmax") ? KIND_PROBABILITIES : KIND_LOGITS,
                         (int)node_int(node, "axis", opset < LAST_AXIS_BY_DEFAULT ? 1 : -1)};
    const bool is_linear = is_linear_head(value, MOST_STEPS_BACK);
    if (is_linear && (is_ranked || strcasestr(value->name, "logit")))
        return (Meaning){KIND_LOGITS, -1};
    if (is_normalised(value) || strcasestr(value->name, "embed") || strcasestr(value->name, "hidden_state"))
        return (Meaning){KIND_EMBEDDING, -1};
    return (Meaning){is_linear ? KIND_LINEAR : KIND_VALUES, -1};
}

static bool is_probability(const Value *value, int steps)
{
    const Node *node = producer_behind(value, COPIES RESHAPINGS "AveragePool Gather GatherElements GatherND MaxPool "
                                                                "ReduceMax Resize Slice Split TopK Transpose ");
    if (!steps || !node_is_any(node, " Concat Mul "))
        return node_is_any(node, " HardSigmoid QLinearSigmoid Sigmoid Softmax ");
    for (int i = 0; i < node->inputs.count; i++)
        if (!is_probability(node_input(node, i), steps - 1))
            return false;
    return true;
}

bool holds_probabilities(const Value *value)
{
    return dtype_is_float(value->type) && is_probability(value, MOST_STEPS_BACK);
}

bool is_picked(const Value *value)
{
    return node_is_any(producer_behind(value, COPIES RESHAPINGS "Slice Transpose "), " GatherElements GatherND TopK ");
}
