/* Running: the machine that a context walks its model with, and the device memory behind the registers. */
#include "engine/context_state.h"
#include "engine/faults.h"
#include "engine/lending.h"

/* ---- Waiting ---- */

/* Reports, once, a fault of any work that has run so far. */
static Status check_fault(Context *context, Error *err)
{
    if (!((volatile IndexFault *)context->fault)->site)
        return KILN_OK;
    TRY(context->backend->finish(context->queue, err)); /* so that no kernel writes it again */
    const IndexFault fault = *context->fault;
    *context->fault = (IndexFault){0};
    if (context->ignores_bad_indices)
        return KILN_OK;
    state_undo(context);
    return fail_for_index(context->walk.model, &fault, err);
}

Status context_wait(Context *context, Error *err)
{
    TRY(engine_check_process(context->engine, err));
    TRY(context->backend->finish(context->queue, err));
    return check_fault(context, err);
}

void context_ignore_bad_indices(Context *context, bool ignores)
{
    context->ignores_bad_indices = ignores;
}

/* ---- Registers ---- */

static void hold(Context *context, int number, Allocation *allocation)
{
    if (allocation)
        allocation->users++;
    if (context->held[number])
        pool_release(&context->pool, context->held[number]);
    context->held[number] = allocation;
}

static Status fill_register(Context *context, int number, const Tensor *value, Transfer *transfer, Error *err)
{
    Allocation *allocation;
    hold(context, number, NULL);
    TRY(pool_take(&context->pool, tensor_bytes(value), &allocation, err));
    context->held[number] = allocation;
    return tensor_bytes(value) ? transfer(context->queue, allocation->address, value->data, tensor_bytes(value), err)
                               : KILN_OK;
}

static Status write_value(ModelWalk *walk, int number, const Tensor *value, Error *err)
{
    Context *context = (Context *)walk;
    TRY(fill_register(context, number, value, context->backend->upload, err));
    return context->backend->finish(context->queue, err);
}

static Status read_value(Arena *arena, ModelWalk *walk, int number, Tensor *value, Error *err)
{
    Context *context = (Context *)walk;
    *value = tensor_create(arena, walk->registers[number].type, &walk->registers[number].shape);
    if (tensor_bytes(value))
        TRY(context->backend->download(context->queue, value->data, context->held[number]->address, tensor_bytes(value),
                                       err));
    return context_wait(context, err);
}

static void move_values(ModelWalk *walk, const int *to, const int *from, int count)
{
    Context *context = (Context *)walk;
    Arena *scratch = arena_create(walk->arena);
    Allocation **allocations = NEW_ARRAY(scratch, Allocation *, count);
    for (int i = 0; i < count; i++)
        allocations[i] = context->held[from[i]];
    for (int i = 0; i < count; i++)
        hold(context, to[i], allocations[i]);
    arena_destroy(scratch);
}

/* ---- Segments ---- */

static Status run_plan(Context *context, Stage *stage, Error *err)
{
    const Call *call = &context->call;
    for (int i = 0; i < stage->segment->program->outputs.count; i++) {
        TRY(place_plan_output(context, stage, i, &stage->allocations[i], err));
        stage->outputs[i] = stage->allocations[i]->address;
    }
    if (context->workspace.bytes < (size_t)stage->plan->workspace_bytes)
        TRY(pool_grow(&context->pool, &context->workspace, stage->plan->workspace_bytes, err));
    const bool are_ports_lent = call->place_output && !call->is_in_host_memory;
    const Bindings bindings = {stage->inputs, stage->outputs, context->workspace.address,
                               .have_moving_ports = are_ports_lent || context->engine->states.count,
                               .fault = context->fault};
    if (!call->profile)
        return context->backend->run(context->queue, stage->executable, &bindings, call->launch, err);
    TRY(context->backend->profile(context->queue, stage->executable, &bindings, stage->milliseconds, err));
    call->profile(call->state, stage->plan, stage->milliseconds);
    return KILN_OK;
}

