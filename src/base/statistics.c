#include "base/statistics.h"

#include <math.h>
#include <stdlib.h>

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double percentile(double *values, int64_t count, double percent)
{
    qsort(values, count, sizeof *values, compare_doubles);
    const double place = percent / 100 * (double)(count - 1), low = values[(int64_t)place];
    return low + (place - floor(place)) * (values[(int64_t)ceil(place)] - low);
}
