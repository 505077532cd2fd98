#include "servers/triton/instance.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "servers/triton/staging.h"

struct Instance {
    ServerInstance *server;
    kiln_engine *engine;
    kiln_context *context;
    kiln_gpu *gpu; /* null on the CPU */
    bool is_batched;
    int input_count, output_count;
    Staging stagings[]; /* for each input, and then each output */
};

/* One input of one request. */
typedef struct Given {
    kiln_tensor tensor; /* without its data */
    Piece *pieces;
    uint32_t piece_count;
} Given;

/* A request, on its way to an answer. */
typedef struct Ticket {
    Request *request;
    Given *inputs;
    bool *wants_output;
    int64_t rows;
    Response *response;
    Failure *failed;
} Ticket;

/* One output of a batch. */
typedef struct Result {
    kiln_tensor tensor;
    int64_t dims[MOST_AXES];
    Piece *targets;   /* Triton's buffer for each ticket's share */
    Staging *staging; /* null if it is written straight to its target */
} Result;

/* Requests that run as one. */
typedef struct Batch {
    Instance *instance;
    Scratch *scratch;
    Ticket *tickets;
    size_t count;
    int64_t rows;
    Result *results;
    Failure *failed; /* in placing an output */
    bool has_run;
    uint64_t start, compute_start, compute_end;
} Batch;

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

static bool lies_on_device(const Instance *instance, const Piece *piece)
{
    if (!instance->gpu)
        return piece->memory != MEMORY_GPU;
    return piece->memory == MEMORY_GPU && piece->ordinal == kiln_engine_gpu(instance->engine);
}

/* An empty piece that asks Triton for the engine's own device. */
static Piece wish_for_device(const Instance *instance)
{
    if (!instance->gpu)
        return (Piece){.memory = MEMORY_CPU};
    return (Piece){.memory = MEMORY_GPU, .ordinal = kiln_engine_gpu(instance->engine)};
}

/* ---- Reading a request ---- */

static Failure *read_input(const Instance *instance, Scratch *scratch, Request *request, const kiln_port *port,
                           Given *given)
{
    Input *input;
    DataType type;
    const int64_t *dims;
    uint32_t rank;
    TRY(TRITONBACKEND_RequestInput(request, port->name, &input));
    TRY(TRITONBACKEND_InputProperties(input, NULL, &type, &dims, &rank, NULL, &given->piece_count));
    if (type != triton_type(port->type) || rank > MOST_AXES || rank < (uint32_t)instance->is_batched)
        return failure(ERROR_INVALID_ARGUMENT, "input \"%s\" has the wrong type or rank", port->name);
    const bool is_scalar = port->rank == 0 && rank == 1 && dims[0] == 1;
    given->tensor = (kiln_tensor){port->type, is_scalar ? 0 : (int)rank, dims};
    ALLOCATE(scratch, given->pieces, given->piece_count);
    size_t total = 0;
    for (uint32_t i = 0; i < given->piece_count; i++) {
        Piece *piece = &given->pieces[i];
        *piece = wish_for_device(instance);
        TRY(TRITONBACKEND_InputBuffer(input, i, (const void **)&piece->data, &piece->bytes, &piece->memory,
                                      &piece->ordinal));
        total += piece->bytes;
    }
    if (total != kiln_tensor_bytes(&given->tensor))
        return failure(ERROR_INVALID_ARGUMENT, "input \"%s\" has %zu bytes, and its shape needs %zu", port->name, total,
                       kiln_tensor_bytes(&given->tensor));
    return NULL;
}

