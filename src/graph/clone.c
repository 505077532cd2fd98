#include "graph/graph.h"

typedef struct Cloner {
    Model *model;
    Value **copies; /* by Value.id */
} Cloner;

static Value *clone_value(Cloner *cloner, const Value *value)
{
    if (!value)
        return NULL;
    Value **copy = &cloner->copies[value->id];
    if (!*copy) {
        *copy = arena_copy(cloner->model->arena, value, sizeof *value);
        (*copy)->name = model_claim_name(cloner->model, NAME_OF_VALUE, value->name);
        (*copy)->producer = NULL;
    }
    return *copy;
}

static Values clone_values(Cloner *cloner, const Values *values)
{
    Values copies = {0};
    for (int i = 0; i < values->count; i++)
        PUSH(cloner->model->arena, copies, clone_value(cloner, values->items[i]));
    return copies;
}

static Graph *clone_graph(Cloner *cloner, const Graph *graph);

static void clone_node(Cloner *cloner, Graph *graph, const Node *node)
{
    Model *model = cloner->model;
    Node *copy = graph_add_node(model, graph, NULL, node->op_type, node->name);
    copy->domain = node->domain;
    copy->part_of = node->part_of;
    copy->custom = node->custom;
    copy->source = node->source;
    copy->inputs = clone_values(cloner, &node->inputs);
    for (int i = 0; i < node->outputs.count; i++)
        node_add_output(model, copy, clone_value(cloner, node->outputs.items[i]));
    for (int i = 0; i < node->metadata.count; i++)
        PUSH(model->arena, copy->metadata, node->metadata.items[i]);
    for (int i = 0; i < node->attributes.count; i++) {
        Attribute attribute = node->attributes.items[i];
        if (attribute.graph)
            attribute.graph = clone_graph(cloner, attribute.graph);
        PUSH(model->arena, copy->attributes, attribute);
    }
}

static Graph *clone_graph(Cloner *cloner, const Graph *graph)
{
    Graph *copy = NEW(cloner->model->arena, Graph);
    copy->name = graph->name;
    copy->source = graph->source;
    copy->inputs = clone_values(cloner, &graph->inputs);
    copy->optional_inputs = clone_values(cloner, &graph->optional_inputs);
    copy->initializers = clone_values(cloner, &graph->initializers);
    for (const Node *node = graph->first; node; node = node->next)
        clone_node(cloner, copy, node);
    copy->outputs = clone_values(cloner, &graph->outputs);
    return copy;
}

Model *model_clone(Arena *arena, const Model *model)
{
    Model *copy = arena_copy(arena, model, sizeof *model);
    copy->arena = arena;
    copy->names = (Table){0};
    copy->frozen_inputs.capacity = copy->frozen_inputs.count; /* so that the copy's own list grows elsewhere */
    copy->states.capacity = copy->states.count;
    Cloner cloner = {copy, NEW_ARRAY(arena, Value *, model->value_count)};
    copy->graph = clone_graph(&cloner, model->graph);
    return copy;
}
