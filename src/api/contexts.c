/* The contexts of kiln/runtime.h. */
#include <stdatomic.h>

#include "api/engines.h"

struct kiln_context {
    Arena *arena, *last_run, *last_read;
    const kiln_engine *engine;
    Context *context;
    atomic_flag is_busy;
};

typedef struct Opening {
    kiln_context draft;
    kiln_context *opened;
} Opening;

static Status open_context(void *state, Error *err)
{
    Opening *opening = state;
    kiln_context *draft = &opening->draft;
    draft->arena = arena_create(NULL);
    TRY(context_create(draft->arena, draft->engine->engine, &draft->context, err));
    opening->opened = arena_copy(draft->arena, draft, sizeof *draft);
    return KILN_OK;
}

kiln_status kiln_context_create(kiln_engine *engine, kiln_context **context, kiln_error *err)
{
    Opening opening = {{.engine = engine, .is_busy = ATOMIC_FLAG_INIT}};
    const Status status = public_call(open_context, &opening, err);
    if (status != KILN_OK)
        public_destroy(opening.draft.arena);
    *context = opening.opened;
    return status;
}

void kiln_context_destroy(kiln_context *context)
{
    public_destroy(context ? context->arena : NULL);
}

/* ---- One call at a time ---- */

typedef struct Request Request;
struct Request {
    Status (*work)(Request *request, Error *err);
    kiln_context *context;
    kiln_call call;
    size_t bytes;
    int64_t number; /* of a state, or its length */
    void *result;
    Arena *scratch;
    Tensor *optional_inputs;
    bool has_context;
};

static Status begin(void *state, Error *err)
{
    Request *request = state;
    request->has_context = !atomic_flag_test_and_set(&request->context->is_busy);
    if (!request->has_context)
        return fail(err, KILN_BAD_USAGE, "the context is in use; give each thread its own");
    request->scratch = arena_create(request->context->arena);
    context_ignore_bad_indices(request->context->context, false); /* as a warm-up may have left it */
    return request->work(request, err);
}

static Status serve(Request *request, Error *err)
{
    const Status status = public_call(begin, request, err);
    public_destroy(request->scratch);
    if (request->has_context)
        atomic_flag_clear(&request->context->is_busy);
    return status;
}

static Status read_input(const kiln_tensor *given, const char *name, bool may_lack_data, Tensor *input, Error *err)
{
    const bool has_rank = given->rank >= 0 && given->rank <= MAX_MODEL_RANK;
    *input = (Tensor){given->type, {has_rank ? given->rank : 0}, (void *)given->data};
    for (int axis = 0; axis < input->shape.rank; axis++)
        input->shape.dims[axis] = given->dims[axis];
    if (!has_rank || !shape_is_valid(&input->shape))
        return fail(err, KILN_BAD_DATA, "the shape of input \"%s\", of rank %d, is negative or too large", name,
                    given->rank);
    if (!may_lack_data && !given->data && shape_count(&input->shape))
        return fail(err, KILN_BAD_DATA, "input \"%s\" has no data", name);
    return KILN_OK;
}

static const Graph *graph_of(const kiln_engine *engine)
{
    return engine_model(engine->engine)->graph;
}

/* Gives the model's inputs, of which the state has no type. The optional ones, if there are any, go to the request. */
static Status read_inputs(Request *request, bool may_lack_data, Tensor **read, Error *err)
{
    const kiln_engine *engine = request->context->engine;
    const kiln_tensor *given = request->call.inputs;
    const int optional_count = request->call.input_count - engine->input_count;
    if (optional_count < 0 || optional_count > engine->optional_input_count)
        return fail(err, KILN_BAD_USAGE, "%d inputs were given, and the model has %d, and %d optional ones",
                    request->call.input_count, engine->input_count, engine->optional_input_count);
    *read = NEW_ARRAY(request->scratch, Tensor, graph_of(engine)->inputs.count);
    for (int i = 0; i < engine->input_count; i++)
        TRY(read_input(&given[i], engine->inputs[i].name, may_lack_data, &(*read)[engine->model_inputs[i]], err));
    if (optional_count)
        request->optional_inputs = NEW_ARRAY(request->scratch, Tensor, engine->optional_input_count);
    for (int i = 0; i < optional_count; i++) {
        const kiln_tensor *optional = &given[engine->input_count + i];
        if (optional->type)
            TRY(read_input(optional, engine->optional_inputs[i].name, false, &request->optional_inputs[i], err));
    }
    context_give_optional_inputs(request->context->context, request->optional_inputs);
    return KILN_OK;
}

