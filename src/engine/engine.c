#include <inttypes.h>

#include "base/resources.h"
#include "engine/in_place.h"
#include "engine/internal.h"
#include "onnx/onnx.h"
#include "ops/expand/expand.h"
#include "ops/ops.h"

/* ---- Creating ---- */

static Status add_taps(Model *model, const EngineOptions *options, Error *err)
{
    Arena *scratch = arena_create(model->arena);
    Table by_name = {0};
    Graph *graph = model->graph;
    const Values *const sources[] = {&graph->inputs, &graph->optional_inputs, &graph->initializers};
    for (int list = 0; list < COUNT_OF(sources); list++)
        for (int i = 0; i < sources[list]->count; i++)
            table_set_name(scratch, &by_name, sources[list]->items[i]->name, sources[list]->items[i]);
    for (const Node *node = graph->first; node; node = node->next)
        for (int i = 0; i < node->outputs.count; i++)
            if (node->outputs.items[i])
                table_set_name(scratch, &by_name, node->outputs.items[i]->name, node->outputs.items[i]);
    for (int i = 0; i < options->tap_count; i++) {
        Value *tap = table_get_name(&by_name, options->taps[i]);
        if (!tap)
            return fail(err, KILN_BAD_USAGE, "it has no tensor \"%s\"", options->taps[i]);
        PUSH(model->arena, graph->outputs, tap);
    }
    arena_destroy(scratch);
    return KILN_OK;
}

Status model_check(Model *model, Error *err)
{
    model_remove_dead(model);
    TRY(ops_expand(model, err));
    TRY(ops_check_supported(model, err));
    TRY(ops_infer_types(model, err));
    Arena *scratch = arena_create(model->arena);
    const Status status = model_prepare(model_clone(scratch, model), err);
    arena_destroy(scratch);
    return status;
}

Status model_prepare(Model *model, Error *err)
{
    model_remove_dead(model);
    TRY(ops_infer_types(model, err));
    TRY(onnx_upgrade(model, ONNX_NEWEST_OPSET, err));
    TRY(ops_check_counts(model, err));
    TRY(ops_prepare_control(model, err));
    ops_add_random_keys(model);
    return ops_infer_types(model, err);
}

static const Shape *copy_shapes(Arena *arena, const Shape *shapes, const Model *model)
{
    return shapes ? arena_copy(arena, shapes, model->graph->inputs.count * sizeof *shapes) : NULL;
}

Status engine_create(Arena *arena, const Model *model, const EngineOptions *options, Engine **created, Error *err)
{
    Engine *engine = *created = NEW(arena, Engine);
    *engine = (Engine){*options, model_clone(arena, model), .fork_depth = fork_depth()};
    plan_cache_open(arena, &engine->plans);
    const ShapeRange *range = &options->shapes;
    engine->options.shapes = (ShapeRange){copy_shapes(arena, range->min, model), copy_shapes(arena, range->opt, model),
                                          copy_shapes(arena, range->max, model)};
    TRY(add_context(err, add_taps(engine->model, options, err), "%s", model->path));
    TRY(add_context(err, model_prepare(engine->model, err), "%s", model->path));
    engine->states = state_layouts_create(arena, engine->model);
    engine->schedule = schedule_create(arena, engine->model, NULL);
    return options->backend->open(arena, &engine->options.device, &engine->device, err);
}

const Model *engine_model(const Engine *engine)
{
    return engine->model;
}

const EngineOptions *engine_options(const Engine *engine)
{
    return &engine->options;
}

Device *engine_device(const Engine *engine)
{
    return engine->device;
}

Selector *engine_selector(const Engine *engine)
{
    return engine->options.backend->selector(engine->device);
}

Status engine_check_process(const Engine *engine, Error *err)
{
    if (engine->options.backend->is_host || engine->fork_depth == fork_depth())
        return KILN_OK;
    return fail(
        err, KILN_DEVICE_FAILED,
        "the engine was loaded on the GPU before this process forked, and CUDA does not survive a fork; load it "
        "only in the workers, or start them with spawn");
}

Status engine_while_planning(Engine *engine, Status (*work)(void *state, Error *err), void *state, Error *err)
{
    if (engine->planners && engine->planning_at != fork_depth())
        return fail(err, KILN_BAD_USAGE,
                    "the process forked while another thread was planning for this engine; load it again");
    engine->planning_at = fork_depth();
    engine->planners++;
    const Status status = guarded(work, state, err);
    engine->planners--;
    return status;
}

Status engine_check_workspace(const Engine *engine, const Plan *plan, Error *err)
{
    const int64_t most = engine->options.device.most_workspace;
    if (!most || plan->workspace_bytes <= most)
        return KILN_OK;
    return fail(err, KILN_NO_MEMORY,
                "these shapes need %" PRId64 " bytes of workspace, and --max-workspace allows %" PRId64
                "; raise it, or use smaller shapes",
                plan->workspace_bytes, most);
}

/* The plan is null if there is nothing to compute. */
static Status plan_segment(Arena *arena, const Engine *engine, const SegmentStart *start, Segment *segment, Plan **plan,
                           Error *err)
{
    TRY(lower_segment(arena, start, segment, err));
    if (engine->states.count)
        update_state_in_place(arena, &engine->states, start, segment);
    const EngineOptions *options = &engine->options;
    *plan = NULL;
    if (!segment->program->outputs.count)
        return KILN_OK;
    TRY(plan_create(arena, segment->program,
                    &(PlanOptions){options->device.route, engine_selector(engine), options->device.debug_dir}, plan,
                    err));
    return engine_check_workspace(engine, *plan, err);
}

