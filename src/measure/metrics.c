#include "measure/metrics.h"

#include <math.h>

enum { BLOCK = 512 };

static const double SMALLEST_NORMS = 1e-12; /* of cos */
static const double QUIET_CHANNEL = 0.1;

const char *metric_name(Metric metric)
{
    static const char *const names[METRIC_COUNT] = {"rel",  "l0",    "l1", "l2",       "linf",   "cos",
                                                    "top1", "nrmse", "kl", "mismatch", "rowcos", "ripple"};
    return names[metric];
}

/* A run of elements of both tensors, as doubles. */
typedef struct Block {
    int count;
    double actual[BLOCK], reference[BLOCK];
} Block;

void load_doubles(double *to, const Tensor *tensor, int64_t first, int64_t count)
{
    dtype_convert(to, KILN_F64, (const char *)tensor->data + first * dtype_size(tensor->type), tensor->type, count,
                  false);
}

static void load_block(Block *block, const Tensor *actual, const Tensor *reference, int64_t first, int64_t end)
{
    block->count = (int)min_i64(BLOCK, end - first);
    load_doubles(block->actual, actual, first, block->count);
    load_doubles(block->reference, reference, first, block->count);
}

static void add_element(ErrorSums *sums, double actual, double reference)
{
    sums->count++;
    sums->unequal += actual != reference;
    if (!isfinite(reference)) {
        sums->beyond_tolerance += isnan(reference) ? !isnan(actual) : actual != reference;
    } else if (!isfinite(actual)) {
        sums->beyond_tolerance++;
        sums->non_finite++;
    } else {
        const double error = fabs(actual - reference);
        sums->beyond_tolerance += error > sums->atol + sums->rtol * fabs(reference);
        sums->absolute_error += error;
        sums->squared_error += error * error;
        sums->largest_error = error > sums->largest_error ? error : sums->largest_error;
        sums->actual_squares += actual * actual;
        sums->reference_squares += reference * reference;
        sums->products += actual * reference;
    }
}

/* The first largest element so far. A row of nothing but NaN has none. */
typedef struct Peak {
    double value;
    int64_t index;
} Peak;

static void update_peak(Peak *peak, double value, int64_t index)
{
    if (value > peak->value)
        *peak = (Peak){value, index};
}

void error_sums_add(ErrorSums *sums, const Tensor *actual, const Tensor *reference)
{
    const Shape *shape = &reference->shape;
    const int64_t count = shape_count(shape), row_length = shape->rank ? shape->dims[shape->rank - 1] : 1;
    const Peak no_peak = {-INFINITY, -1};
    Peak actual_peak = no_peak, reference_peak = no_peak;
    int64_t column = 0;
    Block block;
    for (int64_t first = 0; first < count; first += BLOCK) {
        load_block(&block, actual, reference, first, count);
        for (int i = 0; i < block.count; i++) {
            add_element(sums, block.actual[i], block.reference[i]);
            update_peak(&actual_peak, block.actual[i], column);
            update_peak(&reference_peak, block.reference[i], column);
            if (++column < row_length)
                continue;
            sums->rows++;
            sums->moved_rows += actual_peak.index != reference_peak.index;
            actual_peak = reference_peak = no_peak;
            column = 0;
        }
    }
}

static double share(double amount, int64_t count)
{
    return count ? amount / (double)count : 0;
}

static double relative_error(double squared_error, double reference_squares)
{
    const double ratio = squared_error == 0 ? 0 : squared_error / reference_squares;
    return isnan(ratio) ? INFINITY : sqrt(ratio);
}

static double cosine_distance(const ErrorSums *sums)
{
    const double norms = sqrt(sums->actual_squares) * sqrt(sums->reference_squares);
    if (!sums->count)
        return 0;
    return norms < SMALLEST_NORMS || isinf(norms) ? 1 : fmax(0, 1 - sums->products / norms);
}

double error_sums_metric(const ErrorSums *sums, Metric metric)
{
    if (metric == METRIC_L0)
        return share((double)sums->beyond_tolerance, sums->count);
    if (metric == METRIC_TOP1)
        return share((double)sums->moved_rows, sums->rows);
    if (sums->non_finite)
        return INFINITY;
    switch (metric) {
    case METRIC_L1:
        return share(sums->absolute_error, sums->count);
    case METRIC_L2:
        return share(sums->squared_error, sums->count);
    case METRIC_LINF:
        return sums->largest_error;
    case METRIC_COS:
        return cosine_distance(sums);
    default:
        return relative_error(sums->squared_error, sums->reference_squares);
    }
}

