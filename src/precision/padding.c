#include "precision/padding.h"

typedef struct NanSearch {
    const Samples *samples;
    Runner runner;
} NanSearch;

static Status follow_nan(void *state, Arena *arena, const Sample *sample, Error *err)
{
    const NanSearch *search = state;
    const char *input = input_with_nan(arena, search->samples, sample);
    if (!input)
        return KILN_OK;
    NamedTensors outputs = {0};
    TRY(runner_run(arena, &search->runner, sample, &outputs, err));
    for (const NamedTensor *output = outputs.items; output < outputs.items + outputs.count; output++)
        if (holds_nan(arena, &output->tensor))
            return fail(err, KILN_BAD_DATA,
                        "input \"%s\" holds NaN, which reaches the output \"%s\"; replace it, or leave the file out",
                        input, output->name);
    return KILN_OK;
}

Status refuse_unmasked_nan(Arena *arena, const Samples *samples, const EngineOptions *options, Error *err)
{
    Arena *scratch = arena_create(arena);
    NanSearch search = {samples};
    Engine *engine;
    TRY(engine_create(scratch, samples->model, options, &engine, err));
    TRY(runner_create(scratch, engine, samples, &search.runner, err));
    TRY(samples_visit(scratch, samples, &options->device.reporter, "Following NaN", follow_nan, &search, err));
    arena_destroy(scratch);
    return KILN_OK;
}
