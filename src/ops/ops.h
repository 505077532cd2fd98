/* The operators as a whole: the table, and checking and typing a model. Lowering is in lower.h. */
#pragma once

#include "ops/op.h"

/* Null past the last. */
const OperatorFamily *operator_family(int index);
/* Null if kiln does not have it. */
const Operator *operator_find(const Node *node);

/* One failure lists every unsupported operator, nested graphs included. Any opset will do. */
Status ops_check_supported(const Model *model, Error *err);
/* Each node's numbers of inputs and outputs, for a model at the newest opset. */
Status ops_check_counts(const Model *model, Error *err);

/* Sets the type of every node's outputs, and of nested graphs' inputs, from those of the inputs and initializers.
 * Any opset will do. Fails if a type is unsupported, or if an output of the model was declared with another. */
Status ops_infer_types(Model *model, Error *err);

DType ops_output_type(const Node *node, int output);
/* A body's inputs match its node's, except that a loop's first two are its counter and condition. */
void type_body_inputs(const Node *node, const Graph *body);

/* Checks the bodies of If, Loop and Scan against their nodes, and turns each Scan into a Loop. Infer types after. */
Status ops_prepare_control(Model *model, Error *err);

/* Gives each node that draws random numbers a key, as its last input. Call it after ops_prepare_control. */
void ops_add_random_keys(Model *model);
bool is_random_key(const Node *node);

/* Whether it is another tool's plug-in or a custom operator, whose types kiln may not choose. */
bool is_plug_in(const Node *node);
/* NonMaxSuppression or a plug-in like it: its first two inputs decide which boxes it keeps. */
bool suppresses_boxes(const Node *node);

/* The graph in an attribute. */
const Graph *node_body(const Node *node, const char *name);
/* What a loop of no turns gives for one of its body's outputs that it would have stacked. */
Shape empty_stack_shape(const Value *body_output);