static Failure *read_request(const Instance *instance, Scratch *scratch, Ticket *ticket)
{
    ALLOCATE(scratch, ticket->inputs, instance->input_count);
    ALLOCATE(scratch, ticket->wants_output, instance->output_count);
    for (int i = 0; i < instance->input_count; i++)
        TRY(read_input(instance, scratch, ticket->request, kiln_engine_input(instance->engine, i), &ticket->inputs[i]));
    /* Triton has checked that the inputs agree on their rows. */
    ticket->rows = instance->is_batched && instance->input_count ? ticket->inputs[0].tensor.dims[0] : 1;
    uint32_t wanted_count;
    TRY(TRITONBACKEND_RequestOutputCount(ticket->request, &wanted_count));
    for (uint32_t i = 0; i < wanted_count; i++) {
        const char *name;
        TRY(TRITONBACKEND_RequestOutputName(ticket->request, i, &name));
        for (int j = 0; j < instance->output_count; j++)
            ticket->wants_output[j] |= !strcmp(kiln_engine_output(instance->engine, j)->name, name);
    }
    return NULL;
}

/* ---- Running a batch ---- */

/* A lone piece on the engine's device is used where it lies. */
static Failure *join_input(const Batch *batch, int index, kiln_tensor *joined)
{
    Instance *instance = batch->instance;
    const kiln_tensor *first = &batch->tickets[0].inputs[index].tensor;
    int64_t *dims;
    Piece *pieces;
    size_t count = 0;
    for (size_t i = 0; i < batch->count; i++)
        count += batch->tickets[i].inputs[index].piece_count;
    ALLOCATE(batch->scratch, dims, MOST_AXES);
    ALLOCATE(batch->scratch, pieces, count);
    for (int axis = 0; axis < first->rank; axis++)
        dims[axis] = instance->is_batched && axis == 0 ? batch->rows : first->dims[axis];
    count = 0;
    for (size_t i = 0; i < batch->count; i++) {
        const Given *given = &batch->tickets[i].inputs[index];
        memcpy(pieces + count, given->pieces, given->piece_count * sizeof *pieces);
        count += given->piece_count;
    }
    *joined = (kiln_tensor){first->type, first->rank, dims};
    if (count == 1 && lies_on_device(instance, &pieces[0])) {
        joined->data = pieces[0].data;
        return NULL;
    }
    TRY(staging_gather(instance->gpu, &instance->stagings[index], pieces, count));
    joined->data = instance->stagings[index].device;
    return NULL;
}

/* Asks Triton for room for a ticket's share of an output, if it wants that output. */
static Failure *find_target(const Batch *batch, Ticket *ticket, int index, Piece *target)
{
    const Instance *instance = batch->instance;
    const kiln_tensor *whole = &batch->results[index].tensor;
    int64_t dims[MOST_AXES] = {1};
    for (int axis = 0; axis < whole->rank; axis++)
        dims[axis] = instance->is_batched && axis == 0 ? ticket->rows : whole->dims[axis];
    *target = wish_for_device(instance);
    target->bytes = kiln_tensor_bytes(&(kiln_tensor){whole->type, whole->rank, dims});
    if (ticket->failed || !ticket->wants_output[index])
        return NULL;
    Output *output;
    if (!ticket->response)
        TRY(TRITONBACKEND_ResponseNew(&ticket->response, ticket->request));
    TRY(TRITONBACKEND_ResponseOutput(ticket->response, &output, kiln_engine_output(instance->engine, index)->name,
                                     triton_type(whole->type), dims, whole->rank ? whole->rank : 1));
    TRY(TRITONBACKEND_OutputBuffer(output, &target->data, target->bytes, &target->memory, &target->ordinal));
    if (!target->data && target->bytes)
        return failure(ERROR_INTERNAL, "Triton has no room for an output of %zu bytes", target->bytes);
    return NULL;
}

/* A failure here, such as shared memory that is too small, is one request's alone. */
static void find_targets(const Batch *batch, int index)
{
    Piece *targets = batch->results[index].targets;
    for (size_t i = 0; i < batch->count; i++) {
        Failure *failed = find_target(batch, &batch->tickets[i], index, &targets[i]);
        if (failed) {
            batch->tickets[i].failed = failed;
            targets[i].data = NULL;
        }
    }
}

