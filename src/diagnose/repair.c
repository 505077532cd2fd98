#include "diagnose/repair.h"

#include <math.h>

#include "data/random.h"
#include "diagnose/tensorrt.h"
#include "graph/rewrite.h"
#include "onnx/onnx.h"
#include "onnx/qoperators.h"
#include "ops/ops.h"

static bool is_all(const Tensor *tensor, double value)
{
    if (!tensor)
        return false;
    for (int64_t i = 0; i < shape_count(&tensor->shape); i++)
        if (tensor_get(tensor, i) != value)
            return false;
    return true;
}

static Status settle(Model *model, Error *err)
{
    model_remove_dead(model);
    TRY(ops_infer_types(model, err));
    return model_verify(model, err);
}

/* Its readers read `replacement`; so does its node, now a copy, in case a graph gives the value out. */
static void bypass(Model *model, const UseIndex *uses, Node *node, Value *replacement)
{
    value_replace_uses(uses, node->outputs.items[0], replacement);
    node->op_type = "Identity";
    node->attributes.count = node->inputs.count = 0;
    node_add_input(model, node, replacement);
}

/* ---- Dequantized constants ---- */

static bool is_constant_scaling(const Node *node)
{
    if (!node_has(node, OP_QUANTIZES | OP_DEQUANTIZES) || !node_output(node, 0))
        return false;
    return (node_constant(node, 0) || is_constant_scaling(node_input(node, 0)->producer)) && node_constant(node, 1) &&
           (!node_input(node, 2) || node_constant(node, 2));
}

/* Of the main graph, and of INT32 alone unless `all`. An engine evaluates them, so every form has its ONNX meaning. */
static Status fold_dequantized(Model *model, bool all, const EngineOptions *options, Error *err)
{
    Arena *scratch = arena_create(model->arena);
    Model *constants = model_clone(scratch, model);
    Values *outputs = &constants->graph->outputs;
    *outputs = constants->graph->inputs = (Values){0};
    for (const Node *node = constants->graph->first; node; node = node->next)
        if (node_has(node, OP_DEQUANTIZES) && is_constant_scaling(node) &&
            (all || node_input(node, 0)->type == KILN_I32))
            PUSH(scratch, *outputs, node->outputs.items[0]);
    model_remove_dead(constants);
    Tensor *values = NEW_ARRAY(scratch, Tensor, outputs->count);
    Engine *engine;
    Context *context;
    TRY(engine_create(scratch, constants, &(EngineOptions){options->backend, options->device}, &engine, err));
    TRY(context_create(scratch, engine, &context, err));
    TRY(outputs->count ? context_run(model->arena, context, NULL, values, err) : KILN_OK);
    const Table nodes = graph_nodes_by_name(scratch, model->graph);
    const UseIndex uses = model_find_uses(scratch, model);
    for (int i = 0; i < outputs->count; i++)
        bypass(model, &uses, table_get_name(&nodes, outputs->items[i]->producer->name),
               graph_add_initializer(model, model->graph, outputs->items[i]->name, &values[i]));
    arena_destroy(scratch);
    return settle(model, err);
}

/* ---- Exact rewrites ---- */

static Status expand(void *model, Graph *graph, Node *node, Error *err)
{
    (void)err;
    node->respelled = NULL;
    expand_qoperator(model, graph, node);
    return KILN_OK;
}

static Value *as_signed(Model *model, Graph *graph, const Value *value)
{
    const Tensor codes = tensor_create(model->arena, KILN_I8, &value->constant->shape);
    for (size_t i = 0; i < tensor_bytes(&codes); i++)
        ((uint8_t *)codes.data)[i] = ((const uint8_t *)value->constant->data)[i] ^ 128;
    return graph_add_initializer(model, graph, value->name, &codes);
}

/* UINT8 around 128 is INT8 around 0. A Q changes together with all its readers, or not at all. */
static bool make_signed(void *state, Model *model, Graph *graph, Node *node, const UseIndex *index)
{
    (void)state;
    const bool is_stored = node_has(node, OP_DEQUANTIZES) && node_constant(node, 0);
    if ((!is_stored && !node_has(node, OP_QUANTIZES)) || !node_output(node, 0) ||
        !is_all(node_constant(node, 2), 128) || node_input(node, 2)->type != KILN_U8)
        return false;
    const Uses uses = is_stored ? (Uses){0} : value_uses(index, node->outputs.items[0]);
    for (int i = 0; i < uses.count; i++)
        if (!node_has(uses.items[i].node, OP_DEQUANTIZES) || !is_all(node_constant(uses.items[i].node, 2), 128))
            return false;
    for (int i = 0; i < uses.count; i++)
        uses.items[i].node->inputs.items[2] = as_signed(model, uses.items[i].graph, node_input(uses.items[i].node, 2));
    for (int i = is_stored ? 0 : 2; i <= 2; i += 2)
        node->inputs.items[i] = as_signed(model, graph, node->inputs.items[i]);
    if (!is_stored)
        node_remove_attribute(node, "output_dtype");
    return true;
}

