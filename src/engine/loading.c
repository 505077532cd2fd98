/* What an engine with a range does before its first run, so that no shape of the range is slow to come. */
#include <math.h>

#include "engine/classes/findings.h"
#include "engine/internal.h"

/* A state that grows passes through every length up to its capacity, whatever least one was declared. */
static const ShapeRange *reachable_range(Arena *arena, const Engine *engine)
{
    ShapeRange range = engine->options.shapes;
    Shape *min = arena_copy(arena, range.min, engine->model->graph->inputs.count * sizeof *min);
    for (const StateLayout *state = engine->states.items; state < engine->states.items + engine->states.count; state++)
        if (state->pair->capacity)
            min[state->input_index].dims[state->pair->axis] = 0;
    range.min = min;
    return arena_copy(arena, &range, sizeof range);
}

static Status learn_range(void *state, Error *err)
{
    (void)err;
    Engine *engine = state;
    Arena *arena = arena_create(engine->model->arena);
    const ShapeRange *range = reachable_range(arena, engine);
    if (!range_varies(range, engine->model->graph->inputs.count))
        return KILN_OK;
    const Subject subject = {engine->model, engine->schedule, &engine->states,
                             range_space(arena, engine, range, WITHOUT_SLACK)};
    engine->atlas = atlas_create(arena, &subject, engine_selector(engine), &engine->options.device);
    return KILN_OK;
}

Status engine_learn_range(Engine *engine, Error *err)
{
    if (engine->atlas || !engine->options.shapes.opt)
        return KILN_OK;
    return engine_while_planning(engine, learn_range, engine, err);
}

/* ---- Weights and code. An executable that is never run holds them for the engine. ---- */

typedef struct Preloading {
    Arena *arena;
    Engine *engine;
    ShapeClass *of;
    double *spare_work; /* for running guards ahead, in primitives lowered */
} Preloading;

static bool has_kept_code(Arena *arena, const Engine *engine, const Plan *plan)
{
    Arena *scratch = arena_create(arena);
    const bool has_all = engine->options.backend->has_kept_code(scratch, engine->device, plan);
    arena_destroy(scratch);
    return has_all;
}

static Status preload_optimal(void *state, Error *err)
{
    const Preloading *job = state;
    Engine *engine = job->engine;
    const Graph *graph = engine->model->graph;
    Arena *scratch = arena_create(job->arena);
    Tensor *registers = registers_create(scratch, &engine->atlas->subject);
    for (int i = 0; i < graph->inputs.count; i++)
        registers[graph->inputs.items[i]->id] = (Tensor){graph->inputs.items[i]->type, engine->options.shapes.opt[i]};
    const SegmentStart start = {engine->schedule, graph, graph->first, registers};
    const PlannedSegment *planned;
    TRY(engine_find_or_plan(job->arena, engine, &start, &planned, err));
    arena_destroy(scratch);
    if (!planned->plan || !has_kept_code(job->arena, engine, planned->plan))
        return KILN_OK;
    return engine->options.backend->prepare(job->arena, engine->device, planned->plan, &(Executable *){0}, err);
}

/* Both ends, and then seeded points, every second of which favours short extents. A small box has each of its own. */
static Point point_to_try(const Box *box, int number, int count)
{
    if (box_size(box) <= count)
        return box_point(box, number);
    Point point;
    for (int d = 0; d < MOST_DIRECTIONS; d++) {
        const double fraction = number < 2 ? number : (double)(hash_number(number, d) >> 32) / 0x1p32;
        const double last = (double)box->count[d] - 1;
        point.at[d] = llround(number % 2 ? fraction * last : pow(last + 1, fraction) - 1);
    }
    return point;
}

/* Says whether any was not seen before. */
static bool note_tactics(Arena *arena, const Plan *plan, Tactics *seen)
{
    bool has_news = false;
    for (int i = 0; i < plan->kernels.count; i++) {
        const Kernel *kernel = &plan->kernels.items[i];
        if (kernel->twin_distance || find_tactic(&seen[i], kernel->tactic))
            continue;
        PUSH(arena, seen[i], *kernel->tactic);
        has_news = true;
    }
    return has_news;
}

/* Other sizes have other tactics, which may pack the same weights another way. */
static Status preload_class(void *state, Error *err)
{
    enum { MOST_TRIED = 256, MOST_IN_VAIN = 4, MOST_GUARDED = 10000 };
    const Preloading *job = state;
    const Engine *engine = job->engine;
    const Backend *backend = engine->options.backend;
    const double size = box_size(&job->of->box);
    Member *member = member_create(job->arena, job->of, engine_selector(engine));
    Tactics *seen = NEW_ARRAY(job->arena, Tactics, member->plan->kernels.count);
    Executable *executable = NULL;
    for (int number = 0; number < (int)fmin(size, MOST_TRIED); number++) {
        if (number == MOST_IN_VAIN && !executable)
            break;
        const Point point = point_to_try(&job->of->box, number, MOST_TRIED);
        if (!member_move(member, &point))
            continue;
        member_choose_tactics(member);
        if (!has_kept_code(job->arena, engine, member->plan))
            continue;
        const bool has_news = note_tactics(job->arena, member->plan, seen);
        if (!executable) {
            TRY(backend->prepare(job->arena, engine->device, member->plan, &executable, err));
        } else if (has_news) {
            const Changes changes = member_changes(member);
            TRY(backend->reshape(NULL, executable, &changes, err));
            TRY(backend->anticipate(NULL, executable, err));
        }
    }
    if (!executable) /* it has no kernels, and so far more to wait for at a new shape */
        return KILN_OK;
    const double work = size * job->of->guard.pattern.program->prims.count;
    if (size <= MOST_GUARDED && work <= *job->spare_work && find_out_ahead(job->arena, job->of))
        *job->spare_work -= work;
    job->of->likely = seen;
    if (job->of->is_placed)
        job->engine->ready_workspace = max_i64(engine->ready_workspace, job->of->plan->workspace_bytes);
    return KILN_OK;
}

static Status destroy(void *arena, Error *err)
{
    (void)err;
    arena_destroy(arena);
    return KILN_OK;
}

static void try_to(Status (*work)(void *state, Error *err), Preloading job)
{
    Engine *engine = job.engine;
    job.arena = arena_create(job.arena);
    Error unused;
    if (engine_while_planning(engine, work, &job, &unused) != KILN_OK)
        engine_while_planning(engine, destroy, job.arena, &unused);
}

void engine_preload(Arena *arena, Engine *engine)
{
    if (!engine->atlas || !engine->options.backend->has_kept_code)
        return;
    double spare_work = 4e6; /* a second or two */
    try_to(preload_optimal, (Preloading){arena, engine});
    for (int i = 0; i < engine->atlas->classes.count; i++)
        try_to(preload_class, (Preloading){arena, engine, engine->atlas->classes.items[i], &spare_work});
}
