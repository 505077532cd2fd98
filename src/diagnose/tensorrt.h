/* The rules that TensorRT has for quantized models, which docs/int8.md lists. */
#pragma once

#include "base/json.h"
#include "graph/graph.h"

/* For a typed model: one object for each rule that a node breaks, with "node", "operator", "rule", "problem", "fix"
 * and, where its wording is known, TensorRT's "message". Belongs to the arena. */
json_t *tensorrt_refusals(Arena *arena, const Model *model);

/* The output channels' axis of input `index`, if that is a layer's weight of this rank; otherwise -1. */
int weight_axis(const Node *layer, int index, int rank);
