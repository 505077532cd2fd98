/* LayerNorm and RMSNorm, as passes see them. */
#pragma once

#include "passes/patterns.h"

/* ((x - mean) / sqrt(variance + epsilon)) * gain + bias, along the last axis. */
typedef struct LayerNorm {
    const Prim *x, *standardized;
    const Prim *epsilon, *gain, *bias; /* constants, of which the last two may be null */
} LayerNorm;

/* A reshape that keeps the last axis. */
bool only_regroups_rows(const Prim *x);
/* It builds nothing, so it may look at the primitives of any program. Loose casts and such reshapes may come between
 * the steps. */
bool match_layer_norm(const Prim *prim, LayerNorm *norm);

/* If each row of `norm`, along its last axis, is that row of one tensor, normalized and then mapped with constants of
 * the columns: that tensor. Otherwise null. */
Prim *normalized_input(Program *p, Prim *norm);
/* The same norm with `rows` in place of that input. They may be more or fewer. */
Prim *norm_of_other_rows(Program *p, Prim *norm, const Prim *input, Prim *rows);
