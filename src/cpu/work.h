/* What the CPU's kernels share. */
#pragma once

#include "plan/sharing.h"

/* A kernel made ready, and the room that it needs beside its buffers. */
typedef struct Task Task;

typedef struct Run {
    const Plan *plan;
    char *const *addresses; /* by buffer */
    char *scratch;          /* scratch_bytes, for all threads together */
    char *thread_scratch;   /* thread_bytes for each thread */
    size_t thread_bytes;
    Arena *arena; /* for anything else; freed after the kernel */
} Run;

typedef struct Preparation {
    Arena *arena;
    const Plan *plan;
    Sharing *sharing;
    struct Library *library;
    const Route *route;
    int threads; /* of the device. Fewer may be at work just now. */
} Preparation;

struct Task {
    const Kernel *kernel;
    Status (*run)(const Task *task, const Run *run, Error *err);
    const struct Steps *steps;
    void *state;
    size_t scratch_bytes, thread_bytes;
    bool packs_weights; /* so operand 1 is not read from its buffer */
};

/* In a parallel region. A task's own part comes first, and its steps use the end. */
char *thread_scratch(const Run *run);

/* An operand in FP32 and in order: where it lies if it is so already, or else converted into `room`. */
const float *operand_floats(const Run *run, const Operand *operand, float *room);
const float *as_floats(const char *buffer, const Operand *operand, float *room);
size_t operand_room(const Operand *operand);
/* For a contraction's results, if they cannot go where they will be stored. */
size_t sums_room(const Kernel *kernel);

/* Each of these returns whether it takes the kernel. */
bool prepare_depthwise(const Preparation *with, Task *task);
bool prepare_convolution(const Preparation *with, Task *task);
bool prepare_matmul(const Preparation *with, Task *task);
bool prepare_attention(const Preparation *with, Task *task);

Status run_custom(const Task *task, const Run *run, Error *err);

/* oneDNN's engine. */
struct Library *library_open(Arena *arena);
