#include "graph/state.h"

#include <string.h>

/* ---- How a state grows ---- */

static const Value *behind_casts(const Value *value)
{
    while (value && node_is_any(value->producer, " Cast Identity "))
        value = node_input(value->producer, 0);
    return value;
}

static const Node *producer_behind_casts(const Value *value)
{
    value = behind_casts(value);
    return value ? value->producer : NULL;
}

static int axis_of(const Node *node, const Value *input)
{
    const int64_t axis = node_int(node, "axis", 0), rank = input->declared.shape.rank;
    if (axis < -rank || axis >= rank)
        return -1;
    return (int)(axis < 0 ? axis + rank : axis);
}

static bool clears_unseen(const Node *node)
{
    if (!node_is(node, "Where"))
        return false;
    for (int i = 0; i < node->metadata.count; i++)
        if (!strcmp(node->metadata.items[i].key, CLEARS_UNSEEN_KEY))
            return true;
    return false;
}

/* Whether a value is the input, perhaps with more joined to it. Some exporters join it to an empty tensor first. */
static bool holds(const Value *value, const Value *input)
{
    value = behind_casts(value);
    const Node *node = value ? value->producer : NULL;
    if (clears_unseen(node))
        return holds(node_input(node, 1), input);
    if (node_is(node, "Pad"))
        return holds(node_input(node, 0), input);
    if (node_is(node, "Concat"))
        return behind_casts(node_input(node, 0)) == input || behind_casts(node_input(node, 1)) == input;
    return value == input;
}

int appended_axis(const Value *input, const Value *output)
{
    enum { PAST_KEY = 4, PAST_VALUE, ATTENTION_AXIS = 2 };
    const Node *node = producer_behind_casts(output);
    if (node_is(node, "Attention"))
        return holds(node_input(node, PAST_KEY), input) || holds(node_input(node, PAST_VALUE), input) ? ATTENTION_AXIS
                                                                                                      : -1;
    if (node_is(node, "Concat"))
        return holds(node_input(node, 0), input) || holds(node_input(node, 1), input) ? axis_of(node, input) : -1;
    const bool lengthens = node_is(node, "ScatterElements") && behind_casts(node_input(node, 0)) != input;
    return lengthens && holds(node_input(node, 0), input) ? axis_of(node, input) : -1;
}

/* A sliding window grows too, until it is full, and so does what a branch appends to. */
static int growing_axis(const Value *input, const Value *output)
{
    output = behind_casts(output);
    const Node *node = output ? output->producer : NULL;
    if (node_is(node, "Slice"))
        return growing_axis(input, node_input(node, 0));
    if (!node_is(node, "If"))
        return appended_axis(input, output);
    const int index = values_find(&node->outputs, output->name);
    int axis = -1;
    for (const Attribute *body = node->attributes.items; body < node->attributes.items + node->attributes.count; body++)
        if (body->graph && index < body->graph->outputs.count)
            axis = (int)max_i64(axis, growing_axis(input, body->graph->outputs.items[index]));
    return axis;
}

static bool holds_state(const Model *model, const Value *value)
{
    const Values *inputs = &model->graph->inputs;
    for (int i = 0; i < model->states.count; i++)
        if (holds(value, inputs->items[values_find(inputs, model->states.items[i].input)]))
            return true;
    return false;
}

void model_keep_unseen_places(Model *model)
{
    for (Node *node = model->graph->first; node; node = node->next) {
        if (!clears_unseen(node) || !holds_state(model, node_input(node, 1)))
            continue;
        node->op_type = "Identity";
        node->inputs.items[0] = node->inputs.items[1];
        node->inputs.count = 1;
    }
    model_remove_dead(model);
}

/* ---- Pairs ---- */

int state_with_input(const Model *model, const char *name)
{
    for (int i = 0; i < model->states.count; i++)
        if (!strcmp(model->states.items[i].input, name))
            return i;
    return -1;
}

int state_with_output(const Model *model, const char *name)
{
    for (int i = 0; i < model->states.count; i++)
        if (!strcmp(model->states.items[i].output, name))
            return i;
    return -1;
}

static const char *listed(const Model *model, const Values *ports)
{
    enum { MOST_NAMED = 6 };
    Text text = text_create(model->arena);
    for (int i = 0; i < min_i64(ports->count, MOST_NAMED); i++)
        text_format(&text, "%s\"%s\"", i ? ", " : "", ports->items[i]->name);
    text_format(&text, "%s", ports->count > MOST_NAMED ? ", ..." : "");
    return text.chars;
}

