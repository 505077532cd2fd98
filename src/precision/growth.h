/* What the values of a model come to at the largest declared shapes, which the data may never reach. */
#pragma once

#include "measure/samples.h"

/* By Value.id, for the main graph: how many times larger than on the data a value gets, which is 1 unless it is a sum
 * over more terms or follows one. Null if nothing can grow. */
Status find_growth(Arena *arena, const Model *model, const Samples *samples, const EngineOptions *options,
                   const double **growth, Error *err);
