/* What contexts and outlines need of their engine. */
#pragma once

#include <pthread.h>

#include "engine/walk.h"

struct Engine {
    EngineOptions options;
    Model *model;
    const Schedule *schedule;
    Device *device;
    pthread_mutex_t lock; /* around whatever changes the device */
    _Atomic int64_t runs; /* so far, if the model draws random numbers */
};

/* Brings a model to the one form that lowerings know. */
Status model_prepare(Model *model, Error *err);

/* Lowers a segment and plans it. The plan is null if there is nothing to compute. */
Status engine_plan_segment(Arena *arena, const Engine *engine, const SegmentStart *start, Segment *segment, Plan **plan,
                           Error *err);

/* `guarded`, with the lock held. */
Status engine_exclusively(Engine *engine, Status (*work)(void *state, Error *err), void *state, Error *err);