static Status lacks_input(const Model *model, const char *pattern, Error *err)
{
    const Graph *graph = model->graph;
    for (int i = 0; i < graph->optional_inputs.count; i++)
        if (name_matches(pattern, graph->optional_inputs.items[i]->name))
            return fail(err, KILN_UNSUPPORTED,
                        "\"%s\" has a default, and so cannot be state; remove its initializer from the model",
                        graph->optional_inputs.items[i]->name);
    return fail(err, KILN_BAD_USAGE, "%s has no input \"%s\"; it has %s", model->path, pattern,
                listed(model, &graph->inputs));
}

static Status check_pair(const Model *model, const Value *input, const Value *output, Error *err)
{
    if (input->type != output->type)
        return fail(err, KILN_BAD_USAGE, "\"%s\" is %s, so it cannot replace \"%s\", which is %s", output->name,
                    dtype_name(output->type), input->name, dtype_name(input->type));
    if (input == output)
        return fail(err, KILN_BAD_USAGE, "\"%s\" cannot replace itself", input->name);
    for (const StatePair *pair = model->states.items; pair < model->states.items + model->states.count; pair++)
        if (!strcmp(pair->input, input->name) || !strcmp(pair->output, output->name))
            return fail(err, KILN_BAD_USAGE, "\"%s\" replaces \"%s\" already", pair->output, pair->input);
    return KILN_OK;
}

Status model_add_state(Model *model, const char *input_name, const char *output_name, Error *err)
{
    const Graph *graph = model->graph;
    const int from = values_find(&graph->outputs, output_name), to = values_find(&graph->inputs, input_name);
    if (to < 0)
        return lacks_input(model, input_name, err);
    if (from < 0)
        return fail(err, KILN_BAD_USAGE, "%s has no output \"%s\"; it has %s", model->path, output_name,
                    listed(model, &graph->outputs));
    const Value *input = graph->inputs.items[to], *output = graph->outputs.items[from];
    TRY(check_pair(model, input, output, err));
    const int axis = growing_axis(input, output);
    const bool grows = axis >= 0 && input->declared.shape.dims[axis] < 0;
    PUSH(model->arena, model->states, (StatePair){input->name, output->name, grows ? axis : -1});
    return KILN_OK;
}

Status model_add_states(Model *model, const char *pattern, Error *err)
{
    char *inputs = arena_string(model->arena, pattern), *outputs = strchr(inputs, '=');
    if (!outputs)
        return fail(err, KILN_BAD_USAGE, "it must be INPUT=OUTPUT, such as 'past.*=present.*'");
    *outputs++ = '\0';
    const char *input_star = strchr(inputs, '*'), *output_star = strchr(outputs, '*');
    if (!input_star != !output_star)
        return fail(err, KILN_BAD_USAGE, "a * must be on both sides, such as 'past.*=present.*'");
    if (!input_star)
        return model_add_state(model, inputs, outputs, err);
    const int earlier = model->states.count;
    for (int i = 0; i < model->graph->inputs.count; i++) {
        const char *name = model->graph->inputs.items[i]->name;
        if (!name_matches(inputs, name))
            continue;
        const int matched = (int)(strlen(name) + 1 - strlen(inputs));
        const char *output = arena_format(model->arena, "%.*s%.*s%s", (int)(output_star - outputs), outputs, matched,
                                          name + (input_star - inputs), output_star + 1);
        TRY(model_add_state(model, name, output, err));
    }
    return model->states.count > earlier ? KILN_OK : lacks_input(model, inputs, err);
}

/* ---- Where it starts ---- */

/* -1 if no input that is given has an axis of that name. */
static int64_t extent_named(const Model *model, const Tensor *inputs, const char *symbol)
{
    for (int i = 0; i < model->graph->inputs.count; i++) {
        const DeclaredShape *declared = &model->graph->inputs.items[i]->declared;
        for (int axis = 0; axis < min_i64(declared->shape.rank, inputs[i].shape.rank); axis++)
            if (declared->symbols[axis] && !strcmp(declared->symbols[axis], symbol))
                return inputs[i].shape.dims[axis];
    }
    return -1;
}

Shape starting_shape(const Model *model, const StatePair *pair, const Shape *usual, const Tensor *inputs)
{
    const Values *ports = &model->graph->inputs;
    const DeclaredShape *declared = &ports->items[values_find(ports, pair->input)]->declared;
    Shape shape = *usual;
    for (int axis = 0; axis < declared->shape.rank; axis++) {
        const bool is_named = inputs && declared->shape.dims[axis] < 0 && declared->symbols[axis];
        const int64_t extent = is_named ? extent_named(model, inputs, declared->symbols[axis]) : -1;
        if (extent >= 0)
            shape.dims[axis] = extent;
    }
    if (pair->axis >= 0)
        shape.dims[pair->axis] = 0;
    return shape;
}
