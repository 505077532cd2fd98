/* Horizontal fusion: maps that follow each other, and do not depend on each other, share a launch. */
#pragma once

#include "plan/plan.h"

/* Before the buffers are placed. */
void join_siblings(Arena *arena, Plan *plan);
/* Moves each tiny map up beside the one before it, if it needs nothing that is written from there on. */
void hoist_tiny_maps(Arena *scratch, Plan *plan);
/* Makes one kernel of neighbours that reduce the same rows. */
void join_reductions(Arena *arena, Plan *plan);

/* ---- For others that join kernels ---- */

/* Addresses, strides, extents and numbers: a GPU takes 4 KB, and some have 8 bytes. */
enum { MOST_ARGUMENTS = 448 };
int64_t count_arguments(const Kernel *kernel);
/* Whether `reader` reads a buffer that a step of that kind touches in `kernel`. */
bool reads_any(const Kernel *reader, const Kernel *kernel, StepKind kind);
/* Those that are not there yet. */
void append_nodes(Arena *arena, Names *nodes, const Names *more);
