#include "measure/check.h"

#include <math.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "data/random.h"
#include "data/results.h"
#include "measure/score.h"

enum { MOST_REMEMBERED_BYTES = 64 << 20 }; /* beyond this, memory does not grow with the data */

typedef struct Expectation {
    NamedTensors tensors;
    const Shape **shapes;
} Expectation;

struct Judge {
    Arena *arena;
    Engine *engine;
    Choices choices; /* none if the reference is saved outputs */
    Runner runner;
    Arena *runner_arena; /* null once every batch is remembered */
    bool has_looked_ahead;
    const char *saved;
    BatchSource listed; /* the saved outputs in order, unless they are a folder, which goes by name */
    const Samples *samples;
    const Limits *limits;
    const Model *model;
    Expectation *remembered; /* by batch */
    size_t remembered_bytes;
    double score;   /* the reference's; NaN until it is known */
    Table outlines; /* from the inputs' shapes to those of every value */
};

static Status create_reference(Judge *judge, EngineOptions options, Error *err)
{
    const Names taps = comparison_taps(judge->arena, judge->model, &judge->choices);
    options.taps = taps.items;
    options.tap_count = taps.count;
    options.warns_outside_range = false;
    return engine_create(judge->arena, judge->model, &options, &judge->engine, err);
}

Status judge_create(Arena *arena, const Model *model, const EngineOptions *options, const char *saved,
                    const Samples *samples, const Limits *limits, Judge **created, Error *err)
{
    Judge *judge = *created = NEW(arena, Judge);
    *judge = (Judge){arena,
                     .saved = saved,
                     .samples = samples,
                     .limits = limits,
                     .model = model,
                     .score = NAN,
                     .remembered = NEW_ARRAY(arena, Expectation, samples_count(samples))};
    TRY(limits_match(limits, model, err));
    const Names outputs = value_names(arena, &model->graph->outputs);
    if (saved && !is_folder(saved))
        TRY(batches_open(arena, saved, &outputs, model->bounds.unpacked_bytes, &judge->listed, err));
    if (judge->listed.file_count && judge->listed.file_count < samples_count(samples))
        return fail(err, KILN_BAD_DATA, "%s has %d batch(es), and the data has %d", saved, judge->listed.file_count,
                    samples_count(samples));
    judge->choices = find_choices(arena, model);
    if (saved)
        judge->choices.all.count = 0;
    TRY(create_reference(judge, *options, err));
    judge->runner_arena = arena_create(arena);
    return runner_create(judge->runner_arena, judge->engine, samples, &judge->runner, err);
}

const Samples *judge_samples(const Judge *judge)
{
    return judge->samples;
}

static Status find_shapes(Arena *scratch, Judge *judge, const Sample *sample, const Shape ***shapes, Error *err)
{
    const Model *model = engine_model(judge->engine);
    const size_t size = model->graph->inputs.count * sizeof(Shape);
    Shape *inputs = arena_alloc(scratch, size, 1);
    for (int i = 0; i < model->graph->inputs.count; i++)
        inputs[i] = sample->inputs[judge->runner.sources[i]].shape;
    if ((*shapes = table_get(&judge->outlines, inputs, size)))
        return KILN_OK;
    Outline outline;
    TRY(engine_outline(scratch, judge->engine, inputs, &outline, err));
    *shapes = NEW_ARRAY(judge->arena, const Shape *, model->value_count);
    for (int id = 0; id < model->value_count; id++)
        (*shapes)[id] = outline.shapes[id] ? arena_copy(judge->arena, outline.shapes[id], sizeof(Shape)) : NULL;
    table_set(judge->arena, &judge->outlines, inputs, size, *shapes);
    return KILN_OK;
}

static Status read_saved(Arena *scratch, const Judge *judge, const Sample *sample, Expectation *expected, Error *err)
{
    if (!judge->listed.file_count)
        return results_read(scratch, judge->saved, sample->stem, sample->filling, judge->model->bounds.unpacked_bytes,
                            &expected->tensors, err);
    Batch batch;
    TRY(batches_read(scratch, &judge->listed, sample->index, &batch, err));
    expected->tensors = batch.tensors;
    const Values *ports = &engine_model(judge->engine)->graph->outputs;
    for (NamedTensor *raw = batch.tensors.items; raw < batch.tensors.items + batch.tensors.count; raw++) {
        const Value *port = raw->is_raw ? ports->items[values_find(ports, raw->name)] : NULL;
        if (port)
            TRY(add_context(
                err,
                array_adopt_raw(raw, port->type,
                                expected->shapes[port->id] ? expected->shapes[port->id] : &port->declared.shape, err),
                "the reference for \"%s\"", raw->name));
    }
    return KILN_OK;
}

