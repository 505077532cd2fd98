#include "precision/floats.h"

#include <math.h>

#include "graph/rewrite.h"
#include "onnx/onnx.h"
#include "ops/ops.h"

/* What a value of the original model is. */
typedef struct Nature {
    DType type;
    bool is_activation; /* it comes from a float input or a product, rather than from shapes, indices and constants */
    bool is_statistic;  /* a normalisation's sum of squares, or a function of that alone */
} Nature;

typedef struct Conversion {
    Model *model;
    DType type;
    const Table *pinned;
    UseIndex uses;
    Nature *natures; /* by Value.id */
} Conversion;

static bool is_convertible(DType type)
{
    return type == KILN_F32 || type == KILN_F16 || type == KILN_BF16;
}

bool is_product(const Node *node)
{
    return node_is_any(node, " Attention Conv ConvTranspose Einsum Gemm MatMul ");
}

/* ---- What stays wide ---- */

static bool is_square(const Node *node)
{
    return node_is(node, "Pow") || (node_is(node, "Mul") && node->inputs.items[0] == node->inputs.items[1]);
}

static bool sums_squares(const Node *node)
{
    return node_is_any(node, " ReduceL2 ReduceSumSquare ") ||
           (node_is_any(node, " ReduceMean ReduceSum ") && is_square(node->inputs.items[0]->producer));
}

/* Also notes the nature of the node's outputs. A normalisation is wide from its squares to its division. */
static bool stays_wide(const Conversion *conversion, const Node *node)
{
    int activations = 0, statistics = 0;
    for (int i = 0; i < node->inputs.count; i++) {
        const Nature *input = node->inputs.items[i] ? &conversion->natures[node->inputs.items[i]->id] : NULL;
        activations += input && input->is_activation;
        statistics += input && input->is_statistic;
    }
    bool is_wide = statistics || sums_squares(node);
    for (int i = 0; i < node->outputs.count; i++) {
        if (!node->outputs.items[i])
            continue;
        Nature *output = &conversion->natures[node->outputs.items[i]->id];
        output->is_activation = is_convertible(output->type) && (activations || is_product(node) ||
                                                                 node_is_any(node, " DequantizeLinear If Loop Scan "));
        output->is_statistic = sums_squares(node) || (statistics && statistics == activations && !is_product(node));
        const Uses uses = value_uses(&conversion->uses, node->outputs.items[i]);
        for (int j = 0; is_square(node) && j < uses.count; j++)
            is_wide |= sums_squares(uses.items[j].node);
    }
    return is_wide || (!activations && !is_product(node)) || node_is_any(node, " CumProd CumSum DFT Det STFT ");
}

static bool keeps_its_types(const Node *node)
{
    return node_is_any(node, " BitCast Celu DequantizeLinear DynamicQuantizeLinear If Loop NonMaxSuppression "
                             "QLinearConv QLinearMatMul QuantizeLinear Range Scan ");
}

/* Coordinates and settings, whose types are their own. */
static bool is_side_input(const Node *node, int index)
{
    return index > 0 && node_is_any(node, " Dropout GridSample Resize Upsample ");
}

/* ---- Rewriting ---- */

static const char *typed_name(Model *model, const Value *value, DType type)
{
    return arena_format(model->arena, "%s/%s", value->name, dtype_name(type));
}

static Value *converted_constant(Model *model, Graph *graph, const Value *value, DType type)
{
    const Tensor *from = value->constant;
    Tensor tensor = tensor_convert(model->arena, from, type);
    /* A mask of the lowest float must stay finite. No weight is that large, so large tensors are not searched. */
    for (int64_t i = 0, count = shape_count(&from->shape); count <= 1 << 16 && i < count; i++) {
        const double was = tensor_get(from, i), highest = dtype_highest(type);
        if (isfinite(was) && fabs(was) > highest)
            tensor_set(&tensor, i, copysign(highest, was));
    }
    tensor_drop_pages(from);
    return graph_add_initializer(model, graph, typed_name(model, value, type), &tensor);
}

/* `copies` holds the conversions that this graph has made so far. */
static Value *as_type(const Conversion *conversion, Graph *graph, Table *copies, Node *before, Value *value, DType type)
{
    Model *model = conversion->model;
    if (value->type == type)
        return value;
    const int key[] = {value->id, (int)type};
    Value *copy = table_get(copies, key, sizeof key);
    if (copy)
        return copy;
    if (value->constant) {
        copy = converted_constant(model, graph, value, type);
    } else {
        copy = graph_add_operation(model, graph, before, "Cast", typed_name(model, value, type), &value, 1);
        node_set_int(model, copy->producer, "to", copy->type = type);
    }
    table_set(model->arena, copies, key, sizeof key, copy);
    return copy;
}

