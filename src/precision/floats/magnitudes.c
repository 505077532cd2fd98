#include "precision/floats/magnitudes.h"

#include <math.h>

#include "ops/traits.h"
#include "precision/probe.h"

typedef struct MagnitudeSurvey {
    Magnitude *found;
    int value_count; /* of the model; the probe has more */
    Values values;   /* two outputs each */
    Values nested;   /* the elements of the outputs after those */
    int batches;
} MagnitudeSurvey;

static Status observe(void *state, const NamedTensors *outputs, Error *err)
{
    (void)err;
    MagnitudeSurvey *survey = state;
    survey->batches++;
    for (int i = 0; i < survey->values.count; i++) {
        Magnitude *magnitude = &survey->found[survey->values.items[i]->id];
        const Tensor *some = &outputs->items[2 * i + 1].tensor;
        const int64_t count = shape_count(&some->shape);
        double sum = 0;
        for (int64_t j = 0; j < count; j++)
            sum += fabsf(((const float *)some->data)[j]);
        magnitude->largest = fmax(magnitude->largest, tensor_get(&outputs->items[2L * i].tensor, 0));
        magnitude->mean += (sum / fmax((double)count, 1) - magnitude->mean) / survey->batches;
    }
    Value *const *value = survey->nested.items;
    for (int i = 2 * survey->values.count; i < outputs->count; i++) {
        const Tensor *largest = &outputs->items[i].tensor;
        for (int64_t j = 0; j < shape_count(&largest->shape); j++, value++)
            if ((*value)->id < survey->value_count)
                survey->found[(*value)->id].largest = fmax(survey->found[(*value)->id].largest, tensor_get(largest, j));
    }
    return KILN_OK;
}

Status add_shapes_to_magnitudes(Arena *arena, const Model *model, const EngineOptions *options, Magnitude *found,
                                Error *err)
{
    Arena *scratch = arena_create(arena);
    Engine *engine;
    Outline outline;
    TRY(engine_create(scratch, model, options, &engine, err));
    TRY(engine_outline(scratch, engine, options->shapes.opt, &outline, err));
    for (int id = 0; id < model->value_count; id++)
        found[id].shape = outline.shapes[id] ? arena_copy(arena, outline.shapes[id], sizeof(Shape)) : NULL;
    arena_destroy(scratch);
    return KILN_OK;
}

Status add_magnitudes(Arena *arena, const Model *model, const Samples *samples, const EngineOptions *options,
                      Magnitude *found, Error *err)
{
    enum { FOR_THE_MEAN = 1024 };
    Arena *scratch = arena_create(arena);
    Probe probe;
    TRY(probe_create(scratch, model, &probe, err));
    MagnitudeSurvey survey = {found, model->value_count};
    const Values values = probe_floats(&probe);
    for (int i = 0; i < values.count; i++) {
        Value *value = values.items[i];
        if (value->id >= model->value_count || node_has(value->producer, OP_REARRANGES))
            continue;
        PUSH(scratch, survey.values, value);
        probe_output(&probe, probe_largest(&probe, value));
        probe_output(&probe, probe_thinned(&probe, value, FOR_THE_MEAN));
    }
    for (Node *node = probe.graph->first; node; node = node->next) {
        Value *within = probe_largest_within(&probe, node, &survey.nested);
        if (within)
            probe_output(&probe, within);
    }
    TRY(probe_run(&probe, samples, options, "Measuring ranges", observe, &survey, err));
    for (const Node *node = model->graph->first; node; node = node->next)
        if (node_has(node, OP_REARRANGES) && node_output(node, 0))
            found[node_output(node, 0)->id] = found[node_input(node, 0)->id];
    arena_destroy(scratch);
    return KILN_OK;
}

static Tensor *absolute_inputs(Arena *arena, const Samples *samples)
{
    const int count = samples->model->graph->inputs.count;
    Tensor *inputs = NEW_ARRAY(arena, Tensor, count);
    for (int i = 0; i < count; i++) {
        inputs[i] = tensor_convert(arena, &samples->invented[i], samples->invented[i].type);
        if (!dtype_is_float(inputs[i].type))
            continue;
        for (int64_t at = 0, end = shape_count(&inputs[i].shape); at < end; at++)
            tensor_set(&inputs[i], at, fabs(tensor_get(&inputs[i], at)));
    }
    return inputs;
}

/* Null if the model has no flags. */
static Tensor *inputs_with_flags(Arena *arena, const Samples *samples, bool setting)
{
    const int count = samples->model->graph->inputs.count;
    Tensor *inputs = arena_copy(arena, samples->invented, count * sizeof(Tensor));
    bool has_flags = false;
    for (int i = 0; i < count; i++) {
        if (inputs[i].type != KILN_BOOL || shape_count(&inputs[i].shape) != 1)
            continue;
        inputs[i] = tensor_create(arena, KILN_BOOL, &inputs[i].shape);
        tensor_set(&inputs[i], 0, setting);
        has_flags = true;
    }
    return has_flags ? inputs : NULL;
}

Status find_magnitudes(Arena *arena, const Model *model, const Samples *samples, const EngineOptions *options,
                       Magnitude **found, Error *err)
{
    *found = NEW_ARRAY(arena, Magnitude, model->value_count);
    TRY(add_magnitudes(arena, model, samples, options, *found, err));
    if (!samples->invented)
        return KILN_OK;
    Arena *scratch = arena_create(arena);
    const Samples positive = {samples->model, .invented = absolute_inputs(scratch, samples)};
    TRY(add_magnitudes(scratch, model, &positive, options, *found, err));
    for (int setting = 0; setting < 2; setting++) {
        const Samples flagged = {samples->model, .invented = inputs_with_flags(scratch, &positive, setting)};
        if (!flagged.invented)
            break;
        const Status status = add_magnitudes(scratch, model, &flagged, options, *found, err);
        if (status != KILN_BAD_MODEL && status != KILN_BAD_DATA) /* a branch may need inputs of other shapes */
            TRY(status);
    }
    arena_destroy(scratch);
    return KILN_OK;
}
