/* Does away with a kernel that only takes the statistics of rows, as fold-norms leaves them. The product that stores
 * the rows also stores the moments of each span of them, and the products that want the statistics add those up. */
#pragma once

#include "plan/selector.h"

void spread_moments(Arena *arena, Arena *scratch, Plan *plan, const Selector *selector);
