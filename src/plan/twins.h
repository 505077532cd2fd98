/* The layers of a deep model repeat. Twins are kernels that differ only in which buffers they use, so what is worked
 * out for the first of them, such as its tactic and its code, serves the rest. */
#pragma once

#include "plan/plan.h"

/* Sets each kernel's `twin_distance`. */
void find_twins(Arena *scratch, Plan *plan);

/* A hash that twins share. `room` is for its use. */
uint64_t twin_key(const Plan *plan, const Kernel *kernel, Text *room);

bool kernel_uses_buffer(const Kernel *kernel, int buffer);

/* Null for the first of its kind. */
const Kernel *first_twin(const Kernel *kernel);

/* What `kernel` uses where its first twin uses `buffer`. */
int twin_buffer(const Kernel *kernel, int buffer);
