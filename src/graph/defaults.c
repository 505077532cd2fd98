#include "graph/defaults.h"

#include <string.h>

#include "graph/rewrite.h"

static void keep_only(Values *values, bool (*stays)(const Value *value))
{
    int kept = 0;
    for (int i = 0; i < values->count; i++)
        if (stays(values->items[i]))
            values->items[kept++] = values->items[i];
    values->count = kept;
}

static bool has_default(const Value *value)
{
    return value->default_value;
}

static bool is_constant(const Value *value)
{
    return value->constant;
}

void model_freeze_input(Model *model, Value *input)
{
    input->declared = (DeclaredShape){.has_rank = true, .shape = input->default_value->shape};
    input->default_value = NULL;
    keep_only(&model->graph->optional_inputs, has_default);
    PUSH(model->arena, model->frozen_inputs, input->name);
}

void model_hide_defaults(Model *model)
{
    Graph *graph = model->graph;
    for (int i = 0; i < graph->optional_inputs.count; i++)
        graph->optional_inputs.items[i]->constant = NULL;
    keep_only(&graph->initializers, is_constant);
}

/* Whether a product or a lookup reads it as a matrix, perhaps through a node or two that only respell it. */
static bool is_matrix_of_weights(const UseIndex *index, const Value *value, int depth)
{
    const Uses uses = value_uses(index, value);
    for (const Use *use = uses.items; use < uses.items + uses.count; use++) {
        if (node_is_any(use->node, " Conv ConvInteger ConvTranspose Einsum Gemm MatMul MatMulInteger QLinearConv "
                                   "QLinearMatMul "))
            return true;
        if (node_is_any(use->node, " GRU LSTM RNN ") && use->index == 1)
            return true;
        const bool respells = use->index == 0 && node_is_any(use->node, " Cast DequantizeLinear Identity "
                                                                        "QuantizeLinear Reshape Transpose ");
        if (respells && depth && node_output(use->node, 0) &&
            is_matrix_of_weights(index, node_output(use->node, 0), depth - 1))
            return true;
    }
    return false;
}

/* One number that only meets plain arithmetic, such as a temperature or a threshold. */
static bool is_setting(const UseIndex *index, const Value *value)
{
    const Uses uses = value_uses(index, value);
    for (const Use *use = uses.items; use < uses.items + uses.count; use++)
        if (!node_is_any(use->node, " Add Div Equal Greater GreaterOrEqual If Less LessOrEqual Loop Mul "
                                    "NonMaxSuppression Sub TopK Where "))
            return false;
    return shape_count(&value->default_value->shape) == 1;
}

static bool lists_all_its_weights(const Graph *graph, const UseIndex *uses)
{
    bool has_weights = false;
    for (int i = 0; i < graph->initializers.count; i++) {
        const Value *value = graph->initializers.items[i];
        if (value->constant->shape.rank < 2 || !is_matrix_of_weights(uses, value, 3))
            continue;
        if (!value->default_value)
            return false;
        has_weights = true;
    }
    return has_weights;
}

void model_settle_defaults(Model *model)
{
    const Graph *graph = model->graph;
    if (!graph->optional_inputs.count)
        return;
    Arena *scratch = arena_create(model->arena);
    const UseIndex uses = model_find_uses(scratch, model);
    if (lists_all_its_weights(graph, &uses)) {
        for (int i = 0; i < graph->initializers.count; i++) {
            Value *value = graph->initializers.items[i];
            if (value->default_value && !is_setting(&uses, value))
                model_freeze_input(model, value);
        }
    }
    arena_destroy(scratch);
    model_hide_defaults(model);
}

Status refuse_frozen_input(const Model *model, const char *name, Error *err)
{
    for (int i = 0; i < model->frozen_inputs.count; i++)
        if (!strcmp(model->frozen_inputs.items[i], name))
            return fail(
                err, KILN_BAD_DATA,
                "\"%s\" is built into %s as a weight, so a value cannot replace it; leave it out, or remove its "
                "initializer from the original model",
                name, model->path);
    return KILN_OK;
}
