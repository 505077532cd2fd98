#include "onnx/frozen_inputs.h"

#include <string.h>

#include "graph/defaults.h"
#include "graph/rewrite.h"

/* Its value has a name on each line. */
static const char FROZEN_INPUTS_KEY[] = "kiln.frozen_inputs";

/* The nodes that are rewritten as standard ones may take the values of their constants with them. */
static Status freeze_rewritten_inputs(void *model, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    if (!*node->domain && !node_is_any(node, " SequenceAt SequenceErase SequenceInsert SplitToSequence "))
        return KILN_OK;
    for (int i = 0; i < node->inputs.count; i++)
        if (node->inputs.items[i] && node->inputs.items[i]->default_value)
            model_freeze_input(model, node->inputs.items[i]);
    return KILN_OK;
}

Status read_frozen_inputs(Model *model, const OnnxModel *message, Error *err)
{
    enum { FIRST_IR_WITH_DEFAULTS = 4 }; /* before which every initializer had to be an input */
    for (size_t i = 0; i < message->n_metadata; i++) {
        if (strcmp(message->metadata[i]->key, FROZEN_INPUTS_KEY) != 0)
            continue;
        char *rest = arena_string(model->arena, message->metadata[i]->value);
        while (rest)
            PUSH(model->arena, model->frozen_inputs, strsep(&rest, "\n"));
    }
    const Values *optional = &model->graph->optional_inputs;
    if (message->ir_version >= FIRST_IR_WITH_DEFAULTS)
        return graph_visit(model->graph, freeze_rewritten_inputs, model, err);
    while (optional->count)
        model_freeze_input(model, optional->items[0]);
    return KILN_OK;
}

void write_frozen_inputs(Arena *arena, const Model *model, OnnxModel *message)
{
    VEC(OnnxProperty *) kept = {0};
    for (size_t i = 0; i < message->n_metadata; i++)
        if (strcmp(message->metadata[i]->key, FROZEN_INPUTS_KEY) != 0)
            PUSH(arena, kept, message->metadata[i]);
    Text names = text_create(arena);
    for (int i = 0; i < model->frozen_inputs.count; i++)
        text_format(&names, "%s%s", i ? "\n" : "", model->frozen_inputs.items[i]);
    if (names.length) {
        OnnxProperty *list = NEW(arena, OnnxProperty);
        onnx_property__init(list);
        list->key = (char *)FROZEN_INPUTS_KEY;
        list->value = names.chars;
        PUSH(arena, kept, list);
    }
    message->metadata = kept.items;
    message->n_metadata = kept.count;
}
