/* Finding a recipe: among the built-in ones, or in a JSON or YAML file, with the parts that it imports. */
#pragma once

#include "base/json.h"

#define DEFAULTS_KEY "kiln_defaults"

/* Gives the config whole, with no import left. `type` chooses between the default recipes. */
Status recipe_find(Arena *arena, const char *name, DType type, json_t **config, bool *is_built_in, Error *err);

/* The rules that ModelOpt's presets hold for every model, whether or not it has such layers. */
json_t *stock_rules(Arena *arena);

/* The defaults of --weights. */
#define INT4_WEIGHTS_RECIPE "weights/int4"
#define INT8_WEIGHTS_RECIPE "weights/int8"
