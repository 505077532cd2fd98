/* The operators as a whole: the table, and checking and typing a model. Lowering is in lower.h. */
#pragma once

#include "ops/op.h"

int operator_family_count(void);
const OperatorFamily *operator_family(int index);
/* Null if kiln does not have it. */
const Operator *operator_find(const Node *node);

/* For a model at the newest opset. One failure lists every unsupported operator, nested graphs included. It also
 * checks each node's numbers of inputs and outputs. */
Status ops_check(const Model *model, Error *err);

/* Sets the type of every node's outputs, and of nested graphs' inputs, from those of the inputs and initializers.
 * Any opset will do: an operator that is not in the table keeps its declared types, or takes its first input's.
 * Fails if a type is unsupported, or if an output of the model was declared with another. */
Status ops_infer_types(Model *model, Error *err);
