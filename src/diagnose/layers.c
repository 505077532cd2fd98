#include "diagnose/layers.h"

#include <math.h>
#include <string.h>

#include "precision/floats/floats.h"
#include "precision/probe.h"

enum { ELEMENTS_SEEN = 4096, OUTPUTS_EACH = 3 };

typedef struct Tracing {
    LayerErrors layers;
    Runner lowered, reference;
} Tracing;

/* ---- Measuring ---- */

/* Some of its elements, its largest, and whether all are finite, since x - x is NaN otherwise. */
static void watch(Probe *probe, Value *x)
{
    Value *wide = probe_cast(probe, x, KILN_F32);
    probe_output(probe, probe_thinned(probe, x, ELEMENTS_SEEN));
    probe_output(probe, probe_largest(probe, x));
    probe_output(probe, probe_add(probe, "ReduceSum", probe_add(probe, "Sub", wide, wide), NULL));
}

/* By name, or else as the same result of a node of the same name. */
static Value *counterpart(const Probe *probe, const Table *by_name, const Value *value)
{
    Value *found = table_get_name(by_name, value->name);
    const Node *node = !found && value->producer ? table_get_name(&probe->nodes, value->producer->name) : NULL;
    if (node && node_is(node, value->producer->op_type) && node_output(value->producer, 0) == value)
        found = node_output(node, 0);
    return found && is_convertible(found->type) ? found : NULL;
}

static void add_batch(LayerError *layer, const NamedTensor *got, const NamedTensor *wanted)
{
    const double smallest = layer->value->type == KILN_F16 ? 0x1p-14 : 0;
    const float *a = got->tensor.data, *r = wanted->tensor.data;
    const int64_t count = shape_count(&wanted->tensor.shape);
    if (shape_count(&got->tensor.shape) == count) {
        for (int64_t i = 0; i < count; i++) {
            const double error = isfinite(a[i]) && isfinite(r[i]) ? pow((double)a[i] - r[i], 2) : 0;
            layer->squared_error += error;
            layer->vanished += fabsf(r[i]) < smallest ? error : 0;
            layer->squares += isfinite(r[i]) ? (double)r[i] * r[i] : 0;
        }
    }
    layer->largest_seen = fmax(layer->largest_seen, tensor_get(&got[1].tensor, 0));
    layer->largest = fmax(layer->largest, tensor_get(&wanted[1].tensor, 0));
    layer->non_finite += isnan(tensor_get(&got[2].tensor, 0)) && !isnan(tensor_get(&wanted[2].tensor, 0));
}

static Status trace_sample(void *state, Arena *arena, const Sample *sample, Error *err)
{
    Tracing *tracing = state;
    NamedTensors got = {0}, wanted = {0};
    TRY(runner_run(arena, &tracing->lowered, sample, &got, err));
    TRY(runner_run(arena, &tracing->reference, sample, &wanted, err));
    for (int64_t i = 0; i < tracing->layers.count; i++)
        add_batch(&tracing->layers.items[i], got.items + OUTPUTS_EACH * i, wanted.items + OUTPUTS_EACH * i);
    return KILN_OK;
}

static Status trace(Arena *arena, const Probe *own, const Version *lowered, const Version *reference,
                    const Samples *samples, LayerErrors *layers, Error *err)
{
    Arena *scratch = arena_create(arena);
    Probe first, second;
    TRY(probe_create(scratch, own->model, &first, err));
    TRY(probe_create(scratch, reference->model, &second, err));
    const Values values = probe_floats(own);
    const Table in_first = probe_floats_by_name(&first), in_second = probe_floats_by_name(&second);
    Tracing tracing = {0};
    for (int i = 0; i < values.count; i++) {
        Value *other = counterpart(&second, &in_second, values.items[i]);
        if (!other)
            continue;
        watch(&first, table_get_name(&in_first, values.items[i]->name));
        watch(&second, other);
        PUSH(arena, tracing.layers, (LayerError){values.items[i]->producer, values.items[i]});
    }
    if (!tracing.layers.count)
        return fail(err, KILN_BAD_MODEL, "%s and %s have no float tensor's name in common", lowered->model->path,
                    reference->model->path);
    TRY(probe_start(scratch, &first, samples, &lowered->options, &tracing.lowered, err));
    TRY(probe_start(scratch, &second, samples, &reference->options, &tracing.reference, err));
    TRY(samples_visit(scratch, samples, &lowered->options.device.reporter, "Comparing layers", trace_sample, &tracing,
                      err));
    arena_destroy(scratch);
    *layers = tracing.layers;
    return KILN_OK;
}

