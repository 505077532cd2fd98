/* Compiling ahead. Sizes are a kernel's arguments, so a range needs little code. But an extent of 1, an odd one or a
 * short one can lead to another kernel, and the way to find those is to plan. */
#include <math.h>

#include "engine/internal.h"
#include "engine/range.h"

/* ---- The best code, for a few shapes ---- */

static Status survey_shapes(Engine *engine, const Shape *shapes, int64_t guess, Error *err)
{
    const Backend *backend = engine->options.backend;
    Arena *scratch = arena_create(engine->model->arena);
    Outline outline;
    const Status status = outline_with_guess(scratch, engine, shapes, guess, &outline, err);
    if (status == KILN_OK && backend->survey)
        for (int i = 0; i < outline.plans.count; i++)
            backend->survey(engine->device, outline.plans.items[i], KEEPS_CHOSEN);
    arena_destroy(scratch);
    return status;
}

/* Each doubling can make other tactics the best. Not every model accepts every such shape. */
static void survey_between(Engine *engine, const ShapeRange *range)
{
    const int count = engine->model->graph->inputs.count;
    Shape *shapes = NEW_ARRAY(engine->model->arena, Shape, count);
    for (int64_t beyond = 1;; beyond += beyond < 3 ? 1 : beyond + 1) {
        bool varies = false;
        for (int i = 0; i < count; i++) {
            shapes[i] = range->max[i];
            for (int axis = 0; axis < shapes[i].rank; axis++) {
                const int64_t lowest = range->min[i].dims[axis], unit = lowest % 32 || !lowest ? 1 : 32;
                varies |= lowest + beyond * unit < shapes[i].dims[axis];
                shapes[i].dims[axis] = min_i64(shapes[i].dims[axis], lowest + beyond * unit);
            }
        }
        if (!varies)
            return;
        (void)survey_shapes(engine, shapes, beyond + 1, &(Error){0});
    }
}

static Status compile(void *state, Error *err)
{
    Engine *engine = state;
    const ShapeRange *range = &engine->options.shapes;
    plan_cache_clear(&engine->plans); /* their tactics may no longer be the ones to choose */
    if (range_varies(range, engine->model->graph->inputs.count)) {
        TRY(survey_shapes(engine, range->min, 1, err));
        TRY(survey_shapes(engine, range->max, 3, err));
        if (engine->options.backend->survey)
            survey_between(engine, range);
    }
    if (range->opt)
        TRY(survey_shapes(engine, range->opt, TYPICAL_GUESS, err));
    return engine->options.backend->compile ? engine->options.backend->compile(engine->device, err) : KILN_OK;
}

Status engine_compile(Engine *engine, Error *err)
{
    return engine_while_planning(engine, compile, engine, err);
}

/* ---- Some code, for every shape ---- */

enum {
    MOST_LISTED = 512,           /* a range with no more shapes is planned whole */
    MOST_MEMBERS_LISTED = 10000, /* the same for the classes of a range, whose shapes cost far less */
    QUIET_DRAWS = 256,           /* in a row that add no code, after which a larger one counts as covered */
    MOST_DRAWS = 4096,
};

typedef struct Cover {
    Arena *arena;
    Engine *engine;
    RangeSpace space;
    Table planned;    /* by the steps */
    Member **members; /* by class */
} Cover;

/* The plan that those shapes get from their class, until the next call. Null if they get none. */
static const Plan *plan_of_member(Cover *cover, const Shape *shapes)
{
    const Engine *engine = cover->engine;
    const Membership membership = atlas_find(engine->atlas, shapes);
    if (!membership.of)
        return NULL;
    Member **member = cover->members;
    while ((*member)->of != membership.of)
        member++;
    if (!member_move(*member, &membership.point))
        return NULL;
    member_choose_tactics(*member);
    return (*member)->plan;
}

/* Says whether that added code. A shape that the model refuses needs none. */
static bool cover_shapes(Cover *cover, const Shape *shapes, int64_t guess)
{
    const Engine *engine = cover->engine;
    const Plan *shared = plan_of_member(cover, shapes);
    if (shared)
        return engine->options.backend->survey(engine->device, shared, KEEPS_ENOUGH);
    Arena *scratch = arena_create(cover->arena);
    Outline outline;
    Error err;
    const Status status = outline_with_guess(scratch, engine, shapes, guess, &outline, &err);
    bool has_added = false;
    /* With no range, only the plans after the first vary, by what data decides. */
    if (status == KILN_OK)
        for (int i = !engine->atlas; i < outline.plans.count; i++)
            has_added |= engine->options.backend->survey(engine->device, outline.plans.items[i], KEEPS_ENOUGH);
    arena_destroy(scratch);
    return has_added;
}

static bool cover_point(Cover *cover, const int64_t *steps)
{
    const size_t key_bytes = cover->space.direction_count * sizeof *steps;
    if (table_get(&cover->planned, steps, key_bytes))
        return false;
    table_set(cover->arena, &cover->planned, steps, key_bytes, cover);
    Arena *scratch = arena_create(cover->arena);
    Shape *shapes = NEW_ARRAY(scratch, Shape, cover->space.input_count);
    const int64_t guess = 1 + (int64_t)cover->planned.count % 4;
    const bool has_added = range_shapes_at(&cover->space, steps, shapes) && cover_shapes(cover, shapes, guess);
    arena_destroy(scratch);
    return has_added;
}

