/* The narrowest arithmetic in a model, or in a conversion of it, which sets the default limit of its check. */
#pragma once

#include "graph/graph.h"
#include "plan/knobs.h"

DType narrower_type(DType a, DType b);
/* The narrowest float or quantized type that a model or its route computes in. */
DType narrowest_type(const Model *model, const Route *route);
/* They count only beside a model that lacks them, so narrowest_type takes them for 8 bits. */
bool has_four_bit_codes(const Model *model);
/* The narrowest type whose rounding can set the model apart from itself in FP32, once it is lowered to `precision`.
 * That is KILN_NO_TYPE if the model keeps its own types. */
DType narrowest_lowered_type(const Model *model, const Route *route, DType precision);
