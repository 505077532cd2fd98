/* Finding where the error starts between two versions of a model. docs/accuracy.md describes the result. */
#pragma once

#include "diagnose/suspects.h"

/* An object with "layers", "first_fault" and "suspects", which belongs to the arena. `bad_scales` are the first
 * version's, and may be null. Memory does not grow with the data, nor with the size of the tensors. */
Status compare_layers(Arena *arena, const Version *lowered, const Version *reference, const Samples *samples,
                      const json_t *bad_scales, json_t **result, Error *err);
