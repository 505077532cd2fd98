#include "ops/schedule.h"

#include "ops/ops.h"

static void note_uses(Schedule *schedule, const Values *values, int place)
{
    for (int i = 0; i < values->count; i++)
        if (values->items[i])
            schedule->last_use[values->items[i]->id] = place;
}

static void schedule_graph(Arena *arena, Schedule *schedule, const Graph *graph, int *place)
{
    for (int i = 0; i < graph->initializers.count; i++)
        schedule->is_static[graph->initializers.items[i]->id] |= !graph->initializers.items[i]->default_value;
    for (const Node *node = graph->first; node; node = node->next) {
        ++*place;
        table_set(arena, &schedule->nodes, &node, sizeof(Node *),
                  arena_copy(arena, &(ScheduledNode){*place, operator_find(node)}, sizeof(ScheduledNode)));
        note_uses(schedule, &node->inputs, *place);
        schedule->draws_random_numbers |= is_random_key(node);
        bool is_static = !node_is_any(node, " If Loop ") && !is_random_key(node);
        for (int i = 0; i < node->inputs.count; i++)
            is_static &= !node->inputs.items[i] || schedule->is_static[node->inputs.items[i]->id];
        for (int i = 0; i < node->outputs.count; i++)
            if (node->outputs.items[i])
                schedule->is_static[node->outputs.items[i]->id] = is_static;
        for (int i = 0; i < node->attributes.count; i++)
            if (node->attributes.items[i].graph)
                schedule_graph(arena, schedule, node->attributes.items[i].graph, place);
    }
    note_uses(schedule, &graph->outputs, ++*place);
}

const Schedule *schedule_create(Arena *arena, const Model *model, const Values *given)
{
    Schedule *schedule = NEW(arena, Schedule);
    *schedule = (Schedule){model->value_count, NEW_ARRAY(arena, int, model->value_count),
                           NEW_ARRAY(arena, bool, model->value_count), .bounds = model->bounds};
    const Values *optional = &model->graph->optional_inputs;
    for (int i = 0; i < optional->count; i++)
        schedule->is_static[optional->items[i]->id] = !given || !values_contain(given, optional->items[i]);
    schedule_graph(arena, schedule, model->graph, &(int){0});
    return schedule;
}
