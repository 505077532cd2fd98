#include "ops/ops.h"

#include <string.h>

#include "graph/rewrite.h"

#define OPERATOR_FAMILY(name) &name##_family,
static const OperatorFamily *const families[] = {
#include "ops/families.h"
};

const OperatorFamily *operator_family(int index)
{
    return index < COUNT_OF(families) ? families[index] : NULL;
}

static bool is_in_domain(const Operator *op, const char *domain)
{
    return op->domain ? !strcmp(op->domain, domain) || !strcmp(op->domain, ANY_DOMAIN) : !*domain;
}

const Operator *operator_find(const Node *node)
{
    if (node->custom)
        return node->custom;
    for (int i = 0; i < COUNT_OF(families); i++)
        for (const Operator *op = families[i]->operators; op < families[i]->operators + families[i]->count; op++)
            if (*op->name == *node->op_type && !strcmp(op->name, node->op_type) && is_in_domain(op, node->domain))
                return op;
    return NULL;
}

bool is_plug_in(const Node *node)
{
    const Operator *op = operator_find(node);
    return op && op->domain;
}

bool suppresses_boxes(const Node *node)
{
    for (int i = 0; i < detection_family.count; i++)
        if (!strcmp(detection_family.operators[i].name, node->op_type))
            return true;
    return node_is(node, "NonMaxSuppression");
}

/* ---- Checking ---- */

typedef struct Missing {
    Table seen;
    Text list;
} Missing;

static Status note_if_missing(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    Missing *missing = state;
    if (operator_find(node) || node_is_any(node, " Scatter Upsample ")) /* these are renamed with the opset */
        return KILN_OK;
    Arena *arena = missing->list.arena;
    const char *name = arena_format(arena, "%s%s%s", node->domain, *node->domain ? "." : "", node->op_type);
    if (!table_get_name(&missing->seen, name))
        text_format(&missing->list, "%s%s (node \"%s\")", missing->list.length ? ", " : "", name, node->name);
    table_set_name(arena, &missing->seen, name, node);
    return KILN_OK;
}

Status ops_check_supported(const Model *model, Error *err)
{
    Missing missing = {.list = text_create(arena_create(model->arena))};
    Status status = graph_visit(model->graph, note_if_missing, &missing, err);
    if (missing.list.length)
        status = fail(err, KILN_UNSUPPORTED,
                      "give a --plugin for these unsupported operators, or export the model without them "
                      "(docs/operators.md lists the others): %s",
                      missing.list.chars);
    arena_destroy(missing.list.arena);
    return status;
}

static Status check_counts(void *state, Graph *graph, Node *node, Error *err)
{
    (void)state, (void)graph;
    const Operator *op = operator_find(node);
    if (!op)
        return fail(err, KILN_UNSUPPORTED, "the operator does not exist at this opset");
    const bool needs_all = op->max_inputs == MANY && op->max_outputs == 1;
    const int64_t required = max_i64(op->min_inputs, needs_all ? node->inputs.count : 0);
    for (int i = 0; i < required; i++)
        if (!node_input(node, i))
            return fail(err, KILN_BAD_MODEL, "input %d is missing", i);
    if (node->inputs.count > op->max_inputs || node->outputs.count > op->max_outputs)
        return fail(err, KILN_BAD_MODEL, "%d inputs and %d outputs are more than the operator has", node->inputs.count,
                    node->outputs.count);
    return KILN_OK;
}

Status ops_check_counts(const Model *model, Error *err)
{
    return graph_visit(model->graph, check_counts, NULL, err);
}

/* ---- Types ---- */

static Status infer_graph(const Graph *graph, const Values *fixed, Error *err);

DType ops_output_type(const Node *node, int output)
{
    const Operator *op = operator_find(node);
    return op && op->type ? op->type(node, output) : input_type(node, 0);
}

static Status check_type(const Value *value, Error *err)
{
    if (dtype_is_supported(value->type))
        return KILN_OK;
    return fail(err, KILN_UNSUPPORTED, "\"%s\" %s%s; kiln takes tensors of the types in docs/operators.md", value->name,
                value->type ? "has the type " : "is not a tensor of a known type",
                value->type ? dtype_name(value->type) : "");
}

void type_body_inputs(const Node *node, const Graph *body)
{
    for (int i = 0; i < body->inputs.count; i++) {
        const DType own = i == 0 ? KILN_I64 : KILN_BOOL;
        body->inputs.items[i]->type = node_is(node, "Loop") && i < 2 ? own : input_type(node, i);
    }
}

static Status infer_node(const Node *node, const Values *fixed, Error *err)
{
    for (int i = 0; i < node->attributes.count; i++) {
        const Graph *body = node->attributes.items[i].graph;
        if (body) {
            type_body_inputs(node, body);
            TRY(infer_graph(body, &(Values){0}, err));
        }
    }
    for (int i = 0; i < node->outputs.count; i++) {
        Value *output = node->outputs.items[i];
        if (!output)
            continue;
        const DType type = ops_output_type(node, i);
        if (output->type && output->type != type && values_contain(fixed, output))
            return fail(err, KILN_BAD_MODEL, "it gives %s, but the output \"%s\" is declared as %s", dtype_name(type),
                        output->name, dtype_name(output->type));
        output->type = type;
        TRY(check_type(output, err));
    }
    return KILN_OK;
}

static Status infer_graph(const Graph *graph, const Values *fixed, Error *err)
{
    for (int i = 0; i < graph->inputs.count; i++)
        TRY(check_type(graph->inputs.items[i], err));
    for (const Node *node = graph->first; node; node = node->next)
        TRY(add_node_context(err, infer_node(node, fixed, err), node));
    return KILN_OK;
}

Status ops_infer_types(Model *model, Error *err)
{
    return infer_graph(model->graph, &model->graph->outputs, err);
}