static Status spell_out_defaults(void *model, Graph *graph, Node *node, Error *err)
{
    (void)err;
    const Tensor *scale = node_has(node, OP_QUANTIZES | OP_DEQUANTIZES) ? node_constant(node, 1) : NULL;
    if (!scale || !node_output(node, 0))
        return KILN_OK;
    if (shape_count(&scale->shape) > 1)
        node_set_int(model, node, "axis", node_int(node, "axis", 1));
    const DType codes = (node_has(node, OP_QUANTIZES) ? node_output(node, 0) : node_input(node, 0))->type;
    if (!node_input(node, 2)) {
        const Tensor zeros = tensor_create(((Model *)model)->arena, codes, &scale->shape);
        node_set_input(model, node, 2, graph_add_initializer(model, graph, "zero_point", &zeros));
    }
    return KILN_OK;
}

Status repair_exactly(Model *model, const EngineOptions *options, Error *err)
{
    TRY(onnx_upgrade(model, PER_AXIS_OPSET, err));
    TRY(graph_visit(model->graph, expand, model, err));
    TRY(settle(model, err));
    TRY(fold_dequantized(model, false, options, err));
    TRY(graph_visit(model->graph, spell_out_defaults, model, err));
    model_rewrite(model, make_signed, NULL);
    return settle(model, err);
}

/* ---- Stripping ---- */

/* Of a node with two inputs, the one that is not `known`. */
static Value *other_input(const Node *node, const Value *known)
{
    return node->inputs.items[node->inputs.items[0] == known];
}

static Node *sole_reader(const UseIndex *index, const Node *node, const char *op_type)
{
    const Uses uses = node && node_output(node, 0) ? value_uses(index, node->outputs.items[0]) : (Uses){0};
    return uses.count == 1 && node_is(uses.items[0].node, op_type) ? uses.items[0].node : NULL;
}

/* ONNX Runtime writes Cast(integer product) * (x's scale * the weights' scale). */
static bool restore_dynamic(void *state, Model *model, Graph *graph, Node *node, const UseIndex *uses)
{
    (void)state;
    const Node *quantize = node_has(node, OP_SUMS_CODES) ? node_input(node, 0)->producer : NULL;
    const Node *cast = node_has(quantize, OP_FINDS_SCALE) ? sole_reader(uses, node, "Cast") : NULL;
    Node *scaling = sole_reader(uses, cast, "Mul");
    const Node *scales = scaling ? other_input(scaling, cast->outputs.items[0])->producer : NULL;
    if (!node_is(scales, "Mul") || !values_contain(&scales->inputs, node_output(quantize, 1)) ||
        !node_constant(node, 1))
        return false;
    Value *inputs[] = {node_input(node, 1), other_input(scales, node_output(quantize, 1)), node_input(node, 3)};
    if (!inputs[1]->constant)
        return false;
    Value *weight = graph_add_operation(model, graph, node, "DequantizeLinear", inputs[0]->name, inputs, 3);
    node->op_type = node_is(node, "ConvInteger") ? "Conv" : "MatMul";
    node->inputs.count = 0;
    node_add_input(model, node, node_input(quantize, 0));
    node_add_input(model, node, weight);
    node_set_int(model, weight->producer, "axis", weight_axis(node, 1, (int)inputs[0]->constant->shape.rank));
    bypass(model, uses, scaling, node->outputs.items[0]);
    return true;
}

