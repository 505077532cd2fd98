/* State: inputs that an output replaces after each run. In the graph both stay ordinary ports, and the model lists the
 * pairs. docs/state.md has the whole story. */
#pragma once

#include "graph/graph.h"

/* Adds the pairs that "INPUT=OUTPUT" names. What a * matches in the input's name takes its place in the output's. */
Status model_add_states(Model *model, const char *pattern, Error *err);
/* Adds one pair, and finds the axis along which it grows, if the graph shows one. */
Status model_add_state(Model *model, const char *input, const char *output, Error *err);

/* Which of the model's pairs has the port of that name, or -1. */
int state_with_input(const Model *model, const char *name);
int state_with_output(const Model *model, const char *name);

/* The axis along which a node adds to its state input, if it is one that can do so in place; or -1. */
int appended_axis(const Value *input, const Value *output);

/* The shape of a state that has not been set: empty along the axis that grows. Any other open extent is that of an
 * axis of the same name in `inputs`, or else that of `usual`. `inputs` are the model's, and may be null. */
Shape starting_shape(const Model *model, const StatePair *pair, const Shape *usual, const Tensor *inputs);

/* On a Where that only clears the places of a cache that attention will not see. State goes without it. */
#define CLEARS_UNSEEN_KEY "kiln.clears_unseen"
void model_keep_unseen_places(Model *model);
