/* Arithmetic on a layer's weights. A `site` here is a weight's. */
#pragma once

#include "precision/quantize/sites.h"

/* FP32 magnitudes: one, or one for each index of the site's axis. */
Tensor largest_weights(Arena *arena, const Site *site, const Tensor *weight);
double largest_finite(const Tensor *tensor);
/* The weights over their scales, rounded to `type`. */
Tensor weight_codes(Arena *arena, const Site *site, const Tensor *weight, const Tensor *scales, DType type);

/* The channels of the layer's input; 0 if they are not on its usual axis. */
int64_t input_channels(const Site *site);
/* Raises each input channel's entry to its largest weight, where each output channel's largest counts as 1. */
void note_channel_weights(Arena *arena, const Site *site, float *largest);
/* In the weight's type, with each input channel divided by its factor. */
Tensor divided_weights(Arena *arena, const Site *site, const Tensor *weight, const float *factors);
/* FP32: how far quantizing the weights and the input to INT8 moves each output channel's mean. */
Tensor rounding_shift(Arena *arena, const Site *site, const Tensor *weight, const Tensor *scales);
