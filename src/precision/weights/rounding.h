/* Rounding a matrix of weights to integer codes, with a scale for each block of inputs of each output. */
#pragma once

#include "precision/weights/covariance.h"

typedef struct BlockFormat {
    DType codes;      /* KILN_I4 or KILN_I8 */
    DType scale_type; /* in which every scale must be exact */
    int64_t block_size;
} BlockFormat;

typedef struct RoundedWeights {
    Tensor codes;  /* [depth, width] */
    Tensor scales; /* [blocks, width], in FP32, and all above zero */
} RoundedWeights;

/* `weights` are finite FP32, of shape [depth, width]. Each goes to its nearest code, and a block's largest magnitude
 * to the highest. */
RoundedWeights round_plainly(Arena *arena, const Tensor *weights, const BlockFormat *format);
/* Weights that are rounded later make up for the errors of earlier ones (Frantar et al., 2022, call this GPTQ). Each
 * block is rounded with several scales, and keeps the one that changes the layer's outputs least. */
RoundedWeights round_with_feedback(Arena *arena, const Tensor *weights, const BlockFormat *format,
                                   const Feedback *feedback);
