/* Indices that a model supplies, and that must lie inside their range. Constant ones are checked as they are lowered,
 * and the rest as they are computed. A lowering's own indices need no check: see `take` in compose.h. */
#pragma once

#include "ops/op.h"

/* INT64, from 0 up to, not including, `extent`. Any other is a fault of the node. */
Prim *op_checked_range(Op *op, Prim *indices, int64_t extent);
/* The same, but negative indices count from the end. */
Prim *op_checked_indices(Op *op, Prim *indices, int64_t extent);

/* The number by which an IndexFault names a node. It is never zero. */
uint32_t index_site(const Node *node);
