/* Running: the segments that have been planned, and the device memory behind the registers. */
#include <string.h>

#include "engine/internal.h"

enum { MOST_KEPT_STAGES = 64 };

typedef struct Block {
    Arena *arena; /* null once it has been given back */
    void *address;
    size_t bytes;
    int users;
} Block;

/* A segment, ready to run. */
typedef struct Stage {
    Arena *arena;
    const Graph *graph;
    const Node *first;
    uint64_t signature;
    Segment segment;
    Plan *plan;
    Executable *executable;
    void **inputs, **outputs;
    Block **blocks; /* for the outputs, and then the inputs */
    double *milliseconds;
} Stage;

struct Context {
    Walk walk;
    Engine *engine;
    const Backend *backend;
    Queue *queue;
    Arena *own;          /* the stages, which must go with the engine locked */
    VEC(Stage *) stages; /* the last used comes last */
    VEC(Block *) blocks;
    Block **held; /* by register */
    Block workspace;
    int64_t plans_made;
    bool has_inputs, has_warned;

    Launch launch;
    ProfileVisitor *visit;
    void *visitor_state;
};

/* ---- Memory. The queue is in order, so a block may be handed out again while earlier work still uses it. ---- */

static Status resize(Context *context, Block *block, size_t bytes, Error *err)
{
    TRY(context->backend->finish(context->queue, err));
    arena_destroy(block->arena);
    *block = (Block){arena_create(context->walk.arena)};
    TRY(context->backend->allocate(block->arena, context->engine->device, bytes, &block->address, err));
    block->bytes = bytes;
    return KILN_OK;
}

/* The smallest free block that is large enough, or else the largest, enlarged. The caller is its one user. */
static Status take_block(Context *context, size_t bytes, Block **taken, Error *err)
{
    Block *best = NULL;
    bytes = round_up((int64_t)bytes + !bytes, BUFFER_ALIGNMENT);
    for (int i = 0; i < context->blocks.count; i++) {
        Block *block = context->blocks.items[i];
        if (!block->users && (!best || (best->bytes < bytes ? block->bytes > best->bytes
                                                            : block->bytes >= bytes && block->bytes < best->bytes)))
            best = block;
    }
    if (!best)
        PUSH(context->walk.arena, context->blocks, best = NEW(context->walk.arena, Block));
    if (best->bytes < bytes)
        TRY(resize(context, best, bytes, err));
    best->users = 1;
    *taken = best;
    return KILN_OK;
}

static void hold(Context *context, int number, Block *block)
{
    if (block)
        block->users++;
    if (context->held[number])
        context->held[number]->users--;
    context->held[number] = block;
}

static Status upload(Context *context, int number, const Tensor *value, Error *err)
{
    Block *block;
    hold(context, number, NULL);
    TRY(take_block(context, tensor_bytes(value), &block, err));
    context->held[number] = block;
    return tensor_bytes(value)
               ? context->backend->upload(context->queue, block->address, value->data, tensor_bytes(value), err)
               : KILN_OK;
}

static Status write_value(Walk *walk, int number, const Tensor *value, Error *err)
{
    Context *context = (Context *)walk;
    TRY(upload(context, number, value, err));
    return context->backend->finish(context->queue, err);
}

static Status read_value(Arena *arena, Walk *walk, int number, Tensor *value, Error *err)
{
    Context *context = (Context *)walk;
    *value = tensor_create(arena, walk->registers[number].type, &walk->registers[number].shape);
    if (tensor_bytes(value))
        TRY(context->backend->download(context->queue, value->data, context->held[number]->address, tensor_bytes(value),
                                       err));
    return context->backend->finish(context->queue, err);
}

static void move_values(Walk *walk, const int *to, const int *from, int count)
{
    Context *context = (Context *)walk;
    Arena *scratch = arena_create(walk->arena);
    Block **blocks = NEW_ARRAY(scratch, Block *, count);
    for (int i = 0; i < count; i++)
        blocks[i] = context->held[from[i]];
    for (int i = 0; i < count; i++)
        hold(context, to[i], blocks[i]);
    arena_destroy(scratch);
}

/* ---- Stages ---- */

static uint64_t tensor_signature(const Tensor *tensor, uint64_t seed)
{
    seed = hash_bytes(&tensor->shape, sizeof tensor->shape, hash_number(tensor->type << 1 | !tensor->data, seed));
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
    Context *context;
    const SegmentStart *start;
    Stage *stage;
} Making;

