/* Seeded tensors, the same on every machine and with any number of threads. */
#pragma once

#include "base/tensor.h"

/* Floats are roughly standard normal. Integers and booleans are uniform from 0 up to, not including, `limit`, or as
 * far as their type goes. */
Tensor random_tensor(Arena *arena, DType type, const Shape *shape, uint64_t seed, int64_t limit);
