/* The engine's plans, as one context has made them ready to run. It keeps those that it used last. */
#pragma once

#include "engine/internal.h"
#include "engine/pool.h"

/* A segment, ready to run. */
typedef struct Stage {
    Arena *arena;
    const Graph *graph;
    const Segment *segment;
    const Plan *plan; /* null if there is nothing to compute */
    Executable *executable;
    void **inputs, **outputs;
    size_t *output_bytes;
    Allocation **allocations; /* for the outputs, and then the inputs */
    double *milliseconds;

    /* Those come from one of these: */
    const PlannedSegment *planned;
    Member *member;
    bool roams; /* it moves to each new shape of its class */
} Stage;

enum { MOST_KEPT_STAGES = 64 };

typedef struct Stages {
    Arena *arena; /* with no parent, since a forked child may have to leave it as it is */
    Engine *engine;
    Queue *queue;
    VEC(Stage *) kept; /* the last used comes last */
    Shape *input_shapes;
    /* Shapes that a roaming stage has served. One that comes again gets a stage of its own. */
    Membership passed[MOST_KEPT_STAGES];
    int passed_count;
    /* The last run's shape, how far that was from the one before, and whether that step was taken twice in a row. */
    Membership last;
    Point step;
    bool is_steady;
} Stages;

void stages_open(Arena *arena, Engine *engine, Queue *queue, Stages *stages);
/* Plans it if it must. The stage lasts at least until the next call of either function. */
Status stages_find(Stages *stages, const SegmentStart *start, Stage **found, Error *err);
/* Once a run is queued. If shapes grow steadily, as a cache does, it makes the next one ready while the device works.
 */
void stages_anticipate(Stages *stages);
