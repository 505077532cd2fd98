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

static bool moves(const RangeSpace *space, int direction, int input, int axis)
{
    return space->directions[direction].variables & bit_of(space->variable_of[input][axis]);
}

/* From the greatest shapes, which the model is known to accept. */
static int64_t extent_after(const RangeSpace *space, const int64_t *steps, int input, int axis)
{
    int64_t extent = space->range->max[input].dims[axis];
    for (int d = 0; d < space->direction_count; d++)
        if (moves(space, d, input, axis))
            extent -= (space->directions[d].steps - steps[d]) * space->directions[d].unit;
    return extent;
}

bool range_shapes_at(const RangeSpace *space, const int64_t *steps, Shape *shapes)
{
    bool is_inside = true;
    for (int i = 0; i < space->input_count; i++) {
        shapes[i] = space->range->max[i];
        for (int axis = 0; axis < shapes[i].rank; axis++) {
            shapes[i].dims[axis] = extent_after(space, steps, i, axis);
            is_inside &= shapes[i].dims[axis] >= space->range->min[i].dims[axis];
        }
    }
    return is_inside;
}

/* An extent that only one of the unsolved directions moves gives the steps in that one. Returns those that are left. */
static uint32_t solve_some(const RangeSpace *space, const Shape *shapes, uint32_t unsolved, int64_t *steps)
{
    for (int i = 0; i < space->input_count; i++) {
        for (int axis = 0; axis < shapes[i].rank; axis++) {
            uint32_t moving = 0;
            for (int d = 0; d < space->direction_count; d++)
                moving |= (uint32_t)moves(space, d, i, axis) << d & unsolved;
            if (__builtin_popcount(moving) != 1)
                continue;
            const int d = __builtin_ctz(moving);
            steps[d] += (shapes[i].dims[axis] - extent_after(space, steps, i, axis)) / space->directions[d].unit;
            unsolved &= ~moving;
        }
    }
    return unsolved;
}

bool range_steps_to(const RangeSpace *space, const Shape *shapes, int64_t *steps)
{
    for (int i = 0; i < space->input_count; i++)
        if (shapes[i].rank != space->range->max[i].rank)
            return false;
    uint32_t unsolved = (1U << space->direction_count) - 1;
    memset(steps, 0, space->direction_count * sizeof *steps);
    for (int round = 0; round < space->direction_count; round++)
        if (unsolved)
            unsolved = solve_some(space, shapes, unsolved, steps);
    for (int i = 0; i < space->input_count; i++)
        for (int axis = 0; axis < shapes[i].rank; axis++)
            if (extent_after(space, steps, i, axis) != shapes[i].dims[axis])
                return false;
    return true;
}

/* Down from the greatest shapes, or up from the least. */
static bool accepts_one_step(Arena *arena, Engine *engine, RangeSpace space, const Direction *direction, bool goes_up)
{
    space.directions[0] = *direction;
    space.direction_count = 1;
    Arena *scratch = arena_create(arena);
    Shape *shapes =
        arena_copy(scratch, goes_up ? space.range->min : space.range->max, space.input_count * sizeof(Shape));
    bool is_inside = true;
    for (int i = 0; i < space.input_count; i++) {
        for (int axis = 0; axis < shapes[i].rank; axis++) {
            int64_t *extent = &shapes[i].dims[axis];
            if (moves(&space, 0, i, axis))
                *extent += goes_up ? direction->unit : -direction->unit;
            is_inside &= *extent >= space.range->min[i].dims[axis] && *extent <= space.range->max[i].dims[axis];
        }
    }
    const bool accepts = is_inside && engine_accepts(scratch, engine, shapes);
    arena_destroy(scratch);
    return accepts;
}

/* The shortest step that the model accepts, with the fewest other variables. */
static bool find_direction(Arena *arena, Engine *engine, const RangeSpace *space, const Variables *variables,
                           int number, Slack slack, Direction *direction)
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
                if (accepts_one_step(arena, engine, *space, direction, false) &&
                    (slack == WITH_SLACK || accepts_one_step(arena, engine, *space, direction, true)))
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

bool range_varies(const ShapeRange *range, int input_count)
{
    return range->opt && memcmp(range->min, range->max, input_count * sizeof(Shape)) != 0;
}

RangeSpace range_space(Arena *arena, Engine *engine, const ShapeRange *range, Slack slack)
{
    const Values *inputs = &engine_model(engine)->graph->inputs;
    RangeSpace space = {range, inputs->count, arena_alloc(arena, inputs->count, sizeof *space.variable_of)};
    Variables variables = assign_variables(arena, inputs, true, &space);
    if (variables.count > MOST_DIRECTIONS) /* some exporters give each tensor of a cache its own names */
        variables = assign_variables(arena, inputs, false, &space);
    for (int i = 0; i < min_i64(variables.count, MOST_DIRECTIONS); i++) {
        Direction direction;
        if (find_direction(arena, engine, &space, &variables, i, slack, &direction) ||
            (slack == WITHOUT_SLACK && find_direction(arena, engine, &space, &variables, i, WITH_SLACK, &direction)))
            add_direction(&space, &direction);
    }
    return space;
}