/* A range that starts at zero, after something that can be negative, has absorbed a ReLU; if it ends at 6, a ReLU6. */
static Value *before_quantizing(Model *model, Graph *graph, Node *quantize)
{
    Value *x = node_input(quantize, 0);
    const Tensor *scale = node_constant(quantize, 1), *zero_point = node_constant(quantize, 2);
    if (!scale || !zero_point || dtype_is_float(zero_point->type) ||
        !is_all(zero_point, dtype_lowest(zero_point->type)) ||
        !node_has(x->producer, OP_LAYER | OP_ADDS | OP_ABSORBS_RELU))
        return x;
    const double top = tensor_get(scale, 0) * (dtype_highest(zero_point->type) - dtype_lowest(zero_point->type));
    const bool is_six = fabs(top - 6) < 1e-4;
    Value *inputs[] = {x, NULL, NULL};
    if (is_six) {
        for (int i = 1; i <= 2; i++) {
            Tensor bound = tensor_create(model->arena, x->type, &(Shape){0});
            tensor_set(&bound, 0, i == 2 ? 6 : 0);
            inputs[i] = graph_add_initializer(model, graph, "relu6", &bound);
        }
    }
    return graph_add_operation(model, graph, quantize, is_six ? "Clip" : "Relu",
                               arena_format(model->arena, "%s/relu", x->name), inputs, is_six ? 3 : 1);
}

typedef struct Stripping {
    Model *model;
    UseIndex uses;
    Table floats; /* by the id of the codes that they stand for */
} Stripping;

/* Nodes that only move codes about are repeated on the floats. Null if the codes come from anything else. */
static Value *floats_for(Stripping *stripping, Graph *graph, const Value *codes)
{
    Model *model = stripping->model;
    Node *node = codes->producer;
    Value *result = table_get(&stripping->floats, &codes->id, sizeof codes->id);
    if (result || !node || !graph_holds_node(graph, node))
        return result;
    if (node_has(node, OP_QUANTIZES)) {
        result = before_quantizing(model, graph, node);
    } else if (node_has(node, OP_REARRANGES | OP_KEEPS_CODES)) {
        Value *source = floats_for(stripping, graph, node_input(node, 0));
        if (!source)
            return NULL;
        Node *copy = graph_add_node(model, graph, node, node->op_type, node->name);
        copy->attributes = node->attributes;
        for (int i = 0; i < node->inputs.count; i++)
            node_add_input(model, copy, i ? node->inputs.items[i] : source);
        for (int i = 0; i < node->outputs.count; i++) {
            const Value *old = node->outputs.items[i];
            node_add_output(model, copy, old ? model_add_value(model, old->name, KILN_NO_TYPE) : NULL);
            if (old)
                table_set(model->arena, &stripping->floats, &old->id, sizeof old->id, copy->outputs.items[i]);
        }
        return table_get(&stripping->floats, &codes->id, sizeof codes->id);
    }
    table_set(model->arena, &stripping->floats, &codes->id, sizeof codes->id, result);
    return result;
}

static Status strip_activation(void *state, Graph *graph, Node *node, Error *err)
{
    (void)err;
    Stripping *stripping = state;
    Value *floats = node_has(node, OP_DEQUANTIZES) && node_output(node, 0)
                        ? floats_for(stripping, graph, node_input(node, 0))
                        : NULL;
    if (floats)
        bypass(stripping->model, &stripping->uses, node, floats);
    return KILN_OK;
}

Status strip_quantization(Model *model, const EngineOptions *options, Error *err)
{
    model_rewrite(model, restore_dynamic, NULL);
    TRY(settle(model, err));
    TRY(fold_dequantized(model, true, options, err));
    TRY(graph_visit(model->graph, strip_activation, &(Stripping){model, model_find_uses(model->arena, model)}, err));
    return settle(model, err);
}

/* ---- What the weights' rounding has cost ---- */

/* Rounding has a variance of a twelfth of a step, as does a step up or down for one code in twelve. */
bool disturb_stored_weights(Model *model)
{
    enum { ODDS = 24 };
    bool has_any = false;
    for (Node *node = model->graph->first; node; node = node->next) {
        const int index = node_has(node, OP_SUMS_CODES);
        const Tensor *stored = index || node_has(node, OP_DEQUANTIZES) ? node_constant(node, index) : NULL;
        if (!stored || (stored->type != KILN_I8 && stored->type != KILN_U8) || stored->shape.rank < 2)
            continue;
        Value *weight = node_input(node, index);
        Tensor codes = tensor_convert(model->arena, stored, stored->type);
        const uint8_t *dice = random_tensor(model->arena, KILN_U8, &codes.shape, weight->id, ODDS).data;
        for (int64_t i = 0, count = shape_count(&codes.shape); i < count; i++) {
            if (dice[i] > 1)
                continue;
            const double moved = tensor_get(&codes, i) + (dice[i] ? 1 : -1);
            tensor_set(&codes, i, fmin(fmax(moved, dtype_lowest(codes.type)), dtype_highest(codes.type)));
        }
        node_set_input(model, node, index, graph_add_initializer(model, model->graph, weight->name, &codes));
        has_any = true;
    }
    return has_any;
}
