#include "cpu/bytes.h"

#include <string.h>

#include "base/resources.h"
#include "base/tensor.h"
#include "base/vector.h"

enum { BLOCK = 1 << 16 };

VECTORISED static void raise_codes(uint8_t *bytes, const int8_t *codes, int64_t count)
{
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)(codes[i] + BYTE_OF_ZERO);
}

void bytes_from_codes(uint8_t *bytes, const int8_t *codes, int64_t count)
{
#pragma omp parallel for if (with_threads(count > BLOCK))
    for (int64_t first = 0; first < count; first += BLOCK)
        raise_codes(bytes + first, codes + first, min_i64(BLOCK, count - first));
}

/* ---- Splitting ---- */

typedef struct Survey {
    uint8_t lowest, highest;
    uint32_t sum;
} Survey;

VECTORISED static Survey survey_block(const uint8_t *bytes, int64_t count)
{
    uint8_t lowest = UINT8_MAX, highest = 0;
    uint32_t sum = 0;
    for (int64_t i = 0; i < count; i++) {
        lowest = bytes[i] < lowest ? bytes[i] : lowest;
        highest = bytes[i] > highest ? bytes[i] : highest;
        sum += bytes[i];
    }
    return (Survey){lowest, highest, sum};
}

/* Around the mean, but moved so as to waste none of its width beyond either end of the values. */
static int choose_base(const uint8_t *bytes, int64_t count)
{
    int64_t lowest = UINT8_MAX, highest = 0, sum = 0;
#pragma omp parallel for if (with_threads(count > BLOCK)) reduction(min : lowest) reduction(max : highest) reduction(+ : sum)
    for (int64_t first = 0; first < count; first += BLOCK) {
        const Survey block = survey_block(bytes + first, min_i64(BLOCK, count - first));
        lowest = min_i64(lowest, block.lowest);
        highest = max_i64(highest, block.highest);
        sum += block.sum;
    }
    const int64_t base = max_i64(lowest, min_i64(sum / count - LARGEST_PART / 2, highest - LARGEST_PART));
    return (int)min_i64(base, UINT8_MAX - LARGEST_PART);
}

VECTORISED static uint32_t split_block(uint8_t *restrict bytes, uint8_t *restrict rest, uint8_t base, int64_t count)
{
    const uint8_t top = (uint8_t)(base + LARGEST_PART);
    for (int64_t i = 0; i < count; i++) {
        uint8_t clamped = bytes[i] > base ? bytes[i] : base;
        clamped = clamped < top ? clamped : top;
        rest[i] = (uint8_t)(bytes[i] - clamped + base);
        bytes[i] = (uint8_t)(clamped - base);
    }
    uint32_t outliers = 0;
    for (int64_t i = 0; i < count; i++)
        outliers += rest[i] != base;
    return outliers;
}

ByteSplit bytes_split(uint8_t *bytes, uint8_t *rest, int64_t count)
{
    const int base = choose_base(bytes, count);
    int64_t outliers = 0;
#pragma omp parallel for if (with_threads(count > BLOCK)) reduction(+ : outliers)
    for (int64_t first = 0; first < count; first += BLOCK)
        outliers += split_block(bytes + first, rest + first, (uint8_t)base, min_i64(BLOCK, count - first));
    return (ByteSplit){base, outliers};
}

/* ---- Sums ---- */

VECTORISED static void add_outliers(uint32_t *restrict sums, int64_t columns, const uint8_t *rest, int64_t depth,
                                    int base, const int8_t *weights)
{
    enum { RUN = 16 };
    uint8_t ordinary[RUN];
    memset(ordinary, base, RUN);
    for (int64_t first = 0; first < depth; first += RUN) {
        if (first + RUN <= depth && !memcmp(rest + first, ordinary, RUN))
            continue;
        for (int64_t k = first; k < min_i64(depth, first + RUN); k++) {
            const int16_t excess = (int16_t)(rest[k] - base);
            if (!excess)
                continue;
            for (int64_t i = 0; i < columns; i++)
                sums[i] += (uint32_t)(int16_t)(excess * weights[k * columns + i]);
        }
    }
}

/* Callers go through plain functions, because clones are always exported. */
void bytes_add_outliers(int32_t *sums, int64_t columns, const uint8_t *rest, int64_t depth, int base,
                        const int8_t *weights)
{
    add_outliers((uint32_t *)sums, columns, rest, depth, base, weights);
}

VECTORISED static void add_wrapping(uint32_t *restrict sums, const uint32_t *terms, uint32_t factor, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        sums[i] += terms[i] * factor;
}

void add_multiples(int32_t *sums, const int32_t *terms, int factor, int64_t count)
{
    add_wrapping((uint32_t *)sums, (const uint32_t *)terms, (uint32_t)factor, count);
}
