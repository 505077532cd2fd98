#include "onnx/vendor.h"

#include <string.h>

#include "graph/rewrite.h"
#include "onnx/nbits.h"
#include "onnx/onnx.h"
#include "onnx/qoperators.h"

typedef struct Adoption {
    Model *model;
    int opset;
} Adoption;

/* TensorRT's pair takes no zero point, and declares the FP8 tensor between them as bytes or as floats. */
static Status adopt_fp8(void *state, Graph *graph, Node *node, Error *err)
{
    Adoption *adoption = state;
    const bool quantizes = !strcmp(node->op_type, "TRT_FP8QuantizeLinear");
    if (!quantizes && strcmp(node->op_type, "TRT_FP8DequantizeLinear") != 0)
        return KILN_OK;
    Value *x = node_input(node, 0), *scale = node_input(node, 1), *y = node_output(node, 0);
    if (!x || !scale || !y || !scale->constant)
        return fail(err, KILN_BAD_MODEL, "it needs an input, a constant scale and an output");
    Model *model = adoption->model;
    node->op_type = quantizes ? "QuantizeLinear" : "DequantizeLinear";
    node->domain = "";
    node->inputs.count = 2;
    const Tensor zero = tensor_create(model->arena, KILN_E4M3, &scale->constant->shape);
    node_add_input(model, node, graph_add_initializer(model, graph, "fp8_zero_point", &zero));
    if (quantizes)
        y->type = KILN_E4M3;
    if (!quantizes && x->constant && dtype_size(x->type) == 1) {
        Tensor codes = *x->constant;
        codes.type = KILN_E4M3;
        node->inputs.items[0] = graph_add_initializer(model, graph, x->name, &codes);
    }
    adoption->opset = (int)max_i64(adoption->opset, FP8_OPSET);
    return KILN_OK;
}

/* ONNX Runtime's own Q and DQ are the standard ones, from before those took 4 and 16 bits. */
static Status adopt_microsoft(void *state, Graph *graph, Node *node, Error *err)
{
    (void)err;
    Adoption *adoption = state;
    const char *op_type = node->op_type;
    const bool scales = !strcmp(op_type, "QuantizeLinear") || !strcmp(op_type, "DequantizeLinear");
    if (strcmp(node->domain, "com.microsoft") != 0)
        return KILN_OK;
    const bool has_four_bits = scales || expand_nbits(adoption->model, graph, node);
    if (!has_four_bits && !expand_qoperator(adoption->model, graph, node))
        return KILN_OK;
    node->domain = "";
    node->respelled = arena_format(adoption->model->arena, "com.microsoft.%s", op_type);
    adoption->opset = (int)max_i64(adoption->opset, has_four_bits ? FOUR_BIT_OPSET : PER_AXIS_OPSET);
    return KILN_OK;
}

Status adopt_vendor_operators(Model *model, Error *err)
{
    Adoption adoption = {model};
    TRY(graph_visit(model->graph, adopt_fp8, &adoption, err));
    TRY(graph_visit(model->graph, adopt_microsoft, &adoption, err));
    return onnx_upgrade(model, adoption.opset, err);
}
