/* The probe and the data of kiln/serving.h. */
#include "kiln/serving.h"

#include "api/call.h"
#include "jobs/source.h"

/* A call that reads a model, on the CPU, and keeps nothing. */
typedef struct Reading Reading;
struct Reading {
    Status (*work)(Reading *reading, Error *err);
    const char *model;
    Settings settings;
    kiln_batch_visitor *visit;
    void *user;
    Arena *arena;
    Source source;
};

static Status start_reading(void *state, Error *err)
{
    Reading *reading = state;
    reading->arena = arena_create(NULL);
    reading->settings.device = CPU_DEVICE;
    TRY(source_open(reading->arena, reading->model, &reading->settings, &reading->source, err));
    return reading->work(reading, err);
}

static Status read_model(Reading reading, Error *err)
{
    const Status status = public_call(start_reading, &reading, err);
    public_destroy(reading.arena);
    return status;
}

/* ---- The probe ---- */

static Status outline(void *state, Error *err)
{
    Reading *reading = state;
    Engine *engine;
    TRY(engine_create(reading->arena, reading->source.model, &reading->source.options, &engine, err));
    return engine_outline(reading->arena, engine, reading->source.options.shapes.opt, &(Outline){0}, err);
}

static Status probe(Reading *reading, Error *err)
{
    const Values *inputs = &reading->source.model->graph->inputs;
    for (int i = 0; i < inputs->count; i++)
        if (!inputs->items[i]->declared.has_rank && !reading->source.options.shapes.opt[i].rank)
            return fail(err, KILN_BAD_DATA, "the rank of input \"%s\" is not known", inputs->items[i]->name);
    const Status status = guarded(outline, reading, err);
    return status == KILN_BAD_MODEL ? KILN_BAD_DATA : status;
}

kiln_status kiln_probe(const char *model, const kiln_options *options, kiln_error *err)
{
    return read_model((Reading){probe, model, settings_or_defaults(options)}, err);
}

/* ---- Data ---- */

static Status hand_over(void *state, Arena *arena, const Sample *sample, Error *err)
{
    const Reading *reading = state;
    const int count = reading->source.model->graph->inputs.count;
    kiln_tensor *inputs = NEW_ARRAY(arena, kiln_tensor, count);
    for (int i = 0; i < count; i++) {
        const Tensor *input = &sample->inputs[i];
        /* A mapped file's data need not be aligned. */
        const void *data = input->is_mapped ? arena_copy(arena, input->data, tensor_bytes(input)) : input->data;
        inputs[i] = (kiln_tensor){input->type, (int)input->shape.rank, input->shape.dims, data};
    }
    if (!reading->visit(reading->user, inputs, count))
        return fail(err, KILN_CANCELLED, "the caller stopped reading");
    return KILN_OK;
}

static Status visit_batches(Reading *reading, Error *err)
{
    if (!reading->settings.data)
        return fail(err, KILN_BAD_USAGE, "the option \"data\" is not set");
    Samples samples;
    TRY(source_samples(&reading->source, reading->settings.data, &samples, err));
    return samples_visit(reading->arena, &samples, &reading->settings.reporter, "Reading", hand_over, reading, err);
}

kiln_status kiln_data_read(const char *model, const kiln_options *options, kiln_batch_visitor *visit, void *user,
                           kiln_error *err)
{
    return read_model((Reading){visit_batches, model, settings_or_defaults(options), visit, user}, err);
}

typedef struct Writing {
    const char *path;
    const char *const *names;
    const kiln_tensor *tensors;
    int count;
    Arena *arena;
} Writing;

static Status write_batch(void *state, Error *err)
{
    Writing *writing = state;
    writing->arena = arena_create(NULL);
    NamedTensor *named = NEW_ARRAY(writing->arena, NamedTensor, writing->count);
    for (int i = 0; i < writing->count; i++) {
        const kiln_tensor *given = &writing->tensors[i];
        if (given->rank < 0 || given->rank > MAX_MODEL_RANK || !dtype_is_supported(given->type))
            return fail(err, KILN_BAD_DATA, "\"%s\" has a rank or a type that kiln does not take", writing->names[i]);
        named[i] = (NamedTensor){writing->names[i], {given->type, {given->rank}, (void *)given->data}};
        for (int axis = 0; axis < given->rank; axis++)
            named[i].tensor.shape.dims[axis] = given->dims[axis];
        if (!shape_is_valid(&named[i].tensor.shape))
            return fail(err, KILN_BAD_DATA, "the shape of \"%s\" is negative or too large", writing->names[i]);
    }
    return npz_write(writing->arena, writing->path, named, writing->count, err);
}

kiln_status kiln_data_write(const char *path, const char *const *names, const kiln_tensor *tensors, int count,
                            kiln_error *err)
{
    Writing writing = {path, names, tensors, count};
    const Status status = public_call(write_batch, &writing, err);
    public_destroy(writing.arena);
    return status;
}

size_t kiln_tensor_bytes(const kiln_tensor *tensor)
{
    size_t bytes = dtype_is_supported(tensor->type) ? dtype_size(tensor->type) : 0;
    for (int axis = 0; axis < tensor->rank; axis++)
        bytes *= tensor->dims[axis];
    return bytes;
}
