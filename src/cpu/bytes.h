/* INT8 codes as unsigned bytes, and their split into two parts that are small enough for any 8-bit instruction. */
#pragma once

#include <stdint.h>

enum {
    BYTE_OF_ZERO = 128,
    LARGEST_PART = 128, /* two products of this by any INT8 fit 16 bits */
};

/* The two may be the same memory. */
void bytes_from_codes(uint8_t *bytes, const int8_t *codes, int64_t count);

/* The rest of every byte from `base` to `base` + LARGEST_PART is `base`. The others are outliers. A tensor's range is
 * set by its few largest values, so there are seldom many. */
typedef struct ByteSplit {
    int base;
    int64_t outliers;
} ByteSplit;

/* Takes from each byte a rest, so that neither passes LARGEST_PART. */
ByteSplit bytes_split(uint8_t *bytes, uint8_t *rest, int64_t count);
/* For each outlier among `depth` rests, adds its row of `weights` times what it differs from `base`. */
void bytes_add_outliers(int32_t *sums, int64_t columns, const uint8_t *rest, int64_t depth, int base,
                        const int8_t *weights);
/* sums += terms * factor, which wraps. */
void add_multiples(int32_t *sums, const int32_t *terms, int factor, int64_t count);