static Status run_segment(ModelWalk *walk, const SegmentStart *start, const Segment **ran, Error *err)
{
    Context *context = (Context *)walk;
    Stage *stage;
    TRY(stages_find(&context->stages, start, &stage, err));
    const Segment *segment = *ran = stage->segment;
    TRY(state_check_results(context, segment, err));
    const int outputs = segment->program->outputs.count;
    for (int i = 0; i < segment->inputs.count; i++) {
        stage->allocations[outputs + i] = context->held[segment->inputs.items[i]];
        stage->inputs[i] = stage->allocations[outputs + i]->address;
    }
    if (stage->plan)
        TRY(run_plan(context, stage, err));
    for (const SegmentResult *result = segment->results.items; result < segment->results.items + segment->results.count;
         result++)
        hold(context, result->target,
             result->kind == RESULT_FIXED
                 ? NULL
                 : stage->allocations[result->port + (result->kind == RESULT_PASSED ? outputs : 0)]);
    for (int i = 0; i < outputs; i++)
        pool_release(&context->pool, stage->allocations[i]);
    return KILN_OK;
}

/* ---- Contexts ---- */

Status context_create(Arena *arena, Engine *engine, Context **created, Error *err)
{
    static const Machine runner = {run_segment, read_value, write_value, move_values};
    Context *context = *created = NEW(arena, Context);
    *context = (Context){.engine = engine, .backend = engine->options.backend, .replayed_run = -1};
    TRY(engine_check_process(engine, err));
    TRY(context->backend->create_queue(arena, engine->device, &context->queue, err));
    void *fault;
    TRY(context->backend->allocate_staging(arena, engine->device, sizeof(IndexFault), &fault, err));
    context->fault = fault;
    *context->fault = (IndexFault){0};
    context->walk = walk_create(arena_create(arena), &runner, engine->model, engine->schedule);
    context->held = NEW_ARRAY(arena, Allocation *, walk_register_count(&context->walk));
    const Graph *graph = engine->model->graph;
    context->lent_inputs = NEW_ARRAY(arena, Allocation, graph->inputs.count + graph->optional_inputs.count);
    context->lent_outputs = NEW_ARRAY(arena, Allocation, graph->outputs.count);
    context->is_placed = NEW_ARRAY(arena, bool, graph->outputs.count);
    context->pool = (MemoryPool){arena_create(arena), context->backend, engine->device, context->queue};
    if (engine->ready_workspace) /* if there is no room, smaller shapes may still run */
        (void)pool_resize(&context->pool, &context->workspace, engine->ready_workspace, &(Error){0});
    state_open(arena, context);
    stages_open(arena, engine, context->queue, &context->stages);
    return KILN_OK;
}

/* ---- Inputs ---- */

/* Starting each launch from the same state gives the same addresses, which a CUDA graph depends on. */
static void release_registers(Context *context, const Values *kept)
{
    pool_free_all(&context->pool);
    for (int number = 0; number < walk_register_count(&context->walk); number++) {
        if (!context->held[number])
            continue;
        bool is_kept = false;
        for (int i = 0; i < kept->count; i++)
            is_kept |= kept->items[i]->id == number;
        if (is_kept)
            context->held[number]->users = 1;
        else
            context->held[number] = NULL;
    }
}

static void warn_if_outside_range(Context *context, int index, const Shape *shape)
{
    const EngineOptions *options = &context->engine->options;
    if (!options->warns_outside_range || !options->shapes.opt || context->has_warned)
        return;
    const Shape *min = &options->shapes.min[index], *max = &options->shapes.max[index];
    for (int axis = 0; axis < shape->rank; axis++)
        context->has_warned |= shape->dims[axis] < min->dims[axis] || shape->dims[axis] > max->dims[axis];
    if (context->has_warned)
        report(&options->device.reporter, KILN_LOG_WARNING,
               "input \"%s\" has the shape %s, outside the range from %s to %s; planning afresh",
               context->inputs.items[index]->name, shape_text(shape).chars, shape_text(min).chars,
               shape_text(max).chars);
}

