/* Evening out an activation's channels before they share one scale, as far as that holds on other data. */
#pragma once

#include "base/arena.h"

/* What calibration saw of one channel. A sample is an image, or a whole batch of anything else. */
typedef struct Channel {
    float least, most;
    float peak, runner_up; /* the largest magnitudes of two different samples */
    double sum, squares, nonzeros;
    float weight; /* the largest that multiplies it, as a share of the largest in the same filter */
} Channel;

/* The nearest number that is exact in every float type. */
float with_eight_bits(float x);
/* By channel, to multiply by. They are exact in every float type, and the least is 1. */
float *smoothing_factors(Arena *arena, const Channel *channels, int64_t count, float strength);
/* That strength, a part of it or zero: whichever would lose least on samples that did not set the factors. */
float safe_strength(const Channel *channels, int64_t count, float strength);
