#include "measure/rows.h"

#include <math.h>

#include "measure/metrics.h"
#include "measure/nrmse.h"

static const double LEAST_PROBABILITY = 1e-7; /* near where FP16 rounds to zero */
/* Two logits nearly tie within a share of their row's spread, or, among few classes, within a fixed distance. */
static const double NEAR_TIE = 0.25, NEAR_TIE_OF_FEW = 0.5;
enum { FEW_CLASSES = 7 };

static int64_t find_best(const double *row, int64_t length)
{
    int64_t best = 0;
    for (int64_t i = 1; i < length; i++)
        if (row[i] > row[best])
            best = i;
    return best;
}

static double spread_of(const double *logits, int64_t length, double highest)
{
    double count = 0, sum = 0, squares = 0;
    for (int64_t i = 0; i < length; i++) {
        if (!isfinite(logits[i]) || is_masked_score(logits[i], highest))
            continue;
        count++;
        sum += logits[i] - highest;
        squares += (logits[i] - highest) * (logits[i] - highest);
    }
    return sqrt(fmax(0, squares / count - (sum / count) * (sum / count)));
}

/* Of softmax(actual) from softmax(reference), given the largest element of each. */
static double divergence(const double *actual, const double *reference, int64_t length, double actual_top,
                         double reference_top)
{
    double actual_total = 0, reference_total = 0, weighted = 0;
    for (int64_t i = 0; i < length; i++) {
        const double got = actual[i] - actual_top, wanted = reference[i] - reference_top, weight = exp(wanted);
        actual_total += exp(got);
        reference_total += weight;
        if (weight > 0)
            weighted += weight * (wanted - got);
    }
    const double kl = weighted / reference_total + log(actual_total / reference_total);
    return isnan(kl) ? INFINITY : fmax(kl, 0);
}

static void add_logits(RowSums *sums, const double *actual, const double *reference, int64_t length)
{
    const int64_t got = find_best(actual, length), wanted = find_best(reference, length);
    for (int64_t i = 0; i < length; i++)
        if (isnan(reference[i]))
            return;
    if (!isfinite(reference[wanted]))
        return;
    const double spread = spread_of(reference, length, reference[wanted]);
    sums->rows++;
    sums->spread += spread;
    sums->kl += divergence(actual, reference, length, actual[got], reference[wanted]);
    sums->changed += reference[wanted] - reference[got] > (length <= FEW_CLASSES ? NEAR_TIE_OF_FEW : NEAR_TIE * spread);
}

static void take_row(double *row, const double *from, int64_t length, int64_t stride)
{
    for (int64_t i = 0; i < length; i++)
        row[i] = from[i * stride];
}

/* A zero may be a small probability that was stored in a byte, so it counts as no further off than that rounding. */
static void to_logits(double *actual, double *reference, int64_t length)
{
    const double half_a_code = 1.0 / 512;
    for (int64_t i = 0; i < length; i++) {
        const double got = actual[i] == 0 ? fmin(reference[i], half_a_code) : actual[i];
        actual[i] = log(got < LEAST_PROBABILITY ? LEAST_PROBABILITY : got);
        reference[i] = log(reference[i] < LEAST_PROBABILITY ? LEAST_PROBABILITY : reference[i]);
    }
}

void row_sums_add_scores(Arena *scratch, RowSums *sums, const Tensor *actual, const Tensor *reference, Meaning meaning)
{
    const Shape *shape = &reference->shape;
    const int64_t axis = meaning.axis < 0 ? meaning.axis + shape->rank : meaning.axis, count = shape_count(shape);
    if (axis < 0 || axis >= shape->rank || shape->dims[axis] < 2 || !count)
        return;
    const int64_t length = shape->dims[axis], stride = shape_span(shape, axis + 1, shape->rank), slab = length * stride;
    double *got = NEW_ARRAY(scratch, double, slab), *wanted = NEW_ARRAY(scratch, double, slab);
    double *got_row = NEW_ARRAY(scratch, double, length), *wanted_row = NEW_ARRAY(scratch, double, length);
    sums->length = length;
    for (int64_t first = 0; first < count; first += slab) {
        load_doubles(got, actual, first, slab);
        load_doubles(wanted, reference, first, slab);
        for (int64_t i = 0; i < stride; i++) {
            take_row(got_row, got + i, length, stride);
            take_row(wanted_row, wanted + i, length, stride);
            if (meaning.kind == KIND_PROBABILITIES)
                to_logits(got_row, wanted_row, length);
            add_logits(sums, got_row, wanted_row, length);
        }
    }
}

/* A row of zeros, such as padding, has no direction and is left out. */
void row_sums_add_cosines(Arena *scratch, RowSums *sums, const Tensor *actual, const Tensor *reference)
{
    const Shape *shape = &reference->shape;
    const int64_t length = shape->rank ? shape->dims[shape->rank - 1] : 1, count = shape_count(shape);
    if (length < 2)
        return;
    double *got = NEW_ARRAY(scratch, double, length), *wanted = NEW_ARRAY(scratch, double, length);
    sums->length = length;
    for (int64_t first = 0; first < count; first += length) {
        load_doubles(got, actual, first, length);
        load_doubles(wanted, reference, first, length);
        double product = 0, got_squares = 0, wanted_squares = 0;
        for (int64_t i = 0; i < length; i++) {
            product += got[i] * wanted[i];
            got_squares += got[i] * got[i];
            wanted_squares += wanted[i] * wanted[i];
        }
        if (wanted_squares == 0 || !isfinite(wanted_squares))
            continue;
        const double cosine = product / (sqrt(got_squares) * sqrt(wanted_squares));
        sums->rows++;
        sums->cosine_distance += isnan(cosine) ? 1 : fmax(0, 1 - cosine);
    }
}
