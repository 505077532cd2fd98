#include "engine/stages.h"

#include <string.h>

enum { MOST_KEPT_STAGES = 64 };

typedef struct Making {
    Stages *stages;
    const SegmentStart *start;
    Stage *stage;
} Making;

static Status find_or_plan(Engine *engine, const SegmentStart *start, Stage *stage, Error *err)
{
    stage->planned = plan_cache_find(stage->arena, &engine->plans, start);
    if (stage->planned)
        return KILN_OK;
    PlannedSegment *planned = planned_segment_create(stage->arena, start);
    TRY(engine_plan_segment(planned->arena, engine, start, &planned->segment, &planned->plan, err));
    plan_cache_add(&engine->plans, planned, start);
    stage->planned = planned;
    return KILN_OK;
}

static Status make_stage(void *state, Error *err)
{
    const Making *making = state;
    Stage *stage = making->stage;
    Engine *engine = making->stages->engine;
    TRY(find_or_plan(engine, making->start, stage, err));
    const Program *program = stage->planned->segment.program;
    const Plan *plan = stage->planned->plan;
    stage->inputs = NEW_ARRAY(stage->arena, void *, program->inputs.count);
    stage->outputs = NEW_ARRAY(stage->arena, void *, program->outputs.count);
    stage->allocations = NEW_ARRAY(stage->arena, Allocation *, program->outputs.count + program->inputs.count);
    if (!plan)
        return KILN_OK;
    stage->milliseconds = NEW_ARRAY(stage->arena, double, plan->kernels.count);
    return engine->options.backend->prepare(stage->arena, engine->device, plan, &stage->executable, err);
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

static Stage *take_stage(Stages *stages, int index)
{
    Stage *stage = stages->kept.items[index];
    memmove(&stages->kept.items[index], &stages->kept.items[index + 1],
            (--stages->kept.count - index) * sizeof(Stage *));
    return stage;
}

/* Null if none is kept for that start. */
static Stage *take_kept_stage(Stages *stages, const SegmentStart *start)
{
    for (int i = stages->kept.count - 1; i >= 0; i--)
        if (planned_segment_suits(stages->kept.items[i]->planned, start))
            return take_stage(stages, i);
    return NULL;
}

Status stages_find(Stages *stages, const SegmentStart *start, Stage **found, Error *err)
{
    Stage *stage = take_kept_stage(stages, start);
    if (!stage) {
        Arena *arena = arena_create(stages->arena);
        stage = arena_copy(arena, &(Stage){arena}, sizeof *stage);
        const Status status = engine_while_planning(stages->engine, make_stage, &(Making){stages, start, stage}, err);
        if (status != KILN_OK) {
            discard(stages, arena);
            return status;
        }
        if (stages->kept.count == MOST_KEPT_STAGES)
            discard(stages, take_stage(stages, 0)->arena);
    }
    PUSH(stages->arena, stages->kept, *found = stage);
    return KILN_OK;
}

static void close_stages(void *state)
{
    Stages *stages = state;
    discard(stages, stages->arena);
}

void stages_open(Arena *arena, Engine *engine, Queue *queue, Stages *stages)
{
    *stages = (Stages){arena_create(NULL), engine, queue};
    arena_own(arena, close_stages, stages);
}
