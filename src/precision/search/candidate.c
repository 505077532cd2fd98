#include "precision/search/candidate.h"

#include <math.h>

#include "cuda/cuda.h"
#include "measure/samples.h"
#include "tune/tactics.h"

static void inherit_kernels(const Destination *destination, Engine *engine)
{
    if (!destination->predecessor)
        return;
    engine_import_cache(engine, destination->predecessor->kernels);
    selector_import_winners(engine_selector(engine), destination->predecessor->tactics);
}

Status candidate_engine(Arena *arena, const Destination *destination, const Candidate *candidate, Engine **engine,
                        Error *err)
{
    EngineOptions options = destination->options;
    if (!destination->is_engine)
        options.device.route = route_reference();
    if (candidate->has_tf32)
        TRY(route_parse(&options.device.route, "-tf32=on", err));
    TRY(engine_create(arena, candidate->model, &options, engine, err));
    inherit_kernels(destination, *engine);
    return KILN_OK;
}

Status candidate_compile(Arena *arena, const Destination *destination, Engine *engine, Error *err)
{
    if (!destination->is_engine || destination->target)
        return KILN_OK;
    return destination->predecessor ? engine_compile(engine, err) : tune_and_compile(arena, engine, err);
}

Status engine_for_target(Arena *arena, const Destination *destination, const Model *model, const Engine *like,
                         Engine **engine, Error *err)
{
    EngineOptions options = *engine_options(like);
    options.backend = &cuda_backend;
    options.device.target = destination->target;
    TRY(engine_create(arena, model, &options, engine, err));
    inherit_kernels(destination, *engine);
    return KILN_OK;
}

Status folds_norms(Arena *arena, const Destination *destination, const Model *model, bool *does, Error *err)
{
    Arena *scratch = arena_create(arena);
    Engine *engine;
    TRY(engine_create(scratch, model, &destination->options, &engine, err));
    if (destination->target)
        TRY(engine_for_target(scratch, destination, model, engine, &engine, err));
    const Route *route = &destination->options.device.route;
    *does = engine_selector(engine)->hardware.has_wgmma && route_is(route, KNOB_FOLD_NORMS, "on");
    arena_destroy(scratch);
    return KILN_OK;
}

Status time_candidate(Arena *arena, const Destination *destination, const Model *model, Engine *engine,
                      NodeTimes *times, Error *err)
{
    Arena *scratch = arena_create(arena);
    Engine *timed = engine;
    if (destination->target)
        TRY(engine_for_target(scratch, destination, model, engine, &timed, err));
    const Samples random = samples_invent(scratch, engine_model(timed), destination->options.shapes.opt);
    TRY(time_nodes(scratch, timed, random.invented, times, err));
    arena_destroy(scratch);
    return KILN_OK;
}

bool can_race(const Destination *destination)
{
    return destination->options.backend == &cuda_backend && !destination->target;
}

/* A load of a small engine can be 2% slower than the next, so each side has several, and its best counts. */
Status race_candidate(Arena *arena, const Destination *destination, Engine *engine, const Candidate *rival,
                      double *ratio, Error *err)
{
    enum { MOST_ENGINES = 6, SMALL_BYTES = 256 << 20 };
    const double seconds = 0.8;
    const Shape *shapes = destination->options.shapes.opt;
    Outline outline;
    TRY(engine_outline(arena, engine, shapes, &outline, err));
    const Memory memory = outline_memory(&outline);
    const int count = memory.weights + memory.ports + memory.workspace <= SMALL_BYTES ? MOST_ENGINES : 2;
    Engine *engines[MOST_ENGINES] = {engine};
    for (int i = 1; i < count; i++) {
        if (i % 2)
            TRY(candidate_engine(arena, destination, rival, &engines[i], err));
        else
            TRY(engine_create(arena, engine_model(engine), engine_options(engine), &engines[i], err));
        TRY(tune_and_compile(arena, engines[i], err));
    }
    double milliseconds[MOST_ENGINES], least[] = {INFINITY, INFINITY};
    TRY(time_in_turn(arena, engines, count, samples_invent(arena, rival->model, shapes).invented, seconds / count,
                     milliseconds, err));
    for (int i = 0; i < count; i++)
        least[i % 2] = fmin(least[i % 2], milliseconds[i]);
    *ratio = least[0] / least[1];
    return KILN_OK;
}
