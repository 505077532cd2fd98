/* What a plan needs to know of one shape, beside its formulas. The guard finds it. For a class of few enough shapes,
 * that can be done for all of them ahead of time. */
#pragma once

#include "engine/classes/class.h"

typedef struct Findings {
    const Prim **parameters; /* as the class lists them */
    Tensor *results;         /* as its segment does */
} Findings;

/* False if the guard refuses that point. `values` are those of the formulas there. */
bool find_out(Arena *arena, const ShapeClass *class, const Point *point, const int64_t *values, Tensor *registers,
              Findings *findings);

/* Runs the guard at every point, and keeps the findings in the class, unless they are too large. No thread may be using
 * the class meanwhile. Says whether it did. */
bool find_out_ahead(Arena *arena, ShapeClass *class);