/* ---- Explaining ---- */

typedef struct Inherited {
    double rel;
    bool is_clipped;
} Inherited;

static bool clips(const json_t *bad_scales, const Node *node)
{
    if (!node_has(node, OP_QUANTIZES))
        return false;
    for (size_t i = 0; i < json_array_size(bad_scales); i++) {
        const char *name, *fault;
        if (!json_unpack(json_array_get(bad_scales, i), "{ss ss}", "node", &name, "fault", &fault) &&
            !strcmp(name, node->name))
            return !strcmp(fault, "clips");
    }
    return false;
}

/* A value that only one version has passes on what its inputs had. */
static void find_growth(Arena *arena, const Model *model, const json_t *bad_scales, const LayerErrors *layers)
{
    Inherited *inherited = NEW_ARRAY(arena, Inherited, model->value_count);
    LayerError **of_value = NEW_ARRAY(arena, LayerError *, model->value_count);
    for (LayerError *layer = layers->items; layer < layers->items + layers->count; layer++) {
        layer->rel = layer->non_finite          ? INFINITY
                     : layer->squared_error > 0 ? sqrt(layer->squared_error / layer->squares)
                                                : 0;
        inherited[layer->value->id].rel = layer->rel;
        of_value[layer->value->id] = layer;
    }
    for (const Node *node = model->graph->first; node; node = node->next) {
        Inherited worst = {.is_clipped = clips(bad_scales, node)};
        const int inputs_read = node_has(node, OP_READS_SHAPE) ? 0 : node->inputs.count;
        for (int i = 0; i < inputs_read; i++) {
            const Inherited *input = node->inputs.items[i] ? &inherited[node->inputs.items[i]->id] : &worst;
            worst = (Inherited){fmax(worst.rel, input->rel), worst.is_clipped || input->is_clipped};
        }
        for (int i = 0; i < node->outputs.count; i++) {
            LayerError *layer = node->outputs.items[i] ? of_value[node->outputs.items[i]->id] : NULL;
            if (!layer && node->outputs.items[i])
                inherited[node->outputs.items[i]->id] = worst;
            if (!layer)
                continue;
            layer->rel_before = worst.rel;
            layer->reads_clipped = worst.is_clipped;
            layer->growth = layer->rel > worst.rel ? layer->rel / fmax(worst.rel, 0x1p-12) : 0;
        }
    }
}

static const char *type_of(const LayerError *layer)
{
    const Value *x = node_has(layer->node, OP_PRODUCT) ? node_input(layer->node, 0) : NULL;
    return dtype_name((x && node_has(x->producer, OP_DEQUANTIZES) ? node_input(x->producer, 0) : layer->value)->type);
}

static json_t *describe_layer(const LayerError *layer)
{
    return json_pack("{so so so ss so so so ss}", "tensor", json_name(layer->value->name), "node",
                     json_name(layer->node ? layer->node->name : ""), "operator",
                     json_name(layer->node ? layer->node->op_type : "input"), "type", type_of(layer), "rel",
                     json_measure(layer->rel), "rel_before", json_measure(layer->rel_before), "largest",
                     json_measure(layer->largest), "cause", cause_of(layer));
}

/* The first leap that is of the order of the largest. */
static const LayerError *first_fault(const LayerErrors *layers)
{
    double most = 0;
    for (int i = 0; i < layers->count; i++)
        most = fmax(most, layers->items[i].growth);
    if (most == 0)
        return NULL;
    for (const LayerError *layer = layers->items; layer < layers->items + layers->count; layer++)
        if (layer->growth >= fmin(most, 20) / 2 && (layer->growth > 3 || layer->growth == most))
            return layer;
    return NULL;
}

Status compare_layers(Arena *arena, const Version *lowered, const Version *reference, const Samples *samples,
                      const json_t *bad_scales, json_t **result, Error *err)
{
    Probe own;
    LayerErrors layers;
    TRY(probe_create(arena, lowered->model, &own, err));
    TRY(trace(arena, &own, lowered, reference, samples, &layers, err));
    find_growth(arena, own.model, bad_scales, &layers);
    json_t *rows = json_array(), *suspects = json_array();
    for (int i = 0; i < layers.count; i++)
        json_array_append_new(rows, describe_layer(&layers.items[i]));
    const LayerError *fault = first_fault(&layers);
    *result = json_owned(arena, json_pack("{so so? so}", "layers", rows, "first_fault",
                                          fault ? describe_layer(fault) : NULL, "suspects", suspects));
    return fault ? rank_suspects(arena, lowered, reference, samples, &layers, suspects, err) : KILN_OK;
}
