/* A chain of maps that never falls as its input rises may change places with a maximum of pixels. */
#pragma once

#include "passes/patterns.h"

/* Whether a map is such a function of its first operand, which is a float, and treats all the pixels alike. */
bool never_falls(Program *p, const Prim *map);
/* The chain of such maps from `source` to `last`, on another image of the same channels. */
Prim *applied_to_image(Program *p, Prim *last, const Prim *source, Prim *image);
