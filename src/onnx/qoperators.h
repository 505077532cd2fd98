/* Operators that take and give quantized tensors, respelled as a float operator between DQ and Q nodes. */
#pragma once

#include "graph/graph.h"

enum { PER_AXIS_OPSET = 13 };

/* For the QLinear operators, standard or ONNX Runtime's, and QGemm. The model must then be raised to PER_AXIS_OPSET.
 * False, with nothing changed, for any other node and for forms that ONNX Runtime's quantizer does not write. */
bool expand_qoperator(Model *model, Graph *graph, Node *node);
