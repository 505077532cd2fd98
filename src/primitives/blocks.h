/* Scalar operations on arrays, for every type. These plain loops define what each operation means. */
#pragma once

#include "primitives/scalar.h"

/* The type that values are computed in: FP32 for floats up to FP32, and otherwise the same as scalar_type. */
DType held_type(DType type);

/* Applies any operation but a cast. `type` is that of the last operand, and every array is in its held type. Integer
 * results are wrapped to their type; floats are not rounded beyond the held type. */
void block_apply(ScalarOp op, DType type, void *out, const void *const *in, int64_t count);

/* SCALAR_CHECK_INDEX. It notes the first fault, unless `fault` is null or holds one already. */
void block_check_indices(int64_t *out, const void *const *in, int64_t count, IndexFault *fault);

/* Packs `count` elements of `size` bytes that lie `stride` elements apart. */
void block_collect(void *to, const void *from, int64_t stride, int64_t count, int size);
