#include "base/yaml.h"

#include <string.h>
#include <strings.h>
#include <yaml.h>

#include "base/file.h"

/* An alias can lead to its own parent, or double a document at every level. */
enum { DEEPEST = 64, MOST_VALUES = 1 << 20 };

typedef struct Reading {
    Arena *arena;
    yaml_document_t *document;
    int value_count;
} Reading;

static bool is_one_of(const char *text, const char *a, const char *b, const char *c)
{
    return !strcasecmp(text, a) || !strcasecmp(text, b) || !strcasecmp(text, c);
}

/* LibYAML gives every scalar as text. */
static json_t *scalar_value(const yaml_node_t *node)
{
    const char *text = (const char *)node->data.scalar.value;
    if (node->data.scalar.style != YAML_PLAIN_SCALAR_STYLE)
        return json_string(text);
    if (is_one_of(text, "", "~", "null"))
        return json_null();
    if (is_one_of(text, "true", "yes", "on"))
        return json_true();
    if (is_one_of(text, "false", "no", "off"))
        return json_false();
    json_t *number = json_loads(text, JSON_DECODE_ANY, NULL);
    return number ? number : json_string(text);
}

static Status convert(Reading *reading, int index, int depth, json_t **value, Error *err);

static Status convert_mapping(Reading *reading, const yaml_node_t *node, int depth, json_t *object, Error *err)
{
    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start; pair < node->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(reading->document, pair->key);
        if (key->type != YAML_SCALAR_NODE)
            return fail(err, KILN_BAD_DATA, "line %zu: a key must be a word or a number", key->start_mark.line + 1);
        const char *name = (const char *)key->data.scalar.value;
        json_t *item;
        TRY(convert(reading, pair->value, depth + 1, &item, err));
        if (!strcmp(name, "<<") && json_is_object(item))
            json_object_update_missing(object, item);
        else
            json_object_set(object, name, item);
    }
    return KILN_OK;
}

static Status convert(Reading *reading, int index, int depth, json_t **value, Error *err)
{
    const yaml_node_t *node = yaml_document_get_node(reading->document, index);
    if (depth > DEEPEST || ++reading->value_count > MOST_VALUES)
        return fail(err, KILN_BAD_DATA, "line %zu: it nests too deeply, or is too large", node->start_mark.line + 1);
    if (node->type == YAML_SCALAR_NODE) {
        *value = json_owned(reading->arena, scalar_value(node));
        return KILN_OK;
    }
    *value = json_owned(reading->arena, node->type == YAML_MAPPING_NODE ? json_object() : json_array());
    if (node->type == YAML_MAPPING_NODE)
        return convert_mapping(reading, node, depth, *value, err);
    for (const yaml_node_item_t *at = node->data.sequence.items.start; at < node->data.sequence.items.top; at++) {
        json_t *item;
        TRY(convert(reading, *at, depth + 1, &item, err));
        json_array_append(*value, item);
    }
    return KILN_OK;
}

static void release_parser(void *parser)
{
    yaml_parser_delete(parser);
}

static void release_document(void *document)
{
    yaml_document_delete(document);
}

Status yaml_read(Arena *arena, const char *path, json_t **documents, Error *err)
{
    Bytes text;
    TRY(text_file_map(arena, path, &text, err));
    yaml_parser_t *parser = NEW(arena, yaml_parser_t);
    if (!yaml_parser_initialize(parser))
        return fail(err, KILN_NO_MEMORY, "out of memory");
    arena_own(arena, release_parser, parser);
    yaml_parser_set_input_string(parser, text.size ? text.data : (const uint8_t *)"", text.size);
    *documents = json_owned(arena, json_array());
    Reading reading = {arena};
    while (true) {
        reading.document = NEW(arena, yaml_document_t);
        if (!yaml_parser_load(parser, reading.document)) {
            if (!parser->problem)
                return fail(err, KILN_NO_MEMORY, "out of memory");
            return fail(err, KILN_BAD_DATA, "%s is not YAML: line %zu: %s", path, parser->problem_mark.line + 1,
                        parser->problem);
        }
        arena_own(arena, release_document, reading.document);
        if (!yaml_document_get_root_node(reading.document))
            return KILN_OK;
        json_t *root;
        TRY(add_context(err, convert(&reading, 1, 0, &root, err), "%s", path));
        json_array_append(*documents, root);
    }
}
