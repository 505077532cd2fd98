/* Makes one kernel of a few layers in a row, where a family of the back end takes it. */
#pragma once

#include "plan/selector.h"

/* A product by weights and the next, which multiplies its result. */
void join_products(Arena *arena, Plan *plan, const Selector *selector);
/* A depthwise convolution and the 1x1 layers on both sides of it, or else the one before, or else the one after. */
void join_depthwise(Arena *arena, Plan *plan, const Selector *selector);
