/* What is known of a model before any shape is. */
#pragma once

#include "graph/graph.h"

typedef struct ScheduledNode {
    int place; /* among the nodes of all graphs, in the order in which they are written */
    const struct Operator *entry;
} ScheduledNode;

typedef struct Schedule {
    int value_count;
    int *last_use;   /* by Value.id: a place */
    bool *is_static; /* by Value.id: made from initializers alone, so any segment can lower it again */
    Table nodes;     /* from a node's address to its ScheduledNode */
    Bounds bounds;
    bool draws_random_numbers;
} Schedule;

/* The model must be checked, typed and at the newest opset. `given` are the optional inputs that will be in registers,
 * and may be null. The others keep their defaults. */
const Schedule *schedule_create(Arena *arena, const Model *model, const Values *given);
