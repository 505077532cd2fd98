#include "onnx/qoperators.h"

#include <string.h>

#include "graph/rewrite.h"

/* A quantized operand is three inputs: its values, its scale and its zero point. The result's are two. */
typedef struct QuantizedForm {
    const char *name, *float_name;
    int first, operands; /* no count: as many as there are */
    int result, bias;    /* no bias: 0 */
} QuantizedForm;

static const QuantizedForm FORMS[] = {
    {"QGemm", "Gemm", 0, 2, 7, 6},
    {"QLinearAdd", "Add", 0, 2, 6},
    {"QLinearAveragePool", "AveragePool", 0, 1, 3},
    {"QLinearConcat", "Concat", 2, 0, 0},
    {"QLinearConv", "Conv", 0, 2, 6, 8},
    {"QLinearGlobalAveragePool", "GlobalAveragePool", 0, 1, 3},
    {"QLinearLeakyRelu", "LeakyRelu", 0, 1, 3},
    {"QLinearMatMul", "MatMul", 0, 2, 6},
    {"QLinearMul", "Mul", 0, 2, 6},
    {"QLinearSigmoid", "Sigmoid", 0, 1, 3},
    {"QLinearSoftmax", "Softmax", 0, 1, 3},
    {"QLinearWhere", "Where", 1, 2, 7},
};

static int operand_count(const QuantizedForm *form, const Node *node)
{
    return form->operands ? form->operands : (node->inputs.count - form->first) / 3;
}

/* Without a zero point, the result's type could not be known yet. */
static bool is_expandable(const QuantizedForm *form, const Node *node)
{
    bool fits = node_output(node, 0) && !node_int(node, "channels_last", 0) &&
                (node_input(node, form->result) ? node_input(node, form->result + 1) != NULL : form == FORMS);
    for (int i = 0; i < operand_count(form, node); i++)
        fits &= node_input(node, form->first + 3 * i) && node_input(node, form->first + 3 * i + 1);
    if (!form->bias || !node_input(node, form->bias))
        return fits;
    const Tensor *bias = node_constant(node, form->bias), *a = node_constant(node, 1), *b = node_constant(node, 4);
    return fits && bias && a && b && shape_count(&a->shape) == 1 &&
           (shape_count(&b->shape) == 1 ||
            (bias->shape.rank && shape_count(&b->shape) == bias->shape.dims[bias->shape.rank - 1]));
}

/* An integer bias is in units of both operands' scales. */
static Value *float_bias(Model *model, Graph *graph, const Node *node, int index)
{
    const Tensor *codes = node_constant(node, index), *scales = node_constant(node, 4);
    const double unit = tensor_get(node_constant(node, 1), 0) * node_float(node, "alpha", 1);
    Tensor bias = tensor_create(model->arena, KILN_F32, &codes->shape);
    for (int64_t i = 0; i < shape_count(&codes->shape); i++)
        tensor_set(&bias, i, tensor_get(codes, i) * unit * tensor_get(scales, i % shape_count(&scales->shape)));
    return graph_add_initializer(model, graph, node_input(node, index)->name, &bias);
}

static int scale_axis(const Node *node, int operand)
{
    if (node_is(node, "Gemm"))
        return operand && !node_int(node, "transB", 0);
    return node_is(node, "MatMul") ? operand - 2 : 0;
}

static Value *dequantized(Model *model, Graph *graph, Node *node, const Node *original, int first, int operand)
{
    Value *inputs[] = {node_input(original, first), node_input(original, first + 1), node_input(original, first + 2)};
    const char *name = arena_format(model->arena, "%s/DequantizeLinear", inputs[0]->name);
    Value *result = graph_add_operation(model, graph, node, "DequantizeLinear", name, inputs, 3);
    if (!inputs[1]->constant || shape_count(&inputs[1]->constant->shape) > 1)
        node_set_int(model, result->producer, "axis", scale_axis(node, operand));
    return result;
}

bool expand_qoperator(Model *model, Graph *graph, Node *node)
{
    const QuantizedForm *form = FORMS;
    while (form < FORMS + COUNT_OF(FORMS) && strcmp(form->name, node->op_type) != 0)
        form++;
    if (form == FORMS + COUNT_OF(FORMS) || !is_expandable(form, node))
        return false;
    const Node original = *node;
    node->op_type = form->float_name;
    node->domain = "";
    node->inputs = (Values){0};
    if (node_is(node, "Where"))
        node_add_input(model, node, original.inputs.items[0]);
    for (int i = 0; i < operand_count(form, &original); i++)
        node_add_input(model, node, dequantized(model, graph, node, &original, form->first + 3 * i, i));
    if (form->bias && node_input(&original, form->bias))
        node_add_input(model, node, float_bias(model, graph, &original, form->bias));
    node_remove_attribute(node, "channels_last");
    node_remove_attribute(node, "opset");
    if (node_is(node, "Softmax"))
        node_set_int(model, node, "axis", node_int(node, "axis", -1));
    if (!node_input(&original, form->result))
        return true;
    Value *output = node->outputs.items[0];
    const char *name = arena_format(model->arena, "%s/QuantizeLinear", output->name);
    Node *quantize = graph_add_node(model, graph, node->next, "QuantizeLinear", name);
    node_add_input(model, quantize,
                   value_detach(model, output, arena_format(model->arena, "%s/exact", output->name), KILN_F32));
    node_add_input(model, quantize, node_input(&original, form->result));
    node_add_input(model, quantize, node_input(&original, form->result + 1));
    node_add_output(model, quantize, output);
    return true;
}
