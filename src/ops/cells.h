/* A recurrence as products and maps, a step at a time. */
#pragma once

#include "ops/algebra.h"

/* The three parts of what PRIM_RECUR gives. */
typedef struct Recurred {
    Prim *outputs;         /* [steps, batch, directions, size] */
    Prim *hidden, *memory; /* [batch, directions, size] */
} Recurred;

/* `in` is as for prim_recur, but may be empty, and its RECUR_INPUTS may be wider than the rest. Steps come first. */
Recurred unroll_recurrence(Program *p, const Recurrence *recurrence, Prim *const *in);
