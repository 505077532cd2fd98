#include "ops/expand/bodies.h"

#include "ops/ops.h"

/* ---- A container's parts: its tensor, then its shapes if it is a sequence, then its flag if it is an optional ---- */

typedef struct ValueForm {
    bool is_sequence, is_optional;
    DType type;
} ValueForm;

static ValueForm form_of(const Containers *containers, const Value *value)
{
    const Container *container = container_of(containers, value);
    if (!container)
        return (ValueForm){.type = value ? value->type : KILN_NO_TYPE};
    return (ValueForm){container->is_sequence, container->is_present != NULL, container->type};
}

static bool is_plain(ValueForm form)
{
    return !form.is_sequence && !form.is_optional;
}

/* Each is copied, since a graph's outputs must be its own values. */
static void push_parts(Expansion *e, Values *list, Container container, ValueForm form)
{
    if (container.is_sequence != form.is_sequence || (container.is_present && !form.is_optional))
        raise_error(KILN_BAD_MODEL, "a value is a sequence or an optional in one place, and not in another");
    if (form.is_sequence)
        container = sequence_stacked(e, container);
    if (form.is_optional && !container.is_present)
        container.is_present = emit_number(e, KILN_BOOL, true);
    Value *parts[] = {container.tensor, container.shapes, container.is_present};
    for (int i = 0; i < COUNT_OF(parts); i++)
        if (parts[i])
            PUSH(e->model->arena, *list, EMIT(e, "Identity", parts[i]));
}

static void push_value(Expansion *e, const Containers *containers, Values *list, Value *value, ValueForm form)
{
    const Container *container = container_of(containers, value);
    if (!container && is_plain(form))
        PUSH(e->model->arena, *list, value);
    else
        push_parts(e, list, container ? *container : (Container){.tensor = value}, form);
}

static Value *push_new(Expansion *e, Values *list, const char *part, DType type)
{
    Value *value = model_add_value(e->model, arena_format(e->model->arena, "%s/%s", e->node->name, part), type);
    PUSH(e->model->arena, *list, value);
    return value;
}

static Container push_new_parts(Expansion *e, Values *list, ValueForm form)
{
    Container container = {form.is_sequence, form.type, .tensor = push_new(e, list, "elements", form.type)};
    if (form.is_sequence)
        container.shapes = push_new(e, list, "shapes", KILN_I64);
    if (form.is_optional)
        container.is_present = push_new(e, list, "is_present", KILN_BOOL);
    return container;
}

/* For a graph's input or a node's output. */
static void push_receiver(Expansion *e, Containers *containers, Values *list, Value *value, ValueForm form)
{
    if (is_plain(form))
        PUSH(e->model->arena, *list, value);
    else
        container_bind(e, containers, value, push_new_parts(e, list, form));
}

static void set_outputs(Expansion *e, const Values *outputs)
{
    e->node->outputs = (Values){0};
    for (int i = 0; i < outputs->count; i++)
        node_add_output(e->model, e->node, outputs->items[i]);
}

static Graph *body_of(const Expansion *e, const char *name, int inputs, int outputs)
{
    const Attribute *body = node_attribute(e->node, name, ATTRIBUTE_GRAPH);
    if (!body || body->graph->inputs.count != inputs || body->graph->outputs.count < outputs)
        raise_error(KILN_BAD_MODEL, "its %s must be a graph with %d inputs and %d outputs", name, inputs, outputs);
    return body->graph;
}

static Expansion inside(const Expansion *e, Graph *body, Node *before)
{
    return (Expansion){e->model, body, e->node, before};
}

/* ---- If ---- */

static void leave_if(Expansion *e, Containers *containers)
{
    const int count = e->node->outputs.count;
    Graph *branches[] = {body_of(e, "then_branch", 0, count), body_of(e, "else_branch", 0, count)};
    Values results[2] = {0}, outputs = {0};
    for (int i = 0; i < count; i++) {
        ValueForm form = form_of(containers, branches[0]->outputs.items[i]);
        form.is_optional |= form_of(containers, branches[1]->outputs.items[i]).is_optional;
        for (int side = 0; side < 2; side++) {
            Expansion branch = inside(e, branches[side], NULL);
            push_value(&branch, containers, &results[side], branches[side]->outputs.items[i], form);
        }
        push_receiver(e, containers, &outputs, node_output(e->node, i), form);
    }
    branches[0]->outputs = results[0];
    branches[1]->outputs = results[1];
    set_outputs(e, &outputs);
}

/* ---- Loop. The node keeps its own inputs until it is left, since they tell what is carried. ---- */

enum { FIRST_CARRIED = 2 };

