#include "measure/samples.h"

#include <math.h>
#include <string.h>

#include "data/inputs.h"
#include "data/random.h"
#include "data/streams.h"
#include "graph/defaults.h"
#include "graph/rewrite.h"
#include "graph/state.h"

Status samples_open(Arena *arena, const Model *model, const char *path, const PhotoOptions *photo, const Shape *shapes,
                    Samples *samples, Error *err)
{
    *samples = (Samples){model, .shapes = shapes};
    return (model->states.count ? stream_open : inputs_open)(arena, model, path, photo, shapes, &samples->files, err);
}

/* The fewest rows of any table that a value indexes, looking a few nodes ahead. */
static int64_t index_limit(const UseIndex *index, const Value *value, int depth)
{
    int64_t limit = INT64_MAX;
    const Uses uses = value_uses(index, value);
    for (const Use *use = uses.items; use < uses.items + uses.count; use++) {
        const Tensor *table = node_is(use->node, "Gather") && use->index == 1 && node_input(use->node, 0)
                                  ? node_input(use->node, 0)->constant
                                  : NULL;
        if (table && table->shape.rank && !node_int(use->node, "axis", 0))
            limit = min_i64(limit, table->shape.dims[0]);
        else if (depth && !use->index &&
                 node_is_any(use->node, " Cast Flatten Identity Reshape Slice Squeeze Unsqueeze ") &&
                 node_output(use->node, 0))
            limit = min_i64(limit, index_limit(index, node_output(use->node, 0), depth - 1));
    }
    return limit;
}

/* An integer that indexes nothing is usually a mask or a count, for which 1 is safe and does the full work. */
Samples samples_invent(Arena *arena, const Model *model, const Shape *shapes)
{
    const Values *ports = &model->graph->inputs;
    const UseIndex uses = model_find_uses(arena, model);
    Tensor *inputs = NEW_ARRAY(arena, Tensor, ports->count);
    for (int i = 0; i < ports->count; i++) {
        const DType type = ports->items[i]->type;
        const int64_t limit = dtype_size(type) == 1 && type != KILN_BOOL ? 256 : index_limit(&uses, ports->items[i], 4);
        inputs[i] = random_tensor(arena, type, &shapes[i], i + 1, limit);
        if (!dtype_is_float(type) && limit == INT64_MAX)
            for (int64_t at = 0; at < shape_count(&shapes[i]); at++)
                tensor_set(&inputs[i], at, 1);
    }
    return (Samples){model, .invented = inputs};
}

Samples samples_first(const Samples *samples, int batches)
{
    Samples few = *samples;
    if (few.selected.count)
        few.selected.count = (int)min_i64(few.selected.count, batches);
    else
        few.files.file_count = (int)min_i64(few.files.file_count, (int64_t)batches * few.files.photos_per_batch);
    return few;
}

int samples_count(const Samples *samples)
{
    if (samples->invented)
        return 1;
    return samples->selected.count ? samples->selected.count : batches_count(&samples->files);
}

bool input_has_rows(const Value *port)
{
    return !port->declared.has_rank || (port->declared.shape.rank && port->declared.shape.dims[0] < 0);
}

/* A vector of a fixed length is one sample's features. Gives -1 if no input has a batch axis. */
static int largest_batched_input(const Samples *samples, const Sample *sample)
{
    const Values *ports = &samples->model->graph->inputs;
    int largest = -1;
    for (int i = 0; i < ports->count; i++) {
        if (state_with_input(samples->model, ports->items[i]->name) >= 0)
            continue;
        const Shape *shape = &sample->inputs[i].shape;
        const bool is_batched = shape->rank > 1 || (shape->rank == 1 && input_has_rows(ports->items[i]));
        if (is_batched && (largest < 0 || shape_count(shape) > shape_count(&sample->inputs[largest].shape)))
            largest = i;
    }
    return largest;
}