Status engine_find_or_plan(Arena *holder, Engine *engine, const SegmentStart *start, const PlannedSegment **found,
                           Error *err)
{
    *found = plan_cache_find(holder, &engine->plans, start);
    if (*found)
        return KILN_OK;
    PlannedSegment *planned = planned_segment_create(holder, start);
    TRY(plan_segment(planned->arena, engine, start, &planned->segment, &planned->plan, err));
    plan_cache_add(&engine->plans, planned, start);
    *found = planned;
    return KILN_OK;
}

/* ---- Outlines ---- */

typedef struct Sketch {
    ModelWalk walk;
    const Engine *engine;
    Outline *outline;
    int64_t guess;
    bool only_lowers;
} Sketch;

static Status sketch_segment(ModelWalk *walk, const SegmentStart *start, const Segment **sketched, Error *err)
{
    Sketch *sketch = (Sketch *)walk;
    SegmentStart noting = *start;
    noting.shapes = sketch->outline->depends_on_data ? NULL : sketch->outline->shapes;
    Segment *segment = NEW(walk->arena, Segment);
    Plan *plan = NULL;
    if (sketch->only_lowers)
        TRY(lower_segment(walk->arena, &noting, segment, err));
    else
        TRY(plan_segment(walk->arena, sketch->engine, &noting, segment, &plan, err));
    if (plan)
        PUSH(walk->arena, sketch->outline->plans, plan);
    sketch->outline->depends_on_data |= segment->ending != ENDS_GRAPH;
    *sketched = segment;
    return KILN_OK;
}

static Status guess_value(Arena *arena, ModelWalk *walk, int number, Tensor *value, Error *err)
{
    (void)err;
    *value = tensor_create(arena, walk->registers[number].type, &walk->registers[number].shape);
    for (int64_t i = 0; i < shape_count(&value->shape); i++)
        tensor_set(value, i, (double)((Sketch *)walk)->guess);
    return KILN_OK;
}

static Status forget_value(ModelWalk *walk, int number, const Tensor *value, Error *err)
{
    (void)walk, (void)number, (void)value, (void)err;
    return KILN_OK;
}

static void move_nothing(ModelWalk *walk, const int *to, const int *from, int count)
{
    (void)walk, (void)to, (void)from, (void)count;
}

static Status sketch_model(Arena *arena, Sketch sketch, const Shape *input_shapes, Error *err)
{
    static const Machine sketcher = {sketch_segment, guess_value, forget_value, move_nothing, .guesses = true};
    const Engine *engine = sketch.engine;
    *sketch.outline = (Outline){.shapes = NEW_ARRAY(arena, const Shape *, engine->model->value_count)};
    sketch.walk = walk_create(arena, &sketcher, engine->model, engine->schedule);
    const Values *inputs = &engine->model->graph->inputs;
    for (int i = 0; i < inputs->count; i++)
        TRY(walk_set_input(&sketch.walk, inputs->items[i], &input_shapes[i], err));
    const Status status = walk_model(&sketch.walk, err);
    return sketch.outline->depends_on_data && status != KILN_NO_MEMORY ? KILN_OK : status;
}

Status outline_with_guess(Arena *arena, const Engine *engine, const Shape *input_shapes, int64_t guess,
                          Outline *outline, Error *err)
{
    return sketch_model(arena, (Sketch){.engine = engine, .outline = outline, .guess = guess}, input_shapes, err);
}

bool engine_accepts(Arena *arena, Engine *engine, const Shape *input_shapes)
{
    Outline outline;
    const Sketch sketch = {.engine = engine, .outline = &outline, .guess = 1, .only_lowers = true};
    Error err;
    const Status status = sketch_model(arena, sketch, input_shapes, &err);
    if (status == KILN_NO_MEMORY)
        raise_error(status, "%s", err.message);
    return status == KILN_OK;
}

Status engine_outline(Arena *arena, Engine *engine, const Shape *input_shapes, Outline *outline, Error *err)
{
    return outline_with_guess(arena, engine, input_shapes, 1, outline, err);
}

Status engine_typical_outline(Arena *arena, Engine *engine, Outline *outline, Error *err)
{
    return outline_with_guess(arena, engine, engine->options.shapes.opt, TYPICAL_GUESS, outline, err);
}

Memory outline_memory(const Outline *outline)
{
    Memory memory = {0};
    for (const Plan **plan = outline->plans.items; plan < outline->plans.items + outline->plans.count; plan++) {
        int64_t ports = 0;
        for (const Buffer *buffer = (*plan)->buffers.items; buffer < (*plan)->buffers.items + (*plan)->buffers.count;
             buffer++)
            if (buffer->kind != BUFFER_WORKSPACE)
                *(buffer->kind == BUFFER_CONSTANT ? &memory.weights : &ports) +=
                    buffer->count * dtype_size(buffer->type);
        memory.ports = max_i64(memory.ports, ports);
        memory.workspace = max_i64(memory.workspace, (*plan)->workspace_bytes);
    }
    return memory;
}

uint64_t outline_id(Arena *arena, const Engine *engine, const Outline *outline)
{
    uint64_t id = 0;
    for (const Plan **plan = outline->plans.items; plan < outline->plans.items + outline->plans.count; plan++)
        id = hash_number(engine->options.backend->identify(arena, engine->device, *plan), plan_hash(*plan, id));
    return id;
}

/* ---- Compiled kernels ---- */

Bytes engine_export_cache(Arena *arena, Engine *engine)
{
    return engine->options.backend->export_cache ? engine->options.backend->export_cache(arena, engine->device)
                                                 : (Bytes){0};
}

void engine_import_cache(Engine *engine, Bytes cache)
{
    if (engine->options.backend->import_cache)
        engine->options.backend->import_cache(engine->device, cache);
}
