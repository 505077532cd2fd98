#include "precision/quantize/recipe.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "precision/quantize/recipe_files.h"

typedef struct RecipeRule {
    const char *pattern, *module_class; /* the class may be null */
    bool enables, sets_axis, has_axis;
    int axis, block_size;
} RecipeRule;

struct Recipe {
    const char *name;
    DType type;
    json_t *config;
    bool is_built_in, is_default;
    bool may_have_blocks, has_blocks, asks_for_awq;
    double smoothing;
    VEC(RecipeRule) rules;
};

/* ---- Reading ---- */

static DType type_of_bits(json_t *bits)
{
    int exponent = 0, mantissa = 0;
    if (json_is_string(bits))
        return strcasecmp(json_string_value(bits), "e4m3") ? KILN_NO_TYPE : KILN_E4M3;
    if (!json_unpack(bits, "[ii!]", &exponent, &mantissa))
        return exponent == 4 && mantissa == 3 ? KILN_E4M3 : KILN_NO_TYPE;
    if (json_integer_value(bits) == 4)
        return KILN_I4;
    return json_integer_value(bits) == 8 ? KILN_I8 : KILN_NO_TYPE;
}

/* model_dump() spells out every setting of a quantizer. Those that kiln lacks must be at ModelOpt's defaults. */
static Status check_other_setting(const char *key, const json_t *value, bool is_enabled, Error *err)
{
    static const struct {
        const char *key, *usual; /* null if it is off by default */
    } LIMITED[] = {{"backend"},          {"backend_extra_args"}, {"bias"},   {"block_sizes"},    {"calibrator", "max"},
                   {"constant_amax"},    {"learn_amax"},         {"rotate"}, {"type", "static"}, {"unsigned"},
                   {"use_constant_amax"}};
    /* They name the rule, or change nothing in an engine whose scales cover the largest magnitude. */
    static const char *const IGNORED[] = {"cfg",
                                          "effective_bits",
                                          "enable",
                                          "fake_quant",
                                          "narrow_range",
                                          "parent_class",
                                          "pass_through_bwd",
                                          "quantizer_name",
                                          "trt_high_precision_dtype"};
    for (int i = 0; i < COUNT_OF(IGNORED); i++)
        if (!strcmp(key, IGNORED[i]))
            return KILN_OK;
    for (int i = 0; i < COUNT_OF(LIMITED); i++) {
        if (strcmp(key, LIMITED[i].key) != 0)
            continue;
        const char *usual = LIMITED[i].usual;
        const bool is_usual = usual && json_is_string(value) && !strcmp(json_string_value(value), usual);
        if (!is_enabled || is_usual || json_is_null(value) || json_is_false(value))
            return KILN_OK;
        return fail(err, KILN_BAD_USAGE,
                    "\"%s\" must be %s; a recipe gives static scales, for a tensor or along one axis", key,
                    usual ? usual : "left out");
    }
    return fail(err, KILN_BAD_USAGE, "\"%s\" is not understood; a rule has enable (true or false), num_bits and axis",
                key);
}

/* As in PyTorch, the last axis of a weight is its inputs. */
static Status read_blocks(json_t *blocks, Recipe *recipe, RecipeRule *rule, Error *err)
{
    const char *kind = "static";
    if (json_unpack(blocks, "{si s?s !}", "-1", &rule->block_size, "type", &kind) || rule->block_size < 2 ||
        strcmp(kind, "static") != 0)
        return fail(err, KILN_BAD_USAGE, "block_sizes must be static, along the last axis, as in {\"-1\": 128}");
    rule->sets_axis = recipe->has_blocks = true;
    return KILN_OK;
}

