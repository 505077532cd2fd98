/* A task is a kernel made ready to run. A family of the CPU writes one. */
#pragma once

#include <omp.h>

#include "plan/family.h"
#include "plan/sharing.h"

typedef struct Run {
    const Plan *plan;
    char *const *addresses; /* by buffer */
    char *scratch;          /* scratch_bytes, for all threads together */
    char *thread_scratch;   /* thread_bytes for each thread */
    size_t thread_bytes;
    Arena *arena; /* for anything else; freed after the kernel */
} Run;

typedef struct Task Task;
struct Task {
    const Kernel *kernel;
    Status (*run)(const Task *task, const Run *run, Error *err);
    const struct Steps *steps; /* if the kernel has any */
    void *state;
    size_t scratch_bytes, thread_bytes; /* the room that it needs beside its buffers */
    bool packs_weights;                 /* so operand 1 is not read from its buffer */
};

/* The task comes with its kernel. A family gives it `run`, and whatever else that needs. Unless the family prepares
 * `steps` too, they are those of the task's kernel. */
struct Draft {
    Arena *arena;
    const Plan *plan;
    Sharing *sharing;
    struct OneDnn *onednn;
    int threads; /* of the device. Fewer may be at work just now. */
    Task *task;
};

/* In a parallel region. A task's own part comes first, and its steps use the end. */
static inline char *thread_scratch(const Run *run)
{
    return run->thread_scratch + omp_get_thread_num() * run->thread_bytes;
}
