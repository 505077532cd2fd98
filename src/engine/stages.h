/* The engine's plans, as one context has made them ready to run. It keeps those that it used last. */
#pragma once

#include "engine/internal.h"
#include "engine/pool.h"

/* A segment, ready to run. */
typedef struct Stage {
    Arena *arena;
    const PlannedSegment *planned;
    Executable *executable;
    void **inputs, **outputs;
    Allocation **allocations; /* for the outputs, and then the inputs */
    double *milliseconds;
} Stage;

typedef struct Stages {
    Arena *arena; /* with no parent, since a forked child may have to leave it as it is */
    Engine *engine;
    Queue *queue;
    VEC(Stage *) kept; /* the last used comes last */
} Stages;

void stages_open(Arena *arena, Engine *engine, Queue *queue, Stages *stages);
/* Plans it if it must. The stage lasts at least until the next call. */
Status stages_find(Stages *stages, const SegmentStart *start, Stage **found, Error *err);
