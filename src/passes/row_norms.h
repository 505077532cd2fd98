/* LayerNorm and RMSNorm, as passes see them. */
#pragma once

#include "passes/patterns.h"

/* If each row of `norm`, along its last axis, is that row of one tensor, normalized and then mapped with constants of
 * the columns: that tensor. Otherwise null. */
Prim *normalized_input(Program *p, Prim *norm);
/* The same norm with `rows` in place of that input. They may be more or fewer. */
Prim *norm_of_other_rows(Program *p, Prim *norm, const Prim *input, Prim *rows);
