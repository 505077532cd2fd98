#include "precision/quantize/quantize.h"

#include <math.h>
#include <string.h>

#include "graph/rewrite.h"
#include "precision/quantize/scaling.h"
#include "precision/quantize/tied_scales.h"
#include "precision/quantize/weights.h"

typedef struct Insertion {
    Model *model;
    const Quantization *how;
    UseIndex uses;
    Graph *graph;       /* of the node in hand */
    Table nodes, sites; /* by a node's name: it, and its sites that are to be quantized */
    Table dequantized;  /* by graph, value, range and axis */
} Insertion;

static Value *add_constant(Model *model, const Value *x, const char *role, Tensor tensor)
{
    return graph_add_initializer(model, model->graph, arena_format(model->arena, "%s/%s", x->name, role), &tensor);
}

/* ---- Scales ---- */

const Fitting *fitting_for(const Quantization *how, const Site *site)
{
    return site->input == 0 && !strcmp(site->module_class, "nn.Linear") ? &how->linear_fitting : &how->fitting;
}

static Scaling scaling_for(const Insertion *insertion, const Site *site, const Value *x)
{
    Arena *arena = insertion->model->arena;
    const Quantization *how = insertion->how;
    const bool is_weight = site->channel_axis >= 0;
    if (site->range && !is_weight)
        return range_scaling(arena, site->range, x->type, how->is_asymmetric);
    if (site->scales.data)
        return (Scaling){site->scales, tensor_create(arena, how->type, &site->scales.shape)};
    const Tensor largest = is_weight ? largest_weights(arena, site, x->constant) : site->largest;
    const Shape shape = site->has_axis ? largest.shape : (Shape){0};
    Scaling scaling = {tensor_create(arena, x->type, &shape), tensor_create(arena, how->type, &shape)};
    for (int64_t i = 0; i < shape_count(&shape); i++)
        fit_scale(&scaling.scales, i, (float)tensor_get(&largest, i), (float)dtype_highest(how->type));
    return scaling;
}

static Value *add_scaling(const Insertion *insertion, const Site *site, Node *before, const char *op_type,
                          const char *stem, Value *const *inputs)
{
    Model *model = insertion->model;
    Value *result = graph_add_operation(model, insertion->graph, before, op_type,
                                        arena_format(model->arena, "%s/%s", stem, op_type), inputs, 3);
    if (site->has_axis)
        node_set_int(model, result->producer, "axis", site->axis);
    return result;
}

static Value *round_trip(const Insertion *insertion, const Site *site, Node *before, Value *x)
{
    Model *model = insertion->model;
    const Scaling scaling = scaling_for(insertion, site, x);
    Value *inputs[] = {x, add_constant(model, x, "scale", scaling.scales),
                       add_constant(model, x, "zero_point", scaling.zero_points)};
    inputs[0] = add_scaling(insertion, site, before, "QuantizeLinear", x->name, inputs);
    Value *result = add_scaling(insertion, site, before, "DequantizeLinear", x->name, inputs);
    result->type = x->type;
    return result;
}

/* ---- Activations ---- */

/* Multiplies each channel by its factor to the power of 1 or -1. */
static Value *smoothed(const Insertion *insertion, const Site *site, Node *before, Value *x, int power)
{
    Model *model = insertion->model;
    const Range *range = site->range;
    if (!range || !range->factors)
        return x;
    Shape shape = SHAPE(range->channels);
    while (node_has(site->node, OP_CONVOLVES) && shape.rank < site->node->inputs.items[1]->constant->shape.rank - 1)
        shape.dims[shape.rank++] = 1;
    Tensor factors = tensor_create(model->arena, x->type, &shape);
    for (int64_t i = 0; i < range->channels; i++)
        tensor_set(&factors, i, pow(range->factors[i], power));
    const char *name = arena_format(model->arena, "%s/%s", x->name, power > 0 ? "smoothed" : "restored");
    Value *result = graph_add_operation(model, insertion->graph, before, "Mul", name,
                                        (Value *[]){x, add_constant(model, x, "smoothing", factors)}, 2);
    result->type = x->type;
    return result;
}

