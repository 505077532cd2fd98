/* How large each float value of a model is on the data. */
#pragma once

#include "measure/samples.h"

typedef struct Magnitude {
    double largest, mean;
    const Shape *shape; /* may be null */
} Magnitude;

/* `found` goes by Value.id, and starts as zeros. The largest of several calls is kept. Values in nested graphs get no
 * mean. */
Status add_magnitudes(Arena *arena, const Model *model, const Samples *samples, const EngineOptions *options,
                      Magnitude *found, Error *err);
/* The same, and for invented inputs on their absolute values too, since terms of one sign make the largest sums, and
 * with their flags set either way. */
Status find_magnitudes(Arena *arena, const Model *model, const Samples *samples, const EngineOptions *options,
                       Magnitude **found, Error *err);
/* Those at the optimal shapes of the inputs. */
Status add_shapes_to_magnitudes(Arena *arena, const Model *model, const EngineOptions *options, Magnitude *found,
                                Error *err);
