#include "precision/quantize/scaling.h"

#include <math.h>

void fit_scale(Tensor *scales, int64_t at, float span, float steps)
{
    const float exact = span > 0 ? fmaxf(span / steps, 1e-30F) : 1;
    tensor_set(scales, at, exact);
    if (tensor_get(scales, at) < exact)
        ((uint16_t *)scales->data)[at]++;
}

float range_top(const Range *range)
{
    return fmaxf(range->highest, -range->lowest);
}

Scaling range_scaling(Arena *arena, const Range *range, DType type, bool is_asymmetric)
{
    Scaling scaling = {tensor_create(arena, type, &(Shape){0}),
                       tensor_create(arena, is_asymmetric ? KILN_U8 : KILN_I8, &(Shape){0})};
    if (!is_asymmetric) {
        fit_scale(&scaling.scales, 0, range_top(range), INT8_MAX);
        return scaling;
    }
    fit_scale(&scaling.scales, 0, range->highest - range->lowest, UINT8_MAX);
    tensor_set(&scaling.zero_points, 0, rint(-range->lowest / tensor_get(&scaling.scales, 0)));
    return scaling;
}