static void add_to_channel(ChannelSums *channel, double actual, double reference)
{
    if (!isfinite(reference))
        return;
    channel->count++;
    channel->squared_error += isfinite(actual) ? (actual - reference) * (actual - reference) : INFINITY;
    channel->actual_squares += actual * actual;
    channel->reference_squares += reference * reference;
}

static void add_batch(ChannelSums *channel, const ChannelSums *batch)
{
    channel->count += batch->count;
    channel->squared_error += batch->squared_error;
    channel->actual_squares += batch->actual_squares;
    channel->reference_squares += batch->reference_squares;
    if (batch->reference_squares > 0) {
        channel->batches++;
        channel->collapsed_batches += relative_error(batch->squared_error, batch->reference_squares) > COLLAPSED_REL;
    }
}

static ChannelSums all_channels(const PartSums *sums)
{
    ChannelSums all = {0};
    for (int i = 0; i < sums->channels.count; i++) {
        all.count += sums->channels.items[i].count;
        all.squared_error += sums->channels.items[i].squared_error;
        all.reference_squares += sums->channels.items[i].reference_squares;
    }
    return all;
}

void part_sums_add(Arena *arena, PartSums *sums, const Tensor *actual, const Tensor *reference)
{
    const Shape *shape = &reference->shape;
    const int64_t count = shape_count(shape);
    if (!count)
        return;
    const bool has_channels = shape->rank >= 3;
    const int64_t channel_count = has_channels ? shape->dims[1] : 1;
    const int64_t run_length = has_channels ? shape_span(shape, 2, shape->rank) : count;
    sums->has_channels |= has_channels;
    while (sums->channels.count < channel_count)
        PUSH(arena, sums->channels, (ChannelSums){0});
    const ChannelSums before = all_channels(sums);
    Arena *scratch = arena_create(arena);
    ChannelSums *fresh = NEW_ARRAY(scratch, ChannelSums, channel_count);
    int64_t channel = 0, in_run = 0;
    Block block;
    for (int64_t first = 0; first < count; first += BLOCK) {
        load_block(&block, actual, reference, first, count);
        for (int i = 0; i < block.count; i++) {
            add_to_channel(&fresh[channel], block.actual[i], block.reference[i]);
            if (++in_run == run_length) {
                in_run = 0;
                channel = (channel + 1) % channel_count;
            }
        }
    }
    for (int64_t i = 0; i < channel_count; i++)
        add_batch(&sums->channels.items[i], &fresh[i]);
    arena_destroy(scratch);
    const ChannelSums after = all_channels(sums);
    sums->batches++;
    sums->error_moment += pow(after.squared_error - before.squared_error, 2);
    sums->reference_moment += pow(after.reference_squares - before.reference_squares, 2);
}

double part_sums_rel(const PartSums *sums)
{
    const ChannelSums all = all_channels(sums);
    return relative_error(all.squared_error, all.reference_squares);
}

static double relative_variance(double sum, double moment, int terms)
{
    return sum > 0 ? fmax(0, moment / (sum * sum) - 1.0 / terms) : 0;
}

/* The two sums count as independent, or one batch that made up both would look like certainty. */
double part_sums_spread(const PartSums *sums)
{
    const ChannelSums all = all_channels(sums);
    return sqrt(relative_variance(all.squared_error, sums->error_moment, sums->batches) +
                relative_variance(all.reference_squares, sums->reference_moment, sums->batches)) /
           2;
}

/* Of a channel of probabilities. One stray peak can make up its error. One that has grown, and not vanished, does
 * not matter while it stays faint. */
static bool is_harmless(const ChannelSums *channel, double least_spread)
{
    if (4 * channel->collapsed_batches < 3 * channel->batches)
        return true;
    return channel->actual_squares > channel->reference_squares &&
           share(channel->squared_error, channel->count) < least_spread * least_spread;
}

double part_sums_worst_channel(const PartSums *sums, double least_spread, int *channel)
{
    const ChannelSums all = all_channels(sums);
    const double least_mean_square = QUIET_CHANNEL * QUIET_CHANNEL * share(all.reference_squares, all.count);
    double worst = 0;
    *channel = 0;
    if (!sums->has_channels || sqrt(share(all.reference_squares, all.count)) < QUIET_CHANNEL * least_spread)
        return 0;
    for (int i = 0; i < sums->channels.count; i++) {
        const ChannelSums *one = &sums->channels.items[i];
        if (one->reference_squares == 0 || share(one->reference_squares, one->count) < least_mean_square)
            continue;
        if (least_spread > 0 && is_harmless(one, least_spread))
            continue;
        const double rel = relative_error(one->squared_error, one->reference_squares);
        if (rel > worst) {
            worst = rel;
            *channel = i;
        }
    }
    return worst;
}
