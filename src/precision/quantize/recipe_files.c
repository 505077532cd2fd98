#include "precision/quantize/recipe_files.h"

#include <string.h>

#include "base/file.h"
#include "base/yaml.h"

#define IMPORT_KEY "$import"
#define UNITS "configs/ptq/units/"
#define VIT_RECIPE "huggingface/vit/ptq/fp8"

// clang-format off
#define FORMAT(bits, axis) "{\"num_bits\": " bits ", \"axis\": " #axis "}"
#define E4M3 "[4, 3]"

/* Rules by wildcard. */
#define RULE(name, bits, axis) "\"*" name "_quantizer\": " FORMAT(bits, axis)
#define LAYERS(bits, weight_axis) RULE("weight", bits, weight_axis) ", " RULE("input", bits, null)
#define QKV RULE("[qkv]_bmm", E4M3, null)
#define NO_NORMS "\"nn.LayerNorm\": {\"*\": {\"enable\": false}}"
#define CONFIG(first, rules) "{" first ", \"quant_cfg\": {" rules "}}"
#define VIT CONFIG("\"algorithm\": \"max\"", LAYERS(E4M3, null) ", " QKV ", " RULE("softmax", E4M3, null))

/* Rules in a list. */
#define ON(name, bits, axis) "{\"quantizer_name\": \"*" name "_quantizer\", \"cfg\": " FORMAT(bits, axis) "}"
#define OFF(pattern) "{\"quantizer_name\": \"" pattern "\", \"enable\": false}"
#define OFF_IN(class) "{\"parent_class\": \"nn." class "\", \"quantizer_name\": \"*\", \"enable\": false}"
#define ATTENTION ON("[qkv]_bmm", E4M3, null) ", " ON("softmax", E4M3, null) ", " ON("p_bmm", E4M3, null)
#define LEFT_IN_FLOAT \
    OFF("*gdn_state_quantizer") ", " OFF("*gdn_w_quantizer") ", " OFF("*block_sparse_moe.gate*") ", " \
    OFF("*linear_attn.conv1d*") ", " OFF("*self_attention.conv1d*") ", " OFF("*linear_attn.in_proj_a*") ", " \
    OFF("*linear_attn.in_proj_b*") ", " OFF("*lm_head*") ", " OFF("*mixer.conv1d*") ", " OFF("*mlp.gate.*") ", " \
    OFF("*mlp.shared_expert_gate.*") ", " OFF("*output_layer*") ", " OFF("*proj_out.*") ", " OFF("*router*") ", " \
    OFF("*mtp.*") ", " OFF("output.*") ", " OFF("*embed_vision*") ", " OFF("*vision_tower*") ", " \
    OFF("*visual*") ", " OFF("*vision_model*") ", " OFF("*multi_modal_projector*") ", " \
    OFF_IN("BatchNorm1d") ", " OFF_IN("BatchNorm2d") ", " OFF_IN("BatchNorm3d") ", " OFF_IN("SyncBatchNorm") ", " \
    OFF_IN("LeakyReLU") ", " OFF_IN("Embedding") ", " OFF_IN("LayerNorm")
#define PRESET(algorithm, bits, weight_axis) \
    "{\"algorithm\": \"" algorithm "\", \"quant_cfg\": [" \
    OFF("*") ", " ON("weight", bits, weight_axis) ", " ON("input", bits, null) ", " LEFT_IN_FLOAT "]}"

/* Weights alone. */
#define BLOCKS(bits, size) "{\"num_bits\": " #bits ", \"block_sizes\": {\"-1\": " #size ", \"type\": \"static\"}}"
#define WEIGHTS(bits) CONFIG("\"" DEFAULTS_KEY "\": true", "\"*weight_quantizer\": " BLOCKS(bits, 32))
#define WEIGHTS_PRESET(algorithm, format) \
    "{\"algorithm\": \"" algorithm "\", \"quant_cfg\": [" OFF("*") ", " \
    "{\"quantizer_name\": \"*weight_quantizer\", \"cfg\": " format "}, " LEFT_IN_FLOAT "]}"

