/* Grouped-query attention on a cache that is state. Exports repeat each key head for its queries, which would copy the
 * whole cache at every step. For a few queries, the heads of a group can instead be further queries of one head. */
#pragma once

#include "primitives/program.h"

/* Regroups the operands of a PRIM_ATTENTION in that way, if it can. The result keeps the order of its elements. */
void share_key_heads(Program *p, Prim **in, int count);
