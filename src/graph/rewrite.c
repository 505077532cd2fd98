#include "graph/rewrite.h"

Status graph_visit(Graph *graph, NodeVisitor *visit, void *state, Error *err)
{
    for (Node *node = graph->first, *next; node; node = next) {
        next = node->next;
        if (!graph_holds_node(graph, node))
            continue;
        for (int i = 0; i < node->attributes.count; i++)
            if (node->attributes.items[i].graph)
                TRY(add_node_context(err, graph_visit(node->attributes.items[i].graph, visit, state, err), node));
        TRY(add_node_context(err, visit(state, graph, node, err), node));
    }
    return KILN_OK;
}

static void record_uses(Arena *arena, UseIndex *index, Graph *graph, Node *node, const Values *values)
{
    for (int i = 0; i < values->count; i++)
        if (values->items[i])
            PUSH(arena, index->by_value[values->items[i]->id], (Use){graph, node, i});
}

static void find_uses(Arena *arena, UseIndex *index, Graph *graph)
{
    for (Node *node = graph->first; node; node = node->next) {
        record_uses(arena, index, graph, node, &node->inputs);
        for (int i = 0; i < node->attributes.count; i++)
            if (node->attributes.items[i].graph)
                find_uses(arena, index, node->attributes.items[i].graph);
    }
    record_uses(arena, index, graph, NULL, &graph->outputs);
}

UseIndex model_find_uses(Arena *arena, const Model *model)
{
    UseIndex index = {NEW_ARRAY(arena, Uses, model->value_count), model->value_count};
    find_uses(arena, &index, model->graph);
    return index;
}

Uses value_uses(const UseIndex *index, const Value *value)
{
    return value->id < index->value_count ? index->by_value[value->id] : (Uses){0};
}

void value_replace_uses(const UseIndex *index, const Value *old, Value *replacement)
{
    const Uses uses = value_uses(index, old);
    for (int i = 0; i < uses.count; i++) {
        const Use *use = &uses.items[i];
        if (use->node && use->node != replacement->producer && node_input(use->node, use->index) == old)
            use->node->inputs.items[use->index] = replacement;
    }
}

Value *value_detach(Model *model, Value *value, const char *new_name, DType new_type)
{
    Node *producer = value->producer;
    Value *substitute = model_add_value(model, new_name, new_type);
    substitute->producer = producer;
    for (int i = 0; i < producer->outputs.count; i++)
        if (producer->outputs.items[i] == value)
            producer->outputs.items[i] = substitute;
    value->producer = NULL;
    return substitute;
}

Value *graph_add_operation(Model *model, Graph *graph, Node *before, const char *op_type, const char *name,
                           Value *const *inputs, int input_count)
{
    Node *node = graph_add_node(model, graph, before, op_type, name);
    while (input_count && !inputs[input_count - 1])
        input_count--;
    for (int i = 0; i < input_count; i++)
        node_add_input(model, node, inputs[i]);
    node_add_output(model, node, model_add_value(model, node->name, KILN_NO_TYPE));
    return node->outputs.items[0];
}

typedef struct RewriteSweep {
    Arena *arena;
    Model *model;
    RewriteRule *rule;
    void *state;
    UseIndex uses;
    bool *touched; /* by Value.id: its entry in `uses` may be stale, as may that of any newer value */
    Values neighbours;
    bool changed;
} RewriteSweep;

static void list_neighbours(RewriteSweep *sweep, const Node *node)
{
    for (int i = 0; i < node->inputs.count + node->outputs.count; i++) {
        Value *value = i < node->inputs.count ? node_input(node, i) : node_output(node, i - node->inputs.count);
        if (value)
            PUSH(sweep->arena, sweep->neighbours, value);
    }
}

static bool any_neighbour_touched(const RewriteSweep *sweep)
{
    for (int i = 0; i < sweep->neighbours.count; i++) {
        const int id = sweep->neighbours.items[i]->id;
        if (id >= sweep->uses.value_count || sweep->touched[id])
            return true;
    }
    return false;
}

/* A rule may have handed what its node's producers read to the readers of its node, so the mark goes a step further. */
static void touch_neighbours(RewriteSweep *sweep)
{
    for (int i = 0, direct = sweep->neighbours.count; i < direct; i++)
        if (sweep->neighbours.items[i]->producer)
            list_neighbours(sweep, sweep->neighbours.items[i]->producer);
    for (int i = 0; i < sweep->neighbours.count; i++)
        if (sweep->neighbours.items[i]->id < sweep->uses.value_count)
            sweep->touched[sweep->neighbours.items[i]->id] = true;
}

static Status apply_rule(void *state, Graph *graph, Node *node, Error *err)
{
    (void)err;
    RewriteSweep *sweep = state;
    sweep->neighbours.count = 0;
    list_neighbours(sweep, node);
    if (any_neighbour_touched(sweep) || !sweep->rule(sweep->state, sweep->model, graph, node, &sweep->uses))
        return KILN_OK;
    list_neighbours(sweep, node);
    touch_neighbours(sweep);
    sweep->changed = true;
    return KILN_OK;
}

void model_rewrite(Model *model, RewriteRule *rule, void *state)
{
    bool changed = true;
    while (changed) {
        model_remove_dead(model);
        Arena *scratch = arena_create(model->arena);
        RewriteSweep sweep = {scratch,
                              model,
                              rule,
                              state,
                              model_find_uses(scratch, model),
                              .touched = NEW_ARRAY(scratch, bool, model->value_count)};
        Error unused;
        graph_visit(model->graph, apply_rule, &sweep, &unused);
        changed = sweep.changed;
        arena_destroy(scratch);
    }
}
