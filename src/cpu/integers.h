/* INT8 products through the FP32 kernels. Those are exact while no partial sum passes 2^24, and unlike 8-bit
 * instructions they saturate on no processor. */
#pragma once

#include "cpu/work.h"

/* The same kernel with FP32 sums that its steps first make integers. Null if a sum could be too large for that. */
const Kernel *with_float_sums(Arena *arena, const Plan *plan, const Kernel *kernel);
/* Gives the layers that are left a loop in integers, which is slower than those but much faster than the plain one. */
void prepare_integers(Task *task);
