/* Optional inputs: those that have a default, because the model also lists them as initializers. Until a value is given
 * the default is a constant like any other, so it costs no speed. */
#pragma once

#include "graph/graph.h"

/* Makes an optional input a plain constant for good, and notes its name, so that a value for it can be refused. */
void model_freeze_input(Model *model, Value *input);

/* Stops each default from looking like a constant, so that no rewrite builds its value into the model. */
void model_hide_defaults(Model *model);

/* Before the precision is lowered. Some exporters list every initializer as an input. In such a model the weights are
 * frozen, so that they can be lowered. Any other default is hidden, and can still be replaced afterwards. */
void model_settle_defaults(Model *model);

/* Fails if the name is that of a frozen input. */
Status refuse_frozen_input(const Model *model, const char *name, Error *err);
