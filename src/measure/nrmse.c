#include "measure/nrmse.h"

#include <math.h>

#include "base/statistics.h"
#include "measure/metrics.h"

enum {
    FEWEST_FOR_A_SPREAD = 8, /* elements */
    FEWEST_FOR_A_CENTRE = 4, /* samples */
};

static const double CONSTANT = 1e-6;   /* a spread under this share of the magnitude is only rounding */
static const double PATTERN_SLACK = 4; /* the spread counts up to so many times what the samples differ by */
static const double QUIET = 0.25;      /* a sample's spread counts as at least this share of the lower quartile */
static const double SMOOTH = 0.05, SMOOTHEST = 0.02; /* steps between neighbours, as shares of the spread */

static double quantile(Arena *scratch, const double *values, int count, double share)
{
    if (!count)
        return 0;
    double *sorted = arena_copy(scratch, values, count * sizeof *values);
    sort_doubles(sorted, count);
    return sorted[(int)(share * count)];
}

static bool has_batch_axis(const Tensor *tensor, BatchRows rows)
{
    return tensor->shape.rank && tensor->shape.dims[0] == rows.all;
}

/* ---- How the samples differ from one another ---- */

void probes_add(Arena *arena, ProbeList *list, const Tensor *tensor, BatchRows rows)
{
    const double golden_ratio = 0.6180339887498949; /* whose multiples fall in step with no axis */
    const bool is_batched = has_batch_axis(tensor, rows);
    const int64_t all = shape_count(&tensor->shape);
    if (!all)
        return;
    const int64_t samples = is_batched ? rows.own : 1;
    for (int64_t row = 0; row < samples; row++) {
        Probes probes = {is_batched ? all / rows.all : all};
        for (int i = 0; i < min_i64(probes.count, PROBES); i++) {
            const int64_t at = probes.count <= PROBES ? i : (int64_t)(fmod(i * golden_ratio, 1) * (double)probes.count);
            const float value = (float)tensor_get(tensor, row * probes.count + at);
            probes.values[i] = isfinite(value) ? value : 0;
        }
        PUSH(arena, *list, probes);
    }
}

typedef struct Variation {
    double *distances; /* of each sample from the centre; null if the samples are too few, or differ in size */
    double typical;    /* their median */
    double centre_spread, centre_magnitude;
} Variation;

/* The centre is the median of each probe, so that loud samples do not move it. */
static Variation find_variation(Arena *scratch, const ProbeList *list)
{
    Variation variation = {0};
    if (list->count < FEWEST_FOR_A_CENTRE)
        return variation;
    for (int i = 0; i < list->count; i++)
        if (list->items[i].count != list->items[0].count)
            return variation;
    const int width = (int)min_i64(list->items[0].count, PROBES);
    double *column = NEW_ARRAY(scratch, double, list->count), mean = 0, mean_square = 0;
    variation.distances = NEW_ARRAY(scratch, double, list->count);
    for (int probe = 0; probe < width; probe++) {
        for (int i = 0; i < list->count; i++)
            column[i] = list->items[i].values[probe];
        const double centre = quantile(scratch, column, list->count, 0.5);
        mean += centre / width;
        mean_square += centre * centre / width;
        for (int i = 0; i < list->count; i++)
            variation.distances[i] += (column[i] - centre) * (column[i] - centre) / width;
    }
    for (int i = 0; i < list->count; i++)
        variation.distances[i] = sqrt(variation.distances[i]);
    variation.typical = quantile(scratch, variation.distances, list->count, 0.5);
    variation.centre_spread = sqrt(fmax(0, mean_square - mean * mean));
    variation.centre_magnitude = sqrt(mean_square);
    return variation;
}

double probes_variety(Arena *scratch, const ProbeList *list)
{
    const Variation variation = find_variation(scratch, list);
    if (!variation.distances)
        return 1;
    return variation.typical > 0 ? fmin(1, variation.typical / variation.centre_magnitude) : 0;
}

/* ---- Gathering ---- */

/* Adds sums of squares, and gives the number of elements that counted. */
static int64_t add_channel(SampleError *sums, const double *actual, const double *reference, int64_t length,
                           bool has_scores)
{
    double highest = has_scores ? -INFINITY : NAN, mean = 0, shift = 0;
    if (has_scores)
        for (int64_t i = 0; i < length; i++)
            highest = reference[i] > highest ? reference[i] : highest;
    int64_t count = 0;
    for (int64_t i = 0; i < length; i++) {
        if (!isfinite(reference[i]) || (is_masked_score(reference[i], highest) && is_masked_score(actual[i], highest)))
            continue;
        const double error = isfinite(actual[i]) ? actual[i] - reference[i] : INFINITY;
        sums->error += error * error;
        shift += error;
        mean += is_masked_score(reference[i], highest) ? highest : reference[i];
        count++;
    }
    if (!count)
        return 0;
    mean /= (double)count;
    sums->shift += shift * shift / (double)count;
    for (int64_t i = 0; i < length; i++) {
        if (!isfinite(reference[i]) || is_masked_score(reference[i], highest))
            continue;
        sums->spread += (reference[i] - mean) * (reference[i] - mean);
        sums->magnitude += reference[i] * reference[i];
    }
    return count;
}

static void add_steps(SampleErrors *errors, const double *actual, const double *reference, int64_t count, int64_t width)
{
    for (int64_t line = 0; line < count; line += width) {
        for (int64_t i = line + 1; i < line + width; i++) {
            const double step = reference[i] - reference[i - 1], error = actual[i] - actual[i - 1] - step;
            if (isfinite(error)) {
                errors->steps += step * step;
                errors->error_steps += error * error;
            }
        }
    }
}

