/* The part of merge-branches that the quantizer must agree with. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* For two layers of one tap, whose inputs have these channels: whether one product of both inputs would be quicker. */
bool pays_to_join_inputs(int64_t first_channels, int64_t second_channels, int64_t filters, bool skips_pixels);
