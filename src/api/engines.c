/* The engines of kiln/runtime.h. */
#include "api/engines.h"

#include "graph/state.h"

static kiln_port *describe_ports(Arena *arena, const Values *values, const ShapeRange *range)
{
    kiln_port *ports = NEW_ARRAY(arena, kiln_port, values->count);
    for (int i = 0; i < values->count; i++) {
        const Value *value = values->items[i];
        const bool has_rank = value->declared.has_rank, has_range = range && has_rank;
        ports[i] = (kiln_port){value->name,
                               value->type,
                               has_rank ? (int)value->declared.shape.rank : -1,
                               value->declared.shape.dims,
                               has_range ? range->min[i].dims : NULL,
                               has_range ? range->opt[i].dims : NULL,
                               has_range ? range->max[i].dims : NULL};
    }
    return ports;
}

/* Takes the state out of the lists of ports. */
static void set_state_apart(kiln_engine *engine)
{
    const Model *model = engine_model(engine->engine);
    const Graph *graph = model->graph;
    Arena *arena = engine->arena;
    const kiln_port *inputs = arena_copy(arena, engine->inputs, graph->inputs.count * sizeof *inputs);
    engine->model_inputs = NEW_ARRAY(arena, int, graph->inputs.count);
    engine->public_outputs = NEW_ARRAY(arena, int, graph->outputs.count);
    engine->states = NEW_ARRAY(arena, kiln_state, model->states.count);
    for (const StatePair *pair = model->states.items; pair < model->states.items + model->states.count; pair++)
        engine->states[engine->state_count++] =
            (kiln_state){&inputs[values_find(&graph->inputs, pair->input)], pair->output, pair->axis, pair->capacity};
    engine->input_count = engine->output_count = 0;
    for (int i = 0; i < graph->inputs.count; i++) {
        if (state_with_input(model, inputs[i].name) >= 0)
            continue;
        engine->model_inputs[engine->input_count] = i;
        engine->inputs[engine->input_count++] = inputs[i];
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        const bool is_state = state_with_output(model, engine->outputs[i].name) >= 0;
        engine->public_outputs[i] = is_state ? -1 : engine->output_count;
        if (!is_state)
            engine->outputs[engine->output_count++] = engine->outputs[i];
    }
}

typedef struct Loading {
    const char *path; /* or else the bytes */
    Bytes bytes;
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
    const ModelFile copy = {"the model in memory", map_copy(arena, loading->bytes), .bounds = loading->settings.bounds};
    TRY(loading->path ? source_load(arena, loading->path, &loading->settings, &source, err)
                      : source_read(arena, &copy, &loading->settings, &source, err));
    TRY(refuse_placeholder_scales(&source, err));
    TRY(source_engine(arena, &source, &engine, err));
    engine_preload(arena, engine);
    const Graph *graph = engine_model(engine)->graph;
    kiln_engine loaded = {arena,
                          engine,
                          announce_device(engine),
                          describe_ports(arena, &graph->inputs, &engine_options(engine)->shapes),
                          describe_ports(arena, &graph->outputs, NULL),
                          graph->inputs.count,
                          graph->outputs.count,
                          describe_ports(arena, &graph->optional_inputs, NULL),
                          graph->optional_inputs.count};
    set_state_apart(&loaded);
    loading->loaded = arena_copy(arena, &loaded, sizeof loaded);
    return KILN_OK;
}

static Status load_engine(Loading loading, kiln_engine **engine, Error *err)
{
    const Status status = public_call(load, &loading, err);
    if (status != KILN_OK)
        public_destroy(loading.arena);
    *engine = loading.loaded;
    return status;
}

kiln_status kiln_engine_load(const char *path, const kiln_options *options, kiln_engine **engine, kiln_error *err)
{
    return load_engine((Loading){path, .settings = settings_or_defaults(options)}, engine, err);
}

kiln_status kiln_engine_load_bytes(const void *bytes, size_t size, const kiln_options *options, kiln_engine **engine,
                                   kiln_error *err)
{
    return load_engine((Loading){NULL, {bytes, size}, settings_or_defaults(options)}, engine, err);
}

void kiln_engine_destroy(kiln_engine *engine)
{
    public_destroy(engine ? engine->arena : NULL);
}

const char *kiln_engine_device(const kiln_engine *engine)
{
    return engine->device;
}

int kiln_engine_gpu(const kiln_engine *engine)
{
    const EngineOptions *options = engine_options(engine->engine);
    return options->backend->is_host ? -1 : options->device.ordinal;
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

int kiln_engine_optional_input_count(const kiln_engine *engine)
{
    return engine->optional_input_count;
}

const kiln_port *kiln_engine_optional_input(const kiln_engine *engine, int index)
{
    return index >= 0 && index < engine->optional_input_count ? &engine->optional_inputs[index] : NULL;
}

int kiln_engine_state_count(const kiln_engine *engine)
{
    return engine->state_count;
}

const kiln_state *kiln_engine_state(const kiln_engine *engine, int index)
{
    return index >= 0 && index < engine->state_count ? &engine->states[index] : NULL;
}