/* Every mix of the first few steps of each direction, and its last. */
static double count_grid(const RangeSpace *space, int64_t few)
{
    double count = 1;
    for (int d = 0; d < space->direction_count; d++)
        count *= (double)min_i64(space->directions[d].steps, few) + 1;
    return count;
}

static void cover_grid(Cover *cover, int64_t few)
{
    const RangeSpace *space = &cover->space;
    const int64_t count = (int64_t)count_grid(space, few);
    for (int64_t number = 0; number < count; number++) {
        int64_t steps[MOST_DIRECTIONS], rest = number;
        for (int d = 0; d < space->direction_count; d++) {
            const int64_t last = min_i64(space->directions[d].steps, few), choice = rest % (last + 1);
            steps[d] = choice == last ? space->directions[d].steps : choice;
            rest /= last + 1;
        }
        cover_point(cover, steps);
    }
}

/* Favours what changes code: the ends, short extents, and multiples of powers of two. */
static int64_t draw_steps(const Direction *direction, uint64_t bits)
{
    const int kind = (int)(bits % 8), alignment = 2 << bits / 8 % 6;
    const double fraction = (double)(bits >> 32) / (1ULL << 32);
    if (kind < 2)
        return kind ? direction->steps : 0;
    if (kind == 2)
        return (int64_t)(fraction * (double)direction->steps);
    const int64_t steps = (int64_t)pow((double)direction->steps + 1, fraction);
    if (kind < 6)
        return steps;
    const int64_t least = direction->greatest - direction->steps * direction->unit;
    return min_i64(direction->steps, (round_up(least + steps * direction->unit, alignment) - least) / direction->unit);
}

static void cover_by_draws(Cover *cover)
{
    int quiet = 0;
    for (int draw = 0; draw < MOST_DRAWS; draw++) {
        int64_t steps[MOST_DIRECTIONS];
        for (int d = 0; d < cover->space.direction_count; d++)
            steps[d] = draw_steps(&cover->space.directions[d], hash_number(draw, d));
        quiet = cover_point(cover, steps) ? 0 : quiet + 1;
        if (quiet == QUIET_DRAWS)
            return;
    }
}

/* The draws have found the code that is worth having. This only sees to it that each shape has some. */
static void cover_each_member(Cover *cover, const ShapeClass *class)
{
    const Engine *engine = cover->engine;
    for (int64_t number = 0; number < (int64_t)box_size(&class->box); number++) {
        const Point point = box_point(&class->box, number);
        Arena *scratch = arena_create(cover->arena);
        const Shape *shapes = shapes_at(scratch, class->subject, &class->box, &point);
        const Plan *plan = shapes ? plan_of_member(cover, shapes) : NULL;
        if (shapes && (!plan || !engine->options.backend->has_kept_code(scratch, engine->device, plan)))
            cover_shapes(cover, shapes, TYPICAL_GUESS);
        arena_destroy(scratch);
    }
}

static void cover_classes(Cover *cover)
{
    const Atlas *atlas = cover->engine->atlas;
    double room = MOST_MEMBERS_LISTED;
    for (int i = 0; i < atlas->classes.count; i++) {
        const ShapeClass *class = atlas->classes.items[i];
        if (box_size(&class->box) > room)
            continue;
        room -= box_size(&class->box);
        cover_each_member(cover, class);
    }
}

static void cover_space(Cover *cover)
{
    enum { CORNER = 3 };
    const RangeSpace *space = &cover->space;
    if (count_grid(space, INT32_MAX) <= MOST_LISTED) {
        cover_grid(cover, INT32_MAX);
        return;
    }
    cover_grid(cover, count_grid(space, CORNER) <= MOST_LISTED ? CORNER : 1);
    cover_by_draws(cover);
}

static void cover_slack(Cover *cover)
{
    const RangeSpace wider = range_space(cover->arena, cover->engine, cover->space.range, WITH_SLACK);
    bool is_same = wider.direction_count == cover->space.direction_count;
    for (int d = 0; d < wider.direction_count; d++)
        is_same &= wider.directions[d].variables == cover->space.directions[d].variables &&
                   wider.directions[d].unit == cover->space.directions[d].unit;
    if (is_same)
        return;
    cover->space = wider;
    cover->planned = (Table){0};
    cover_space(cover);
}

static Status cover_range(void *state, Error *err)
{
    Engine *engine = state;
    Cover cover = {arena_create(engine->model->arena), engine};
    cover_shapes(&cover, engine->options.shapes.opt, TYPICAL_GUESS);
    const Atlas *atlas = engine->atlas;
    if (atlas) {
        cover.space = atlas->subject.space;
        cover.members = NEW_ARRAY(cover.arena, Member *, atlas->classes.count);
        for (int i = 0; i < atlas->classes.count; i++)
            cover.members[i] = member_create(cover.arena, atlas->classes.items[i], engine_selector(engine));
        cover_space(&cover);
        cover_classes(&cover);
        cover_slack(&cover);
    }
    arena_destroy(cover.arena);
    return engine->options.backend->compile(engine->device, err);
}

Status engine_cover_range(Engine *engine, Error *err)
{
    if (!engine->options.backend->survey || !engine->options.shapes.opt)
        return KILN_OK;
    TRY(engine_learn_range(engine, err));
    return engine_while_planning(engine, cover_range, engine, err);
}
