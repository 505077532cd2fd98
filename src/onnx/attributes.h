/* Which attributes each version of a standard operator has. */
#pragma once

#include "graph/graph.h"

/* Refuses an attribute that the node's operator lacks at `opset`, or has with another type, since a lowering would
 * ignore it. An operator that the standard does not name passes. */
Status onnx_check_attributes(const Node *node, int opset, Error *err);
