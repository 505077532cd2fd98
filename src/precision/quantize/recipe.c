#include "precision/quantize/recipe.h"

#include <fnmatch.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"

typedef struct RecipeRule {
    const char *pattern, *module_class; /* the class may be null */
    bool enables, sets_axis, has_axis;
    int axis;
} RecipeRule;

struct Recipe {
    const char *name;
    DType type;
    json_t *config;
    bool is_built_in, is_default;
    VEC(RecipeRule) rules;
};

#define DEFAULTS_KEY "kiln_defaults"

// clang-format off
#define RULE(name, bits, axis) "\"*" name "_quantizer\": {\"num_bits\": " bits ", \"axis\": " #axis "}"
#define LAYERS(bits, weight_axis) RULE("weight", bits, weight_axis) ", " RULE("input", bits, null)
#define E4M3 "[4, 3]"
#define QKV RULE("[qkv]_bmm", E4M3, null)
#define NO_NORMS "\"nn.LayerNorm\": {\"*\": {\"enable\": false}}"
#define CONFIG(first, rules) "{" first ", \"quant_cfg\": {" rules "}}"

static const struct {
    const char *name;
    DType type;
    const char *config;
} BUILT_IN[] = {
    {"default", KILN_E4M3, CONFIG("\"" DEFAULTS_KEY "\": true", LAYERS(E4M3, 0) ", " QKV ", " NO_NORMS)},
    {"default", KILN_I8, CONFIG("\"" DEFAULTS_KEY "\": true", LAYERS("8", 0) ", " NO_NORMS)},
    {"huggingface/vit/ptq/fp8", KILN_E4M3,
     CONFIG("\"algorithm\": \"max\"", LAYERS(E4M3, null) ", " QKV ", " RULE("softmax", E4M3, null))},
};
// clang-format on

/* ---- Reading ---- */

static Status read_settings(json_t *settings, DType type, RecipeRule *rule, Error *err)
{
    const char *key;
    json_t *value;
    if (!json_is_object(settings))
        return fail(err, KILN_BAD_USAGE, "it must be an object, such as {\"enable\": false}");
    json_object_foreach(settings, key, value) {
        int exponent = 0, mantissa = 0;
        if (!strcmp(key, "enable") && json_is_boolean(value)) {
            rule->enables = json_is_true(value);
        } else if (!strcmp(key, "num_bits")) {
            rule->sets_axis = true;
            const bool is_e4m3 = json_is_string(value) ? !strcmp(json_string_value(value), "e4m3")
                                                       : !json_unpack(value, "[ii!]", &exponent, &mantissa) &&
                                                             exponent == 4 && mantissa == 3;
            if ((type == KILN_I8 ? json_integer_value(value) != 8 : !is_e4m3) &&
                !json_is_false(json_object_get(settings, "enable")))
                return fail(err, KILN_BAD_USAGE, "num_bits must be [4, 3], which is E4M3, for fp8, and 8 for int8");
        } else if (!strcmp(key, "axis")) {
            rule->sets_axis = true;
            rule->has_axis = !json_is_null(value);
            if (rule->has_axis && json_unpack(value, json_is_array(value) ? "[i!]" : "i", &rule->axis))
                return fail(err, KILN_BAD_USAGE, "axis must be null or one integer");
        } else if (!strcmp(key, "cfg")) {
            TRY(read_settings(value, type, rule, err));
        } else if (strcmp(key, "quantizer_name") != 0 && strcmp(key, "parent_class") != 0) {
            return fail(err, KILN_BAD_USAGE,
                        "\"%s\" is not understood; a rule has enable (true or false), num_bits and axis", key);
        }
    }
    return KILN_OK;
}

static Status add_rule(Arena *arena, Recipe *recipe, const char *module_class, const char *pattern, json_t *settings,
                       Error *err)
{
    RecipeRule rule = {pattern, module_class, .enables = true};
    TRY(add_context(err, read_settings(settings, recipe->type, &rule, err), "the rule \"%s\"", pattern));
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

static Status read_config(Arena *arena, Recipe *recipe, Error *err)
{
    const json_t *config = recipe->config;
    recipe->is_default = json_is_true(json_object_get(config, DEFAULTS_KEY));
    json_t *algorithm = json_object_get(config, "algorithm"), *rules = json_object_get(config, "quant_cfg");
    if (json_is_object(algorithm))
        algorithm = json_object_get(algorithm, "method");
    if (algorithm && !json_is_null(algorithm) &&
        (!json_is_string(algorithm) || strcmp(json_string_value(algorithm), "max") != 0))
        return fail(err, KILN_BAD_USAGE, "its algorithm must be \"max\"");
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

Status recipe_load(Arena *arena, const char *name, DType type, const Recipe **loaded, Error *err)
{
    Recipe *recipe = NEW(arena, Recipe);
    *recipe = (Recipe){name ? name : BUILT_IN[0].name, type};
    *loaded = recipe;
    for (int i = 0; i < COUNT_OF(BUILT_IN); i++)
        if (type == BUILT_IN[i].type && !strcmp(recipe->name, BUILT_IN[i].name))
            recipe->config = json_owned(arena, json_loads(BUILT_IN[i].config, 0, NULL));
    if (!recipe->config && !file_exists(name))
        return fail(err, KILN_BAD_USAGE, "the recipe %s is neither \"%s\" nor, for fp8, \"%s\", nor a file", name,
                    BUILT_IN[0].name, BUILT_IN[2].name);
    recipe->is_built_in = recipe->config;
    if (!recipe->config)
        TRY(add_context(err, json_read(arena, name, &recipe->config, err), "the recipe"));
    if (json_object_get(recipe->config, MIX_KEY))
        return fail(err, KILN_BAD_USAGE, "the recipe %s is a mix, which goes with --precision auto", name);
    return add_context(err, read_config(arena, recipe, err), "the recipe %s", recipe->name);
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
    if (!rule->has_axis || site->channel_axis < 0)
        return KILN_OK;
    const int rank = (int)site_value(site, site->node)->constant->shape.rank;
    if (rule->axis < -rank || rule->axis >= rank)
        return fail(err, KILN_BAD_USAGE, "the rule \"%s\" has axis %d, but %s has rank %d", rule->pattern, rule->axis,
                    site->name, rank);
    site->axis = (rule->axis + rank + site->channel_axis) % rank;
    return KILN_OK;
}

static bool matches(const RecipeRule *rule, const Site *site)
{
    return !fnmatch(rule->pattern, site->name, 0) &&
           (!rule->module_class || !strcmp(rule->module_class, site->module_class));
}

Status recipe_apply(const Recipe *recipe, Sites *sites, Error *err)
{
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (!recipe->is_default)
            site->drawback = NULL;
        site->is_enabled = recipe->is_default && recipe->type == KILN_I8 && site->is_shortcut;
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

void recipe_warn_of_idle_rules(Arena *arena, const Recipe *recipe, const Sites *sites, const Reporter *reporter)
{
    if (recipe->is_built_in)
        return;
    for (const RecipeRule *rule = recipe->rules.items; rule < recipe->rules.items + recipe->rules.count; rule++) {
        const bool only_resets = !rule->enables && !rule->module_class && !strcmp(rule->pattern, "*");
        const char *fault = only_resets ? NULL : why_idle(arena, rule, sites);
        if (fault)
            report(reporter, KILN_LOG_WARNING, "the rule \"%s\"%s%s of %s %s", rule->pattern,
                   rule->module_class ? " for " : "", rule->module_class ? rule->module_class : "", recipe->name,
                   fault);
    }
}
