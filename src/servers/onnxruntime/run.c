/* Running a part on ONNX Runtime's tensors, where they lie. */
#include "servers/onnxruntime/memory.h"
#include "servers/onnxruntime/provider.h"

/* Older releases do not tell a plug-in's copies which stream another provider's work is on. */
enum { RELEASE_THAT_PASSES_STREAMS = 32 };

/* What one run needs. A part has as many as have run at once. */
struct Runner {
    Runner *next;
    const Part *part;
    kiln_context *context;
    kiln_tensor *inputs;
    int64_t (*dims)[MOST_AXES];
    void **uploads; /* for each input, its copy on the GPU if it came in host memory */
    OrtKernelContext *kernel;
    OrtStatus *status; /* of placing an output */
    bool must_wait;
};

static _Thread_local bool may_return_early;

void allow_early_return(bool is_allowed)
{
    may_return_early = is_allowed;
}

/* ---- Runners. These need the part's lock. ---- */

static OrtStatus *take_runner(Part *part, Runner **taken)
{
    Runner *runner = part->idle_runners;
    if (runner) {
        part->idle_runners = runner->next;
    } else {
        ALLOCATE(&part->scratch, runner, 1);
        ALLOCATE(&part->scratch, runner->inputs, part->inputs.count);
        ALLOCATE(&part->scratch, runner->dims, part->inputs.count);
        ALLOCATE(&part->scratch, runner->uploads, part->inputs.count);
        runner->part = part;
    }
    *taken = runner;
    return NULL;
}

static OrtStatus *create_context(Part *part, Runner *runner)
{
    if (!part->engine)
        TRY(part_build_on(part, runner->inputs));
    TRY_KILN(kiln_context_create, part->engine, &runner->context);
    return NULL;
}

void part_release_runners(Part *part)
{
    for (const Runner *runner = part->idle_runners; runner; runner = runner->next)
        kiln_context_destroy(runner->context);
}

/* ---- A run ---- */

static void note_address(Runner *runner, const void *address)
{
    if (!runner->must_wait)
        runner->must_wait = memory_is_pooled(runner->part->provider->ordinal, address);
}

/* What follows from a node on the CPU arrives in host memory: the MemcpyFromHost that ONNX Runtime lends to plug-ins
 * allocates its result there. */
static OrtStatus *upload(Runner *runner, size_t index)
{
    const Provider *provider = runner->part->provider;
    kiln_tensor *input = &runner->inputs[index];
    const size_t bytes = kiln_tensor_bytes(input);
    if (!bytes)
        return NULL;
    OrtAllocator *allocator = memory_allocator(provider->ordinal);
    OBTAIN(runner->uploads[index], allocator->Alloc(allocator, bytes));
    void *stream = kiln_gpu_stream(provider->gpu);
    TRY_KILN(kiln_gpu_copy, provider->gpu, KILN_HOST_TO_DEVICE, runner->uploads[index], input->data, bytes, stream);
    TRY_KILN(kiln_gpu_wait, provider->gpu, stream);
    input->data = runner->uploads[index];
    return NULL;
}

static void free_uploads(Runner *runner)
{
    for (size_t i = 0; i < runner->part->inputs.count; i++) {
        if (!runner->uploads[i])
            continue;
        OrtAllocator *allocator = memory_allocator(runner->part->provider->ordinal);
        allocator->Free(allocator, runner->uploads[i]);
        runner->uploads[i] = NULL;
    }
}

static OrtStatus *read_inputs(Runner *runner)
{
    const Part *part = runner->part;
    for (size_t i = 0; i < part->inputs.count; i++) {
        const OrtValue *value;
        TRY(ort->KernelContext_GetInput(runner->kernel, part->input_places[i], &value));
        TRY(view_tensor(value, runner->dims[i], &runner->inputs[i]));
        if (part->provider->gpu && memory_is_on_host(value))
            TRY(upload(runner, i));
        note_address(runner, runner->inputs[i].data);
    }
    return NULL;
}

static void *place_output(void *user, int index, const kiln_tensor *output)
{
    Runner *runner = user;
    OrtValue *value;
    void *address = NULL;
    if (!runner->status)
        runner->status = ort->KernelContext_GetOutput(runner->kernel, index, output->dims, output->rank, &value);
    if (!runner->status)
        runner->status = ort->GetTensorMutableData(value, &address);
    note_address(runner, address);
    return address;
}

/* A session has a stream of its own only when another provider, such as CUDA's, shares the GPU. Its nodes may still
 * be computing this part's inputs. */
static OrtStatus *wait_for_other_providers(const Runner *runner)
{
    void *stream = NULL;
    TRY(ort->KernelContext_GetGPUComputeStream(runner->kernel, &stream));
    if (!stream)
        return NULL;
    const Provider *provider = runner->part->provider;
    if (ort_release < RELEASE_THAT_PASSES_STREAMS && !provider->feeder.is_whole)
        return failure(ORT_FAIL, "sharing a model with another provider for GPUs needs ONNX Runtime 1.%d",
                       RELEASE_THAT_PASSES_STREAMS);
    TRY_KILN(kiln_gpu_wait, provider->gpu, stream);
    return NULL;
}

static OrtStatus *run_on(Part *part, Runner *runner)
{
    const Provider *provider = part->provider;
    void *stream = provider->settings.stream;
    runner->must_wait = !may_return_early || !stream || !provider->gpu || !provider->feeder.is_whole;
    runner->status = NULL;
    if (provider->gpu)
        TRY(wait_for_other_providers(runner));
    TRY(read_inputs(runner));
    if (!runner->context) {
        pthread_mutex_lock(&part->lock);
        OrtStatus *status = create_context(part, runner);
        pthread_mutex_unlock(&part->lock);
        TRY(status);
    }
    const kiln_call call = {runner->inputs, (int)part->inputs.count, .place_output = place_output, .user = runner,
                            .stream = stream};
    kiln_error error;
    const kiln_status status = kiln_context_enqueue(runner->context, &call, &error);
    if (status != KILN_OK || runner->status) {
        kiln_context_wait(runner->context, NULL); /* what was queued still uses the tensors */
        return runner->status ? runner->status : kiln_failure(status, &error);
    }
    if (runner->must_wait)
        TRY_KILN(kiln_context_wait, runner->context);
    return NULL;
}

OrtStatus *part_run(Part *part, OrtKernelContext *kernel)
{
    Runner *runner = NULL;
    pthread_mutex_lock(&part->lock);
    OrtStatus *status = take_runner(part, &runner);
    pthread_mutex_unlock(&part->lock);
    TRY(status);
    runner->kernel = kernel;
    status = run_on(part, runner);
    free_uploads(runner);
    pthread_mutex_lock(&part->lock);
    runner->next = part->idle_runners;
    part->idle_runners = runner;
    pthread_mutex_unlock(&part->lock);
    return status;
}
