#include "graph/graph.h"
#include <stdlib.h>

typedef enum Visibility { NOT_YET_DEFINED, IN_SCOPE, OUT_OF_SCOPE } Visibility;

typedef struct Verifier {
    int value_count;
    Visibility *visibility; /* by Value.id */
    Error *err;
} Verifier;

static Status check_id(const Verifier *verifier, const Value *value)
{
    if (value->id < 0 || value->id >= verifier->value_count)
        return fail(verifier->err, KILN_INTERNAL, "\"%s\" belongs to another model", value->name);
    return KILN_OK;
}

static Status define(Verifier *verifier, const Values *values, const Node *producer)
{
    for (int i = 0; i < values->count; i++) {
        const Value *value = values->items[i];
        if (!value)
            continue;
        TRY(check_id(verifier, value));
        if (verifier->visibility[value->id] != NOT_YET_DEFINED)
            return fail(verifier->err, KILN_BAD_MODEL, "\"%s\" is defined twice", value->name);
        if (value->producer != producer || (producer && value->constant))
            return fail(verifier->err, KILN_INTERNAL, "\"%s\" has the wrong producer", value->name);
        verifier->visibility[value->id] = IN_SCOPE;
    }
    return KILN_OK;
}

static Status use(const Verifier *verifier, const Values *values)
{
    for (int i = 0; i < values->count; i++) {
        const Value *value = values->items[i];
        if (!value)
            continue;
        TRY(check_id(verifier, value));
        if (verifier->visibility[value->id] != IN_SCOPE)
            return fail(verifier->err, KILN_BAD_MODEL, "\"%s\" is read %s", value->name,
                        verifier->visibility[value->id] == OUT_OF_SCOPE ? "outside the graph that defines it"
                                                                        : "before anything defines it");
    }
    return KILN_OK;
}

static void leave_scope(Verifier *verifier, const Values *values)
{
    for (int i = 0; i < values->count; i++)
        if (values->items[i])
            verifier->visibility[values->items[i]->id] = OUT_OF_SCOPE;
}

static Status verify_graph(Verifier *verifier, const Graph *graph);

static Status verify_node(Verifier *verifier, const Node *node)
{
    TRY(use(verifier, &node->inputs));
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph)
            TRY(verify_graph(verifier, node->attributes.items[i].graph));
    return define(verifier, &node->outputs, node);
}

static Status verify_graph(Verifier *verifier, const Graph *graph)
{
    TRY(define(verifier, &graph->inputs, NULL));
    TRY(define(verifier, &graph->initializers, NULL));
    for (int i = 0; i < graph->initializers.count; i++)
        if (!graph->initializers.items[i]->constant)
            return fail(verifier->err, KILN_INTERNAL, "the initializer \"%s\" has no tensor",
                        graph->initializers.items[i]->name);
    for (int i = 0; i < graph->optional_inputs.count; i++) {
        TRY(check_id(verifier, graph->optional_inputs.items[i]));
        verifier->visibility[graph->optional_inputs.items[i]->id] = IN_SCOPE;
    }
    for (const Node *node = graph->first; node; node = node->next)
        TRY(add_node_context(verifier->err, verify_node(verifier, node), node));
    TRY(add_context(verifier->err, use(verifier, &graph->outputs), "the outputs of graph \"%s\"", graph->name));

    leave_scope(verifier, &graph->inputs);
    leave_scope(verifier, &graph->initializers);
    for (const Node *node = graph->first; node; node = node->next)
        leave_scope(verifier, &node->outputs);
    return KILN_OK;
}

Status add_node_context(Error *err, Status status, const Node *node)
{
    return add_context(err, status, "node \"%s\" (%s)", node->name, node->op_type);
}

Status model_verify(const Model *model, Error *err)
{
    /* Not in the model's arena, which other threads may be reading. */
    Visibility *visibility = calloc(model->value_count + 1, sizeof *visibility);
    if (!visibility)
        raise_error(KILN_NO_MEMORY, "out of memory");
    const Status status = verify_graph(&(Verifier){model->value_count, visibility, err}, model->graph);
    free(visibility);
    return status;
}
