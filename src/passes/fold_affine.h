/* The constant arithmetic after a product. */
#pragma once

#include "passes/rewriter.h"

/* sums * scale + bias, in FP32. The last two are vectors, or null. */
typedef struct Affine {
    Prim *sums, *scale, *bias;
    DType operand_type;
} Affine;

/* False if x is anything else, or if some part of it has another reader. With `is_last`, x itself may have several. */
bool read_affine(Rewriter *r, Prim *x, bool is_last, Affine *affine);