static Status take_input(Context *context, Value *port, const Tensor *input, Error *err)
{
    const Call *call = &context->call;
    if (is_state(context, port->id)) {
        PUSH(context->walk.arena, context->inputs, port);
        return KILN_OK;
    }
    if (input->type != port->type)
        return fail(err, KILN_BAD_DATA, "input \"%s\" is %s, but the model takes %s", port->name,
                    dtype_name(input->type), dtype_name(port->type));
    TRY(walk_set_input(&context->walk, port, &input->shape, err));
    Allocation *lent = &context->lent_inputs[context->inputs.count];
    *lent = (Allocation){NULL, input->data, tensor_bytes(input)};
    PUSH(context->walk.arena, context->inputs, port);
    if (!call->place_output || !is_usable_in_place(context, lent->address))
        return fill_register(context, port->id, input,
                             call->is_in_host_memory ? context->backend->upload : context->backend->copy, err);
    context->held[port->id] = lent;
    return KILN_OK;
}

static Values optional_inputs_given(const Context *context)
{
    const int required = context->walk.model->graph->inputs.count;
    return (Values){context->inputs.items + required, context->inputs.count - required};
}

static Status fetch_schedule(void *state, Error *err)
{
    Context *context = state;
    const Values given = optional_inputs_given(context);
    TRY(plan_cache_schedule(&context->engine->plans, context->walk.model, &given, &context->walk.schedule, err));
    table_set(context->walk.arena, &context->schedules, given.items, given.count * sizeof(Value *),
              (void *)context->walk.schedule);
    return KILN_OK;
}

/* What depends on a default is computed ahead of time unless that input is given, so each choice has its own plans. */
static Status choose_schedule(Context *context, Error *err)
{
    context->walk.schedule = context->engine->schedule;
    if (context->inputs.count == context->walk.model->graph->inputs.count)
        return KILN_OK;
    const Values given = optional_inputs_given(context);
    const Schedule *known = table_get(&context->schedules, given.items, given.count * sizeof(Value *));
    if (!known)
        return engine_while_planning(context->engine, fetch_schedule, context, err);
    context->walk.schedule = known;
    return KILN_OK;
}

void context_give_optional_inputs(Context *context, const Tensor *inputs)
{
    context->optional_inputs = inputs;
}

static Status take_inputs(Context *context, Error *err)
{
    const Graph *graph = context->walk.model->graph;
    const Tensor *required = context->call.inputs, *optional = context->optional_inputs;
    const int optional_count = optional ? graph->optional_inputs.count : 0;
    context->optional_inputs = NULL;
    context->has_inputs = false;
    context->inputs.count = 0;
    release_registers(context, &context->inputs);
    for (int i = 0; i < graph->inputs.count; i++) {
        TRY(take_input(context, graph->inputs.items[i], &required[i], err));
        if (!is_state(context, graph->inputs.items[i]->id))
            warn_if_outside_range(context, i, &required[i].shape);
    }
    TRY(state_take(context, required, err));
    for (int i = 0; i < optional_count; i++)
        if (optional[i].type)
            TRY(take_input(context, graph->optional_inputs.items[i], &optional[i], err));
    return choose_schedule(context, err);
}

/* ---- Runs ---- */

void context_replay(Context *context, int run)
{
    context->replayed_run = run;
}

/* The state is in ordinary memory, which an upload has finished reading when it returns. */
static Status renew_random_state(Context *context, Error *err)
{
    Engine *engine = context->engine;
    const int64_t run = context->replayed_run >= 0 ? context->replayed_run : engine->runs++;
    context->replayed_run = -1;
    context->random_state = hash_number(run, engine->options.seed);
    return fill_register(context, engine->model->value_count + RANDOM_REGISTER,
                         &(Tensor){KILN_U64, .data = &context->random_state}, context->backend->upload, err);
}

