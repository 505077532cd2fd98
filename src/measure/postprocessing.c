#include "measure/postprocessing.h"

#include "graph/rewrite.h"
#include "ops/ops.h"
#include "ops/traits.h"

typedef bool NodeTest(const Node *node);

/* The first node that passes, at any depth; may be null. */
static const Node *find_within(const Node *owner, NodeTest *passes)
{
    for (int i = 0; i < owner->attributes.count; i++) {
        const Graph *graph = owner->attributes.items[i].graph;
        for (const Node *node = graph ? graph->first : NULL; node; node = node->next) {
            const Node *found = passes(node) ? node : find_within(node, passes);
            if (found)
                return found;
        }
    }
    return NULL;
}

static bool chooses(const Node *node)
{
    return suppresses_boxes(node) ||
           (node_is_any(node, " ArgMax ArgMin TopK ") && dtype_is_float(node_input(node, 0)->type));
}

static bool is_layer(const Node *node)
{
    return node_has(node, OP_PRODUCT | OP_RECURS | OP_QUANTIZES | OP_DEQUANTIZES);
}

static bool is_standard_suppression(const Node *node)
{
    return node_is(node, "NonMaxSuppression");
}

bool is_postprocessing(const Node *owner)
{
    return find_within(owner, chooses) && !find_within(owner, is_layer);
}

static bool comes_before(const Node *node, const Node *owner)
{
    while (node && node != owner)
        node = node->next;
    return node;
}

static void add_inputs(Arena *arena, const Node *owner, const Node *reader, Values *inputs)
{
    if (node_has(reader, OP_READS_SHAPE))
        return;
    for (int i = 0; i < reader->inputs.count; i++) {
        Value *input = node_input(reader, i);
        if (input && dtype_is_float(input->type) && comes_before(input->producer, owner) &&
            !values_contain(inputs, input))
            PUSH(arena, *inputs, input);
    }
    for (int i = 0; i < reader->attributes.count; i++) {
        const Graph *graph = reader->attributes.items[i].graph;
        for (const Node *node = graph ? graph->first : NULL; node; node = node->next)
            add_inputs(arena, owner, node, inputs);
    }
}

Values postprocessing_inputs(Arena *arena, const Node *owner)
{
    Values inputs = {0};
    add_inputs(arena, owner, owner, &inputs);
    return inputs;
}

const Value *postprocessing_boxes(const Node *owner, const Values *inputs)
{
    for (const Node *node = find_within(owner, is_standard_suppression); node && node_input(node, 0);
         node = node_input(node, 0)->producer)
        if (values_contain(inputs, node_input(node, 0)))
            return node_input(node, 0);
    return NULL;
}

/* A Cast is given the value as it is, since rounding it first would reorder the picks. */
static void redirect(Node *reader, const Value *input, Value *given, Value *converted)
{
    for (int i = 0; i < reader->inputs.count; i++)
        if (reader->inputs.items[i] == input)
            reader->inputs.items[i] = node_is(reader, "Cast") ? given : converted;
    for (int i = 0; i < reader->attributes.count; i++) {
        const Graph *graph = reader->attributes.items[i].graph;
        for (Node *node = graph ? graph->first : NULL; node; node = node->next)
            redirect(node, input, given, converted);
    }
}

void postprocessing_feed(Model *model, Node *owner, const Value *input, Value *given)
{
    Value *converted = graph_add_operation(model, model->graph, owner, "Cast", "replayed", &given, 1);
    node_set_int(model, converted->producer, "to", converted->type = input->type);
    redirect(owner, input, given, converted);
}
