#include "jobs/origin.h"

#include <inttypes.h>
#include <string.h>

#include "graph/hash.h"
#include "graph/rewrite.h"
#include "options/option_table.h"

/* ---- Options ---- */

static bool is_among(const char *word, const char *words)
{
    char padded[64];
    snprintf(padded, sizeof padded, ",%s,", word);
    return strstr(words, padded);
}

/* Those that shape the lowered graph, or set its limits. An engine's file must never name a program or a library to
 * run, so this holds for reading as well as for writing. */
static bool is_remembered(const kiln_option_info *option)
{
    if (is_among(option->name, ",recipe,hold-out,max-error,atol,rtol,"))
        return true;
    return is_among(option->group, ",Precision,8 bits,Weights,INT8,Autocast,Shapes,Photos,") &&
           !option_names_a_file(option) && strcmp(option->name, "time-limit") != 0;
}

/* From each name to a list of its values. A recipe's file gives its contents, since an engine holds no path. */
static Status describe_options(const Job *job, json_t *described, Error *err)
{
    const Settings *settings = &job->settings;
    for (const Assignment *given = settings->given.items; given < settings->given.items + settings->given.count;
         given++) {
        const char *name = given->option->name;
        const bool lifts_limits = !strcmp(name, "max-error") && !strcmp(given->value, "none");
        /* A saved mix is among the choices. Its option only sets the default limit, and else a search and its saved
         * mix give the same bytes. */
        const bool is_idle_mix = settings->mixes && !strcmp(name, "recipe") && was_given(settings, "max-error");
        if (!is_remembered(given->option) || lifts_limits || is_idle_mix)
            continue;
        json_t *value = json_owned(job->arena, json_name(given->value));
        if (!strcmp(name, "recipe") && file_exists(given->value))
            TRY(json_read(job->arena, given->value, &value, err));
        if (!json_object_get(described, name))
            json_object_set_new(described, name, json_array());
        json_array_append(json_object_get(described, name), value);
    }
    return KILN_OK;
}

static Status write_recipe(Arena *arena, const json_t *recipe, const char **path, Error *err)
{
    const char *folder, *text = json_text(arena, recipe, JSON_COMPACT | JSON_ENCODE_ANY);
    TRY(temporary_folder(arena, &folder, err));
    *path = arena_format(arena, "%s/recipe.json", folder);
    return file_write(arena, *path, text, strlen(text), err);
}

Status recall_options(const json_t *origin, bool takes_limits, Settings *settings, Error *err)
{
    const char *name;
    json_t *values;
    json_object_foreach(json_object_get(origin, "options"), name, values) {
        const Option *option = option_find(name);
        if (!option || !is_remembered(&option->info))
            return fail(err, KILN_UNSUPPORTED, "it was built with --%s, which this kiln cannot repeat", name);
        if (!takes_limits && !strcmp(name, "max-error"))
            continue;
        for (size_t i = 0; i < json_array_size(values); i++) {
            const char *value = json_string_value(json_array_get(values, i));
            if (!value)
                TRY(write_recipe(settings->arena, json_array_get(values, i), &value, err));
            TRY(settings_assign(settings, name, value, err));
        }
    }
    return KILN_OK;
}

/* ---- Structure ---- */

enum { MARK_LENGTH = 8 }; /* of a node's hash, in hexadecimal */

static uint64_t hash_text(const char *text, uint64_t seed)
{
    return hash_bytes(text, strlen(text) + 1, seed);
}

/* Exporters name and merge weights by their values, so a constant is known by its type and shape. A short list of
 * integers is no weight: it gives a shape, or axes. */
static uint64_t hash_operand(const Value *value, uint64_t hash)
{
    if (!value || !value->constant)
        return hash_text(value ? value->name : "", hash);
    const Tensor *tensor = value->constant;
    if (tensor->type == KILN_I64 && tensor->shape.rank <= 1 && shape_count(&tensor->shape) <= 2 * MAX_MODEL_RANK)
        hash_tensor(&hash, tensor);
    return shape_hash(&tensor->shape, hash_number(tensor->type, hash));
}

static uint64_t hash_attribute(const Attribute *attribute)
{
    uint64_t hash = hash_text(attribute->name, 0);
    if (attribute->tensor)
        hash_tensor(&hash, attribute->tensor);
    if (attribute->floats)
        hash = hash_bytes(attribute->floats, attribute->count * sizeof(float), hash);
    if (attribute->ints)
        hash = hash_bytes(attribute->ints, attribute->count * sizeof(int64_t), hash);
    if (attribute->strings)
        for (int i = 0; i < attribute->count; i++)
            hash = hash_text(attribute->strings[i], hash);
    if (attribute->graph)
        for (int i = 0; i < attribute->graph->outputs.count; i++)
            hash = hash_operand(attribute->graph->outputs.items[i], hash);
    return hash;
}

