/* Fitting one layer's weights to examples by least squares, and rounding them so that later weights make up for the
 * errors of earlier ones (Babai's nearest plane; Frantar et al., 2022, call it GPTQ). */
#pragma once

#include "base/tensor.h"

/* Sums over examples of an input x, `depth` long, and a wanted output y, `width` long. */
typedef struct Moments {
    int64_t depth, width, count;
    float *xx, *yx; /* [depth, depth] and [width, depth] */
    double *x, *y;  /* all four are about `centres` */
    float *centres; /* the first examples' means of x and then of y, so that FP32 sums lose little */
    bool has_bias;  /* otherwise the centres are zero */
} Moments;

Moments moments_create(Arena *arena, int64_t depth, int64_t width, bool has_bias);
/* Both have `count` rows, and are overwritten. */
void moments_add(Moments *moments, float *x, float *y, int64_t count);

typedef struct Fit {
    float *weights; /* [width, depth]: what they were, and then what they should be */
    float *biases;  /* the result, if the moments have a bias */
    DType codes;    /* to round to; KILN_NO_TYPE for none */
    float *scales;  /* one for each row: as they were, and then refined unless `has_one_scale` */
    DType scale_type;
    bool has_one_scale;
    int64_t sample_count; /* that the examples came from */
} Fit;

/* False, with nothing changed, if the examples are not finite. */
bool fit_layer(Arena *arena, const Moments *moments, const Fit *fit);
