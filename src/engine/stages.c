#include "engine/stages.h"

#include <string.h>

/* ---- Making a stage ---- */

typedef struct Making {
    Stages *stages;
    const SegmentStart *start;
    Membership membership;
    Stage *stage;
    bool is_refused; /* by the class's guard */
} Making;

static void note_output_bytes(Stage *stage)
{
    const Plan *plan = stage->plan;
    for (const Buffer *buffer = plan->buffers.items; buffer < plan->buffers.items + plan->buffers.count; buffer++)
        if (buffer->kind == BUFFER_OUTPUT)
            stage->output_bytes[buffer->port] = buffer->count * dtype_size(buffer->type);
}

static Status prepare(const Engine *engine, Stage *stage, Error *err)
{
    const Program *program = stage->segment->program;
    stage->inputs = NEW_ARRAY(stage->arena, void *, program->inputs.count);
    stage->outputs = NEW_ARRAY(stage->arena, void *, program->outputs.count);
    stage->output_bytes = NEW_ARRAY(stage->arena, size_t, program->outputs.count);
    stage->allocations = NEW_ARRAY(stage->arena, Allocation *, program->outputs.count + program->inputs.count);
    if (!stage->plan)
        return KILN_OK;
    note_output_bytes(stage);
    stage->milliseconds = NEW_ARRAY(stage->arena, double, stage->plan->kernels.count);
    return engine->options.backend->prepare(stage->arena, engine->device, stage->plan, &stage->executable, err);
}

static Status plan_stage(void *state, Error *err)
{
    const Making *making = state;
    Stage *stage = making->stage;
    Engine *engine = making->stages->engine;
    TRY(engine_find_or_plan(stage->arena, engine, making->start, &stage->planned, err));
    stage->segment = &stage->planned->segment;
    stage->plan = stage->planned->plan;
    return prepare(engine, stage, err);
}

/* A new stage, or one that is at another shape of the class. */
static Status move_stage(void *state, Error *err)
{
    Making *making = state;
    Stage *stage = making->stage;
    const Engine *engine = making->stages->engine;
    if (!stage->member)
        stage->member = member_create(stage->arena, making->membership.of, engine_selector(engine));
    stage->segment = &stage->member->segment;
    stage->plan = stage->member->plan;
    making->is_refused = !member_move(stage->member, &making->membership.point);
    if (making->is_refused)
        return KILN_OK;
    TRY(engine_check_workspace(engine, stage->plan, err));
    if (!stage->executable) {
        member_choose_tactics(stage->member);
        return prepare(engine, stage, err);
    }
    note_output_bytes(stage);
    const Changes changes = member_changes(stage->member);
    return engine->options.backend->reshape(making->stages->queue, stage->executable, &changes, err);
}

static Status destroy(void *arena, Error *err)
{
    (void)err;
    arena_destroy(arena);
    return KILN_OK;
}

static void discard(Stages *stages, Arena *arena)
{
    Error unused;
    stages->engine->options.backend->finish(stages->queue, &unused);
    engine_while_planning(stages->engine, destroy, arena, &unused);
}

/* ---- The stages that are kept ---- */

static Stage *take_stage(Stages *stages, int index)
{
    Stage *stage = stages->kept.items[index];
    memmove(&stages->kept.items[index], &stages->kept.items[index + 1],
            (--stages->kept.count - index) * sizeof(Stage *));
    return stage;
}

static void keep_stage(Stages *stages, Stage *stage)
{
    if (stages->kept.count == MOST_KEPT_STAGES)
        discard(stages, take_stage(stages, 0)->arena);
    PUSH(stages->arena, stages->kept, stage);
}

static Stage *new_stage(Stages *stages, const Graph *graph)
{
    Arena *arena = arena_create(stages->arena);
    return arena_copy(arena, &(Stage){arena, graph}, sizeof(Stage));
}

/* Does the work on a stage that is not among those kept, and keeps it if it is then of any use. */
static Status work_on(Making *making, Status (*work)(void *state, Error *err), Error *err)
{
    Stages *stages = making->stages;
    const Status status = engine_while_planning(stages->engine, work, making, err);
    if (status != KILN_OK || (making->is_refused && !making->stage->executable))
        discard(stages, making->stage->arena);
    else
        keep_stage(stages, making->stage);
    return status;
}

static bool is_same_membership(const Membership *a, const Membership *b)
{
    return a->of == b->of && !memcmp(&a->point, &b->point, sizeof a->point);
}

