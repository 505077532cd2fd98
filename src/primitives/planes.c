#include "primitives/planes.h"

#include <math.h>

#include "primitives/routines.h"

float plane_scale(const Plane *plane, int axis)
{
    return plane->coordinates == IN_PIXELS
               ? 1
               : (float)(plane->extents[axis] - (plane->coordinates == BETWEEN_CENTRES)) / 2;
}

float plane_shift(const Plane *plane, int axis)
{
    return plane->coordinates == IN_PIXELS ? 0 : (float)(plane->extents[axis] - 1) / 2;
}

void find_corners(const Plane *plane, float y, float x, Corner corners[4])
{
    Corner sides[2][2];
    for (int axis = 0; axis < 2; axis++) {
        /* The product is exact in FP64, so this rounds as a GPU's fused instruction does. */
        const float place = (float)((double)(axis ? x : y) * plane_scale(plane, axis) + plane_shift(plane, axis));
        const float low = floorf(place), fraction = place - low;
        const int64_t first = low >= -1 && low < (float)plane->extents[axis] ? (int64_t)low : -2;
        for (int i = 0; i < 2; i++)
            sides[axis][i] = (Corner){(first + i) * plane->strides[axis], i ? fraction : 1 - fraction,
                                      first + i >= 0 && first + i < plane->extents[axis]};
    }
    for (int i = 0; i < 4; i++) {
        const Corner *row = &sides[0][i / 2], *column = &sides[1][i % 2];
        corners[i] =
            (Corner){row->offset + column->offset, row->weight * column->weight, row->is_inside && column->is_inside};
    }
}

Planes planes_of(const Prim *sample)
{
    Planes planes = {sample->shape, sample->attr.view};
    for (int axis = 0; axis < 2; axis++) {
        const int64_t extent = sample->attr.sample.plane.extents[axis];
        planes.access.strides[planes.shape.rank] = extent > 1 ? sample->attr.sample.plane.strides[axis] : 0;
        planes.shape.dims[planes.shape.rank++] = extent;
    }
    return planes;
}

void routine_sample(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    const float *data = tensor_convert(scratch, &in[0], KILN_F32).data, *y = in[1].data, *x = in[2].data;
    const int64_t count = shape_count(&out->shape);
    float *sums = NEW_ARRAY(scratch, float, count);
    for (int64_t i = 0; i < count; i++) {
        const int64_t first = access_offset(&attr->view, &out->shape, i);
        Corner corners[4];
        find_corners(&attr->sample.plane, y[i], x[i], corners);
        for (int j = 0; j < 4; j++)
            sums[i] += corners[j].weight * (corners[j].is_inside ? data[first + corners[j].offset] : 0);
    }
    dtype_convert(out->data, out->type, sums, KILN_F32, count, false);
}
