/* What the two halves of the CUDA back end share: cuda.c has devices and queues, and executable.c has plans. */
#pragma once

#include "cuda/compiler.h"
#include "cuda/draft.h"
#include "cuda/driver.h"
#include "plan/backend.h"

struct Device {
    Arena *arena;
    DeviceOptions options;
    const char *description;
    Driver driver; /* without a context, if the device only compiles */
    Gpu gpu;
    Compiler compiler;
    Sharing sharing;
};

struct Queue {
    Arena *arena;
    const Driver *driver;
    Handle stream;
    VEC(Handle) events;
    int marks;
};

Status cuda_survey(Device *device, const Plan *plan, Error *err);
Status cuda_prepare(Arena *arena, Device *device, const Plan *plan, Executable **prepared, Error *err);
Status cuda_run(Queue *queue, Executable *executable, const Bindings *bindings, Launch launch, Error *err);
Status cuda_profile(Queue *queue, Executable *executable, const Bindings *bindings, double *milliseconds, Error *err);
