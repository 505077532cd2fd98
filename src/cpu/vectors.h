/* The common operations on arrays of FP32 and of small integers, as vector loops. The functions are good to a few units
 * in the last place. */
#pragma once

#include "primitives/scalar.h"

/* As block_apply. Returns false, having done nothing, for an operation that is not here. */
bool vector_apply(ScalarOp op, void *out, const void *const *in, int64_t count);
/* The same for integers of `type`, which are held in 64 bits. */
bool vector_apply_integers(ScalarOp op, DType type, int64_t *out, const void *const *in, int64_t count);
/* The same for a cast to or from such integers, between their held types. */
bool vector_cast(void *out, DType to, const void *in, DType from, int64_t count);

/* By ADD, MUL, MIN or MAX: all of `values` into one total, or each into a total of its own. */
double vector_reduce(ScalarOp op, double total, const float *values, int64_t count);
void vector_accumulate(ScalarOp op, double *totals, const float *values, int64_t count);

void vector_fill(float *out, float value, int64_t count);
/* Returns false if the result is NaN. */
bool vector_softmax(float *values, int64_t count);