int64_t sample_rows(const Samples *samples, const Sample *sample)
{
    if (sample->filling.all_rows)
        return sample->filling.own_rows;
    const int input = largest_batched_input(samples, sample);
    return input < 0 ? 1 : sample->inputs[input].shape.dims[0];
}

bool sample_can_be_cut(const Samples *samples, const Sample *sample)
{
    if (samples->model->states.count)
        return false;
    const int input = largest_batched_input(samples, sample);
    return input >= 0 && input_has_rows(samples->model->graph->inputs.items[input]) && !sample->filling.all_rows;
}

static Tensor cut_rows(Arena *arena, const Value *port, const Tensor *whole, int64_t all, const int64_t *rows,
                       int64_t count)
{
    if (!input_has_rows(port) || !whole->shape.rank || whole->shape.dims[0] != all)
        return *whole;
    Shape shape = whole->shape;
    shape.dims[0] = count;
    const Tensor part = tensor_create(arena, whole->type, &shape);
    const size_t size = tensor_bytes(whole) / all;
    if (!size)
        return part;
    for (int64_t row = 0; row < count; row++)
        memcpy((char *)part.data + row * size, (const char *)whole->data + rows[row] * size, size);
    return part;
}

Sample sample_cut(Arena *arena, const Samples *samples, const Sample *sample, const int64_t *rows, int64_t count)
{
    const Values *ports = &samples->model->graph->inputs, *optional = &samples->model->graph->optional_inputs;
    const int64_t all = sample_rows(samples, sample);
    Tensor *inputs = NEW_ARRAY(arena, Tensor, ports->count);
    for (int i = 0; i < ports->count; i++)
        inputs[i] = cut_rows(arena, ports->items[i], &sample->inputs[i], all, rows, count);
    Sample part = *sample;
    part.inputs = inputs;
    part.rows = rows;
    part.optional = (NamedTensors){0};
    for (int i = 0; i < sample->optional.count; i++) {
        NamedTensor given = sample->optional.items[i];
        given.tensor =
            cut_rows(arena, optional->items[values_find(optional, given.name)], &given.tensor, all, rows, count);
        PUSH(arena, part.optional, given);
    }
    return part;
}

bool holds_nan(Arena *arena, const Tensor *tensor)
{
    if (!dtype_is_float(tensor->type))
        return false;
    const float *values = tensor->type == KILN_F32 ? tensor->data : tensor_convert(arena, tensor, KILN_F32).data;
    bool found = false;
    for (int64_t i = 0, count = shape_count(&tensor->shape); i < count; i++)
        found |= isnan(values[i]);
    return found;
}

const char *input_with_nan(Arena *arena, const Samples *samples, const Sample *sample)
{
    const Values *ports = &samples->model->graph->inputs;
    for (int i = 0; i < ports->count; i++)
        if (holds_nan(arena, &sample->inputs[i]))
            return ports->items[i]->name;
    return NULL;
}

/* A state that the file does not give has no type. */
static Status read_step(Arena *arena, const Samples *samples, int step, Sample *sample, Error *err)
{
    Batch batch;
    TRY(batches_read(arena, &samples->files, step, &batch, err));
    const Model *model = samples->model;
    Tensor *inputs = NEW_ARRAY(arena, Tensor, model->graph->inputs.count);
    *sample = (Sample){batch.path, batch.stem, inputs, .step = step};
    if (model->states.count) {
        TRY(stream_match(arena, model, &samples->files, samples->shapes, &batch, inputs, &sample->optional, err));
    } else {
        TRY(inputs_match(arena, model, &samples->files, samples->shapes, &batch, inputs, err));
        TRY(inputs_match_optional(arena, model, &samples->files, &batch, &sample->optional, err));
    }
    for (const StatePair *pair = model->states.items; pair < model->states.items + model->states.count; pair++) {
        const Tensor *given = &inputs[values_find(&model->graph->inputs, pair->input)];
        if (given->type)
            PUSH(arena, sample->state, (NamedTensor){pair->input, *given});
    }
    sample->filling = batch.filling;
    return KILN_OK;
}

