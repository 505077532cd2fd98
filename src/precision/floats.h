/* Changing the float type that a model computes in. */
#pragma once

#include "graph/graph.h"

/* In place, on a typed model. Inputs and outputs keep their types. `pinned`, which may be null, has the names of nodes
 * that stay as they are. For a 16-bit type, so does whatever the rules in floats.c keep wide. */
Status convert_floats(Model *model, DType type, const Table *pinned, Error *err);

bool is_product(const Node *node);