static void enter_loop(Expansion *e, Containers *containers)
{
    const int count = (int)max_i64(e->node->inputs.count, FIRST_CARRIED);
    Graph *body = body_of(e, "body", count, (int)max_i64(count - FIRST_CARRIED, e->node->outputs.count) + 1);
    Values inputs = {0};
    for (int i = 0; i < count; i++)
        push_receiver(e, containers, &inputs, body->inputs.items[i], form_of(containers, operand(e, i)));
    body->inputs = inputs;
}

static void leave_loop(Expansion *e, Containers *containers)
{
    Graph *body = node_attribute(e->node, "body", ATTRIBUTE_GRAPH)->graph;
    Expansion end = inside(e, body, NULL);
    Values inputs = {0}, results = {0}, outputs = {0};
    for (int i = 0; i < FIRST_CARRIED; i++)
        PUSH(e->model->arena, inputs, operand(e, i));
    PUSH(e->model->arena, results, body->outputs.items[0]);
    for (int i = 0; i + 1 < body->outputs.count; i++) {
        Value *result = body->outputs.items[i + 1], *output = node_output(e->node, i);
        const ValueForm form = form_of(containers, operand(e, FIRST_CARRIED + i));
        if (FIRST_CARRIED + i < e->node->inputs.count)
            push_value(e, containers, &inputs, operand(e, FIRST_CARRIED + i), form);
        push_value(&end, containers, &results, result, form);
        if (form.is_optional &&
            !container_of(containers, result)) { /* it starts as an optional, and ends as a tensor */
            PUSH(e->model->arena, outputs, output);
            push_new(e, &outputs, "is_present", KILN_BOOL);
        } else if (output || !is_plain(form) || i < e->node->outputs.count) {
            push_receiver(e, containers, &outputs, output, form);
        }
    }
    e->node->inputs = inputs;
    body->outputs = results;
    set_outputs(e, &outputs);
}

/* ---- SequenceMap, as a Loop that reads an element of each sequence and appends to others ---- */

static void enter_map(Expansion *e, Containers *containers)
{
    Graph *body = body_of(e, "body", e->node->inputs.count, e->node->outputs.count);
    const Container *first = container_of(containers, operand(e, 0));
    if (!first || !first->is_sequence)
        raise_error(KILN_UNSUPPORTED, "its first input must be a sequence, and that cannot be an input of the model");
    const Values elements = body->inputs;
    body->inputs = (Values){0};
    Value *turn = push_new(e, &body->inputs, "turn", KILN_I64);
    push_new(e, &body->inputs, "goes_on", KILN_BOOL);
    Expansion start = inside(e, body, body->first);
    for (int i = 0; i < elements.count; i++) {
        Value *element = required_operand(e, i, "input");
        if (form_of(containers, element).is_sequence) {
            const Container stack = sequence_stacked(e, *container_of(containers, element));
            element = sequence_at(&start, &stack, turn);
        }
        Node *copy = graph_add_node(e->model, body, start.before, "Identity", elements.items[i]->name);
        node_add_input(e->model, copy, element);
        node_add_output(e->model, copy, elements.items[i]);
    }
}

static void leave_map(Expansion *e, Containers *containers)
{
    Graph *body = node_attribute(e->node, "body", ATTRIBUTE_GRAPH)->graph;
    Expansion end = inside(e, body, NULL);
    Values inputs = {0}, results = {0}, outputs = {0};
    PUSH(e->model->arena, inputs, sequence_length(e, container_of(containers, operand(e, 0))));
    PUSH(e->model->arena, inputs, emit_number(e, KILN_BOOL, true));
    PUSH(e->model->arena, results, EMIT(&end, "Identity", body->inputs.items[1]));
    for (int i = 0; i < e->node->outputs.count; i++) {
        Value *element = body->outputs.items[i];
        const ValueForm form = {true, .type = element->type};
        push_parts(e, &inputs, (Container){true, form.type}, form);
        push_parts(&end, &results, sequence_insert(&end, push_new_parts(e, &body->inputs, form), element, NULL), form);
        push_receiver(e, containers, &outputs, node_output(e->node, i), form);
    }
    e->node->op_type = "Loop";
    e->node->inputs = inputs;
    body->outputs = results;
    set_outputs(e, &outputs);
}

void enter_bodies(Expansion *e, Containers *containers)
{
    const Node *node = e->node;
    for (int i = 0; i < node->attributes.count; i++)
        if (node->attributes.items[i].graph)
            type_body_inputs(node, node->attributes.items[i].graph);
    if (node_is(node, "Loop"))
        enter_loop(e, containers);
    else if (node_is(node, "SequenceMap"))
        enter_map(e, containers);
}

void leave_bodies(Expansion *e, Containers *containers)
{
    if (node_is(e->node, "If"))
        leave_if(e, containers);
    else if (node_is(e->node, "Loop"))
        leave_loop(e, containers);
    else if (node_is(e->node, "SequenceMap"))
        leave_map(e, containers);
}
