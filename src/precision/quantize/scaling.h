/* From the span of a tensor's values to its scale and zero point. */
#pragma once

#include "precision/quantize/sites.h"

/* Rounded up to the operand's type, so that nothing more is clipped. A tensor of zeros can have any scale. */
void fit_scale(Tensor *scales, int64_t at, float span, float steps);

typedef struct Scaling {
    Tensor scales, zero_points;
} Scaling;

/* The largest magnitude that its scale must cover. */
float range_top(const Range *range);
/* `type` is the activation's. */
Scaling range_scaling(Arena *arena, const Range *range, DType type, bool is_asymmetric);
