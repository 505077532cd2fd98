/* The segments that one context has planned. It keeps those that were used last. */
#pragma once

#include "engine/internal.h"
#include "engine/pool.h"

/* A segment, ready to run. */
typedef struct Stage {
    Arena *arena;
    const Schedule *schedule;
    const Graph *graph;
    const Node *first;
    uint64_t signature;
    Segment segment;
    Plan *plan;
    Executable *executable;
    void **inputs, **outputs;
    Allocation **allocations; /* for the outputs, and then the inputs */
    double *milliseconds;
} Stage;

typedef struct Stages {
    Arena *arena; /* which must go with the engine locked */
    Engine *engine;
    Queue *queue;
    VEC(Stage *) kept; /* the last used comes last */
} Stages;

void stages_open(Arena *arena, Engine *engine, Queue *queue, Stages *stages);
/* Plans it if it must. The stage lasts at least until the next call. */
Status stages_find(Stages *stages, const SegmentStart *start, Stage **found, Error *err);
