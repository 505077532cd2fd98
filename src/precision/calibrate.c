#include <math.h>

#include "graph/rewrite.h"
#include "precision/quantize.h"

/* ---- Weights ---- */

static Tensor largest_weights(Arena *arena, const Site *site, const Tensor *weight)
{
    enum { BLOCK = 4096 };
    const Shape *shape = &weight->shape;
    const int64_t count = shape_count(shape), channels = site->has_axis ? shape->dims[site->axis] : 1;
    const int64_t run = site->has_axis ? shape_span(shape, site->axis + 1, shape->rank) : count;
    const Tensor result = tensor_create(arena, KILN_F32, &SHAPE(channels));
    float *largest = result.data, values[BLOCK];
    for (int64_t first = 0, channel = 0, in_run = 0; first < count; first += BLOCK) {
        const int64_t size = min_i64(BLOCK, count - first);
        dtype_convert(values, KILN_F32, (const char *)weight->data + first * dtype_size(weight->type), weight->type,
                      size, false);
        for (int64_t i = 0; i < size; i++) {
            largest[channel] = fabsf(values[i]) > largest[channel] ? fabsf(values[i]) : largest[channel];
            if (++in_run == run) {
                in_run = 0;
                channel = channel + 1 < channels ? channel + 1 : 0;
            }
        }
    }
    tensor_drop_pages(weight);
    return result;
}

/* ---- Activations ---- */

typedef struct Calibration {
    Arena *arena;
    Runner runner;
    VEC(Site *) observed; /* one for each output */
} Calibration;

static Value *append(Model *model, const char *op_type, Value *a, Value *b)
{
    return graph_add_operation(model, model->graph, NULL, op_type, "calibration", (Value *[]){a, b}, 2);
}

static Value *constant_list(Model *model, Shape items)
{
    const Tensor list = tensor_convert(model->arena, &(Tensor){KILN_I64, SHAPE(items.rank), items.dims}, KILN_I64);
    return graph_add_initializer(model, model->graph, "calibration", &list);
}

/* Rows first and then the rest, so that all of the device has work. For an axis, x is first made [before, it, after].
 */
static Value *add_largest(Model *model, const Site *site, Value *x)
{
    Value *magnitudes = append(model, "Abs", x, NULL);
    if (!site->has_axis)
        return append(model, "ReduceMax", append(model, "ReduceMax", magnitudes, constant_list(model, SHAPE(-1))),
                      NULL);
    Value *extent = append(model, "Gather", append(model, "Shape", x, NULL), constant_list(model, SHAPE(site->axis)));
    Value *rows = append(model, "Flatten", magnitudes, NULL);
    node_set_int(model, rows->producer, "axis", site->axis);
    Value *shape = append(model, "Concat", extent, constant_list(model, SHAPE(-1)));
    node_set_int(model, shape->producer, "axis", 0);
    Value *by_index = append(model, "Reshape", append(model, "ReduceMax", rows, constant_list(model, SHAPE(0))), shape);
    return append(model, "ReduceMax", by_index, constant_list(model, SHAPE(1)));
}

static Status observe(void *state, Arena *arena, const Sample *sample, Error *err)
{
    Calibration *calibration = state;
    NamedTensors outputs = {0};
    TRY(runner_run(arena, &calibration->runner, sample, &outputs, err));
    for (int i = 0; i < calibration->observed.count; i++) {
        Site *site = calibration->observed.items[i];
        const Tensor *seen = &outputs.items[i].tensor;
        const Shape shape = SHAPE(shape_count(&seen->shape));
        if (!site->largest.data)
            site->largest = tensor_create(calibration->arena, KILN_F32, &shape);
        if (!shape_equal(&shape, &site->largest.shape))
            return fail(err, KILN_BAD_DATA, "%s has a scale for each index of an axis whose extent varies", site->name);
        for (int64_t j = 0; j < shape.dims[0]; j++) {
            const double value = tensor_get(seen, j);
            if (isnan(value) || value == INFINITY)
                return fail(err, KILN_BAD_DATA,
                            "\"%s\" is not finite on this data, so it cannot be calibrated; look for NaN in the data",
                            site_value(site, site->node)->name);
            tensor_set(&site->largest, j, fmax(value, tensor_get(&site->largest, j)));
        }
    }
    return KILN_OK;
}

static Status observe_all(Arena *scratch, const Model *probe, Calibration *calibration, const Samples *samples,
                          const EngineOptions *options, Error *err)
{
    Engine *engine;
    TRY(engine_create(scratch, probe, options, &engine, err));
    TRY(runner_create(scratch, engine, samples, &calibration->runner, err));
    return samples_visit(scratch, samples, &options->device.reporter, "Calibrating", observe, calibration, err);
}

Status calibrate(Model *model, Sites *sites, const Samples *samples, const EngineOptions *options, Error *err)
{
    Arena *scratch = arena_create(model->arena);
    Model *probe = model_clone(scratch, model);
    const Table nodes = graph_nodes_by_name(scratch, probe->graph);
    Calibration calibration = {model->arena};
    probe->graph->outputs = (Values){0};
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (!site->is_enabled)
            continue;
        Value *value = site_value(site, table_get_name(&nodes, site->node->name));
        if (site->channel_axis >= 0) {
            site->largest = largest_weights(model->arena, site, value->constant);
        } else if (site->is_probability && !site->has_axis) {
            site->largest = tensor_convert(model->arena, &(Tensor){KILN_F32, SHAPE(1), &(float){1}}, KILN_F32);
        } else {
            Value *largest = add_largest(probe, site, value);
            PUSH(scratch, probe->graph->outputs, largest);
            PUSH(scratch, calibration.observed, site);
        }
    }
    const Status status =
        calibration.observed.count ? observe_all(scratch, probe, &calibration, samples, options, err) : KILN_OK;
    arena_destroy(scratch);
    return status;
}