static Status walk_from_inputs(Context *context, Error *err)
{
    release_registers(context, &context->inputs);
    if (context->engine->schedule->draws_random_numbers)
        TRY(renew_random_state(context, err));
    const Status status = walk_model(&context->walk, err);
    if (status != KILN_OK) {
        TRY(context_wait(context, err)); /* a bad index is the likelier cause, and must not be left for the next run */
        return status;
    }
    const Values *outputs = &context->walk.model->graph->outputs;
    for (int i = 0; i < outputs->count; i++)
        TRY(walk_unfix(&context->walk, outputs->items[i]->id, err));
    if (!context->call.profile)
        stages_anticipate(&context->stages);
    return KILN_OK;
}

Status context_set_inputs(Context *context, const Tensor *inputs, Error *err)
{
    TRY(engine_check_process(context->engine, err));
    context->call = (Call){inputs, .is_in_host_memory = true};
    TRY(take_inputs(context, err));
    context->has_inputs = true;
    return KILN_OK;
}

static Status launch_again(Context *context, Call call, Error *err)
{
    context->call = call;
    return context->has_inputs ? walk_from_inputs(context, err)
                               : fail(err, KILN_BAD_USAGE, "the context has no inputs");
}

Status context_launch(Context *context, Launch launch, Error *err)
{
    return launch_again(context, (Call){.launch = launch}, err);
}

static Status serve_call(void *state, Error *err)
{
    Context *context = state;
    for (int i = 0; i < context->walk.model->graph->outputs.count; i++) {
        context->lent_outputs[i] = (Allocation){0};
        context->is_placed[i] = false;
    }
    TRY(add_context(err, check_fault(context, err), "in an earlier call"));
    TRY(take_inputs(context, err));
    TRY(walk_from_inputs(context, err));
    TRY(deliver_outputs(context, err));
    TRY(state_commit(context, err));
    return context->backend->is_host ? check_fault(context, err) : KILN_OK;
}

Status context_enqueue(Context *context, const Call *call, Error *err)
{
    TRY(engine_check_process(context->engine, err));
    context->call = *call;
    if (!call->stream || !context->backend->borrow_stream)
        return serve_call(context, err);
    TRY(context->backend->borrow_stream(context->queue, call->stream, err));
    const Status status = guarded(serve_call, context, err);
    const Status returned = context->backend->return_stream(context->queue, status == KILN_OK ? err : &(Error){0});
    return status == KILN_OK ? returned : status;
}

Status context_pin(Context *context, size_t bytes, void **address, Error *err)
{
    TRY(engine_check_process(context->engine, err));
    return context->backend->allocate_staging(context->pool.arena, context->engine->device, bytes + !bytes, address,
                                              err);
}

Tensor context_output(const Context *context, int index)
{
    const Value *port = context->walk.model->graph->outputs.items[index];
    return is_state(context, port->id) ? (Tensor){port->type, SHAPE(0)} : held_tensor(context, port->id);
}

Status context_run(Arena *arena, Context *context, const Tensor *inputs, Tensor *outputs, Error *err)
{
    TRY(add_context(err, check_fault(context, err), "in an earlier call"));
    TRY(context_set_inputs(context, inputs, err));
    TRY(context_launch(context, LAUNCH_GRAPH, err));
    const Values *ports = &context->walk.model->graph->outputs;
    for (int i = 0; i < ports->count; i++)
        if (!is_state(context, ports->items[i]->id))
            TRY(read_value(arena, &context->walk, ports->items[i]->id, &outputs[i], err));
    if (!context->engine->states.count)
        return KILN_OK;
    TRY(state_commit(context, err));
    return context_wait(context, err);
}

Status context_profile(Context *context, ProfileVisitor *visit, void *state, Error *err)
{
    return launch_again(context, (Call){.profile = visit, .state = state}, err);
}

Queue *context_queue(const Context *context)
{
    return context->queue;
}
