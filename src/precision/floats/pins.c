/* Matching the user's pins against a model. */
#include <regex.h>
#include <string.h>

#include "graph/rewrite.h"
#include "precision/floats/fp32_rules.h"

typedef struct Matching {
    Arena *arena;
    Table *pinned;
    const char *op_type; /* or else the pattern */
    regex_t *pattern;
    const char *text;
    int matches;
} Matching;

/* Names hold brackets and dots, so a pin may also be a name as it stands. */
static bool is_match(const Matching *matching, const Node *node)
{
    if (matching->op_type)
        return !strcmp(node->op_type, matching->op_type) ||
               (node->part_of && !strcmp(node->part_of, matching->op_type));
    return !strcmp(node->name, matching->text) ||
           (matching->pattern && !regexec(matching->pattern, node->name, 0, NULL, 0));
}

static Status match_node(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    Matching *matching = state;
    if (!is_match(matching, node))
        return KILN_OK;
    table_set_name(matching->arena, matching->pinned, node->name, (void *)PINNED);
    matching->matches++;
    return KILN_OK;
}

static void release_pattern(void *pattern)
{
    regfree(pattern);
}

/* ModelOpt's patterns are Python's, where \d is a digit. */
static regex_t *compiled(Arena *arena, const char *text)
{
    Text posix = text_create(arena);
    for (const char *at = text; *at; at += *at == '\\' && at[1] ? 2 : 1)
        text_format(&posix, "%.*s", strncmp(at, "\\d", 2) ? 1 + (*at == '\\') : 5,
                    strncmp(at, "\\d", 2) ? at : "[0-9]");
    regex_t *pattern = NEW(arena, regex_t);
    if (regcomp(pattern, arena_format(arena, "^(%s)", posix.chars), REG_EXTENDED | REG_NOSUB))
        return NULL;
    arena_own(arena, release_pattern, pattern);
    return pattern;
}

static Status match_all(Arena *arena, const Model *model, const Names *pins, const char *option, Table *pinned,
                        Error *err)
{
    const bool are_types = !strncmp(option, "op-", 3);
    for (int i = 0; i < pins->count; i++) {
        const char *text = pins->items[i];
        Matching matching = {arena, pinned, are_types ? text : NULL, are_types ? NULL : compiled(arena, text), text};
        TRY(graph_visit(model->graph, match_node, &matching, err));
        if (!matching.matches)
            return fail(err, KILN_BAD_USAGE, "--%s \"%s\" matches no node of %s%s", option, text, model->path,
                        are_types || matching.pattern ? "" : ", and is not a regular expression");
    }
    return KILN_OK;
}

Status find_pins(Arena *arena, const Model *model, const Controls *controls, Pins *pins, Error *err)
{
    *pins = (Pins){0};
    TRY(match_all(arena, model, &controls->excluded_nodes, "nodes-to-exclude", &pins->excluded, err));
    TRY(match_all(arena, model, &controls->excluded_types, "op-types-to-exclude", &pins->excluded, err));
    TRY(match_all(arena, model, &controls->included_nodes, "nodes-to-include", &pins->included, err));
    return match_all(arena, model, &controls->included_types, "op-types-to-include", &pins->included, err);
}
