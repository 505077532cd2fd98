#pragma once

#include <stdint.h>

/* From the least. */
void sort_doubles(double *values, int64_t count);
/* Sorts the values, and interpolates between the nearest two. There must be at least one. */
double percentile(double *values, int64_t count, double percent);
