/* Fourier transforms of any length in n log n, as products by small matrices and maps. */
#pragma once

#include "ops/algebra.h"

/* From x [..., n, 1 or 2] to [..., bins, 2], as if x were padded or cut to `length`. The last axis has the real part,
 * and then the imaginary one. `sign` is that of the exponent. */
Prim *fourier(Program *p, Prim *x, int64_t length, int64_t bins, int sign);