static kiln_tensor as_public(const Tensor *tensor)
{
    return (kiln_tensor){tensor->type, (int)tensor->shape.rank, tensor->shape.dims, tensor->data};
}

/* ---- In host memory ---- */

static Status run(Request *request, Error *err)
{
    kiln_context *context = request->context;
    const int count = graph_of(context->engine)->outputs.count, *places = context->engine->public_outputs;
    Tensor *inputs;
    TRY(read_inputs(request, false, &inputs, err));
    Tensor *results = NEW_ARRAY(request->scratch, Tensor, count);
    TRY(context_run(request->scratch, context->context, inputs, results, err));
    kiln_tensor *outputs = NEW_ARRAY(request->scratch, kiln_tensor, count);
    for (int i = 0; i < count; i++)
        if (places[i] >= 0)
            outputs[places[i]] = as_public(&results[i]);
    request->result = outputs;
    /* The last outputs go only now, since they may have been this run's inputs. */
    Arena *previous = context->last_run;
    context->last_run = request->scratch;
    request->scratch = previous;
    return KILN_OK;
}

kiln_status kiln_context_run(kiln_context *context, const kiln_tensor *inputs, int input_count,
                             const kiln_tensor **outputs, kiln_error *err)
{
    Request request = {run, context, {inputs, input_count}};
    const Status status = serve(&request, err);
    *outputs = request.result;
    return status;
}

/* The second run captures the CUDA graph. */
static Status warm_up(Request *request, Error *err)
{
    const kiln_engine *engine = request->context->engine;
    const int count = graph_of(engine)->inputs.count;
    Tensor *inputs;
    TRY(read_inputs(request, true, &inputs, err));
    Shape *shapes = NEW_ARRAY(request->scratch, Shape, count);
    for (int i = 0; i < count; i++)
        shapes[i] = inputs[i].data ? SHAPE(0) : inputs[i].shape;
    const Samples random = samples_invent(request->scratch, engine_model(engine->engine), shapes);
    for (const int *i = engine->model_inputs; i < engine->model_inputs + engine->input_count; i++)
        inputs[*i] = inputs[*i].data ? inputs[*i] : random.invented[*i];
    Context *context = request->context->context;
    TRY(context_wait(context, err));
    context_ignore_bad_indices(context, true);
    TRY(context_rehearse(request->scratch, context, inputs, err));
    context_give_optional_inputs(context, request->optional_inputs);
    return context_rehearse(request->scratch, context, inputs, err);
}

kiln_status kiln_context_warm_up(kiln_context *context, const kiln_tensor *inputs, int input_count, kiln_error *err)
{
    return serve(&(Request){warm_up, context, {inputs, input_count}}, err);
}

/* ---- In the caller's memory ---- */

static void *place_output(void *state, int index, const Tensor *output)
{
    const Request *request = state;
    const kiln_tensor tensor = as_public(output);
    return request->call.place_output(request->call.user, request->context->engine->public_outputs[index], &tensor);
}

static void report_kernels(void *state, const Plan *plan, const double *milliseconds)
{
    const kiln_call *call = &((const Request *)state)->call;
    for (int i = 0; i < plan->kernels.count; i++) {
        const Kernel *kernel = &plan->kernels.items[i];
        call->profile(call->user, &(kiln_kernel_time){kernel_kind_name(kernel->kind), kernel_precision(kernel),
                                                      kernel->nodes.items, kernel->nodes.count, milliseconds[i],
                                                      kernel->tactic->family->name, kernel->tactic->name});
    }
}