/* Triton gives a request its buffers only once. So a batch of several, which may have to be split and run again, asks
 * for them after it has run. */
static Failure *find_room(const Batch *batch, int index, const kiln_tensor *output, void **room)
{
    Instance *instance = batch->instance;
    Result *result = &batch->results[index];
    if (instance->is_batched && (output->rank < 1 || output->dims[0] != batch->rows))
        return failure(ERROR_INTERNAL, "output \"%s\" does not have the batch's rows; set max_batch_size to 0",
                       kiln_engine_output(instance->engine, index)->name);
    memcpy(result->dims, output->dims, output->rank * sizeof *output->dims);
    result->tensor = (kiln_tensor){output->type, output->rank, result->dims};
    ALLOCATE(batch->scratch, result->targets, batch->count);
    if (batch->count == 1) {
        find_targets(batch, index);
        *room = result->targets->data;
        if (*room && lies_on_device(instance, result->targets))
            return NULL;
    }
    *room = NULL;
    result->staging = &instance->stagings[instance->input_count + index];
    TRY(staging_reserve(instance->gpu, result->staging, kiln_tensor_bytes(output)));
    *room = result->staging->device;
    return NULL;
}

static void *place_output(void *user, int index, const kiln_tensor *output)
{
    Batch *batch = user;
    void *room = NULL;
    if (!batch->failed)
        batch->failed = find_room(batch, index, output, &room);
    return room;
}

static Failure *compute(Batch *batch)
{
    Instance *instance = batch->instance;
    kiln_tensor *inputs;
    ALLOCATE(batch->scratch, inputs, instance->input_count);
    ALLOCATE(batch->scratch, batch->results, instance->output_count);
    for (size_t i = 0; i < batch->count; i++)
        batch->rows += batch->tickets[i].rows;
    for (int i = 0; i < instance->input_count; i++)
        TRY(join_input(batch, i, &inputs[i]));
    batch->compute_start = batch->compute_end = now();
    const kiln_call call = {inputs, instance->input_count, .place_output = place_output, .user = batch,
                            .stream = instance->gpu ? kiln_gpu_stream(instance->gpu) : NULL};
    kiln_error error;
    const kiln_status status = kiln_context_enqueue(instance->context, &call, &error);
    if (status != KILN_OK || batch->failed) {
        kiln_context_wait(instance->context, NULL); /* so that no fault of this batch is left for the next */
        return batch->failed ? batch->failed : kiln_failure(status, &error);
    }
    TRY_KILN(kiln_context_wait, instance->context);
    batch->compute_end = now();
    batch->has_run = true;
    return NULL;
}

static Failure *hand_out(const Batch *batch)
{
    const Instance *instance = batch->instance;
    for (int i = 0; i < instance->output_count; i++) {
        const Result *result = &batch->results[i];
        if (batch->count > 1)
            find_targets(batch, i);
        if (result->staging)
            TRY(staging_start_scatter(instance->gpu, result->staging, result->targets, batch->count));
    }
    if (instance->gpu)
        TRY_KILN(kiln_gpu_wait, instance->gpu, kiln_gpu_stream(instance->gpu));
    for (const Result *result = batch->results; result < batch->results + instance->output_count; result++)
        if (result->staging)
            staging_finish_scatter(instance->gpu, result->staging, result->targets, batch->count);
    return NULL;
}

static Failure *run_batch(Batch *batch)
{
    kiln_gpu *gpu = batch->instance->gpu;
    Failure *failed = compute(batch);
    if (!failed)
        failed = hand_out(batch);
    if (failed && gpu)
        kiln_gpu_wait(gpu, kiln_gpu_stream(gpu), NULL); /* queued copies still use the requests' memory */
    return failed;
}

/* ---- Answering ---- */

