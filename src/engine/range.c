#include "engine/range.h"

#include <string.h>

/* Extents that are taken to be equal. */
typedef struct Variable {
    const char *name; /* may be null */
    int axis;
    int64_t least, greatest;
} Variable;

typedef VEC(Variable) Variables;

static bool is_same_variable(const Variable *a, const Variable *b)
{
    if (a->least != b->least || a->greatest != b->greatest)
        return false;
    if (a->name && b->name)
        return !strcmp(a->name, b->name);
    return !a->name && !b->name && a->axis == b->axis;
}

static int find_or_add(Arena *arena, Variables *variables, Variable variable)
{
    for (int i = 0; i < variables->count; i++)
        if (is_same_variable(&variables->items[i], &variable))
            return i;
    PUSH(arena, *variables, variable);
    return variables->count - 1;
}

/* Extents with the same range are one variable if they have one name, or no name and one axis. */
static Variables assign_variables(Arena *arena, const Values *inputs, bool uses_names, RangeSpace *space)
{
    Variables variables = {0};
    for (int i = 0; i < inputs->count; i++) {
        const Shape *min = &space->range->min[i], *max = &space->range->max[i];
        for (int axis = 0; axis < max->rank; axis++) {
            const Variable variable = {uses_names ? inputs->items[i]->declared.symbols[axis] : NULL, axis,
                                       min->dims[axis], max->dims[axis]};
            space->variable_of[i][axis] =
                variable.least < variable.greatest ? find_or_add(arena, &variables, variable) : -1;
        }
    }
    return variables;
}

/* Variables past the last that can be told apart go with that one. */
static uint32_t bit_of(int variable)
{
    return variable < 0 ? 0 : 1U << min_i64(variable, MOST_DIRECTIONS - 1);
}

/* From the greatest shapes, which the model is known to accept. */
bool range_shapes_at(const RangeSpace *space, const int64_t *steps, Shape *shapes)
{
    for (int i = 0; i < space->input_count; i++) {
        shapes[i] = space->range->max[i];
        for (int axis = 0; axis < shapes[i].rank; axis++) {
            for (int d = 0; d < space->direction_count; d++) {
                const Direction *direction = &space->directions[d];
                if (direction->variables & bit_of(space->variable_of[i][axis]))
                    shapes[i].dims[axis] -= (direction->steps - steps[d]) * direction->unit;
            }
            if (shapes[i].dims[axis] < space->range->min[i].dims[axis])
                return false;
        }
    }
    return true;
}

static bool accepts_one_step(Arena *arena, Engine *engine, RangeSpace space, const Direction *direction)
{
    space.directions[0] = *direction;
    space.direction_count = 1;
    Arena *scratch = arena_create(arena);
    Shape *shapes = NEW_ARRAY(scratch, Shape, space.input_count);
    const bool accepts = range_shapes_at(&space, &(int64_t){direction->steps - 1}, shapes) &&
                         engine_outline(scratch, engine, shapes, &(Outline){0}, &(Error){0}) == KILN_OK;
    arena_destroy(scratch);
    return accepts;
}

/* The shortest step that the model accepts, with the fewest other variables. */
static bool find_direction(Arena *arena, Engine *engine, const RangeSpace *space, const Variables *variables,
                           int number, Direction *direction)
{
    enum { LONGEST_UNIT = 64 };
    const Variable *variable = &variables->items[number];
    const int count = (int)min_i64(variables->count, MOST_DIRECTIONS);
    const int64_t span = variable->greatest - variable->least;
    for (int64_t unit = 1; unit <= min_i64(span, LONGEST_UNIT); unit++) {
        for (int size = 1; size <= count; size++) {
            for (uint32_t moved = 1; moved < 1U << count; moved++) {
                if (span % unit || !(moved & bit_of(number)) || __builtin_popcount(moved) != size)
                    continue;
                *direction = (Direction){moved, unit, span / unit, variable->greatest};
                if (accepts_one_step(arena, engine, *space, direction))
                    return true;
            }
        }
    }
    return false;
}

/* Variables that move together find the same direction. It goes as far as the narrowest of them. */
static void add_direction(RangeSpace *space, const Direction *direction)
{
    for (Direction *known = space->directions; known < space->directions + space->direction_count; known++) {
        if (known->variables != direction->variables)
            continue;
        if (direction->steps < known->steps)
            *known = *direction;
        return;
    }
    space->directions[space->direction_count++] = *direction;
}

RangeSpace range_space(Arena *arena, Engine *engine)
{
    const Values *inputs = &engine_model(engine)->graph->inputs;
    RangeSpace space = {&engine_options(engine)->shapes, inputs->count,
                        arena_alloc(arena, inputs->count, sizeof *space.variable_of)};
    Variables variables = assign_variables(arena, inputs, true, &space);
    if (variables.count > MOST_DIRECTIONS) /* some exporters give each tensor of a cache its own names */
        variables = assign_variables(arena, inputs, false, &space);
    for (int i = 0; i < min_i64(variables.count, MOST_DIRECTIONS); i++) {
        Direction direction;
        if (find_direction(arena, engine, &space, &variables, i, &direction))
            add_direction(&space, &direction);
    }
    return space;
}
