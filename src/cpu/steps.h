/* Runs a kernel's steps over tiles that fit the first-level cache, one vector loop for each step. */
#pragma once

#include "cpu/task.h"

typedef struct Steps Steps;

const Steps *steps_prepare(Arena *arena, const Kernel *kernel);
size_t steps_thread_bytes(const Steps *steps);
/* How a contraction hands over results of a type: INT32 as it is, and all else in its held_type. */
DType steps_result_type(DType type);

/* On all threads. `results` are those of a contraction, in order, in their steps_result_type. */
void steps_run(const Steps *steps, const Run *run, const void *results);

/* An epilogue on the calling thread, for the points from `first` up to `end`. `results` begins at `first`, and is
 * FP32 or INT32. */
void steps_run_range(const Steps *steps, const Run *run, const void *results, int64_t first, int64_t end);

/* Whether a contraction may put its results where they will be stored, and where that is. */
bool steps_can_be_in_place(const Kernel *kernel);
float *steps_in_place(const Steps *steps, const Run *run);
