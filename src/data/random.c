#include "data/random.h"

#include <math.h>

#include "base/containers.h"
#include "base/resources.h"

/* Four uniform numbers add up to something near enough to a bell, and need no rounding that could vary. */
static double bell(uint64_t bits)
{
    const double sum = (double)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    return (sum / 0xffff - 2) * sqrt(3);
}

Tensor random_tensor(Arena *arena, DType type, const Shape *shape, uint64_t seed, int64_t limit)
{
    enum { BLOCK = 1024 };
    const Tensor tensor = tensor_create(arena, type, shape);
    const int64_t count = shape_count(shape);
    const uint64_t choices = (uint64_t)fmax(1, fmin((double)limit, dtype_highest(type) + 1));
#pragma omp parallel for if (with_threads(count > 1 << 16))
    for (int64_t first = 0; first < count; first += BLOCK) {
        double values[BLOCK];
        const int64_t size = min_i64(BLOCK, count - first);
        for (int64_t i = 0; i < size; i++) {
            const uint64_t bits = hash_number(first + i, seed);
            values[i] = dtype_is_float(type) ? bell(bits) : (double)(bits % choices);
        }
        dtype_convert((char *)tensor.data + first * dtype_size(type), type, values, KILN_F64, size, true);
    }
    return tensor;
}
