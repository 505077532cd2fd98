#pragma once

#include "graph/graph.h"

/* FP32, FP16 or BF16. */
bool is_convertible(DType type);
/* Removes the Casts of a typed model that change nothing, and joins those in a row where that changes no value. */
void remove_wasted_casts(Model *model);
