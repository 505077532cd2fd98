#include "engine/stages.h"

#include <string.h>

enum { MOST_KEPT_STAGES = 64 };

static uint64_t tensor_signature(const Tensor *tensor, uint64_t seed)
{
    seed = shape_hash(&tensor->shape, hash_number(tensor->type << 1 | !tensor->data, seed));
    return tensor->data ? hash_bytes(tensor->data, tensor_bytes(tensor), seed) : seed;
}

static uint64_t signature_of(const Segment *segment, const SegmentStart *start)
{
    uint64_t signature = start->carry_count;
    for (int i = 0; i < start->answer_count; i++)
        signature = tensor_signature(&start->answers[i], signature);
    for (int i = 0; i < segment->consulted.count; i++)
        signature = tensor_signature(&start->registers[segment->consulted.items[i]], signature);
    return signature;
}

typedef struct Making {
    Stages *stages;
    const SegmentStart *start;
    Stage *stage;
} Making;

static Status make_stage(void *state, Error *err)
{
    const Making *making = state;
    Stage *stage = making->stage;
    Engine *engine = making->stages->engine;
    TRY(engine_plan_segment(stage->arena, engine, making->start, &stage->segment, &stage->plan, err));
    stage->signature = signature_of(&stage->segment, making->start);
    const Program *program = stage->segment.program;
    stage->inputs = NEW_ARRAY(stage->arena, void *, program->inputs.count);
    stage->outputs = NEW_ARRAY(stage->arena, void *, program->outputs.count);
    stage->allocations = NEW_ARRAY(stage->arena, Allocation *, program->outputs.count + program->inputs.count);
    if (!stage->plan)
        return KILN_OK;
    stage->milliseconds = NEW_ARRAY(stage->arena, double, stage->plan->kernels.count);
    return engine->options.backend->prepare(stage->arena, engine->device, stage->plan, &stage->executable, err);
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
    engine_exclusively(stages->engine, destroy, arena, &unused);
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
    for (int i = stages->kept.count - 1; i >= 0; i--) {
        const Stage *kept = stages->kept.items[i];
        if (kept->schedule == start->schedule && kept->graph == start->graph && kept->first == start->first &&
            kept->signature == signature_of(&kept->segment, start))
            return take_stage(stages, i);
    }
    return NULL;
}

Status stages_find(Stages *stages, const SegmentStart *start, Stage **found, Error *err)
{
    Stage *stage = take_kept_stage(stages, start);
    if (!stage) {
        Arena *arena = arena_create(stages->arena);
        stage = arena_copy(arena, &(Stage){arena, start->schedule, start->graph, start->first}, sizeof *stage);
        const Status status = engine_exclusively(stages->engine, make_stage, &(Making){stages, start, stage}, err);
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
    *stages = (Stages){arena_create(arena), engine, queue};
    arena_own(arena, close_stages, stages);
}
