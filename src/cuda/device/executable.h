/* A plan on the GPU. executable.c gives each kernel its code, arguments and constants, and launching.c runs them. */
#pragma once

#include "cuda/device/device.h"

/* A task's place in the CUDA graph. Its arguments and its grid can be changed there, but not these. */
typedef struct GraphNode {
    Handle handle;
    const Binary *binary;
    bool starts_late;
} GraphNode;

typedef struct Task {
    Draft draft;
    const char *text; /* only if its code was not loaded yet */
    Binary *binary;
    char *arguments, *packed_weights;
    bool is_stale;    /* its kernel has changed, so nothing above may be read */
    bool is_bound;    /* its arguments have their addresses */
    bool is_in_graph; /* as it is now */
} Task;

/* Constants that a plan has for one shape only. Work that is queued may still read them, so they go in batches. */
typedef struct Passing {
    Arena *arena;
    int64_t count, bytes;
} Passing;

struct Executable {
    Arena *arena;
    Device *device;
    const Plan *plan;
    Task *tasks;
    char **addresses; /* by buffer */

    /* Constants, as they were at the first shape, stay for as long as the executable does. */
    uint64_t *first_constants, *first_weights; /* by buffer, and by kernel */
    Table lasting;                             /* their addresses, in each way that they have been packed */
    Passing passing;
    Changes changes;
    Arena *redrafts; /* of the kernels that change with the shape */

    bool *has_moved; /* by buffer */
    bool has_run;    /* on those addresses */
    Launch last_launch;
    int reshaped; /* how many kernels have been since that run */
    Arena *graph_arena;
    Handle graph;
    GraphNode *nodes; /* by kernel */
    double *marks;
};

/* Makes those afresh that are stale, among the tasks from `first` up to `end`. None before them may be stale. */
Status refresh_tasks(Executable *executable, int first, int end, Error *err);
