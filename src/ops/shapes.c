#include "ops/shapes.h"

#include <inttypes.h>
#include <string.h>

int normal_axis(int64_t axis, int64_t rank)
{
    if (axis < -rank || axis >= rank)
        raise_error(KILN_BAD_MODEL, "axis %" PRId64 " does not fit rank %" PRId64, axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

static void check_rank(int64_t rank)
{
    if (rank > MAX_RANK)
        raise_error(KILN_UNSUPPORTED, "a tensor would have rank %" PRId64 "; kiln takes models up to rank %d", rank,
                    MAX_MODEL_RANK);
}

uint32_t axes_mask(Ints axes, int64_t rank)
{
    check_rank(rank);
    uint32_t mask = 0;
    for (int i = 0; i < axes.count; i++) {
        const int axis = normal_axis(axes.items[i], rank);
        if (mask >> axis & 1)
            raise_error(KILN_BAD_MODEL, "axis %d is named twice", axis);
        mask |= 1U << axis;
    }
    return mask;
}

Shape shape_from_ints(Ints extents)
{
    check_rank(extents.count);
    Shape shape = {extents.count};
    for (int axis = 0; axis < extents.count; axis++)
        shape.dims[axis] = extents.items[axis];
    return shape;
}

Shape checked_shape(Shape shape)
{
    check_rank(shape.rank);
    if (!shape_is_valid(&shape))
        raise_error(KILN_BAD_MODEL, "the shape %s is negative or too large", shape_text(&shape).chars);
    return shape;
}

Shape shape_with(Shape shape, int axis, int64_t extent)
{
    shape.dims[normal_axis(axis, shape.rank)] = extent;
    return checked_shape(shape);
}

Shape shape_insert(Shape shape, int axis, int64_t extent)
{
    check_rank(++shape.rank);
    axis = normal_axis(axis, shape.rank);
    memmove(&shape.dims[axis + 1], &shape.dims[axis], (shape.rank - 1 - axis) * sizeof *shape.dims);
    return shape_with(shape, axis, extent);
}

Shape shape_remove(Shape shape, int axis)
{
    axis = normal_axis(axis, shape.rank--);
    memmove(&shape.dims[axis], &shape.dims[axis + 1], (shape.rank - axis) * sizeof *shape.dims);
    shape.dims[shape.rank] = 0;
    return shape;
}

int64_t checked_add(int64_t a, int64_t b)
{
    int64_t sum;
    if (__builtin_add_overflow(a, b, &sum))
        raise_error(KILN_BAD_MODEL, "the size %" PRId64 " + %" PRId64 " is too large", a, b);
    return sum;
}

int64_t checked_mul(int64_t a, int64_t b)
{
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product))
        raise_error(KILN_BAD_MODEL, "the size %" PRId64 " * %" PRId64 " is too large", a, b);
    return product;
}