/* An output keeps its name and type, so the node gets another and a Cast. */
static void restore_output(const Conversion *conversion, Graph *graph, Table *copies, Value *output)
{
    Model *model = conversion->model;
    const DType computed = output->type, declared = conversion->natures[output->id].type;
    Node *cast = graph_add_node(model, graph, output->producer->next, "Cast", typed_name(model, output, declared));
    Value *inner = value_detach(model, output, typed_name(model, output, computed), computed);
    node_add_input(model, cast, inner);
    node_add_output(model, cast, output);
    node_set_int(model, cast, "to", output->type = declared);
    table_set(model->arena, copies, (int[]){output->id, (int)computed}, 2 * sizeof(int), inner);
}

static void convert_graph(const Conversion *conversion, Graph *graph);

static void convert_node(const Conversion *conversion, Graph *graph, Table *copies, Node *node)
{
    const bool is_pinned = conversion->pinned && table_get_name(conversion->pinned, node->name);
    const bool is_wide = (stays_wide(conversion, node) && conversion->type != KILN_F32) || is_pinned;
    for (int i = 0; i < node->inputs.count && !node_is_any(node, " Cast Shape Size "); i++) {
        Value *input = node->inputs.items[i];
        if (!input || !is_convertible(input->type))
            continue;
        const bool keeps = is_wide || keeps_its_types(node) || is_side_input(node, i);
        node->inputs.items[i] = as_type(conversion, graph, copies, node, input,
                                        keeps ? conversion->natures[input->id].type : conversion->type);
    }
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph)
            convert_graph(conversion, node->attributes.items[i].graph);
    for (int i = 0; !keeps_its_types(node) && i < node->outputs.count; i++) {
        Value *output = node->outputs.items[i];
        if (output && (output->type = ops_output_type(node, i)) != conversion->natures[output->id].type &&
            values_contain(&graph->outputs, output))
            restore_output(conversion, graph, copies, output);
    }
}

static void convert_graph(const Conversion *conversion, Graph *graph)
{
    Table copies = {0};
    for (int i = 0; i < graph->inputs.count; i++)
        conversion->natures[graph->inputs.items[i]->id].is_activation = is_convertible(graph->inputs.items[i]->type);
    for (Node *node = graph->first, *next; node; node = next) {
        next = node->next;
        convert_node(conversion, graph, &copies, node);
    }
    for (Value **output = graph->outputs.items; output < graph->outputs.items + graph->outputs.count; output++)
        *output = as_type(conversion, graph, &copies, NULL, *output, conversion->natures[(*output)->id].type);
}

static void note_types(Nature *natures, const Values *values)
{
    for (int i = 0; i < values->count; i++)
        if (values->items[i])
            natures[values->items[i]->id].type = values->items[i]->type;
}

static Status note_node_types(void *natures, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    note_types(natures, &node->inputs);
    note_types(natures, &node->outputs);
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph)
            note_types(natures, &node->attributes.items[i].graph->outputs);
    return KILN_OK;
}

static Status find_bf16_opset(void *opset, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    if (node_is_any(node, " Acos Acosh Asin Asinh Atan Atanh AveragePool Conv ConvTranspose Cos Cosh DeformConv Elu "
                          "GRU GlobalAveragePool GlobalLpPool "
                          "GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization IsInf LSTM "
                          "LpNormalization LpPool MaxPool MaxRoiPool MaxUnpool "
                          "Mish RNN RoiAlign Round Selu Sin Sinh Softplus Softsign Tan ThresholdedRelu "))
        *(int *)opset = 22;
    return KILN_OK;
}

Status convert_floats(Model *model, DType type, const Table *pinned, Error *err)
{
    int opset = type == KILN_BF16 ? 16 : 13;
    if (type == KILN_BF16)
        TRY(graph_visit(model->graph, find_bf16_opset, &opset, err));
    TRY(onnx_upgrade(model, opset, err));
    TRY(ops_infer_types(model, err));
    const Conversion conversion = {model, type, pinned, model_find_uses(model->arena, model),
                                   NEW_ARRAY(model->arena, Nature, model->value_count)};
    note_types(conversion.natures, &model->graph->outputs);
    TRY(graph_visit(model->graph, note_node_types, conversion.natures, err));
    convert_graph(&conversion, model->graph);
    model_remove_dead(model);
    return model_verify(model, err);
}
