/* Steps at the ends of an epilogue that a template can do more cheaply itself. Each function takes them out of a
 * kernel whose steps are its own copy, and defines what the template needs in their place. */
#pragma once

#include "cuda/emit/draft.h"

/* A bias that is added first can be where the sums start. BIAS_TABLE is its table, or -1. */
void take_bias(Draft *draft, int most_tables);
/* Rounding keeps the order of values, so a clamp that comes last can be done on pairs of 16-bit floats.
 * Emits clamped(args, run). */
void take_clamp(Draft *draft);
