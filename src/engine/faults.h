/* Indices out of range. Kernels write the fault where the host can read it, so a sound run pays nothing to learn so. */
#pragma once

#include "graph/graph.h"
#include "primitives/scalar.h"

/* Fails with KILN_BAD_DATA, naming the node and the index. `model` is the one that was lowered. */
Status fail_for_index(const Model *model, const IndexFault *fault, Error *err);
