#include "precision/floats/casts.h"

#include "graph/rewrite.h"

bool is_convertible(DType type)
{
    return type == KILN_F32 || type == KILN_F16 || type == KILN_BF16;
}

static bool is_output(const UseIndex *index, const Value *value)
{
    const Uses uses = value_uses(index, value);
    for (int i = 0; i < uses.count; i++)
        if (!uses.items[i].node)
            return true;
    return false;
}

/* FP32 holds every narrower float, and every integer that a 16-bit float can tell apart. */
static bool may_skip(const Node *first, const Node *second)
{
    const DType from = first->inputs.items[0]->type;
    return first->outputs.items[0]->type == KILN_F32 && from != KILN_F64 &&
           (dtype_is_float(from) || is_convertible(second->outputs.items[0]->type));
}

/* The output keeps its name, so the node before takes it over. */
static bool hand_over(Graph *graph, Node *cast, const UseIndex *uses)
{
    Value *x = cast->inputs.items[0], *y = cast->outputs.items[0];
    Node *producer = x->producer;
    if (!producer || !graph_holds_node(graph, producer) || is_output(uses, x) || value_uses(uses, x).count > 1)
        return false;
    for (int i = 0; i < producer->outputs.count; i++)
        if (producer->outputs.items[i] == x)
            producer->outputs.items[i] = y;
    graph_remove_node(graph, cast);
    y->producer = producer;
    return true;
}

static bool remove_cast(void *state, Model *model, Graph *graph, Node *node, const UseIndex *uses)
{
    (void)state, (void)model;
    Value *x = node_input(node, 0), *y = node_output(node, 0);
    if (!node_is(node, "Cast") || !y || !is_convertible(y->type))
        return false;
    if (x->type == y->type && is_output(uses, y))
        return hand_over(graph, node, uses);
    if (x->type == y->type) {
        value_replace_uses(uses, y, x);
        graph_remove_node(graph, node);
        return true;
    }
    if (!node_is(x->producer, "Cast") || !may_skip(x->producer, node))
        return false;
    node->inputs.items[0] = x->producer->inputs.items[0];
    return true;
}

/* Two Casts of one value to one type are one. */
static void share_casts(Arena *arena, Graph *graph, const UseIndex *uses)
{
    Table casts = {0};
    for (Node *node = graph->first; node; node = node->next) {
        Value *y = node_is(node, "Cast") ? node_output(node, 0) : NULL;
        if (!y || !is_convertible(y->type))
            continue;
        const int key[] = {node->inputs.items[0]->id, (int)y->type};
        Value *earlier = table_get(&casts, key, sizeof key);
        if (earlier)
            value_replace_uses(uses, y, earlier);
        else
            table_set(arena, &casts, key, sizeof key, y);
    }
}

void remove_wasted_casts(Model *model)
{
    model_rewrite(model, remove_cast, NULL);
    Arena *scratch = arena_create(model->arena);
    const UseIndex uses = model_find_uses(scratch, model);
    share_casts(scratch, model->graph, &uses);
    arena_destroy(scratch);
    model_remove_dead(model);
}
