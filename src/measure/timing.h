/* Latency and throughput by the device's own clock, and the time of each kernel. */
#pragma once

#include "engine/engine.h"

typedef struct Manner {
    bool has_no_graph, has_transfers;
} Manner;

typedef struct TimingOptions {
    double warm_up, duration; /* in seconds */
    bool profiles;
    bool is_brief; /* in `manner` alone, as it also is if that is not the plain one */
    Manner manner;
    int streams, least_runs; /* each may be zero */
    bool traces;
} TimingOptions;

/* Adds "latency_ms" and "throughput" to the report, and as asked "without_graph", "with_transfers", "profile" and
 * "trace". */
Status time_engine(Arena *arena, Engine *engine, const Tensor *inputs, const TimingOptions *options, json_t *report,
                   Error *err);

/* For a GPU that is not here, from the estimates of its tactics: the "median" of "latency_ms", and a "profile". */
Status estimate_engine(Arena *arena, Engine *engine, json_t *report, Error *err);

/* The median of each engine over `seconds`, in short turns, so that a drifting clock treats them all alike. */
Status time_in_turn(Arena *arena, Engine *const *engines, int count, const Tensor *inputs, double seconds,
                    double *milliseconds, Error *err);

/* A model's time, shared out among its products. A kernel with no product counts towards the next that has one. */
typedef struct NodeTimes {
    Arena *arena; /* the caller sets this */
    double total;
    bool is_estimate; /* for a GPU that is not here, from each kernel's floor */
    Table by_node;
} NodeTimes;

Status time_nodes(Arena *arena, Engine *engine, const Tensor *inputs, NodeTimes *times, Error *err);
double node_time(const NodeTimes *times, const char *node);