static Status read_format(json_t *settings, Recipe *recipe, RecipeRule *rule, Error *err)
{
    const char *key;
    json_t *value;
    json_object_foreach(settings, key, value) {
        if (!strcmp(key, "num_bits")) {
            const DType type = type_of_bits(value);
            rule->sets_axis = true;
            if (rule->enables && !recipe->type)
                recipe->type = type;
            if (rule->enables && (!type || type != recipe->type))
                return fail(err, KILN_BAD_USAGE,
                            "num_bits must be [4, 3], which is E4M3, for fp8, 8 for int8, and 4 for --weights int4");
        } else if (!strcmp(key, "block_sizes") && recipe->may_have_blocks && rule->enables && !json_is_null(value)) {
            TRY(read_blocks(value, recipe, rule, err));
        } else if (!strcmp(key, "axis")) {
            rule->sets_axis = true;
            rule->has_axis = !json_is_null(value);
            if (rule->has_axis && json_unpack(value, json_is_array(value) ? "[i!]" : "i", &rule->axis))
                return fail(err, KILN_BAD_USAGE, "axis must be null or one integer");
        } else {
            TRY(check_other_setting(key, value, rule->enables, err));
        }
    }
    return KILN_OK;
}

/* The format stands in the rule itself, or under "cfg". */
static Status read_settings(json_t *settings, Recipe *recipe, RecipeRule *rule, Error *err)
{
    json_t *nested = json_object_get(settings, "cfg"), *enable = json_object_get(settings, "enable");
    if (!json_is_object(settings) || (nested && !json_is_object(nested) && !json_is_null(nested)))
        return fail(err, KILN_BAD_USAGE, "it must be one object, such as {\"enable\": false}");
    if (!enable || json_is_null(enable))
        enable = json_object_get(nested, "enable");
    if (enable && !json_is_boolean(enable))
        return fail(err, KILN_BAD_USAGE, "enable must be true or false");
    rule->enables = !json_is_false(enable);
    TRY(read_format(settings, recipe, rule, err));
    return read_format(nested, recipe, rule, err);
}

static Status add_rule(Arena *arena, Recipe *recipe, const char *module_class, const char *pattern, json_t *settings,
                       Error *err)
{
    RecipeRule rule = {pattern, module_class, .enables = true};
    TRY(add_context(err, read_settings(settings, recipe, &rule, err), "the rule \"%s\"", pattern));
    PUSH(arena, recipe->rules, rule);
    return KILN_OK;
}

/* An object from wildcards to rules, where "default" comes first wherever it stands and a class holds more of them. */
static Status read_rules(Arena *arena, Recipe *recipe, const char *module_class, json_t *rules, Error *err)
{
    const char *key;
    json_t *value;
    if (json_object_get(rules, "default"))
        TRY(add_rule(arena, recipe, module_class, "*", json_object_get(rules, "default"), err));
    json_object_foreach(rules, key, value) {
        if (!strncmp(key, "nn.", 3) && !module_class && json_is_object(json_object_iter_value(json_object_iter(value))))
            TRY(read_rules(arena, recipe, key, value, err));
        else if (strcmp(key, "default") != 0)
            TRY(add_rule(arena, recipe, module_class, key, value, err));
    }
    return KILN_OK;
}

/* A name, or an object with the name as its method. */
static Status read_algorithm(Recipe *recipe, const json_t *algorithm, Error *err)
{
    const json_t *method = json_is_object(algorithm) ? json_object_get(algorithm, "method") : algorithm;
    const char *name = json_is_string(method) ? json_string_value(method) : "";
    if (!method || json_is_null(method) || !strcmp(name, "max"))
        return KILN_OK;
    recipe->asks_for_awq =
        !strcmp(name, "awq_lite") || !strcmp(name, "awq_clip") || !strcmp(name, "awq_full") || !strcmp(name, "gptq");
    if (recipe->asks_for_awq && recipe->may_have_blocks)
        return KILN_OK;
    if (strcmp(name, "smoothquant") != 0 || recipe->type != KILN_I8 || recipe->has_blocks)
        return fail(err, KILN_BAD_USAGE,
                    "its algorithm must be \"max\", or for int8 \"smoothquant\", or for --weights one of AWQ's");
    const json_t *alpha = json_object_get(algorithm, "alpha");
    recipe->smoothing = alpha && !json_is_null(alpha) ? json_number_value(alpha) : 1;
    if (json_is_string(alpha) || recipe->smoothing < 0 || recipe->smoothing > 1)
        return fail(err, KILN_BAD_USAGE, "its alpha must be a number from 0 to 1");
    return KILN_OK;
}

