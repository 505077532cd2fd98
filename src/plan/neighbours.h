/* Joins neighbouring kernels, where a family of the back end can run them as one. */
#pragma once

#include "plan/selector.h"

/* A map that only combines pairs of a product's columns, as a gate does, joins the product's epilogue. */
void join_pairs(Arena *arena, Plan *plan, const Selector *selector);
/* A norm that only one product reads becomes its prologue. */
void join_prologues(Arena *arena, Plan *plan, const Selector *selector);
/* Small norms share a launch with each other, and with maps, if none reads what another writes. */
void join_small_reductions(Arena *arena, Plan *plan, const Selector *selector);

/* Marks the large parts that only copy inputs, as of a cache that is passed in, to run beside the kernels before them.
 */
void mark_early_parts(Arena *arena, Plan *plan);

/* ---- For other joins ---- */

/* By buffer: how many kernels use it. */
int *count_users(Arena *arena, const Plan *plan);
/* Whether its last store fills a buffer that only one other kernel uses. */
bool hands_over(const Plan *plan, const int *users, const Kernel *kernel);
/* Adds a kernel's parts, or the kernel as one. */
void append_parts(Arena *arena, Kernel *joined, const Kernel *kernel);