static bool is_quantized(const Insertion *insertion, const Use *use)
{
    const Sites *own = table_get_name(&insertion->sites, use->node->name);
    return own && own->count && own->items[0].input == use->index;
}

/* If an image goes only to quantized convolutions, residuals, concatenations and the like, the latter read it
 * dequantized too. Then it is stored in 8 bits alone. */
static void share_with_other_readers(const Insertion *insertion, const Site *site, const Value *x, Value *dequantized)
{
    const Uses uses = value_uses(&insertion->uses, x);
    for (const Use *use = uses.items; use < uses.items + uses.count; use++)
        if (!use->node || use->graph != insertion->graph ||
            !(is_quantized(insertion, use) || node_has(use->node, OP_READS_CODES_FREELY)))
            return;
    Value *restored = smoothed(insertion, site, dequantized->producer->next, dequantized, -1);
    for (const Use *use = uses.items; use < uses.items + uses.count; use++)
        if (!is_quantized(insertion, use))
            use->node->inputs.items[use->index] = restored;
}

/* ---- Weights ---- */

/* Rounding errors that lean one way would shift every output of a channel alike. */
static void correct_bias(const Insertion *insertion, const Site *site, Node *layer, const Value *weight)
{
    Model *model = insertion->model;
    Node *node = table_get_name(&insertion->nodes, site->biased->name);
    const int index = node == layer ? 2 : node->inputs.items[1]->constant != NULL;
    const Value *given = node_input(node, index);
    /* Each output of a transposed convolution meets only some of the taps. */
    if (node_is(node, "MatMul") || node_is(node, "ConvTranspose") || (given && !given->constant) ||
        (site->has_axis && site->axis != site->channel_axis) || node_float(layer, "alpha", 1) != 1 ||
        node_float(layer, "beta", 1) != 1)
        return;
    const Scaling scaling = scaling_for(insertion, site, weight);
    const Tensor shift = rounding_shift(model->arena, site, weight->constant, &scaling.scales);
    const Shape *shape = given ? &given->constant->shape : &shift.shape;
    if (!shape->rank || shape_count(shape) != shift.shape.dims[0] ||
        shape->dims[shape->rank - 1] != shift.shape.dims[0])
        return;
    Tensor bias = tensor_create(model->arena, given ? given->type : weight->type, shape);
    for (int64_t i = 0; i < shift.shape.dims[0]; i++)
        tensor_set(&bias, i, (given ? tensor_get(given->constant, i) : 0) - tensor_get(&shift, i));
    node_set_input(model, node, index, add_constant(model, given ? given : weight, "corrected", bias));
}

static Value *quantized_weight(const Insertion *insertion, const Site *site, Node *node, Value *weight)
{
    Model *model = insertion->model;
    if (site->range && site->range->factors)
        weight = add_constant(model, weight, "smoothed",
                              divided_weights(model->arena, site, weight->constant, site->range->factors));
    if (site->range && !insertion->how->keeps_biases)
        correct_bias(insertion, site, node, weight);
    return round_trip(insertion, site, node, weight);
}

/* ---- Sites ---- */

static Value *quantized_activation(const Insertion *insertion, const Site *site, Node *node, Value *x)
{
    const bool may_share = site->range && node_has(node, OP_CONVOLVES) && x->producer && !site->branch;
    Node *before = may_share ? x->producer->next : node;
    Value *result = round_trip(insertion, site, before, smoothed(insertion, site, before, x, 1));
    if (may_share)
        share_with_other_readers(insertion, site, x, result);
    return result;
}

