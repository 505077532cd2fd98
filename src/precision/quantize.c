#include "precision/quantize.h"

#include <math.h>

#include "graph/rewrite.h"
#include "ops/op.h"

/* Rounded up to the operand's type, so that nothing is clipped. A tensor of zeros can have any scale. */
static Tensor scales_for(Arena *arena, const Site *site, DType type)
{
    Tensor scales = tensor_create(arena, type, site->has_axis ? &site->largest.shape : &(Shape){0});
    for (int64_t i = 0; i < shape_count(&scales.shape); i++) {
        const float largest = ((const float *)site->largest.data)[i];
        const float exact = largest > 0 ? fmaxf(largest / (float)dtype_highest(KILN_E4M3), 1e-30F) : 1;
        tensor_set(&scales, i, exact);
        if (tensor_get(&scales, i) < exact)
            ((uint16_t *)scales.data)[i]++;
    }
    return scales;
}

static Tensor codes_of(Arena *arena, const Site *site, const Tensor *weight, const Tensor *scales)
{
    Arena *scratch = arena_create(arena);
    Program *p = program_create(scratch);
    Prim *divisor =
        along_axis(p, widen(p, prim_constant(p, scales)), site->has_axis ? site->axis : 0, weight->shape.rank);
    Prim *scaled = prim_binary(p, SCALAR_DIV, widen(p, prim_weight(p, weight, 0)), divisor);
    const Tensor codes =
        tensor_convert(arena, prim_value(p, prim_cast_by(p, SCALAR_CAST_SATURATE, scaled, KILN_E4M3)), KILN_E4M3);
    arena_destroy(scratch);
    return codes;
}

typedef struct Insertion {
    Model *model;
    bool stores_codes;
    Table dequantized; /* by value and axis */
} Insertion;

static Value *add_scaling(Model *model, const Site *site, Node *before, const char *op_type, const char *stem,
                          Value *const *inputs)
{
    Value *result = graph_add_operation(model, model->graph, before, op_type,
                                        arena_format(model->arena, "%s/%s", stem, op_type), inputs, 3);
    if (site->has_axis)
        node_set_int(model, result->producer, "axis", site->axis);
    return result;
}

static Value *round_trip(const Insertion *insertion, const Site *site, Node *before, Value *x)
{
    Model *model = insertion->model;
    Arena *arena = model->arena;
    const Tensor scales = scales_for(arena, site, x->type), zeros = tensor_create(arena, KILN_E4M3, &scales.shape);
    Value *inputs[] = {
        x, graph_add_initializer(model, model->graph, arena_format(arena, "%s/scale", x->name), &scales),
        graph_add_initializer(model, model->graph, arena_format(arena, "%s/zero_point", x->name), &zeros)};
    if (x->constant && insertion->stores_codes && site->channel_axis >= 0) {
        const Tensor codes = codes_of(arena, site, x->constant, &scales);
        inputs[0] = graph_add_initializer(model, model->graph, arena_format(arena, "%s/fp8", x->name), &codes);
    } else {
        inputs[0] = add_scaling(model, site, before, "QuantizeLinear", x->name, inputs);
    }
    Value *result = add_scaling(model, site, before, "DequantizeLinear", x->name, inputs);
    result->type = x->type;
    return result;
}

static void quantize_input(Insertion *insertion, const Site *site, Node *node)
{
    Value **input = &node->inputs.items[site->input];
    const int key[] = {(*input)->id, site->has_axis, site->has_axis ? site->axis : 0};
    Value *shared = table_get(&insertion->dequantized, key, sizeof key);
    *input = shared ? shared : round_trip(insertion, site, node, *input);
    table_set(insertion->model->arena, &insertion->dequantized, key, sizeof key, *input);
}

/* The value keeps its name and its readers, and is now the DQ's. */
static void quantize_output(const Insertion *insertion, const Site *site, Node *node)
{
    Model *model = insertion->model;
    Value *output = node->outputs.items[0];
    Value *exact = value_detach(model, output, arena_format(model->arena, "%s/exact", output->name), output->type);
    output->producer = round_trip(insertion, site, node->next, exact)->producer;
    output->producer->outputs.items[0] = output;
}

void insert_quantizers(Model *model, const Sites *sites, const Table *pinned, bool stores_codes)
{
    Insertion insertion = {model, stores_codes};
    Table by_node = {0};
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        Sites *own = table_get_name(&by_node, site->node->name);
        if (!own)
            table_set_name(model->arena, &by_node, site->node->name, own = NEW(model->arena, Sites));
        if (site->is_enabled && !table_get_name(pinned, site->layer))
            PUSH(model->arena, *own, *site);
    }
    /* In the graph's order, so that a shared pair comes before all of its readers. */
    for (Node *node = model->graph->first; node; node = node->next) {
        const Sites *own = table_get_name(&by_node, node->name);
        for (int i = 0; own && i < own->count; i++) {
            if (own->items[i].input < 0)
                quantize_output(&insertion, &own->items[i], node);
            else
                quantize_input(&insertion, &own->items[i], node);
        }
    }
    model_remove_dead(model);
}
