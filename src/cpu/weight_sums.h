/* Sums of a contraction's INT8 weights, which say how large its results can be. */
#pragma once

#include "cpu/task.h"

enum { LARGEST_CODE = 128, LARGEST_EXACT = 1 << 24 /* in FP32 */ };

/* A column is one of a matrix, or a filter. */
typedef struct Heaviest {
    int64_t both_signs; /* the largest sum of one column's magnitudes */
    int64_t one_sign;   /* the same, of its positive weights alone or of its negative ones */
} Heaviest;

typedef struct WeightSums {
    const int32_t *totals; /* by column */
    Heaviest heaviest;
} WeightSums;

/* The number of terms in each sum. */
int64_t contraction_depth(const Kernel *kernel);

/* These are for constant weights, and read them once for all shapes. What is heaviest is kept as long as
 * the device, and the sums as long as a task that uses them. */
struct Known *known_create(Arena *arena);
Heaviest heaviest_weights(const Problem *problem);
const WeightSums *shared_weight_sums(const Draft *draft);
