/* Scales from the largest magnitude seen. */
#include <math.h>
#include <stdlib.h>

#include "precision/quantize/quantize.h"
#include "precision/reach.h"

typedef struct Calibration {
    Arena *arena;
    VEC(Site *) observed; /* one for each output */
} Calibration;

Status refuse_not_finite(const Site *site, Error *err)
{
    return fail(err, KILN_BAD_DATA, "\"%s\" is never finite on this data, so it cannot be calibrated",
                site_value(site, site->node)->name);
}

/* Rows first and then the rest, so that all of the device has work. For an axis, x is first made [before, it, after].
 * What is not finite is padding, and counts as -1. */
static Value *add_largest(Probe *probe, const Site *site, Value *x)
{
    Value *magnitudes = probe_finite_or(probe, probe_add(probe, "Abs", probe_cast(probe, x, KILN_F32), NULL), -1);
    if (!site->has_axis)
        return probe_add(probe, "ReduceMax", probe_add(probe, "ReduceMax", magnitudes, probe_list(probe, SHAPE(-1))),
                         NULL);
    Value *extent =
        probe_add(probe, "Gather", probe_add(probe, "Shape", x, NULL), probe_list(probe, SHAPE(site->axis)));
    Value *rows = probe_add(probe, "Flatten", magnitudes, NULL);
    node_set_int(probe->model, rows->producer, "axis", site->axis);
    Value *shape = probe_add(probe, "Concat", extent, probe_list(probe, SHAPE(-1)));
    node_set_int(probe->model, shape->producer, "axis", 0);
    Value *by_index =
        probe_add(probe, "Reshape", probe_add(probe, "ReduceMax", rows, probe_list(probe, SHAPE(0))), shape);
    return probe_add(probe, "ReduceMax", by_index, probe_list(probe, SHAPE(1)));
}

static double largest_of(const Tensor *tensor)
{
    double largest = -INFINITY;
    for (int64_t i = 0; i < shape_count(&tensor->shape); i++)
        largest = fmax(largest, tensor_get(tensor, i));
    return largest;
}

static Status observe(void *state, const NamedTensors *outputs, Error *err)
{
    Calibration *calibration = state;
    for (int i = 0; i < calibration->observed.count; i++) {
        Site *site = calibration->observed.items[i];
        const Tensor *seen = &outputs->items[i].tensor;
        const Shape shape = SHAPE(shape_count(&seen->shape));
        if (largest_of(seen) == -1) {
            if (site->branch)
                continue;
            return refuse_not_finite(site, err);
        }
        if (!site->largest.data)
            site->largest = tensor_create(calibration->arena, KILN_F32, &shape);
        if (!shape_equal(&shape, &site->largest.shape))
            return fail(err, KILN_BAD_DATA, "%s has a scale for each index of an axis whose extent varies", site->name);
        for (int64_t j = 0; j < shape.dims[0]; j++)
            tensor_set(&site->largest, j, fmax(tensor_get(seen, j), tensor_get(&site->largest, j)));
    }
    return KILN_OK;
}

/* The smallest shape that has the site's axis. */
static Shape ones_for(const Site *site)
{
    Shape ones = {site->has_axis ? min_i64(llabs(site->axis) + 1, MAX_MODEL_RANK) : 1};
    for (int axis = 0; axis < ones.rank; axis++)
        ones.dims[axis] = 1;
    return ones;
}

Status calibrate(Model *model, Sites *sites, const Samples *samples, const EngineOptions *options, Error *err)
{
    Arena *scratch = arena_create(model->arena);
    Probe probe;
    TRY(probe_create(scratch, model, &probe, err));
    Calibration calibration = {model->arena};
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (!site->is_enabled || site->channel_axis >= 0 || site->range)
            continue;
        if (site->is_in_loop && site->has_axis)
            return fail(err, KILN_UNSUPPORTED, "%s is in a loop, where an activation can have only one scale",
                        site->name);
        if (site->is_probability && !site->has_axis) {
            site->largest = tensor_convert(model->arena, &(Tensor){KILN_F32, SHAPE(1), &(float){1}}, KILN_F32);
            continue;
        }
        probe_output(&probe,
                     add_largest(&probe, site, probe_reach(&probe, site->node->name, site->input, ones_for(site))));
        PUSH(scratch, calibration.observed, site);
    }
    TRY(probe_run(&probe, samples, options, "Calibrating", observe, &calibration, err));
    arena_destroy(scratch);
    return KILN_OK;
}
