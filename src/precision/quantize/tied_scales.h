/* INT8 scales that let a residual block's last layer and its shortcut run as one product, so that neither result is
 * stored. Integer sums can only be added if a step is worth the same in both: the input's scale times the filter's. */
#pragma once

#include "graph/rewrite.h"
#include "precision/quantize/sites.h"

/* `sites` are copies of those that will be quantized, in their order, and this changes them. `nodes` goes from a name
 * to the node in the model that gets the quantizers, and `uses` are that model's. */
void tie_shortcuts(Arena *arena, const Table *nodes, const UseIndex *uses, Sites *sites);
