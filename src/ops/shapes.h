/* Axes and shapes for lowerings. All of these check, and raise KILN_BAD_MODEL or KILN_UNSUPPORTED. */
#pragma once

#include "base/tensor.h"

typedef struct Ints {
    const int64_t *items;
    int count;
} Ints;

/* From [-rank, rank) to [0, rank). */
int normal_axis(int64_t axis, int64_t rank);
/* Bit i is axis i. No axis may come twice. */
uint32_t axes_mask(Ints axes, int64_t rank);
/* Only the rank is checked. */
Shape shape_from_ints(Ints extents);
/* Raises unless shape_is_valid. */
Shape checked_shape(Shape shape);
Shape shape_with(Shape shape, int axis, int64_t extent);
Shape shape_insert(Shape shape, int axis, int64_t extent);
Shape shape_remove(Shape shape, int axis);
/* These raise on overflow. */
int64_t checked_add(int64_t a, int64_t b);
int64_t checked_mul(int64_t a, int64_t b);
