/* The option "state", and what an engine remembers of it. */
#pragma once

#include "base/json.h"
#include "graph/graph.h"

/* Gives a model the state that `patterns` name, or else that of its record, which may be null. */
Status choose_state(Model *model, const Names *patterns, const json_t *record, Error *err);

/* What the range says of one state. `smallest` and `largest` have rank -1 unless the user has given them. */
void bound_state(StatePair *pair, const Shape *smallest, const Shape *largest);

/* A new list of {"input", "output", "axis", "capacity"}, of which the last two may be missing. Null if there is none.
 */
json_t *describe_state(const Model *model);