/* But for the default ones, they have ModelOpt's names and meanings. The last are the parts that its recipes import. */
static const struct {
    const char *name, *config;
    DType only_for;
} BUILT_IN[] = {
    {"default", CONFIG("\"" DEFAULTS_KEY "\": true", LAYERS("8", 0) ", " NO_NORMS), KILN_I8},
    {"default", CONFIG("\"" DEFAULTS_KEY "\": true", LAYERS(E4M3, 0) ", " QKV ", " NO_NORMS)},
    {VIT_RECIPE, VIT},
    {"model_type/vit/ptq/fp8", VIT},
    {"FP8_DEFAULT_CFG", PRESET("max", E4M3, null)},
    {"INT8_DEFAULT_CFG", PRESET("max", "8", 0)},
    {"INT8_SMOOTHQUANT_CFG", PRESET("smoothquant", "8", 0)},
    {INT4_WEIGHTS_RECIPE, WEIGHTS(4)},
    {INT8_WEIGHTS_RECIPE, WEIGHTS(8)},
    {"INT4_AWQ_CFG", WEIGHTS_PRESET("awq_lite", BLOCKS(4, 128))},
    {"INT4_BLOCKWISE_WEIGHT_ONLY_CFG", WEIGHTS_PRESET("max", BLOCKS(4, 128))},
    {"INT8_WEIGHT_ONLY_CFG", WEIGHTS_PRESET("max", FORMAT("8", 0))},
    {"configs/numerics/int4_per_block", BLOCKS(4, 128)},
    {"configs/numerics/fp8", FORMAT(E4M3, null)},
    {"configs/numerics/int8", FORMAT("8", null)},
    {"configs/numerics/int8_per_channel", FORMAT("8", 0)},
    {UNITS "attention_qkv_fp8", "[" ATTENTION "]"},
    {UNITS "base_disable_all", OFF("*")},
    {UNITS "default_disabled_quantizers", "[" LEFT_IN_FLOAT "]"},
    {UNITS "kv_fp8", "[" ON("[kv]_bmm", E4M3, null) "]"},
    {UNITS "w8a8_fp8_fp8", "[" ON("weight", E4M3, null) ", " ON("input", E4M3, null) "]"},
};
// clang-format on

static json_t *built_in(Arena *arena, const char *name, DType type)
{
    for (int i = 0; i < COUNT_OF(BUILT_IN); i++)
        if (!strcmp(name, BUILT_IN[i].name) && (!BUILT_IN[i].only_for || BUILT_IN[i].only_for == type))
            return json_owned(arena, json_loads(BUILT_IN[i].config, 0, NULL));
    return NULL;
}

json_t *stock_rules(Arena *arena)
{
    return json_owned(arena, json_loads("[" LEFT_IN_FLOAT ", " ATTENTION "]", 0, NULL));
}

/* ---- Imports ---- */

typedef struct Importer {
    Arena *arena;
    int file_count; /* read so far; a circle of imports would never end */
} Importer;

static bool is_yaml(const char *path)
{
    const char *dot = strrchr(path, '.');
    return dot && (!strcmp(dot, ".yaml") || !strcmp(dot, ".yml"));
}

static const char *existing_yaml(Arena *arena, const char *stem)
{
    const char *const paths[] = {stem, arena_format(arena, "%s.yml", stem), arena_format(arena, "%s.yaml", stem)};
    for (int i = 0; i < COUNT_OF(paths); i++)
        if (is_yaml(paths[i]) && file_exists(paths[i]))
            return paths[i];
    return NULL;
}

/* In the working folder, or in the importing file's or one above it, which is where ModelOpt's library has its root. */
static const char *find_import(Arena *arena, const char *name, const char *importing)
{
    const char *found = existing_yaml(arena, name), *whole = real_path(arena, importing);
    char *folder = arena_string(arena, whole ? whole : "");
    for (char *slash = strrchr(folder, '/'); slash; slash = strrchr(folder, '/')) {
        *slash = '\0';
        if (!found)
            found = existing_yaml(arena, arena_format(arena, "%s/%s", folder, name));
    }
    return found;
}

static Status imported(const json_t *parts, const json_t *name, json_t **part, Error *err)
{
    *part = json_is_string(name) ? json_object_get(parts, json_string_value(name)) : NULL;
    if (!*part)
        return fail(err, KILN_BAD_USAGE, "\"" IMPORT_KEY ": %s\" names nothing under \"imports\"",
                    json_is_string(name) ? json_string_value(name) : "...");
    return KILN_OK;
}

