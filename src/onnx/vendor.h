/* Operators of other tools that have a standard spelling. */
#pragma once

#include "graph/graph.h"

/* Respells them, raising the model's opset if it must. */
Status adopt_vendor_operators(Model *model, Error *err);