static Status expect(Arena *scratch, Judge *judge, const Sample *sample, Expectation *expected, Error *err)
{
    Expectation *remembered = &judge->remembered[sample->index];
    *expected = *remembered;
    if (expected->shapes)
        return KILN_OK;
    TRY(find_shapes(scratch, judge, sample, &expected->shapes, err));
    if (judge->saved)
        return read_saved(scratch, judge, sample, expected, err);
    TRY(runner_run(scratch, &judge->runner, sample, &expected->tensors, err));
    for (int i = 0; i < expected->tensors.count; i++)
        judge->remembered_bytes += tensor_bytes(&expected->tensors.items[i].tensor);
    if (judge->remembered_bytes > MOST_REMEMBERED_BYTES)
        return KILN_OK;
    for (int i = 0; i < expected->tensors.count; i++) {
        const NamedTensor *named = &expected->tensors.items[i];
        PUSH(judge->arena, remembered->tensors,
             (NamedTensor){named->name, tensor_convert(judge->arena, &named->tensor, named->tensor.type)});
    }
    remembered->shapes = expected->shapes;
    return KILN_OK;
}

static Status remember(void *state, Arena *arena, const Sample *sample, Error *err)
{
    Judge *judge = state;
    return judge->remembered_bytes <= MOST_REMEMBERED_BYTES ? expect(arena, judge, sample, &(Expectation){0}, err)
                                                            : KILN_OK;
}

/* If the reference can finish first, its weights and the candidate's are never on the device together. */
static Status look_ahead(Arena *scratch, Judge *judge, Error *err)
{
    if (judge->has_looked_ahead || judge->saved)
        return KILN_OK;
    judge->has_looked_ahead = true;
    TRY(samples_visit(scratch, judge->samples, &engine_options(judge->engine)->device.reporter, "Running the reference",
                      remember, judge, err));
    if (judge->remembered_bytes <= MOST_REMEMBERED_BYTES) {
        arena_destroy(judge->runner_arena);
        judge->runner_arena = NULL;
    }
    return KILN_OK;
}

typedef struct Trial {
    Judge *judge;
    Comparison *comparison;
    Runner as_shipped, replaying;
    bool nudges_inputs;
    const char *folders[2]; /* for the score: of the candidate's outputs, and of the reference's. Each may be null. */
} Trial;

static Status save_for_score(Arena *arena, const Trial *trial, const Sample *sample, const NamedTensors *const *outputs,
                             Error *err)
{
    for (int i = 0; i < 2; i++) {
        if (!trial->folders[i])
            continue;
        const char *path;
        TRY(result_path(arena, trial->folders[i], sample->stem, &path, err));
        TRY(results_write(arena, path, outputs[i]->items,
                          (int)min_i64(outputs[i]->count, trial->judge->model->graph->outputs.count), sample->filling,
                          err));
    }
    return KILN_OK;
}

/* The candidate again, with the reference's picks. Its outputs are in the order that replaying_model gives them. */
static Status replay(Arena *arena, const Trial *trial, const Sample *sample, const Expectation *expected,
                     Observation *observation, Error *err)
{
    const Choices *choices = &trial->judge->choices;
    const Graph *own = trial->as_shipped.model->graph;
    VEC(Tensor) inputs = {0};
    for (int i = 0; i < own->inputs.count; i++)
        PUSH(arena, inputs, sample->inputs[trial->as_shipped.sources[i]]);
    for (int i = 0; i < choices->all.count; i++) {
        const Values *replaced = &choices->all.items[i].replaced;
        for (int j = 0; j < replaced->count; j++)
            PUSH(arena, inputs, *named_tensor_find(&expected->tensors, replaced->items[j]->name));
    }
    const Sample fed = {.inputs = inputs.items, .index = sample->index};
    NamedTensors *results = &observation->replayed;
    TRY(add_context(err, runner_run(arena, &trial->replaying, &fed, results, err), "with the reference's choices"));
    Tensor *own_picks = NEW_ARRAY(arena, Tensor, choices->all.count);
    NamedTensor *next = results->items + own->outputs.count;
    for (int i = 0; i < choices->all.count; i++) {
        const Values *entering = &choices->all.items[i].entering;
        for (int j = 0; j < entering->count; j++)
            next++->name = entering->items[j]->name;
        own_picks[i] = next++->tensor;
    }
    observation->own_picks = own_picks;
    return KILN_OK;
}

/* Moves FP32 inputs by about their last bit. Whole numbers stay, since they may be counts or positions. */
static Sample nudged(Arena *arena, const Samples *samples, const Sample *sample)
{
    const int count = samples->model->graph->inputs.count;
    Tensor *inputs = arena_copy(arena, sample->inputs, count * sizeof(Tensor));
    for (int i = 0; i < count; i++) {
        if (inputs[i].type != KILN_F32)
            continue;
        inputs[i] = tensor_convert(arena, &inputs[i], KILN_F32);
        const float *noise = random_tensor(arena, KILN_F32, &inputs[i].shape, i + 1, 0).data;
        float *values = inputs[i].data;
        for (int64_t at = 0, end = shape_count(&inputs[i].shape); at < end; at++)
            if (values[at] != floorf(values[at]))
                values[at] = nextafterf(values[at], copysignf(INFINITY, noise[at]));
    }
    Sample moved = *sample;
    moved.inputs = inputs;
    return moved;
}

