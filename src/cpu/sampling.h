/* A sampling step, for one row of a tile. */
#pragma once

#include "plan/plan.h"

/* The planes of the row's elements start at `first`, and are `stride` elements apart. */
void sample_row(const Step *step, const char *first, int64_t stride, const float *y, const float *x, float *out,
                int64_t count);