static Status read_config(Arena *arena, Recipe *recipe, Error *err)
{
    const json_t *config = recipe->config;
    recipe->is_default = json_is_true(json_object_get(config, DEFAULTS_KEY));
    json_t *rules = json_object_get(config, "quant_cfg");
    if (json_is_object(rules))
        return read_rules(arena, recipe, NULL, rules, err);
    if (!json_is_array(rules))
        return fail(err, KILN_BAD_USAGE, "it needs \"quant_cfg\", with a rule for each wildcard");
    for (size_t i = 0; i < json_array_size(rules); i++) {
        json_t *entry = json_array_get(rules, i);
        const char *pattern = json_string_value(json_object_get(entry, "quantizer_name"));
        if (pattern)
            TRY(add_rule(arena, recipe, json_string_value(json_object_get(entry, "parent_class")), pattern, entry,
                         err));
        else
            TRY(read_rules(arena, recipe, NULL, entry, err));
    }
    return KILN_OK;
}

static Status load_recipe(Arena *arena, const Recipe *wanted, const Recipe **loaded, Error *err)
{
    Recipe *recipe = arena_copy(arena, wanted, sizeof *wanted);
    const char *name = recipe->name;
    *loaded = recipe;
    TRY(recipe_find(arena, name, recipe->type, &recipe->config, &recipe->is_built_in, err));
    if (json_object_get(recipe->config, MIX_KEY))
        return fail(err, KILN_BAD_USAGE, "the recipe %s is a mix, which goes with --precision auto", name);
    TRY(add_context(err, read_config(arena, recipe, err), "the recipe %s", recipe->name));
    const json_t *algorithm = json_object_get(recipe->config, "algorithm");
    return add_context(err, read_algorithm(recipe, algorithm, err), "the recipe %s", recipe->name);
}

Status recipe_load(Arena *arena, const char *name, DType type, const Recipe **loaded, Error *err)
{
    return load_recipe(arena, &(Recipe){name ? name : "default", type, .may_have_blocks = !type}, loaded, err);
}

Status recipe_load_for_weights(Arena *arena, const char *name, DType type, const Recipe **loaded, Error *err)
{
    if (!name || !strcmp(name, "default"))
        name = type == KILN_I4 ? INT4_WEIGHTS_RECIPE : INT8_WEIGHTS_RECIPE;
    return load_recipe(arena, &(Recipe){name, type, .may_have_blocks = true}, loaded, err);
}

bool recipe_has_blocks(const Recipe *recipe)
{
    return recipe->has_blocks;
}

bool recipe_fits_weights(const Recipe *recipe)
{
    return recipe->is_default || recipe->asks_for_awq;
}

json_t *recipe_config(const Recipe *recipe)
{
    return recipe->config;
}

Status mix_recipe_load(Arena *arena, const char *path, const json_t **loaded, Error *err)
{
    json_t *recipe;
    TRY(add_context(err, json_read(arena, path, &recipe, err), "the recipe"));
    const json_int_t version = json_integer_value(json_object_get(*loaded = recipe, MIX_KEY));
    if (version > MIX_VERSION)
        return fail(err, KILN_UNSUPPORTED, "the recipe %s has format %lld, and this kiln reads up to %d; upgrade kiln",
                    path, version, MIX_VERSION);
    return version > 0
               ? KILN_OK
               : fail(err, KILN_BAD_USAGE, "the recipe %s is not a mix; give --precision fp8 or int8 with it", path);
}

DType recipe_type(const Recipe *recipe)
{
    return recipe->type;
}

double recipe_smoothing(const Recipe *recipe)
{
    return recipe->smoothing;
}

bool recipe_is_default(const Recipe *recipe)
{
    return recipe->is_default;
}

/* ---- Applying ---- */

/* A weight's axes are PyTorch's, where 0 is the output channels. */
static Status set_axis(Site *site, const RecipeRule *rule, Error *err)
{
    site->has_axis = rule->has_axis;
    site->axis = rule->axis;
    site->block_size = rule->block_size;
    if (!rule->has_axis || site->channel_axis < 0)
        return KILN_OK;
    const int rank = (int)site_value(site, site->node)->constant->shape.rank;
    if (rule->axis < -rank || rule->axis >= rank)
        return fail(err, KILN_BAD_USAGE, "the rule \"%s\" has axis %d, but %s has rank %d", rule->pattern, rule->axis,
                    site->name, rank);
    site->axis = (rule->axis + rank + site->channel_axis) % rank;
    return KILN_OK;
}

