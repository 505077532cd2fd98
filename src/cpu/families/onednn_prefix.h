/* The start of an epilogue that oneDNN can do itself, while the sums are still in its registers. */
#pragma once

#include "plan/plan.h"

typedef struct Prefix {
    const Step *bias; /* a load of FP32, one for each column; or null */
    bool has_swish;
    Kernel rest; /* whose result is what the prefix gives */
    bool is_all; /* nothing is left but the store */
} Prefix;

Prefix take_prefix(Arena *arena, const Kernel *kernel);
