/* Choosing where to clip a tensor, from a histogram of its magnitudes. */
#pragma once

#include <stdint.h>

typedef enum Calibrator { BY_SQUARED_ERROR, BY_MAX, BY_PERCENTILE, BY_ENTROPY } Calibrator;

enum { BINS = 2048 };

/* Zeros are left out: every scale keeps them exactly. */
typedef struct Histogram {
    double top; /* the largest magnitude, known beforehand */
    double counts[BINS];
} Histogram;

void histogram_add(Histogram *histogram, const float *values, int64_t count);
/* The magnitude that the last of `levels` steps from zero should stand for. */
double histogram_threshold(const Histogram *histogram, Calibrator calibrator, double percentile, int levels);
