#pragma once

#include "graph/graph.h"

/* Respells ONNX Runtime's MatMulNBits as a blocked DequantizeLinear and a MatMul. False, with nothing changed, for any
 * other node, and for forms with float zero points or reordered channels. */
bool expand_nbits(Model *model, Graph *graph, Node *node);
