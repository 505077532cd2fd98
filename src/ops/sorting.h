/* Sorting and selecting along the last axis. Equal elements keep their order, and NaN counts as the largest. */
#pragma once

#include "primitives/build.h"

/* The INT64 indices of the first `count` elements in order, or of all if there are fewer. */
Prim *first_in_order(Program *p, Prim *x, int64_t count, bool descends);
Prim *sorted_order(Program *p, Prim *x, bool descends);
