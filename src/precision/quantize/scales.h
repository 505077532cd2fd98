/* Naming bad calibration: scales that do not suit real data, and data that is not real. */
#pragma once

#include "base/json.h"
#include "measure/samples.h"

/* The activation scales of the main graph that clip the first few samples or waste their range, from the input on.
 * Each is an object with "tensor", "node", "fault", "clipped" and "used" (both shares), and "lowest" and "highest". */
Status find_bad_scales(Arena *arena, const Model *model, const Samples *samples, const EngineOptions *options,
                       json_t **found, Error *err);

/* If neighbouring pixels of the first sample's images have nothing in common. */
Status warn_of_noise(Arena *arena, const Samples *samples, const Reporter *reporter, Error *err);

/* Scales from random inputs serve only for timing. The mark is in the graph, so it follows the model into any file.
 * It goes on the activations' quantizers that `original` lacks. */
void mark_placeholder_scales(Model *model, const Model *original);
bool has_placeholder_scales(const Model *model);
