#include "precision/quantize/histogram.h"

#include <math.h>

void histogram_add(Histogram *histogram, const float *values, int64_t count)
{
    const double bins_per_unit = histogram->top > 0 ? BINS / histogram->top : 0;
    for (int64_t i = 0; i < count; i++) {
        const double at = fabsf(values[i]) * bins_per_unit;
        if (at > 0)
            histogram->counts[at < BINS ? (int)at : BINS - 1]++;
    }
}

static double sum_of(const double *counts, int first, int end)
{
    double sum = 0;
    for (int bin = first; bin < end; bin++)
        sum += counts[bin];
    return sum;
}

/* The cost of clipping after `kept` bins. */
typedef double Cost(const double *counts, int kept, int levels);

static double squared_error(const double *counts, int kept, int levels)
{
    const double step = (double)kept / levels, rounding = step * step / 12;
    double sum = 0;
    for (int bin = 0; bin < BINS; bin++) {
        const double value = bin + 0.5, clipped = value > kept ? value - kept : 0;
        sum += counts[bin] * (value < step / 2 ? value * value : rounding + clipped * clipped);
    }
    return sum;
}

/* The Kullback-Leibler divergence of the clipped counts from the same counts, evened out within each level. */
static double divergence(const double *counts, int kept, int levels)
{
    const double inside = sum_of(counts, 0, kept), outside = sum_of(counts, kept, BINS);
    double sum = 0;
    for (int level = 0; level < levels; level++) {
        const int first = level * kept / levels, end = (level + 1) * kept / levels;
        int filled = 0;
        for (int bin = first; bin < end; bin++)
            filled += counts[bin] > 0;
        const double even = fmax(sum_of(counts, first, end) / fmax(filled, 1), 1e-3) / fmax(inside, 1);
        for (int bin = first; bin < end; bin++) {
            const double share = (counts[bin] + (bin == kept - 1) * outside) / fmax(inside + outside, 1);
            sum += share > 0 ? share * log(share / even) : 0;
        }
    }
    return sum;
}

static int cheapest(const double *counts, Cost *cost, int fewest, int levels)
{
    enum { STRIDE = 8 };
    int best = BINS;
    double least = cost(counts, BINS, levels);
    for (int kept = BINS - STRIDE; kept >= fewest; kept -= STRIDE) {
        const double own = cost(counts, kept, levels);
        best = own < least ? kept : best;
        least = fmin(own, least);
    }
    return best;
}

static int bins_holding(const double *counts, double percentile)
{
    double spare = sum_of(counts, 0, BINS) * (1 - percentile / 100);
    int kept = BINS;
    while (kept > 1 && (spare -= counts[kept - 1]) > 0)
        kept--;
    return kept;
}

double histogram_threshold(const Histogram *histogram, Calibrator calibrator, double percentile, int levels)
{
    const double *counts = histogram->counts;
    const int kept = calibrator == BY_SQUARED_ERROR ? cheapest(counts, squared_error, 1, levels)
                     : calibrator == BY_ENTROPY     ? cheapest(counts, divergence, 2 * levels, levels)
                     : calibrator == BY_PERCENTILE  ? bins_holding(counts, percentile)
                                                    : BINS;
    return histogram->top * kept / BINS;
}
