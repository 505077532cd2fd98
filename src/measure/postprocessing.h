/* Post-processing is an If, a Loop or a Scan that makes a choice and has no layers, as detectors have around their NMS.
 * Its picks cannot be replayed from outside. So it stays in FP32, and a replay gives it the reference's inputs. */
#pragma once

#include "graph/graph.h"

bool is_postprocessing(const Node *owner);
/* The floats that it takes from other nodes of its graph: as its own inputs, and then those that it captures. */
Values postprocessing_inputs(Arena *arena, const Node *owner);
/* The one among those that a NonMaxSuppression takes its boxes from; may be null. */
const Value *postprocessing_boxes(const Node *owner, const Values *inputs);
/* Makes it read `given` in place of `input`. The owner is in the main graph, and the two may differ in type. */
void postprocessing_feed(Model *model, Node *owner, const Value *input, Value *given);
