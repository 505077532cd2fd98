#include "graph/graph.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

bool declared_shape_accepts(const DeclaredShape *declared, const Shape *shape)
{
    if (!declared->has_rank)
        return true;
    if (declared->shape.rank != shape->rank)
        return false;
    for (int axis = 0; axis < shape->rank; axis++)
        if (declared->shape.dims[axis] >= 0 && declared->shape.dims[axis] != shape->dims[axis])
            return false;
    return true;
}

ShapeText declared_shape_text(const DeclaredShape *declared)
{
    ShapeText text = {"["};
    for (int axis = 0; axis < declared->shape.rank; axis++) {
        char *end = text.chars + strlen(text.chars);
        const size_t room = sizeof text.chars / MAX_RANK;
        if (declared->shape.dims[axis] >= 0)
            snprintf(end, room, "%s%" PRId64, axis ? ", " : "", declared->shape.dims[axis]);
        else
            snprintf(end, room, "%s%s", axis ? ", " : "", declared->symbols[axis] ? declared->symbols[axis] : "?");
    }
    text.chars[strlen(text.chars)] = ']';
    return declared->has_rank ? text : (ShapeText){"[...]"};
}

bool node_is(const Node *node, const char *standard_op_type)
{
    return node && !*node->domain && !strcmp(node->op_type, standard_op_type);
}

bool node_is_any(const Node *node, const char *op_types)
{
    if (!node || *node->domain || !*node->op_type)
        return false;
    for (const char *at = strstr(op_types + 1, node->op_type); at; at = strstr(at + 1, node->op_type))
        if (at[-1] == ' ' && at[strlen(node->op_type)] == ' ')
            return true;
    return false;
}

bool values_contain(const Values *values, const Value *value)
{
    for (int i = 0; i < values->count; i++)
        if (values->items[i] == value)
            return true;
    return false;
}

int values_find(const Values *values, const char *name)
{
    for (int i = 0; i < values->count; i++)
        if (!strcmp(values->items[i]->name, name))
            return i;
    return -1;
}

Names value_names(Arena *arena, const Values *values)
{
    Names names = {0};
    for (int i = 0; i < values->count; i++)
        PUSH(arena, names, values->items[i]->name);
    return names;
}

Table graph_nodes_by_name(Arena *arena, const Graph *graph)
{
    Table nodes = {0};
    for (Node *node = graph->first; node; node = node->next)
        table_set_name(arena, &nodes, node->name, node);
    return nodes;
}

Value *node_input(const Node *node, int index)
{
    return index >= 0 && index < node->inputs.count ? node->inputs.items[index] : NULL;
}

Value *node_output(const Node *node, int index)
{
    return index >= 0 && index < node->outputs.count ? node->outputs.items[index] : NULL;
}

static Attribute *find_attribute(const Node *node, const char *name)
{
    for (int i = 0; i < node->attributes.count; i++)
        if (!strcmp(node->attributes.items[i].name, name))
            return &node->attributes.items[i];
    return NULL;
}

const Tensor *node_constant(const Node *node, int index)
{
    return node_input(node, index) ? node_input(node, index)->constant : NULL;
}

const Attribute *node_attribute(const Node *node, const char *name, AttributeKind kind)
{
    const Attribute *attribute = find_attribute(node, name);
    return attribute && attribute->kind == kind ? attribute : NULL;
}

int64_t node_int(const Node *node, const char *name, int64_t fallback)
{
    const Attribute *attribute = node_attribute(node, name, ATTRIBUTE_INT);
    return attribute ? attribute->ints[0] : fallback;
}

float node_float(const Node *node, const char *name, float fallback)
{
    const Attribute *attribute = node_attribute(node, name, ATTRIBUTE_FLOAT);
    return attribute ? attribute->floats[0] : fallback;
}

const char *node_string(const Node *node, const char *name, const char *fallback)
{
    const Attribute *attribute = node_attribute(node, name, ATTRIBUTE_STRING);
    return attribute ? attribute->strings[0] : fallback;
}

Model *model_create(Arena *arena, int opset)
{
    Model *model = NEW(arena, Model);
    *model = (Model){
        .arena = arena, .path = "the model", .graph = NEW(arena, Graph), .opset = opset, .bounds = DEFAULT_BOUNDS};
    model->graph->name = "main";
    return model;
}

/* Nodes and values have separate names, so each key starts with a letter for its kind. */
static const char *name_key(Arena *arena, NameKind kind, const char *name)
{
    return arena_format(arena, "%c%s", kind, name);
}

bool model_has_name(const Model *model, NameKind kind, const char *name)
{
    return table_get_name(&model->names, name_key(model->arena, kind, name));
}

