/* What a lowering chose because of the data or the weights. An engine keeps it, so that a refit can choose the same,
 * and the kernels still fit. docs/engine-format.md has the keys. */
#pragma once

#include "precision/search/mix.h"

/* It belongs to the lowerer's arena. */
json_t *describe_choices(const Lowerer *lowerer, const Mix *mix);

/* Before calibration: asks for each activation to be smoothed if it was, and not if it was not. */
void repeat_smoothing(Arena *arena, const json_t *choices, Quantizers *quantizers);
/* After its ranges are found: leaves in float the sites that were. */
void repeat_sites(Arena *arena, const json_t *choices, Quantizers *quantizers);
/* Keeps in FP32 the nodes that were, beside those that the rules find now. */
void repeat_wide_nodes(Lowerer *lowerer, const json_t *choices);