static bool suits(const Stage *stage, const SegmentStart *start, const Membership *membership)
{
    const Member *member = stage->member;
    if (!member)
        return planned_segment_suits(stage->planned, start);
    return member->is_ready && is_same_membership(&(Membership){member->of, member->point}, membership);
}

/* ---- Shapes of a class ---- */

static Membership membership_of(Stages *stages, const SegmentStart *start)
{
    const Engine *engine = stages->engine;
    const Graph *graph = engine->model->graph;
    if (!engine->atlas || start->schedule != engine->schedule || start->graph != graph ||
        start->first != graph->first || start->answer_count)
        return (Membership){0};
    for (int i = 0; i < graph->inputs.count; i++)
        stages->input_shapes[i] = start->registers[graph->inputs.items[i]->id].shape;
    return atlas_find(engine->atlas, stages->input_shapes);
}

static void note_step(Stages *stages, const Membership *membership)
{
    Point step = {0};
    if (membership->of && membership->of == stages->last.of)
        for (int d = 0; d < MOST_DIRECTIONS; d++)
            step.at[d] = membership->point.at[d] - stages->last.point.at[d];
    stages->is_steady = memcmp(&step, &(Point){0}, sizeof step) != 0 && !memcmp(&step, &stages->step, sizeof step);
    stages->step = step;
    stages->last = *membership;
}

static bool has_passed(const Stages *stages, const Membership *membership)
{
    for (int i = 0; i < MOST_KEPT_STAGES; i++)
        if (is_same_membership(&stages->passed[i], membership))
            return true;
    return false;
}

static Stage *stage_to_move(Stages *stages, const Membership *membership)
{
    const Engine *engine = stages->engine;
    if (!engine->options.backend->reshape || has_passed(stages, membership))
        return new_stage(stages, engine->model->graph);
    stages->passed[stages->passed_count] = *membership;
    stages->passed_count = (stages->passed_count + 1) % MOST_KEPT_STAGES;
    for (int i = stages->kept.count - 1; i >= 0; i--)
        if (stages->kept.items[i]->roams && stages->kept.items[i]->member->of == membership->of)
            return take_stage(stages, i);
    Stage *stage = new_stage(stages, engine->model->graph);
    stage->roams = true;
    return stage;
}

Status stages_find(Stages *stages, const SegmentStart *start, Stage **found, Error *err)
{
    Making making = {stages, start, membership_of(stages, start)};
    note_step(stages, &making.membership);
    for (int i = stages->kept.count - 1; i >= 0; i--) {
        if (suits(stages->kept.items[i], start, &making.membership)) {
            keep_stage(stages, *found = take_stage(stages, i));
            return KILN_OK;
        }
    }
    if (making.membership.of) {
        *found = making.stage = stage_to_move(stages, &making.membership);
        TRY(work_on(&making, move_stage, err));
        if (!making.is_refused)
            return KILN_OK;
        report(&stages->engine->options.device.reporter, KILN_LOG_DEBUG,
               "these shapes do not fit the plan of their class, and get one of their own");
    }
    making = (Making){stages, start, .stage = *found = new_stage(stages, start->graph)};
    return work_on(&making, plan_stage, err);
}

static Status move_ahead(void *state, Error *err)
{
    const Making *making = state;
    TRY(move_stage(state, err));
    if (making->is_refused)
        return KILN_OK;
    return making->stages->engine->options.backend->anticipate(making->stages->queue, making->stage->executable, err);
}

void stages_anticipate(Stages *stages)
{
    if (!stages->is_steady || !stages->kept.items[stages->kept.count - 1]->roams)
        return;
    Making making = {stages, .membership = stages->last};
    for (int d = 0; d < MOST_DIRECTIONS; d++) {
        const int64_t next = making.membership.point.at[d] += stages->step.at[d];
        if (next < 0 || next >= stages->last.of->box.count[d])
            return;
    }
    making.stage = take_stage(stages, stages->kept.count - 1);
    (void)work_on(&making, move_ahead, &(Error){0}); /* if that shape comes, it will fail again */
}

static void close_stages(void *state)
{
    Stages *stages = state;
    discard(stages, stages->arena);
}

void stages_open(Arena *arena, Engine *engine, Queue *queue, Stages *stages)
{
    Shape *input_shapes = NEW_ARRAY(arena, Shape, engine->model->graph->inputs.count);
    *stages = (Stages){arena_create(NULL), engine, queue, .input_shapes = input_shapes};
    arena_own(arena, close_stages, stages);
}
