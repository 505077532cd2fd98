#include "kiln/runtime.h"

#include <stdatomic.h>

#include "api/source.h"

struct kiln_engine {
    Arena *arena;
    Engine *engine;
    const char *device;
    kiln_port *inputs, *outputs;
    int input_count, output_count;
};

struct kiln_context {
    Arena *arena, *last_run;
    const kiln_engine *engine;
    Context *context;
    atomic_flag is_busy;
};

/* ---- Engines ---- */

static kiln_port *describe_ports(Arena *arena, const Values *values)
{
    kiln_port *ports = NEW_ARRAY(arena, kiln_port, values->count);
    for (int i = 0; i < values->count; i++) {
        const Value *value = values->items[i];
        ports[i] =
            (kiln_port){value->name, value->type, value->declared.has_rank ? (int)value->declared.shape.rank : -1,
                        value->declared.shape.dims};
    }
    return ports;
}

typedef struct Loading {
    const char *path;
    Settings settings;
    Arena *arena;
    kiln_engine *loaded;
} Loading;

static Status load(void *state, Error *err)
{
    Loading *loading = state;
    Arena *arena = loading->arena = arena_create(NULL);
    Source source;
    Engine *engine;
    TRY(source_open(arena, loading->path, &loading->settings, &source, err));
    TRY(source_engine(arena, &source, &engine, err));
    const Graph *graph = engine_model(engine)->graph;
    const kiln_engine loaded = {arena,
                                engine,
                                announce_device(engine),
                                describe_ports(arena, &graph->inputs),
                                describe_ports(arena, &graph->outputs),
                                graph->inputs.count,
                                graph->outputs.count};
    loading->loaded = arena_copy(arena, &loaded, sizeof loaded);
    return KILN_OK;
}

kiln_status kiln_engine_load(const char *path, const kiln_options *options, kiln_engine **engine, kiln_error *err)
{
    Loading loading = {path, settings_or_defaults(options)};
    const Status status = public_call(load, &loading, err);
    if (status != KILN_OK)
        arena_destroy(loading.arena);
    *engine = loading.loaded;
    return status;
}

void kiln_engine_destroy(kiln_engine *engine)
{
    arena_destroy(engine ? engine->arena : NULL);
}

const char *kiln_engine_device(const kiln_engine *engine)
{
    return engine->device;
}

int kiln_engine_input_count(const kiln_engine *engine)
{
    return engine->input_count;
}

int kiln_engine_output_count(const kiln_engine *engine)
{
    return engine->output_count;
}

const kiln_port *kiln_engine_input(const kiln_engine *engine, int index)
{
    return index >= 0 && index < engine->input_count ? &engine->inputs[index] : NULL;
}

const kiln_port *kiln_engine_output(const kiln_engine *engine, int index)
{
    return index >= 0 && index < engine->output_count ? &engine->outputs[index] : NULL;
}

/* ---- Contexts ---- */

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
        arena_destroy(opening.draft.arena);
    *context = opening.opened;
    return status;
}

void kiln_context_destroy(kiln_context *context)
{
    arena_destroy(context ? context->arena : NULL);
}

typedef struct Request {
    kiln_context *context;
    const kiln_tensor *inputs;
    int input_count;
    const kiln_tensor *outputs;
    Arena *previous; /* its outputs may be this run's inputs */
    bool has_context;
} Request;

static Status run(void *state, Error *err)
{
    Request *request = state;
    kiln_context *context = request->context;
    const kiln_engine *engine = context->engine;
    request->has_context = !atomic_flag_test_and_set(&context->is_busy);
    if (!request->has_context)
        return fail(err, KILN_BAD_USAGE, "the context is in use; give each thread its own");
    if (request->input_count != engine->input_count)
        return fail(err, KILN_BAD_USAGE, "%d inputs were given, and the model has %d", request->input_count,
                    engine->input_count);
    Arena *arena = arena_create(context->arena);
    request->previous = context->last_run;
    context->last_run = arena;
    Tensor *inputs = NEW_ARRAY(arena, Tensor, engine->input_count),
           *results = NEW_ARRAY(arena, Tensor, engine->output_count);
    for (int i = 0; i < engine->input_count; i++) {
        const kiln_tensor *given = &request->inputs[i];
        if (given->rank < 0 || given->rank > MAX_MODEL_RANK)
            return fail(err, KILN_BAD_DATA, "input \"%s\" has rank %d", engine->inputs[i].name, given->rank);
        inputs[i] = (Tensor){given->type, {given->rank}, (void *)given->data};
        for (int axis = 0; axis < given->rank; axis++)
            inputs[i].shape.dims[axis] = given->dims[axis];
    }
    TRY(context_run(arena, context->context, inputs, results, err));
    kiln_tensor *outputs = NEW_ARRAY(arena, kiln_tensor, engine->output_count);
    for (int i = 0; i < engine->output_count; i++)
        outputs[i] = (kiln_tensor){results[i].type, (int)results[i].shape.rank, results[i].shape.dims, results[i].data};
    request->outputs = outputs;
    return KILN_OK;
}

kiln_status kiln_context_run(kiln_context *context, const kiln_tensor *inputs, int input_count,
                             const kiln_tensor **outputs, kiln_error *err)
{
    Request request = {context, inputs, input_count};
    const Status status = public_call(run, &request, err);
    arena_destroy(request.previous);
    if (request.has_context)
        atomic_flag_clear(&context->is_busy);
    *outputs = request.outputs;
    return status;
}