const char *model_claim_name(Model *model, NameKind kind, const char *name)
{
    const char *key = name_key(model->arena, kind, name), *stem = key;
    int *last_suffix = table_get_name(&model->names, key);
    while (last_suffix && table_get_name(&model->names, key))
        key = arena_format(model->arena, "%s_%d", stem, ++*last_suffix);
    table_set_name(model->arena, &model->names, key, NEW(model->arena, int));
    return key + 1;
}

Value *model_add_value(Model *model, const char *name, DType type)
{
    Value *value = NEW(model->arena, Value);
    *value = (Value){.name = model_claim_name(model, NAME_OF_VALUE, *name ? name : "value"),
                     .id = model->value_count++,
                     .type = type};
    return value;
}

Value *graph_add_initializer(Model *model, Graph *graph, const char *name, const Tensor *tensor)
{
    Value *value = model_add_value(model, name, tensor->type);
    value->constant = arena_copy(model->arena, tensor, sizeof *tensor);
    value->declared = (DeclaredShape){.has_rank = true, .shape = tensor->shape};
    PUSH(model->arena, graph->initializers, value);
    return value;
}

void graph_insert_node(Graph *graph, Node *before, Node *node)
{
    node->next = before;
    node->previous = before ? before->previous : graph->last;
    *(node->previous ? &node->previous->next : &graph->first) = node;
    *(before ? &before->previous : &graph->last) = node;
}

Node *graph_add_node(Model *model, Graph *graph, Node *before, const char *op_type, const char *name)
{
    Node *node = NEW(model->arena, Node);
    node->name = model_claim_name(model, NAME_OF_NODE, name && *name ? name : op_type);
    node->op_type = arena_string(model->arena, op_type);
    node->domain = "";
    graph_insert_node(graph, before, node);
    return node;
}

/* The node keeps its own links, so that a walk which stands on it can go on. */
void graph_remove_node(Graph *graph, Node *node)
{
    *(node->previous ? &node->previous->next : &graph->first) = node->next;
    *(node->next ? &node->next->previous : &graph->last) = node->previous;
}

bool graph_holds_node(const Graph *graph, const Node *node)
{
    return (node->previous ? node->previous->next : graph->first) == node &&
           (node->next ? node->next->previous : graph->last) == node;
}

void node_add_input(Model *model, Node *node, Value *value)
{
    PUSH(model->arena, node->inputs, value);
}

void node_set_input(Model *model, Node *node, int index, Value *value)
{
    while (node->inputs.count <= index)
        node_add_input(model, node, NULL);
    node->inputs.items[index] = value;
}

void node_add_output(Model *model, Node *node, Value *value)
{
    PUSH(model->arena, node->outputs, value);
    if (value)
        value->producer = node;
}

void node_set_attribute(Model *model, Node *node, Attribute attribute)
{
    Attribute *existing = find_attribute(node, attribute.name);
    if (existing)
        *existing = attribute;
    else
        PUSH(model->arena, node->attributes, attribute);
}

void node_set_int(Model *model, Node *node, const char *name, int64_t value)
{
    const int64_t *copy = arena_copy(model->arena, &value, sizeof value);
    node_set_attribute(model, node, (Attribute){name, ATTRIBUTE_INT, 1, .ints = copy});
}

void node_remove_attribute(Node *node, const char *name)
{
    Attribute *attribute = find_attribute(node, name);
    if (!attribute)
        return;
    const Attribute *last = &node->attributes.items[--node->attributes.count];
    memmove(attribute, attribute + 1, (last - attribute) * sizeof *attribute);
}

static void mark_needed(const Values *values, bool *needed)
{
    for (int i = 0; i < values->count; i++)
        if (values->items[i])
            needed[values->items[i]->id] = true;
}

static bool any_needed(const Values *values, const bool *needed)
{
    for (int i = 0; i < values->count; i++)
        if (values->items[i] && needed[values->items[i]->id])
            return true;
    return false;
}

static void remove_dead(Graph *graph, bool *needed)
{
    mark_needed(&graph->outputs, needed);
    for (Node *node = graph->last; node; node = node->previous) {
        if (!any_needed(&node->outputs, needed)) {
            graph_remove_node(graph, node);
            continue;
        }
        mark_needed(&node->inputs, needed);
        for (int i = 0; i < node->attributes.count; i++)
            if (node->attributes.items[i].graph)
                remove_dead(node->attributes.items[i].graph, needed);
    }
    int kept = 0;
    for (int i = 0; i < graph->initializers.count; i++)
        if (needed[graph->initializers.items[i]->id])
            graph->initializers.items[kept++] = graph->initializers.items[i];
    graph->initializers.count = kept;
}

void model_remove_dead(Model *model)
{
    Arena *scratch = arena_create(model->arena);
    remove_dead(model->graph, NEW_ARRAY(scratch, bool, model->value_count));
    arena_destroy(scratch);
}