/* `shared` is the failure of the whole batch, if it failed. */
static void answer(const Batch *batch, Ticket *ticket, Failure *shared)
{
    Failure *failed = ticket->failed ? ticket->failed : shared;
    if (!ticket->response)
        log_failure(TRITONBACKEND_ResponseNew(&ticket->response, ticket->request));
    if (ticket->response)
        log_failure(TRITONBACKEND_ResponseSend(ticket->response, RESPONSE_FINAL, failed));
    log_failure(TRITONBACKEND_ModelInstanceReportStatistics(batch->instance->server, ticket->request, !failed,
                                                            batch->start, batch->compute_start, batch->compute_end,
                                                            now()));
    log_failure(TRITONBACKEND_RequestRelease(ticket->request, RELEASE_ALL));
    if (ticket->failed)
        TRITONSERVER_ErrorDelete(ticket->failed);
}

/* If kiln refuses a batch, each half is tried by itself, until the failure belongs to one request. */
static void serve(Instance *instance, Scratch *scratch, Ticket *tickets, size_t count)
{
    const uint64_t start = now();
    Batch batch = {instance, scratch, tickets, count, .start = start, .compute_start = start, .compute_end = start};
    Failure *failed = tickets->failed ? NULL : run_batch(&batch);
    if (count > 1 && !batch.has_run) {
        serve(instance, scratch, tickets, count / 2);
        serve(instance, scratch, tickets + count / 2, count - count / 2);
    } else {
        for (size_t i = 0; i < count; i++)
            answer(&batch, &tickets[i], failed);
    }
    if (failed)
        TRITONSERVER_ErrorDelete(failed);
    else if (batch.has_run)
        log_failure(TRITONBACKEND_ModelInstanceReportBatchStatistics(instance->server, batch.rows, start,
                                                                     batch.compute_start, batch.compute_end, now()));
}

static bool can_join(const Instance *instance, const Ticket *first, const Ticket *other)
{
    if (!instance->is_batched || first->failed || other->failed)
        return false;
    for (int i = 0; i < instance->input_count; i++) {
        const kiln_tensor *a = &first->inputs[i].tensor, *b = &other->inputs[i].tensor;
        if (a->rank != b->rank || memcmp(a->dims + 1, b->dims + 1, (a->rank - 1) * sizeof *a->dims) != 0)
            return false;
    }
    return true;
}

Failure *instance_execute(Instance *instance, Request **requests, uint32_t count)
{
    Scratch scratch = {0};
    Ticket *tickets;
    ALLOCATE(&scratch, tickets, count);
    for (uint32_t i = 0; i < count; i++) {
        tickets[i].request = requests[i];
        tickets[i].failed = read_request(instance, &scratch, &tickets[i]);
    }
    for (uint32_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && can_join(instance, &tickets[first], &tickets[end]))
            end++;
        serve(instance, &scratch, tickets + first, end - first);
    }
    scratch_free(&scratch);
    return NULL;
}

/* ---- Instances ---- */

Failure *instance_create(ServerInstance *server, kiln_engine *engine, bool is_batched, Instance **created)
{
    const int input_count = kiln_engine_input_count(engine), output_count = kiln_engine_output_count(engine);
    Instance *instance;
    OBTAIN(instance, calloc(1, sizeof *instance + (input_count + output_count) * sizeof(Staging)));
    *instance = (Instance){server, engine, NULL, NULL, is_batched, input_count, output_count};
    *created = instance;
    if (kiln_engine_gpu(engine) != ON_CPU)
        TRY_KILN(kiln_gpu_open, kiln_engine_gpu(engine), &instance->gpu);
    TRY_KILN(kiln_context_create, engine, &instance->context);
    return NULL;
}

void instance_destroy(Instance *instance)
{
    if (!instance)
        return;
    kiln_context_destroy(instance->context);
    for (int i = 0; i < instance->input_count + instance->output_count; i++)
        staging_free(instance->gpu, &instance->stagings[i]);
    kiln_gpu_close(instance->gpu);
    free(instance);
}
