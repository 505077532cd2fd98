/* Recipes say which sites are quantized, and along which axis. They have the form of ModelOpt's configs. */
#pragma once

#include "base/json.h"
#include "base/report.h"
#include "precision/quantize/sites.h"

typedef struct Recipe Recipe;

/* `name` is a built-in recipe, or the path of a JSON or YAML file; null for the default. With no `type`, its first
 * rule that has one decides. Fails with KILN_BAD_USAGE. */
Status recipe_load(Arena *arena, const char *name, DType type, const Recipe **loaded, Error *err);
/* The same for --weights, which takes blocks and AWQ's algorithms too. So does the other, if it is given no type. */
Status recipe_load_for_weights(Arena *arena, const char *name, DType type, const Recipe **loaded, Error *err);
bool recipe_has_blocks(const Recipe *recipe);
/* Whether weights in blocks are chosen with the data. Otherwise they are rounded plainly. */
bool recipe_fits_weights(const Recipe *recipe);
/* As it would stand in a file. */
json_t *recipe_config(const Recipe *recipe);
DType recipe_type(const Recipe *recipe);
/* SmoothQuant's alpha, for the inputs of linear layers; 0 for none. */
double recipe_smoothing(const Recipe *recipe);

/* Later rules win. */
Status recipe_apply(const Recipe *recipe, Sites *sites, Error *err);
/* Of a user's rules that match no site, or that got their way at none in the end. */
void recipe_warn_of_idle_rules(Arena *arena, const Recipe *recipe, const Sites *sites, const Reporter *reporter);
bool recipe_is_default(const Recipe *recipe);

/* The other kind of recipe is a mix that a search chose. It has this key, with the version of its format. */
#define MIX_KEY "kiln_recipe"
enum { MIX_VERSION = 1 };
Status mix_recipe_load(Arena *arena, const char *path, const json_t **loaded, Error *err);