/* ModelOpt has two names for the quantizer of attention's probabilities. */
static bool matches_as_p_bmm(const char *pattern, const char *name)
{
    char other[1024];
    const int path = (int)strlen(name) - (int)strlen("softmax_quantizer");
    if (path < 0 || strcmp(name + path, "softmax_quantizer") != 0)
        return false;
    snprintf(other, sizeof other, "%.*sp_bmm_quantizer", path, name);
    return !fnmatch(pattern, other, 0);
}

static bool matches(const RecipeRule *rule, const Site *site)
{
    if (rule->module_class && strcmp(rule->module_class, site->module_class) != 0)
        return false;
    return !fnmatch(rule->pattern, site->name, 0) ||
           (strstr(rule->pattern, "p_bmm") && matches_as_p_bmm(rule->pattern, site->name));
}

Status recipe_apply(const Recipe *recipe, Sites *sites, Error *err)
{
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (!recipe->is_default)
            site->drawback = NULL;
        site->is_enabled = recipe->is_default && recipe->type == KILN_I8 && !recipe->has_blocks && site->is_shortcut;
        for (const RecipeRule *rule = recipe->rules.items; rule < recipe->rules.items + recipe->rules.count; rule++) {
            if (!matches(rule, site))
                continue;
            site->is_enabled = rule->enables && !site->drawback;
            if (rule->sets_axis)
                TRY(set_axis(site, rule, err));
        }
    }
    return KILN_OK;
}

static bool is_as_asked(const RecipeRule *rule, const Site *site)
{
    if (site->is_enabled != rule->enables)
        return false;
    if (!rule->enables || !rule->sets_axis)
        return true;
    Site asked = *site;
    (void)set_axis(&asked, rule, &(Error){0});
    return asked.has_axis == site->has_axis && (!asked.has_axis || asked.axis == site->axis);
}

/* Null if it has had some effect. */
static const char *why_idle(Arena *arena, const RecipeRule *rule, const Sites *sites)
{
    const Site *first = NULL;
    for (const Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (!matches(rule, site))
            continue;
        if (is_as_asked(rule, site))
            return NULL;
        first = first ? first : site;
    }
    if (!first)
        return "matches nothing";
    if (rule->enables && first->drawback)
        return arena_format(arena, "had no effect: %s, for one, stays in float, since %s", first->name,
                            first->drawback);
    return "had no effect: later rules or options overrule it wherever it matches";
}

static bool is_among(const json_t *entries, const RecipeRule *rule)
{
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        const char *module_class = json_string_value(json_object_get(entry, "parent_class"));
        if (!strcmp(rule->pattern, json_string_value(json_object_get(entry, "quantizer_name"))) &&
            !strcmp(rule->module_class ? rule->module_class : "", module_class ? module_class : ""))
            return true;
    }
    return false;
}

void recipe_warn_of_idle_rules(Arena *arena, const Recipe *recipe, const Sites *sites, const Reporter *reporter)
{
    if (recipe->is_built_in)
        return;
    /* ModelOpt writes its configs as lists. Most of the rules in its presets are for other models. */
    const json_t *stock = json_is_array(json_object_get(recipe->config, "quant_cfg")) ? stock_rules(arena) : NULL;
    for (const RecipeRule *rule = recipe->rules.items; rule < recipe->rules.items + recipe->rules.count; rule++) {
        const bool only_resets = !rule->enables && !rule->module_class && !strcmp(rule->pattern, "*");
        const char *fault = only_resets || is_among(stock, rule) ? NULL : why_idle(arena, rule, sites);
        if (fault)
            report(reporter, KILN_LOG_WARNING, "the rule \"%s\"%s%s of %s %s", rule->pattern,
                   rule->module_class ? " for " : "", rule->module_class ? rule->module_class : "", recipe->name,
                   fault);
    }
}