static Status reach_step(Arena *arena, const Runner *runner, int step, Error *err);

static Status add_state(Arena *arena, const Runner *guide, Sample *sample, Error *err)
{
    const Model *model = guide->model;
    if (sample->state.count == model->states.count)
        return KILN_OK;
    TRY(reach_step(arena, guide, sample->step, err));
    Tensor *inputs = arena_copy(arena, sample->inputs, model->graph->inputs.count * sizeof *inputs);
    for (int i = 0; i < model->states.count; i++) {
        Tensor *state = &inputs[values_find(&model->graph->inputs, model->states.items[i].input)];
        if (!state->type)
            TRY(context_read_state(arena, guide->context, i, sample->inputs, state, err));
    }
    sample->inputs = inputs;
    return KILN_OK;
}

Status samples_read(Arena *arena, const Samples *samples, int index, Sample *sample, Error *err)
{
    *sample = (Sample){"random inputs", "random", samples->invented};
    if (samples->invented)
        return KILN_OK;
    const Selection selection = samples->selected.count ? samples->selected.items[index] : (Selection){index};
    TRY(read_step(arena, samples, selection.batch, sample, err));
    if (samples->guide)
        TRY(add_state(arena, samples->guide, sample, err));
    if (selection.rows)
        *sample = sample_cut(arena, samples, sample, selection.rows, selection.row_count);
    return KILN_OK;
}

Shape *sample_shapes(Arena *arena, const Samples *samples, const Sample *sample)
{
    Shape *shapes = NEW_ARRAY(arena, Shape, samples->model->graph->inputs.count);
    for (int i = 0; i < samples->model->graph->inputs.count; i++)
        shapes[i] = sample->inputs[i].shape;
    return shapes;
}

Status samples_visit(Arena *parent, const Samples *samples, const Reporter *reporter, const char *task,
                     SampleVisitor *visit, void *state, Error *err)
{
    const int count = samples_count(samples);
    for (int i = 0; i < count; i++) {
        TRY(report_progress(reporter, task, i, count, err));
        Arena *arena = arena_create(parent);
        Sample sample;
        TRY(samples_read(arena, samples, i, &sample, err));
        sample.index = i;
        TRY(add_context(err, visit(state, arena, &sample, err), "%s", sample.path));
        arena_destroy(arena);
    }
    return report_progress(reporter, task, count, count, err);
}

Status runner_create(Arena *arena, Engine *engine, const Samples *samples, Runner *runner, Error *err)
{
    const Model *model = engine_model(engine);
    const Values *own = &model->graph->inputs, *given = &samples->model->graph->inputs;
    *runner = (Runner){model, .sources = NEW_ARRAY(arena, int, own->count)};
    for (int i = 0; i < own->count; i++) {
        runner->sources[i] = values_find(given, own->items[i]->name);
        if (runner->sources[i] < 0)
            return fail(err, KILN_BAD_MODEL, "%s has the input \"%s\", which %s lacks", model->path,
                        own->items[i]->name, samples->model->path);
    }
    if (model->states.count && model->states.count == samples->model->states.count && !samples->invented) {
        runner->stream = *samples;
        runner->next_step = NEW(arena, int);
    }
    TRY(context_create(arena, engine, &runner->context, err));
    context_ignore_bad_indices(runner->context, samples->invented);
    return KILN_OK;
}

static Status give_optional_inputs(Arena *arena, const Runner *runner, const NamedTensors *given, Error *err)
{
    const Values *ports = &runner->model->graph->optional_inputs;
    Tensor *inputs = given->count ? NEW_ARRAY(arena, Tensor, ports->count) : NULL;
    for (const NamedTensor *array = given->items; array < given->items + given->count; array++) {
        const int i = values_find(ports, array->name);
        if (i < 0) {
            TRY(refuse_frozen_input(runner->model, array->name, err));
            return fail(err, KILN_BAD_DATA, "%s has no input \"%s\"", runner->model->path, array->name);
        }
        inputs[i] = array->tensor;
        TRY(array_adopt_type(arena, &inputs[i], ports->items[i]->type, err));
    }
    context_give_optional_inputs(runner->context, inputs);
    return KILN_OK;
}

