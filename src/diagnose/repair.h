/* Rewriting other tools' quantized models. Both work in place, on a typed model. */
#pragma once

#include "engine/engine.h"

/* The rewrites that keep the model's meaning. `options` give the device that evaluates constants. */
Status repair_exactly(Model *model, const EngineOptions *options, Error *err);
/* After that: back to floats, with the weights as they were rounded, and the activations not rounded at all. */
Status strip_quantization(Model *model, const EngineOptions *options, Error *err);
/* Moves a few of the stored weights' codes by one, which adds about as much error as their rounding did. Call it
 * between the two above. Gives whether there were any. */
bool disturb_stored_weights(Model *model);