static void quantize_input(Insertion *insertion, const Site *site, Node *node)
{
    Value *x = node->inputs.items[site->input];
    const bool is_weight = site->channel_axis >= 0;
    /* A weight with a range is its layer's own, since that layer's bias is corrected with it. */
    const void *owner = is_weight && site->range ? (const void *)node : site->range;
    const intptr_t key[] = {(intptr_t)insertion->graph, x->id, (intptr_t)owner, site->has_axis,
                            site->has_axis ? site->axis : 0};
    Value *result = table_get(&insertion->dequantized, key, sizeof key);
    if (!result)
        result = (is_weight ? quantized_weight : quantized_activation)(insertion, site, node, x);
    table_set(insertion->model->arena, &insertion->dequantized, key, sizeof key, result);
    node->inputs.items[site->input] = result;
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

static Status note_node(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    Insertion *insertion = state;
    table_set_name(insertion->model->arena, &insertion->nodes, node->name, node);
    return KILN_OK;
}

static Status quantize_node(void *state, Graph *graph, Node *node, Error *err)
{
    (void)err;
    Insertion *insertion = state;
    const Sites *own = table_get_name(&insertion->sites, node->name);
    if (!own)
        return KILN_OK;
    insertion->graph = graph;
    for (int i = 0; i < own->count; i++) {
        if (own->items[i].input < 0)
            quantize_output(insertion, &own->items[i], node);
        else
            quantize_input(insertion, &own->items[i], node);
    }
    return KILN_OK;
}

void insert_quantizers(Model *model, const Sites *sites, const Table *chosen, const Quantization *how)
{
    Insertion insertion = {model, how, model_find_uses(model->arena, model)};
    graph_visit(model->graph, note_node, &insertion, &(Error){0});
    Sites wanted = {0};
    for (const Site *site = sites->items; site < sites->items + sites->count; site++)
        if (site->is_enabled && table_get_name(chosen, site->layer))
            PUSH(model->arena, wanted, *site);
    if (how->ties_shortcuts)
        tie_shortcuts(model->arena, &insertion.nodes, &insertion.uses, &wanted);
    for (const Site *site = wanted.items; site < wanted.items + wanted.count; site++) {
        Sites *own = table_get_name(&insertion.sites, site->node->name);
        if (!own)
            table_set_name(model->arena, &insertion.sites, site->node->name, own = NEW(model->arena, Sites));
        if (site->is_enabled)
            PUSH(model->arena, *own, *site);
    }
    /* In the graph's order, so that a shared pair comes before all of its readers. */
    graph_visit(model->graph, quantize_node, &insertion, &(Error){0});
    model_remove_dead(model);
}

static bool is_symmetric_in_8_bits(const Node *quantize)
{
    const Tensor *scales = node_constant(quantize, 1), *zeros = node_constant(quantize, 2);
    return scales && scales->shape.rank <= 1 && zeros && (zeros->type == KILN_I8 || zeros->type == KILN_E4M3) &&
           largest_finite(zeros) == 0 && node_int(quantize, "axis", 0) >= 0;
}

static Status store_codes(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    const Insertion *insertion = state;
    Model *model = insertion->model;
    if (!node_has(node, OP_QUANTIZES) || !node_constant(node, 0) || !is_symmetric_in_8_bits(node))
        return KILN_OK;
    const Tensor *scales = node_constant(node, 1);
    const Site site = {.has_axis = shape_count(&scales->shape) > 1, .axis = (int)node_int(node, "axis", 1)};
    const DType type = node_constant(node, 2)->type;
    value_replace_uses(&insertion->uses, node_output(node, 0),
                       add_constant(model, node_input(node, 0), dtype_name(type),
                                    weight_codes(model->arena, &site, node_constant(node, 0), scales, type)));
    return KILN_OK;
}

void store_weights_as_codes(Model *model)
{
    graph_visit(model->graph, store_codes, &(Insertion){model, .uses = model_find_uses(model->arena, model)},
                &(Error){0});
    model_remove_dead(model);
}
