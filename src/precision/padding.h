/* Data may be padded with NaN, if the model masks it. Calibration then goes by the finite values. */
#pragma once

#include "measure/samples.h"

/* Fails if NaN in an input reaches an output, where no check could judge the result. */
Status refuse_unmasked_nan(Arena *arena, const Samples *samples, const EngineOptions *options, Error *err);
