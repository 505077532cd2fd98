#include "ops/expand/expand.h"

#include <string.h>

#include "onnx/onnx.h"
#include "ops/expand/bodies.h"
#include "ops/ops.h"

const VendorFamily *vendor_family(int index)
{
    static const VendorFamily *const families[] = {&vendor_layers,   &vendor_norms,     &vendor_attention,
                                                   &vendor_decoders, &vendor_detectors, &vendor_block_floats};
    return index < COUNT_OF(families) ? families[index] : NULL;
}

static const Vendor *vendor_find(const Node *node)
{
    if (node->custom)
        return NULL;
    const bool is_microsoft = !strcmp(node->domain, "com.microsoft");
    for (int i = 0; vendor_family(i); i++) {
        const VendorFamily *family = vendor_family(i);
        for (const Vendor *vendor = family->operators; vendor < family->operators + family->count; vendor++)
            if ((is_microsoft || vendor->is_any_domain) && !strcmp(vendor->name, node->op_type))
                return vendor;
    }
    return NULL;
}

/* What a later version of the operator adds may change its result, so nothing unknown is passed over. */
static Status check_form(const Expansion *e, const Vendor *vendor, Error *err)
{
    const Node *node = e->node;
    for (int i = 0; i < vendor->min_inputs; i++)
        if (!node_input(node, i))
            return fail(err, KILN_BAD_MODEL, "input %d is missing", i);
    for (int i = vendor->max_inputs; i < node->inputs.count; i++)
        if (node_input(node, i))
            return fail(err, KILN_UNSUPPORTED, "its input %d (\"%s\") is not supported", i, node_input(node, i)->name);
    for (int i = 0; i < node->attributes.count; i++) {
        const char *name = node->attributes.items[i].name;
        if (!strstr(vendor->attributes, arena_format(e->model->arena, " %s ", name)))
            return fail(err, KILN_UNSUPPORTED, "its attribute %s is not supported", name);
    }
    return KILN_OK;
}

static bool is_read(const Model *model, const Value *value)
{
    Arena *scratch = arena_create(model->arena);
    const UseIndex uses = model_find_uses(scratch, model);
    const bool has_uses = value_uses(&uses, value).count > 0;
    arena_destroy(scratch);
    return has_uses;
}

static Status expand_vendor(Expansion *e, Error *err)
{
    const Vendor *vendor = vendor_find(e->node);
    TRY(check_form(e, vendor, err));
    vendor->expand(e);
    for (int i = 0; i < e->node->outputs.count; i++) {
        const Value *output = node_output(e->node, i);
        if (output && !e->results[i] && is_read(e->model, output))
            return fail(err, KILN_UNSUPPORTED, "its output %d (\"%s\") is not supported", i, output->name);
    }
    expansion_end(e);
    const Value *first = node_output(e->node, 0);
    if (first && !vendor->is_any_domain)
        first->producer->respelled = arena_format(e->model->arena, "com.microsoft.%s", vendor->name);
    return KILN_OK;
}

/* ---- The walk, which types each value before an expansion can ask ---- */

static void expand_graph(Model *model, Containers *containers, Graph *graph);

static void refuse_containers(const Containers *containers, const Values *values, const char *place)
{
    for (int i = 0; i < values->count; i++)
        if (container_of(containers, values->items[i]))
            raise_error(KILN_UNSUPPORTED, "\"%s\" is a sequence or an optional, which cannot be %s",
                        values->items[i]->name, place);
}

/* What a model declares for its outputs is checked later, and a node that kiln lacks is reported later. */
static void type_outputs(const Model *model, const Node *node)
{
    for (int i = 0; i < node->outputs.count; i++) {
        Value *output = node_output(node, i);
        if (output && (!output->type || (operator_find(node) && !values_contain(&model->graph->outputs, output))))
            output->type = ops_output_type(node, i);
    }
}

typedef struct Visit {
    Expansion expansion;
    Containers *containers;
} Visit;

static Status expand_node(void *state, Error *err)
{
    Expansion *e = &((Visit *)state)->expansion;
    Containers *containers = ((Visit *)state)->containers;
    Node *node = e->node;
    if (is_container_operator(node)) {
        expand_container_operator(e, containers);
        return KILN_OK;
    }
    if (node_is(node, "Identity") && container_of(containers, operand(e, 0))) {
        container_bind(e, containers, node_output(node, 0), *container_of(containers, operand(e, 0)));
        expansion_end(e);
        return KILN_OK;
    }
    enter_bodies(e, containers);
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph)
            expand_graph(e->model, containers, node->attributes.items[i].graph);
    leave_bodies(e, containers);
    refuse_containers(containers, &node->inputs, "an input of this operator");
    if (vendor_find(node))
        return expand_vendor(e, err);
    type_outputs(e->model, node);
    return KILN_OK;
}

static void expand_graph(Model *model, Containers *containers, Graph *graph)
{
    for (Node *node = graph->first, *next; node; node = next) {
        next = node->next;
        Visit visit = {expansion_begin(model, graph, node), containers};
        Error err;
        const Status status = add_node_context(&err, guarded(expand_node, &visit, &err), node);
        if (status != KILN_OK)
            raise_error(status, "%s", err.message);
    }
}

static Status expand_model(void *state, Error *err)
{
    Model *model = state;
    Containers containers = {0};
    expand_graph(model, &containers, model->graph);
    refuse_containers(&containers, &model->graph->outputs, "an output of the model");
    model_remove_dead(model);
    return model_verify(model, err);
}

static Status find_opset(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    int *opset = state;
    const Vendor *vendor = vendor_find(node);
    if (vendor || is_container_operator(node) || node_is(node, "SequenceMap"))
        *opset = (int)max_i64(*opset, max_i64(vendor ? vendor->opset : 0, EXPANSION_OPSET));
    return KILN_OK;
}

Status ops_expand(Model *model, Error *err)
{
    int opset = 0;
    TRY(graph_visit(model->graph, find_opset, &opset, err));
    if (!opset)
        return KILN_OK;
    TRY(onnx_upgrade(model, opset, err));
    return guarded(expand_model, model, err);
}
