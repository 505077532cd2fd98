#include "measure/check.h"

#include <math.h>
#include <string.h>

#include "base/file.h"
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

/* An engine that also gives whatever enters the choices of `like`, as far as it has tensors of those names. */
static Status create_with_taps(Arena *arena, const Model *model, const Model *like, EngineOptions options,
                               Engine **engine, Error *err)
{
    const Values entering = find_choices(arena, like).entering;
    Names taps = {0};
    for (int i = 0; i < entering.count; i++)
        if (model_has_name(model, NAME_OF_VALUE, entering.items[i]->name))
            PUSH(arena, taps, entering.items[i]->name);
    options.taps = taps.items;
    options.tap_count = taps.count;
    options.warns_outside_range = false;
    return engine_create(arena, model, &options, engine, err);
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
    TRY(create_with_taps(arena, model, model, *options, &judge->engine, err));
    judge->runner_arena = arena_create(arena);
    return runner_create(judge->runner_arena, judge->engine, samples, &judge->runner, err);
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
    for (int i = 0; judge->remembered_bytes <= MOST_REMEMBERED_BYTES && i < expected->tensors.count; i++) {
        const NamedTensor *named = &expected->tensors.items[i];
        PUSH(judge->arena, remembered->tensors,
             (NamedTensor){named->name, tensor_convert(judge->arena, &named->tensor, named->tensor.type)});
    }
    if (judge->remembered_bytes <= MOST_REMEMBERED_BYTES)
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
    Runner as_shipped, with_taps;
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

static Status try_sample(void *state, Arena *arena, const Sample *sample, Error *err)
{
    Trial *trial = state;
    Expectation expected;
    NamedTensors actual = {0};
    TRY(expect(arena, trial->judge, sample, &expected, err));
    TRY(runner_run(arena, &trial->as_shipped, sample, &actual, err));
    TRY(save_for_score(arena, trial, sample, (const NamedTensors *[]){&actual, &expected.tensors}, err));
    if (trial->with_taps.context)
        TRY(runner_run(arena, &trial->with_taps, sample, &actual, err));
    return comparison_add(trial->comparison, &actual, &expected.tensors, expected.shapes, err);
}

static Status hold_trial(Arena *scratch, Trial *trial, Engine *candidate, Error *err)
{
    Judge *judge = trial->judge;
    TRY(look_ahead(scratch, judge, err));
    for (int i = 0; judge->limits->score && i < 1 + !!isnan(judge->score); i++)
        TRY(temporary_folder(scratch, &trial->folders[i], err));
    TRY(runner_create(scratch, candidate, judge->samples, &trial->as_shipped, err));
    if (engine_options(judge->engine)->tap_count && !judge->saved) {
        Engine *tapped;
        TRY(create_with_taps(scratch, engine_model(candidate), judge->model, *engine_options(candidate), &tapped, err));
        TRY(runner_create(scratch, tapped, judge->samples, &trial->with_taps, err));
    }
    return samples_visit(scratch, judge->samples, &engine_options(candidate)->device.reporter, "Checking", try_sample,
                         trial, err);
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

Status judge_engine(Arena *arena, Judge *judge, Engine *candidate, Verdict *verdict, Error *err)
{
    Arena *scratch = arena_create(arena);
    Trial trial = {judge, comparison_create(scratch, judge->model, judge->limits)};
    Status status = hold_trial(scratch, &trial, candidate, err);
    if (status == KILN_OK)
        status = reach_verdict(arena, &trial, verdict, err);
    arena_destroy(scratch);
    return status;
}