static Status try_sample(void *state, Arena *arena, const Sample *sample, Error *err)
{
    Trial *trial = state;
    Judge *judge = trial->judge;
    Expectation expected;
    TRY(expect(arena, judge, sample, &expected, err));
    Observation observation = {judge->samples, sample, expected.shapes, expected.tensors};
    const Sample fed = trial->nudges_inputs ? nudged(arena, judge->samples, sample) : *sample;
    TRY(runner_run(arena, &trial->as_shipped, &fed, &observation.shipped, err));
    TRY(save_for_score(arena, trial, sample, (const NamedTensors *[]){&observation.shipped, &expected.tensors}, err));
    if (trial->replaying.context)
        TRY(replay(arena, trial, &fed, &expected, &observation, err));
    return comparison_add(trial->comparison, &observation, err);
}

/* A candidate that lacks one of the reference's choices is judged only as it ships. */
static Status start_replaying(Arena *arena, Trial *trial, const Engine *candidate, Error *err)
{
    const Model *model = replaying_model(arena, engine_model(candidate), &trial->judge->choices);
    if (!model)
        return KILN_OK;
    EngineOptions options = *engine_options(candidate);
    options.shapes = (ShapeRange){0};
    options.warns_outside_range = false;
    Engine *engine;
    TRY(engine_create(arena, model, &options, &engine, err));
    return runner_create(arena, engine, &(Samples){model}, &trial->replaying, err);
}

static Status hold_trial(Arena *scratch, Trial *trial, Engine *candidate, const Samples *samples, Error *err)
{
    Judge *judge = trial->judge;
    TRY(look_ahead(scratch, judge, err));
    TRY(runner_create(scratch, candidate, samples, &trial->as_shipped, err));
    if (judge->choices.all.count)
        TRY(start_replaying(scratch, trial, candidate, err));
    return samples_visit(scratch, samples, &engine_options(candidate)->device.reporter, "Checking", try_sample, trial,
                         err);
}

static Status reach_verdict(Arena *arena, const Trial *trial, Verdict *verdict, Error *err)
{
    Judge *judge = trial->judge;
    const Reporter *reporter = &engine_options(judge->engine)->device.reporter;
    *verdict = comparison_verdict(arena, trial->comparison, judge->limits, judge->samples->invented);
    if (!judge->limits->score)
        return KILN_OK;
    double score;
    if (trial->folders[1])
        TRY(run_score(arena, judge->limits->score, trial->folders[1], reporter, &judge->score, err));
    TRY(run_score(arena, judge->limits->score, trial->folders[0], reporter, &score, err));
    weigh_scores(arena, judge->score, score, judge->limits, verdict);
    return KILN_OK;
}

static Status try_engine(Arena *arena, Arena *scratch, Judge *judge, Engine *candidate, Verdict *verdict, Error *err)
{
    Trial trial = {judge, comparison_create(scratch, judge->model, &judge->choices, judge->limits)};
    if (judge->limits->score)
        TRY(temporary_folder(scratch, &trial.folders[0], err));
    if (judge->limits->score && isnan(judge->score))
        TRY(temporary_folder(scratch, &trial.folders[1], err));
    TRY(hold_trial(scratch, &trial, candidate, judge->samples, err));
    return reach_verdict(arena, &trial, verdict, err);
}

Status judge_engine(Arena *arena, Judge *judge, Engine *candidate, Verdict *verdict, Error *err)
{
    Arena *scratch = arena_create(arena);
    const Status status = try_engine(arena, scratch, judge, candidate, verdict, err);
    arena_destroy(scratch);
    return status;
}

/* A well-conditioned model moves by about a thousandth of FP32's limit. */
Status judge_conditioning(Arena *arena, Judge *judge, Verdict *verdict, Error *err)
{
    enum { MOST_BATCHES = 4 };
    const double most_movement = default_limit(KILN_F32, METRIC_NRMSE) / 10;
    Arena *scratch = arena_create(arena);
    const Limits none = {.none = true};
    const Samples few = samples_first(judge->samples, MOST_BATCHES);
    EngineOptions options = *engine_options(judge->engine);
    options.tap_count = 0;
    options.device.route = (Route){0};
    Engine *fused;
    Trial trial = {judge, comparison_create(scratch, judge->model, &judge->choices, &none), .nudges_inputs = true};
    TRY(engine_create(scratch, judge->model, &options, &fused, err));
    TRY(hold_trial(scratch, &trial, fused, &few, err));
    const double movement = comparison_verdict(scratch, trial.comparison, &none, false).worst_nrmse;
    arena_destroy(scratch);
    if (movement > most_movement)
        verdict->summary =
            arena_format(arena, "%s. The model is ill-conditioned: FP32's own rounding moves it by an nrmse of %.2g",
                         verdict->summary, movement);
    json_object_update_new(verdict->report,
                           json_pack("{so so sb}", "summary", json_name(verdict->summary), "fp32_nrmse",
                                     json_measure(movement), "is_ill_conditioned", movement > most_movement));
    return KILN_OK;
}
