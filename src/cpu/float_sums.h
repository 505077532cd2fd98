/* Most quick families sum in FP32. That serves INT8 too: it is exact while no partial sum passes 2^24, and unlike
 * 8-bit instructions it saturates on no processor. */
#pragma once

#include "cpu/task.h"

/* These are for contractions. */
bool multiplies_int8(const Kernel *kernel);
const char *float_sums_refusal(const Problem *problem);
/* For a tactic. */
const char *float_sums_name(const Kernel *kernel);
/* The same kernel with FP32 sums. For INT8, its steps first make them integers. */
const Kernel *with_float_sums(Arena *arena, const Kernel *kernel);
