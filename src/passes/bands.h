/* Finds the band in a mask of attention, such as a causal or a sliding one, so that no [queries, keys] is stored. */
#pragma once

#include "passes/rewriter.h"

/* The parts of attention that primitives/attention.h describes. Any may be null. */
typedef struct Masks {
    Prim *mask, *keep, *band;
    float outside;
    bool drops_product, drops_mask;
} Masks;

/* The same masks, as a band and vectors over the keys if they can be. `mask` has the scores' shape, and so has `keep`
 * unless it is null. */
Masks find_band(Rewriter *r, Prim *mask, Prim *keep);