static Status make_stage(void *state, Error *err)
{
    const Making *making = state;
    Stage *stage = making->stage;
    Engine *engine = making->context->engine;
    TRY(engine_plan_segment(stage->arena, engine, making->start, &stage->segment, &stage->plan, err));
    stage->signature = signature_of(&stage->segment, making->start);
    const Program *program = stage->segment.program;
    stage->inputs = NEW_ARRAY(stage->arena, void *, program->inputs.count);
    stage->outputs = NEW_ARRAY(stage->arena, void *, program->outputs.count);
    stage->blocks = NEW_ARRAY(stage->arena, Block *, program->outputs.count + program->inputs.count);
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

static void discard(Context *context, Arena *arena)
{
    Error unused;
    context->backend->finish(context->queue, &unused);
    engine_exclusively(context->engine, destroy, arena, &unused);
}

static Stage *take_stage(Context *context, int index)
{
    Stage *stage = context->stages.items[index];
    memmove(&context->stages.items[index], &context->stages.items[index + 1],
            (--context->stages.count - index) * sizeof(Stage *));
    return stage;
}

static Status find_stage(Context *context, const SegmentStart *start, Stage **found, Error *err)
{
    Stage *stage = NULL;
    for (int i = context->stages.count - 1; !stage && i >= 0; i--) {
        const Stage *kept = context->stages.items[i];
        if (kept->graph == start->graph && kept->first == start->first &&
            kept->signature == signature_of(&kept->segment, start))
            stage = take_stage(context, i);
    }
    if (!stage) {
        Arena *arena = arena_create(context->own);
        stage = arena_copy(arena, &(Stage){arena, start->graph, start->first}, sizeof *stage);
        const Status status = engine_exclusively(context->engine, make_stage, &(Making){context, start, stage}, err);
        if (status != KILN_OK) {
            discard(context, arena);
            return status;
        }
        context->plans_made++;
        if (context->stages.count == MOST_KEPT_STAGES)
            discard(context, take_stage(context, 0)->arena);
    }
    PUSH(context->walk.arena, context->stages, *found = stage);
    return KILN_OK;
}

static Status run_plan(Context *context, Stage *stage, Error *err)
{
    const Program *program = stage->segment.program;
    for (int i = 0; i < program->outputs.count; i++) {
        const Prim *output = program->outputs.items[i];
        TRY(take_block(context, tensor_bytes(&(Tensor){output->type, output->shape}), &stage->blocks[i], err));
        stage->outputs[i] = stage->blocks[i]->address;
    }
    if (context->workspace.bytes < (size_t)stage->plan->workspace_bytes)
        TRY(resize(context, &context->workspace, stage->plan->workspace_bytes, err));
    const Bindings bindings = {stage->inputs, stage->outputs, context->workspace.address};
    if (!context->visit)
        return context->backend->run(context->queue, stage->executable, &bindings, context->launch, err);
    TRY(context->backend->profile(context->queue, stage->executable, &bindings, stage->milliseconds, err));
    context->visit(context->visitor_state, stage->plan, stage->milliseconds);
    return KILN_OK;
}

static Status run_segment(Walk *walk, const SegmentStart *start, const Segment **ran, Error *err)
{
    Context *context = (Context *)walk;
    Stage *stage;
    TRY(find_stage(context, start, &stage, err));
    const Segment *segment = *ran = &stage->segment;
    const int outputs = segment->program->outputs.count;
    for (int i = 0; i < segment->inputs.count; i++) {
        stage->blocks[outputs + i] = context->held[segment->inputs.items[i]];
        stage->inputs[i] = stage->blocks[outputs + i]->address;
    }
    if (stage->plan)
        TRY(run_plan(context, stage, err));
    for (const SegmentResult *result = segment->results.items; result < segment->results.items + segment->results.count;
         result++)
        hold(context, result->target,
             result->kind == RESULT_FIXED
                 ? NULL
                 : stage->blocks[result->port + (result->kind == RESULT_PASSED ? outputs : 0)]);
    for (int i = 0; i < outputs; i++)
        stage->blocks[i]->users--;
    return KILN_OK;
}

/* ---- Contexts ---- */

static void close_context(void *state)
{
    Context *context = state;
    discard(context, context->own);
}

Status context_create(Arena *arena, Engine *engine, Context **created, Error *err)
{
    static const Machine runner = {run_segment, read_value, write_value, move_values};
    Context *context = *created = NEW(arena, Context);
    *context = (Context){.engine = engine, .backend = engine->options.backend};
    TRY(context->backend->create_queue(arena, engine->device, &context->queue, err));
    context->walk = walk_create(arena_create(arena), &runner, engine);
    context->held = NEW_ARRAY(arena, Block *, walk_register_count(&context->walk));
    context->own = arena_create(arena);
    arena_own(arena, close_context, context);
    return KILN_OK;
}

/* Starting each launch from the same state gives the same addresses, which a CUDA graph depends on. */
static void release_registers(Context *context, bool keeps_inputs)
{
    const Values *inputs = &context->walk.model->graph->inputs;
    for (int i = 0; i < context->blocks.count; i++)
        context->blocks.items[i]->users = 0;
    for (int i = 0; keeps_inputs && i < inputs->count; i++)
        context->held[inputs->items[i]->id]->users = 1;
    for (int number = 0; number < walk_register_count(&context->walk); number++) {
        bool is_input = false;
        for (int i = 0; context->held[number] && i < inputs->count; i++)
            is_input |= inputs->items[i]->id == number;
        if (!keeps_inputs || !is_input)
            context->held[number] = NULL;
    }
}

static void warn_if_outside_range(Context *context, const Shape *shapes)
{
    const EngineOptions *options = &context->engine->options;
    const Values *inputs = &context->walk.model->graph->inputs;
    for (int i = 0; options->warns_outside_range && options->shapes.opt && !context->has_warned && i < inputs->count;
         i++) {
        const Shape *min = &options->shapes.min[i], *max = &options->shapes.max[i];
        for (int axis = 0; axis < shapes[i].rank; axis++)
            context->has_warned |= shapes[i].dims[axis] < min->dims[axis] || shapes[i].dims[axis] > max->dims[axis];
        if (context->has_warned)
            report(&options->device.reporter, KILN_LOG_WARNING,
                   "input \"%s\" has the shape %s, outside the range from %s to %s; planning afresh",
                   inputs->items[i]->name, shape_text(&shapes[i]).chars, shape_text(min).chars, shape_text(max).chars);
    }
}

static Status check_inputs(Arena *scratch, Context *context, const Tensor *inputs, Error *err)
{
    const Values *ports = &context->walk.model->graph->inputs;
    Shape *shapes = NEW_ARRAY(scratch, Shape, ports->count);
    for (int i = 0; i < ports->count; i++) {
        shapes[i] = inputs[i].shape;
        if (inputs[i].type != ports->items[i]->type)
            return fail(err, KILN_BAD_DATA, "input \"%s\" is %s, but the model takes %s", ports->items[i]->name,
                        dtype_name(inputs[i].type), dtype_name(ports->items[i]->type));
    }
    TRY(walk_set_inputs(&context->walk, shapes, err));
    warn_if_outside_range(context, shapes);
    return KILN_OK;
}

Status context_set_inputs(Context *context, const Tensor *inputs, Error *err)
{
    context->has_inputs = false;
    Arena *scratch = arena_create(context->walk.arena);
    const Status status = check_inputs(scratch, context, inputs, err);
    arena_destroy(scratch);
    TRY(status);
    release_registers(context, false);
    const Values *ports = &context->walk.model->graph->inputs;
    for (int i = 0; i < ports->count; i++)
        TRY(upload(context, ports->items[i]->id, &inputs[i], err));
    context->has_inputs = true;
    return KILN_OK;
}

Status context_launch(Context *context, Launch launch, Error *err)
{
    if (!context->has_inputs)
        return fail(err, KILN_BAD_USAGE, "the context has no inputs");
    context->launch = launch;
    release_registers(context, true);
    TRY(walk_model(&context->walk, err));
    const Values *outputs = &context->walk.model->graph->outputs;
    for (int i = 0; i < outputs->count; i++)
        TRY(walk_unfix(&context->walk, outputs->items[i]->id, err));
    return KILN_OK;
}

Tensor context_output(const Context *context, int index)
{
    const int number = context->walk.model->graph->outputs.items[index]->id;
    return (Tensor){context->walk.registers[number].type, context->walk.registers[number].shape,
                    context->held[number]->address};
}

Status context_run(Arena *arena, Context *context, const Tensor *inputs, Tensor *outputs, Error *err)
{
    TRY(context_set_inputs(context, inputs, err));
    TRY(context_launch(context, LAUNCH_GRAPH, err));
    const Values *ports = &context->walk.model->graph->outputs;
    for (int i = 0; i < ports->count; i++)
        TRY(read_value(arena, &context->walk, ports->items[i]->id, &outputs[i], err));
    return KILN_OK;
}

Status context_profile(Context *context, ProfileVisitor *visit, void *state, Error *err)
{
    context->visit = visit;
    context->visitor_state = state;
    const Status status = context_launch(context, LAUNCH_EACH_KERNEL, err);
    context->visit = NULL;
    return status;
}

Queue *context_queue(const Context *context)
{
    return context->queue;
}

int64_t context_plans_made(const Context *context)
{
    return context->plans_made;
}
