/* Compositions of primitives that many lowerings use. */
#pragma once

#include "primitives/build.h"

/* Floats narrower than FP32 become FP32; anything else is returned as it is. Null stays null. */
Prim *widen(Program *p, Prim *x);
Prim *reshape_to(Program *p, Prim *x, Shape shape);
Prim *unsqueeze(Program *p, Prim *x, int axis);
Prim *squeeze(Program *p, Prim *x, int axis);
Prim *reverse_axis(Program *p, Prim *x, int axis);
/* A vector of one element or of the axis's extent, shaped to broadcast along `axis` of a tensor of `rank`. */
Prim *along_axis(Program *p, Prim *vector, int axis, int64_t rank);
/* INT64: 0 to `extent` - 1, shaped in the same way. */
Prim *index_along(Program *p, int64_t extent, int axis, int64_t rank);
/* INT64, rank 1. */
Prim *constant_ints(Program *p, const int64_t *items, int count);
/* `x op number`, exact for any INT64. */
Prim *with_integer(Program *p, ScalarOp op, Prim *x, int64_t number);
Prim *clamp(Program *p, Prim *x, double lowest, double highest);
/* Adds elements of `fill`, of rank 0 and x's type, at the ends of an axis. Negative amounts remove elements. */
Prim *pad_axis(Program *p, Prim *x, int axis, int64_t before, int64_t after, Prim *fill);

/* Indices as INT64, the negative ones counted from the end. */
Prim *from_the_start(Program *p, Prim *indices, int64_t extent);
/* Raises unless the indices have x's rank, and are no longer than x on any other axis. */
void check_element_indices(const Prim *x, const Prim *indices, int axis);
/* As ONNX's Gather: the indices' axes stand in for `axis`. Negative indices count from the end, and any that is still
 * outside is clamped, so check those that the model supplies first (indices.h). Evenly spaced constant indices give a
 * view. */
Prim *take(Program *p, Prim *x, Prim *indices, int axis);
/* As GatherElements, with the same treatment of indices. They have x's rank, and their shape is the result's. */
Prim *take_along(Program *p, Prim *x, Prim *indices, int axis);

/* Along the last axis: the INT64 indices of the first `count` elements in order, or of all if there are fewer. Equal
 * elements keep their order, and NaN counts as the largest. */
Prim *first_in_order(Program *p, Prim *x, int64_t count, bool descends);
Prim *sorted_order(Program *p, Prim *x, bool descends);