/* An object's own keys win over those that it imports. */
static Status merge_imports(const json_t *parts, json_t *names, json_t *object, Error *err)
{
    for (size_t i = 0; i < (json_is_array(names) ? json_array_size(names) : 1); i++) {
        json_t *part;
        TRY(imported(parts, json_is_array(names) ? json_array_get(names, i) : names, &part, err));
        if (!json_is_object(part))
            return fail(err, KILN_BAD_USAGE, "a list of rules can only be imported into a list");
        json_object_update(object, part);
    }
    return KILN_OK;
}

static Status expand(Arena *arena, const json_t *parts, json_t *value, json_t **expanded, Error *err)
{
    json_t *item, *names = json_object_get(value, IMPORT_KEY);
    *expanded = value;
    if (json_is_string(names) && json_object_size(value) == 1)
        return imported(parts, names, expanded, err);
    if (json_is_array(value)) {
        *expanded = json_owned(arena, json_array());
        for (size_t i = 0; i < json_array_size(value); i++) {
            TRY(expand(arena, parts, json_array_get(value, i), &item, err));
            if (json_is_array(item) && json_is_object(json_array_get(value, i)))
                json_array_extend(*expanded, item);
            else
                json_array_append(*expanded, item);
        }
    } else if (json_is_object(value)) {
        const char *key;
        *expanded = json_owned(arena, json_object());
        if (names)
            TRY(merge_imports(parts, names, *expanded, err));
        json_object_foreach(value, key, item) {
            if (!strcmp(key, IMPORT_KEY) || !strcmp(key, "imports"))
                continue;
            TRY(expand(arena, parts, item, &item, err));
            json_object_set(*expanded, key, item);
        }
    }
    return KILN_OK;
}

/* A YAML file that is a list has its imports in a document before that. */
static Status read_whole(Importer *importer, const char *path, json_t **config, Error *err)
{
    enum { MOST_FILES = 100 };
    Arena *arena = importer->arena;
    json_t *head, *body, *parts = json_owned(arena, json_object()), *source;
    if (++importer->file_count > MOST_FILES)
        return fail(err, KILN_BAD_USAGE, "%s imports itself, or there are over %d imports", path, MOST_FILES);
    if (is_yaml(path)) {
        json_t *documents;
        TRY(yaml_read(arena, path, &documents, err));
        if (json_array_size(documents) < 1 || json_array_size(documents) > 2)
            return fail(err, KILN_BAD_DATA, "%s must hold one YAML document, or its imports and then a list", path);
        head = json_array_get(documents, 0);
        body = json_array_get(documents, json_array_size(documents) - 1);
    } else {
        TRY(json_read(arena, path, &head, err));
        body = head;
    }
    const char *alias;
    json_object_foreach(json_object_get(head, "imports"), alias, source) {
        const char *name = json_is_string(source) ? json_string_value(source) : "";
        const char *file = find_import(arena, name, path);
        json_t *part = built_in(arena, name, KILN_NO_TYPE);
        if (file)
            TRY(read_whole(importer, file, &part, err));
        if (!part)
            return fail(err, KILN_BAD_USAGE,
                        "%s imports \"%s\", which is not built in, nor a YAML file here or beside it", path, name);
        json_object_set(parts, alias, part);
    }
    return add_context(err, expand(arena, parts, body, config, err), "%s", path);
}

Status recipe_find(Arena *arena, const char *name, DType type, json_t **config, bool *is_built_in, Error *err)
{
    *config = built_in(arena, name, type);
    *is_built_in = *config != NULL;
    if (*is_built_in)
        return KILN_OK;
    const char *path = file_exists(name) ? name : existing_yaml(arena, name);
    if (!path)
        return fail(err, KILN_BAD_USAGE,
                    "the recipe %s is no file, nor one of default, " VIT_RECIPE
                    ", FP8_DEFAULT_CFG, INT8_DEFAULT_CFG, INT8_SMOOTHQUANT_CFG, INT8_WEIGHT_ONLY_CFG, INT4_AWQ_CFG "
                    "and INT4_BLOCKWISE_WEIGHT_ONLY_CFG",
                    name);
    TRY(add_context(err, read_whole(&(Importer){arena}, path, config, err), "the recipe"));
    /* A whole recipe of ModelOpt's has its config under this key, beside its metadata. */
    if (json_is_object(json_object_get(*config, "quantize")))
        *config = json_object_get(*config, "quantize");
    return KILN_OK;
}