/* How many elements in a row share one offset. */
static int64_t channel_length(const Shape *shape, int64_t sample_length, bool has_scores)
{
    int64_t length = sample_length;
    if (has_scores && shape->rank >= 2)
        length = shape->dims[shape->rank - 1];
    else if (shape->rank >= 3)
        length = shape_span(shape, 2, shape->rank);
    return length < FEWEST_FOR_A_SPREAD ? sample_length : length;
}

static bool is_image(const Shape *shape)
{
    enum { SMALLEST_SIDE = 32 };
    return shape->rank >= 3 && min_i64(shape->dims[shape->rank - 1], shape->dims[shape->rank - 2]) >= SMALLEST_SIDE;
}

void sample_errors_add(Arena *arena, SampleErrors *errors, const Tensor *actual, const Tensor *reference,
                       BatchRows rows, bool has_scores)
{
    const Shape *shape = &reference->shape;
    if (!shape_count(shape))
        return;
    probes_add(arena, &errors->probes, reference, rows);
    const bool is_batched = has_batch_axis(reference, rows);
    const int64_t length = shape_count(shape) / (is_batched ? rows.all : 1);
    const int64_t channel = channel_length(shape, length, has_scores);
    Arena *scratch = arena_create(arena);
    double *got = NEW_ARRAY(scratch, double, channel), *wanted = NEW_ARRAY(scratch, double, channel);
    const int64_t samples = is_batched ? rows.own : 1;
    for (int64_t row = 0; row < samples; row++) {
        SampleError sums = {rows.batch, is_batched ? row : -1};
        int64_t counted = 0;
        for (int64_t first = row * length; first < (row + 1) * length; first += channel) {
            load_doubles(got, actual, first, channel);
            load_doubles(wanted, reference, first, channel);
            counted += add_channel(&sums, got, wanted, channel, has_scores);
            if (is_image(shape) && !has_scores)
                add_steps(errors, got, wanted, channel, shape->dims[shape->rank - 1]);
        }
        if (is_image(shape) && !has_scores)
            errors->image_spread += sums.spread;
        const double count = fmax(1, (double)counted);
        PUSH(arena, errors->samples,
             (SampleError){sums.batch, sums.row, sums.error / count, sums.shift / count, sums.spread / count,
                           sums.magnitude / count});
    }
    arena_destroy(scratch);
}

/* ---- The metric ---- */

/* What each sample's error is divided by. */
static double *find_sizes(Arena *scratch, const SampleErrors *errors, Yardstick yardstick)
{
    const int count = errors->samples.count;
    double *sizes = NEW_ARRAY(scratch, double, count);
    for (int i = 0; i < count; i++)
        sizes[i] = sqrt(errors->samples.items[i].magnitude);
    const double typical_magnitude = quantile(scratch, sizes, count, 0.5);
    const Variation variation = find_variation(scratch, &errors->probes);
    const bool samples_differ =
        variation.typical > CONSTANT * variation.centre_magnitude && yardstick.input_variety > 0;
    VEC(double) nonzero = {0};
    for (int i = 0; i < count; i++) {
        const double spread = sqrt(errors->samples.items[i].spread);
        const double distance =
            samples_differ ? fmax(variation.distances[i], variation.typical) / yardstick.input_variety : INFINITY;
        if (yardstick.is_magnitude) {
            sizes[i] = fmax(sizes[i], typical_magnitude);
        } else if (errors->probes.items[i].count < FEWEST_FOR_A_SPREAD) {
            sizes[i] = fmin(fmax(sizes[i], typical_magnitude), distance);
        } else if (spread > CONSTANT * sizes[i]) {
            /* A pattern that all samples share is an offset too. The probes may have missed what is sparse. */
            const double missed = fmax(1, spread / variation.centre_spread);
            sizes[i] = fmin(spread, PATTERN_SLACK * distance * missed);
        }
        if (sizes[i] > 0)
            PUSH(scratch, nonzero, sizes[i]);
    }
    const double usual = quantile(scratch, nonzero.items, nonzero.count, 0.25);
    for (int i = 0; i < count; i++)
        sizes[i] = fmax(sizes[i] > 0 ? fmax(sizes[i], QUIET * usual) : usual, yardstick.least_spread);
    return sizes;
}

static double squared_nrmse(const SampleError *sample, double size, bool ignores_shifts)
{
    if (sample->error == 0 || !isfinite(sample->error))
        return sample->error == 0 ? 0 : INFINITY;
    if (!ignores_shifts || size == 0)
        return sample->error / (size * size);
    return fmax(0, sample->error - sample->shift) / (size * size) +
           sample->shift / fmax(sample->magnitude, size * size);
}

Nrmse sample_errors_nrmse(Arena *arena, const SampleErrors *errors, Yardstick yardstick)
{
    const int count = errors->samples.count;
    double *each = NEW_ARRAY(arena, double, count), sum = 0, moment = 0;
    Arena *scratch = arena_create(arena);
    const double *sizes = find_sizes(scratch, errors, yardstick);
    for (int i = 0; i < count; i++) {
        const double square = squared_nrmse(&errors->samples.items[i], sizes[i], yardstick.ignores_shifts);
        each[i] = sqrt(square);
        sum += square;
        moment += square * square;
    }
    arena_destroy(scratch);
    if (sum == 0 || !isfinite(sum))
        return (Nrmse){sum == 0 ? 0 : INFINITY, 0, each};
    return (Nrmse){sqrt(sum / count), sqrt(fmax(0, moment / (sum * sum) - 1.0 / count)) / 2, each};
}

double sample_errors_ripple(const SampleErrors *errors)
{
    if (!(errors->steps < SMOOTH * SMOOTH * errors->image_spread))
        return NAN;
    return sqrt(errors->error_steps / fmax(errors->steps, SMOOTHEST * SMOOTHEST * errors->image_spread));
}
