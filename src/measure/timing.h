/* Latency and throughput by the device's own clock, and the time of each kernel. */
#pragma once

#include "engine/engine.h"

typedef struct TimingOptions {
    double warm_up, duration; /* in seconds */
    bool profiles;
} TimingOptions;

/* Adds "latency_ms", "throughput", "without_graph", "with_transfers" and perhaps "profile" to the report. */
Status time_engine(Arena *arena, Engine *engine, const Tensor *inputs, const TimingOptions *options, json_t *report,
                   Error *err);
