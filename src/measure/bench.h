/* A context with its inputs in place, and the timing of its runs. */
#pragma once

#include "measure/timing.h"

typedef VEC(double) Times; /* in milliseconds */

typedef struct Bench {
    Arena *arena;
    const Backend *backend;
    const Reporter *reporter;
    Context *context;
    Tensor *inputs; /* these two in staging memory */
    void **outputs;
    int output_count;
} Bench;

/* One run's parts, in milliseconds: the host's, and then the device's. Each side starts at a time on the steady clock.
 */
typedef struct Phases {
    double enqueue_start, enqueue;
    double start, upload, compute, download;
} Phases;

typedef struct Measurement {
    Manner manner;
    double seconds;
    const char *task;
    int least_runs;
    Times times;
    VEC(Phases) phases;
} Measurement;

Status bench_open(Arena *arena, Engine *engine, const Tensor *inputs, Bench *bench, Error *err);
/* Fills in the times, of which there is at least one. */
Status bench_measure(const Bench *bench, Measurement *measurement, Error *err);
/* The same for several at once, each on a thread of its own. Gives the seconds that they took together. */
Status bench_measure_together(const Bench *benches, int count, Measurement *measurement, double *seconds, Error *err);

double total_of(const Times *times);
/* Adds "profile" and "roofline" to a report that has its latency. */
Status profile_kernels(const Bench *bench, Engine *engine, double seconds, json_t *report, Error *err);
