/* What the CUDA back end shares: cuda.c has devices and queues, executable.c plans, and tactics.c their variants. */
#pragma once

#include "cuda/device/compiler.h"
#include "cuda/device/driver.h"
#include "cuda/device/timing_cache.h"
#include "cuda/emit/draft.h"
#include "plan/backend.h"

struct Device {
    Arena *arena;
    DeviceOptions options;
    const char *description;
    Driver driver; /* without a context, if the device only compiles */
    Gpu gpu;
    Compiler compiler;
    TimingCache timings;
    Sharing sharing;
    bool lacks_fp8; /* and has not yet said so */
};

struct Queue {
    Arena *arena;
    const Driver *driver;
    Handle stream, own_stream; /* the first may be the caller's */
    Handle handover;           /* an event, to order one after the other */
    bool is_behind;            /* `stream` has yet to be told to wait for it */
    VEC(Handle) events;
    int marks;
};

/* Before anything is put on the queue's stream. */
Status enter_queue(Queue *queue, Error *err);

/* The variant that won its timing, or else the first. */
void draft_best(Arena *arena, const Device *device, const Plan *plan, const Kernel *kernel, Draft *draft);
enum { BEST_VARIANT = -1 };
/* With a variant for each kernel. */
Status prepare_variants(Arena *arena, Device *device, const Plan *plan, const int *variants, Executable **prepared,
                        Error *err);
/* Takes one kernel from another executable of the plan. Both must have run last on the bindings that will be used. */
void adopt_variant(Executable *executable, const Executable *from, int kernel);

uint64_t cuda_identify(Arena *arena, const Device *device, const Plan *plan);
Status cuda_tune(Device *device, const Plan *plan, Error *err);
Status cuda_survey(Device *device, const Plan *plan, Error *err);
Status cuda_prepare(Arena *arena, Device *device, const Plan *plan, Executable **prepared, Error *err);
Status cuda_run(Queue *queue, Executable *executable, const Bindings *bindings, Launch launch, Error *err);
Status cuda_profile(Queue *queue, Executable *executable, const Bindings *bindings, double *milliseconds, Error *err);