static void append_mark(Text *marks, const Node *node)
{
    uint64_t hash = hash_text(node->name, hash_text(node->op_type, hash_text(node->domain, 0)));
    for (int i = 0; i < node->inputs.count; i++)
        hash = hash_operand(node->inputs.items[i], hash);
    for (int i = 0; i < node->outputs.count; i++)
        hash = hash_operand(node->outputs.items[i], hash);
    for (int i = 0; i < node->attributes.count; i++)
        hash += hash_attribute(&node->attributes.items[i]); /* in any order */
    text_format(marks, "%08" PRIx32, (uint32_t)hash);
}

static Status mark_node(void *marks, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    append_mark(marks, node);
    return KILN_OK;
}

/* Such as `input "x", fp32 [-1, 200]`, in order. */
static json_t *describe_ports(Arena *arena, const Model *model)
{
    json_t *ports = json_owned(arena, json_array());
    const Graph *graph = model->graph;
    for (int i = 0; i < graph->inputs.count; i++) {
        const Value *input = graph->inputs.items[i];
        const char *shape =
            input->declared.has_rank ? arena_string(arena, shape_text(&input->declared.shape).chars) : "of any rank";
        json_array_append_new(
            ports, json_name(arena_format(arena, "input \"%s\", %s %s", input->name, dtype_name(input->type), shape)));
    }
    for (int i = 0; i < graph->outputs.count; i++)
        json_array_append_new(ports, json_name(arena_format(arena, "output \"%s\"", graph->outputs.items[i]->name)));
    return ports;
}

typedef struct Matching {
    const char *expected; /* the engine's marks */
    Text marks;           /* the model's, so far */
} Matching;

static Status match_node(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph;
    Matching *matching = state;
    const size_t at = matching->marks.length;
    append_mark(&matching->marks, node);
    if (!strncmp(matching->marks.chars + at, matching->expected + at, MARK_LENGTH))
        return KILN_OK;
    Text weights = text_create(matching->marks.arena);
    for (int i = 0; i < node->inputs.count; i++) {
        const Tensor *weight = node_constant(node, i);
        if (weight)
            text_format(&weights, "%s \"%s\", %s %s", weights.length ? ";" : ". It reads", node_input(node, i)->name,
                        dtype_name(weight->type), shape_text(&weight->shape).chars);
    }
    return fail(err, KILN_BAD_MODEL, "the engine has no node like it in this place%s", weights.chars);
}

Status check_structure(Arena *arena, const json_t *origin, const Model *model, Error *err)
{
    const json_t *ports = describe_ports(arena, model), *earlier = json_object_get(origin, "ports");
    const int64_t count = max_i64((int64_t)json_array_size(ports), (int64_t)json_array_size(earlier));
    for (int64_t i = 0; i < count; i++) {
        const char *own = json_string_value(json_array_get(ports, i));
        const char *other = json_string_value(json_array_get(earlier, i));
        if (!own || !other || strcmp(own, other) != 0)
            return fail(err, KILN_BAD_MODEL, "it has %s where the engine has %s", own ? own : "nothing",
                        other ? other : "nothing");
    }
    const char *marks = json_string_value(json_object_get(origin, "nodes"));
    Matching matching = {marks ? marks : "", text_create(arena)};
    TRY(graph_visit(model->graph, match_node, &matching, err));
    if (matching.expected[matching.marks.length])
        return fail(err, KILN_BAD_MODEL, "it lacks the engine's last %zu node(s)",
                    strlen(matching.expected + matching.marks.length) / MARK_LENGTH);
    return KILN_OK;
}

/* ---- The record ---- */

Status remember_origin(const Job *job, json_t *choices, json_t *record, Error *err)
{
    const Source *source = &job->source;
    if (source->record) {
        /* An engine that is only compiled again keeps its origin. One that is lowered further has none. */
        if (!choices)
            json_object_set(record, "origin", json_object_get(source->record, "origin"));
        return KILN_OK;
    }
    Text marks = text_create(job->arena);
    TRY(graph_visit(source->model->graph, mark_node, &marks, err));
    json_t *options = json_owned(job->arena, json_object());
    TRY(describe_options(job, options, err));
    json_object_set_new(record, "origin",
                        json_pack("{sO ss sO sO*}", "ports", describe_ports(job->arena, source->model), "nodes",
                                  marks.chars, "options", options, "choices", choices));
    return KILN_OK;
}
