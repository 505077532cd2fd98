/* What contexts and outlines need of their engine. */
#pragma once

#include "engine/classes/atlas.h"
#include "engine/engine.h"
#include "engine/plans.h"
#include "engine/state_layout.h"
#include "engine/walk.h"

struct Engine {
    EngineOptions options;
    Model *model;
    const Schedule *schedule;
    StateLayouts states;
    Device *device;
    PlanCache plans;
    const Atlas *atlas;      /* null until the range is learned, and without one */
    int64_t ready_workspace; /* that each context starts with, once it is preloaded */
    _Atomic int planners;    /* threads that may be holding a lock of the engine's or the device's */
    _Atomic int planning_at; /* their fork depth. An ancestor's thread will never let go. */
    int fork_depth;          /* at which it was made */
    _Atomic int64_t runs;    /* so far, if the model draws random numbers */
};

/* Brings a model to the one form that lowerings know. */
Status model_prepare(Model *model, Error *err);

/* Lowers a segment and plans it, through the cache of plans. The result lasts as long as `holder`. */
Status engine_find_or_plan(Arena *holder, Engine *engine, const SegmentStart *start, const PlannedSegment **found,
                           Error *err);
/* Against --max-workspace. */
Status engine_check_workspace(const Engine *engine, const Plan *plan, Error *err);

/* An outline in which every number that data decides is `guess`. */
enum { TYPICAL_GUESS = 2 };
Status outline_with_guess(Arena *arena, const Engine *engine, const Shape *input_shapes, int64_t guess,
                          Outline *outline, Error *err);

/* Fails for an engine on a GPU, in a child of the process that made it. */
Status engine_check_process(const Engine *engine, Error *err);

/* `guarded`, for any work that takes a lock of the engine's or the device's. It fails where a fork may have left one
 * locked. */
Status engine_while_planning(Engine *engine, Status (*work)(void *state, Error *err), void *state, Error *err);