static Status give_state(Arena *arena, const Runner *runner, const Sample *sample, int state, Error *err)
{
    const char *name = runner->model->states.items[state].input;
    const Tensor *given = named_tensor_find(&sample->state, name);
    if (!given)
        return KILN_OK;
    const Values *ports = &runner->model->graph->inputs;
    Tensor value = *given;
    TRY(array_adopt_type(arena, &value, ports->items[values_find(ports, name)]->type, err));
    return context_set_state(runner->context, state, &value, err);
}

static Status run_sample(Arena *arena, const Runner *runner, const Sample *sample, Tensor *results, Error *err)
{
    const Graph *graph = runner->model->graph;
    Tensor *inputs = NEW_ARRAY(arena, Tensor, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++) {
        const int state = runner->next_step ? state_with_input(runner->model, graph->inputs.items[i]->name) : -1;
        if (state >= 0) {
            TRY(give_state(arena, runner, sample, state, err));
            continue;
        }
        inputs[i] = sample->inputs[runner->sources[i]];
        TRY(array_adopt_type(arena, &inputs[i], graph->inputs.items[i]->type, err));
    }
    TRY(give_optional_inputs(arena, runner, &sample->optional, err));
    context_replay(runner->context, runner->next_step ? sample->step : sample->index);
    TRY(context_run(arena, runner->context, inputs, results, err));
    if (runner->next_step)
        *runner->next_step = sample->step + 1;
    return KILN_OK;
}

/* Brings the state to what that step meets, from the start of the stream if it is past it. */
static Status reach_step(Arena *arena, const Runner *runner, int step, Error *err)
{
    if (*runner->next_step > step) {
        TRY(context_reset_state(runner->context, err));
        *runner->next_step = 0;
    }
    while (*runner->next_step < step) {
        Arena *scratch = arena_create(arena);
        Sample earlier;
        TRY(read_step(scratch, &runner->stream, *runner->next_step, &earlier, err));
        Tensor *results = NEW_ARRAY(scratch, Tensor, runner->model->graph->outputs.count);
        TRY(add_context(err, run_sample(scratch, runner, &earlier, results, err), "%s", earlier.path));
        arena_destroy(scratch);
    }
    return KILN_OK;
}

Status runner_run(Arena *arena, const Runner *runner, const Sample *sample, NamedTensors *outputs, Error *err)
{
    const Model *model = runner->model;
    const Graph *graph = model->graph;
    Tensor *results = NEW_ARRAY(arena, Tensor, graph->outputs.count);
    if (runner->next_step)
        TRY(reach_step(arena, runner, sample->step, err));
    TRY(run_sample(arena, runner, sample, results, err));
    for (int i = 0; i < graph->outputs.count; i++) {
        const int state = state_with_output(model, graph->outputs.items[i]->name);
        if (state >= 0)
            TRY(context_read_state(arena, runner->context, state, NULL, &results[i], err));
    }
    for (int i = 0; i < graph->outputs.count; i++)
        PUSH(arena, *outputs, (NamedTensor){graph->outputs.items[i]->name, results[i]});
    return KILN_OK;
}

Status samples_follow_state(Arena *arena, Samples *samples, const EngineOptions *options, Error *err)
{
    if (!samples->model->states.count)
        return KILN_OK;
    EngineOptions quiet = *options;
    quiet.warns_outside_range = false;
    quiet.device.debug_dir = NULL;
    quiet.device.never_compiles = false;
    Engine *engine;
    Runner *guide = NEW(arena, Runner);
    TRY(engine_create(arena, samples->model, &quiet, &engine, err));
    TRY(runner_create(arena, engine, samples, guide, err));
    samples->guide = guide;
    return KILN_OK;
}
