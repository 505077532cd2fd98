/* The least time that a kernel could take, from its arithmetic and its bytes. */
#pragma once

#include "plan/backend.h"

typedef struct Floor {
    double milliseconds;
    bool is_memory; /* what sets it */
} Floor;

Floor kernel_floor(const Kernel *kernel, const Route *route, const Rates *rates);
