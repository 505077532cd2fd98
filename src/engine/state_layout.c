#include "engine/state_layout.h"

#include "graph/rewrite.h"
#include "ops/lower.h"

/* A loop or a branch hands its tensors on as they lie, and so does an input that is also an output. */
static bool is_handed_on(const Model *model, const UseIndex *index, const Value *value)
{
    const Uses uses = value_uses(index, value);
    for (const Use *use = uses.items; use < uses.items + uses.count; use++) {
        const bool is_own_output = use->graph == model->graph && value->producer;
        if (use->node ? node_is_any(use->node, " If Loop ") : !is_own_output)
            return true;
    }
    return node_is_any(value->producer, " If Loop ");
}

static DType stored_type(const UseIndex *index, const Value *input, const Value *output)
{
    const DType inner = node_is(output->producer, "Cast") ? node_input(output->producer, 0)->type : output->type;
    if (output->type != KILN_F32 || (inner != KILN_F16 && inner != KILN_BF16))
        return output->type;
    const Uses uses = value_uses(index, input);
    for (const Use *use = uses.items; use < uses.items + uses.count; use++) {
        const bool narrows = node_is(use->node, "Cast") && node_int(use->node, "to", 0) == inner;
        if (!narrows && !node_is_any(use->node, " Shape Size "))
            return output->type;
    }
    return inner;
}

/* One more than the capacity, so that a step from the largest input is planned like any other. */
static int64_t least_room(const StatePair *pair)
{
    enum { WITHOUT_CAPACITY = 64, ALIGNMENT = 16 };
    return pair->capacity ? round_up(pair->capacity + 1, ALIGNMENT) : WITHOUT_CAPACITY;
}

static StateLayout lay_out(const Model *model, const UseIndex *uses, const StatePair *pair)
{
    const Graph *graph = model->graph;
    const int index = values_find(&graph->inputs, pair->input);
    const Value *input = graph->inputs.items[index];
    const Value *output = graph->outputs.items[values_find(&graph->outputs, pair->output)];
    StateLayout layout = {pair, input, output, index, .stored_type = input->type};
    if (is_handed_on(model, uses, input) || is_handed_on(model, uses, output))
        return layout;
    layout.is_laid_out = true;
    layout.stored_type = stored_type(uses, input, output);
    if (pair->axis >= 0 && appended_axis(input, output) == pair->axis)
        layout.least_room = least_room(pair);
    return layout;
}

StateLayouts state_layouts_create(Arena *arena, Model *model)
{
    for (const StatePair *pair = model->states.items; pair < model->states.items + model->states.count; pair++)
        if (values_find(&model->graph->inputs, pair->input) < 0 ||
            values_find(&model->graph->outputs, pair->output) < 0)
            model->states.count = 0;
    const int count = model->states.count;
    if (!count)
        return (StateLayouts){0};
    model_keep_unseen_places(model);
    const StateLayouts layouts = {NEW_ARRAY(arena, StateLayout, count), count,
                                  NEW_ARRAY(arena, const StateLayout *, model->value_count + EXTRA_REGISTERS)};
    Arena *scratch = arena_create(arena);
    const UseIndex uses = model_find_uses(scratch, model);
    for (int i = 0; i < count; i++) {
        StateLayout *layout = &layouts.items[i];
        *layout = lay_out(model, &uses, &model->states.items[i]);
        layouts.by_register[layout->input->id] = layouts.by_register[layout->output->id] = layout;
    }
    arena_destroy(scratch);
    return layouts;
}

const StateLayout *state_in_register(const StateLayouts *layouts, int number)
{
    return layouts->count ? layouts->by_register[number] : NULL;
}

Tensor state_room(const StateLayout *layout, const Shape *shape)
{
    Tensor room = {layout->stored_type, *shape};
    if (!layout->least_room || layout->pair->axis >= shape->rank)
        return room;
    int64_t extent = layout->least_room;
    while (extent < shape->dims[layout->pair->axis])
        extent *= 2;
    room.shape.dims[layout->pair->axis] = extent;
    return room;
}
