#include "base/statistics.h"

#include <math.h>
#include <stdlib.h>

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

void sort_doubles(double *values, int64_t count)
{
    qsort(values, count, sizeof *values, compare_doubles);
}

double percentile(double *values, int64_t count, double percent)
{
    sort_doubles(values, count);
    const double place = percent / 100 * (double)(count - 1), low = values[(int64_t)place];
    return low + (place - floor(place)) * (values[(int64_t)ceil(place)] - low);
}