static Status enqueue(Request *request, Error *err)
{
    kiln_call *call = &request->call;
    Tensor *inputs;
    if (!call->place_output || call->flags & ~(unsigned)(KILN_CALL_HOST | KILN_CALL_NO_GRAPH))
        return fail(err, KILN_BAD_USAGE, "the call lacks place_output, or has a flag that this kiln does not know");
    TRY(read_inputs(request, false, &inputs, err));
    return context_enqueue(request->context->context,
                           &(Call){inputs, place_output, call->profile ? report_kernels : NULL, request, call->stream,
                                   call->flags & KILN_CALL_NO_GRAPH ? LAUNCH_EACH_KERNEL : LAUNCH_GRAPH,
                                   call->flags & KILN_CALL_HOST},
                           err);
}

kiln_status kiln_context_enqueue(kiln_context *context, const kiln_call *call, kiln_error *err)
{
    return serve(&(Request){enqueue, context, *call}, err);
}

static Status finish(Request *request, Error *err)
{
    return context_wait(request->context->context, err);
}

kiln_status kiln_context_wait(kiln_context *context, kiln_error *err)
{
    return serve(&(Request){finish, context}, err);
}

static Status pin(Request *request, Error *err)
{
    return context_pin(request->context->context, request->bytes, &request->result, err);
}

kiln_status kiln_context_pin(kiln_context *context, size_t bytes, void **address, kiln_error *err)
{
    Request request = {pin, context, .bytes = bytes};
    const Status status = serve(&request, err);
    *address = request.result;
    return status;
}

/* ---- State ---- */

static Status check_state_index(const Request *request, Error *err)
{
    const int count = request->context->engine->state_count;
    if (request->number < 0 || request->number >= count)
        return fail(err, KILN_BAD_USAGE, "there is no state number %d; the engine has %d", (int)request->number, count);
    return KILN_OK;
}

static Status set_state(Request *request, Error *err)
{
    TRY(check_state_index(request, err));
    const kiln_context *context = request->context;
    Tensor value;
    TRY(read_input(request->call.inputs, context->engine->states[request->number].input->name, false, &value, err));
    return context_set_state(context->context, (int)request->number, &value, err);
}

kiln_status kiln_context_set_state(kiln_context *context, int index, const kiln_tensor *value, kiln_error *err)
{
    return serve(&(Request){set_state, context, {value, 1}, .number = index}, err);
}

static Status read_state(Request *request, Error *err)
{
    TRY(check_state_index(request, err));
    kiln_context *context = request->context;
    Tensor *value = NEW(request->scratch, Tensor);
    TRY(context_read_state(request->scratch, context->context, (int)request->number, NULL, value, err));
    const kiln_tensor described = as_public(value);
    request->result = arena_copy(request->scratch, &described, sizeof described);
    Arena *previous = context->last_read;
    context->last_read = request->scratch;
    request->scratch = previous;
    return KILN_OK;
}

kiln_status kiln_context_read_state(kiln_context *context, int index, const kiln_tensor **value, kiln_error *err)
{
    Request request = {read_state, context, .number = index};
    const Status status = serve(&request, err);
    *value = request.result;
    return status;
}

static Status reset_state(Request *request, Error *err)
{
    return context_reset_state(request->context->context, err);
}

kiln_status kiln_context_reset_state(kiln_context *context, kiln_error *err)
{
    return serve(&(Request){reset_state, context}, err);
}

static Status truncate_state(Request *request, Error *err)
{
    return context_truncate_state(request->context->context, request->number, err);
}

kiln_status kiln_context_truncate_state(kiln_context *context, int64_t length, kiln_error *err)
{
    return serve(&(Request){truncate_state, context, .number = length}, err);
}
