#include "precision/quantize/smoothing.h"

#include <math.h>

static const float MOST_FACTOR = 1024;

/* SmoothQuant's balance (Xiao et al., 2022). It is infinite for a channel that the data never lit. */
static float balance(const Channel *channel, float largest, float strength)
{
    const float faintest_weight = 1.0F / 64;
    return powf(fmaxf(channel->weight, faintest_weight / MOST_FACTOR), 1 - strength) / powf(largest, strength);
}

static float least_balance(const Channel *channels, int64_t count, float strength)
{
    float least = INFINITY;
    for (int64_t i = 0; i < count; i++)
        least = fminf(least, balance(&channels[i], channels[i].peak, strength));
    return least;
}

/* A channel that the data never lit may be as large as any. */
static float factor_for(const Channel *channel, float largest, float strength, float least)
{
    const float factor = balance(channel, largest, strength);
    return strength > 0 && isfinite(factor) ? fminf(factor / least, MOST_FACTOR) : 1;
}

float with_eight_bits(float x)
{
    const int shift = 7 - ilogbf(x);
    return ldexpf(rintf(ldexpf(x, shift)), -shift);
}

float *smoothing_factors(Arena *arena, const Channel *channels, int64_t count, float strength)
{
    const float least = least_balance(channels, count, strength);
    float *factors = NEW_ARRAY(arena, float, count);
    for (int64_t i = 0; i < count; i++)
        factors[i] = with_eight_bits(factor_for(&channels[i], channels[i].peak, strength, least));
    return factors;
}

/* Leave-one-out validation. A channel that seldom fires gets a large factor from the samples in which it slept, and is
 * clipped when it wakes. So each channel's loudest sample is quantized with the factor that the others would give. */
static double expected_squared_error(const Channel *channels, int64_t count, float strength)
{
    const float least = least_balance(channels, count, strength);
    double top = 0, error = 0;
    for (const Channel *channel = channels; channel < channels + count; channel++)
        top = fmax(top, channel->peak * factor_for(channel, channel->peak, strength, least));
    for (const Channel *channel = channels; channel < channels + count; channel++) {
        const double step = top / INT8_MAX / factor_for(channel, channel->peak, strength, least);
        const double rounded = fmin(channel->squares, channel->nonzeros * step * step / 12);
        const double clipped = fmax(0, channel->peak - top / factor_for(channel, channel->runner_up, strength, least));
        error += channel->weight * channel->weight * (rounded + clipped * clipped);
    }
    return error;
}

float safe_strength(const Channel *channels, int64_t count, float strength)
{
    const float weaker[] = {strength / 2, 0};
    float best = strength;
    for (size_t i = 0; i < sizeof weaker / sizeof *weaker; i++)
        if (expected_squared_error(channels, count, weaker[i]) < expected_squared_error(channels, count, best))
            best = weaker[i];
    return best;
}
