#include "fake_cuda.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cuda/device/driver.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC visibility push(default)
// NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter)

enum { GPUS = 2, WORDS = 32, MOST_NODES = 1024, MOST_SEEN = 1 << 16, ALIGNMENT = 256 };

typedef struct Launch {
    uintptr_t words[WORDS]; /* the first of its arguments */
} Launch;

/* A stream, an event, a module or a graph. */
struct CudaObject {
    void *context;
    double time;
    long follows; /* the last of this thread's kernels that is sure to be over first */
    Launch *nodes;
    int node_count;
    Handle source, last; /* of an instance, its graph; of a stream, the graph and the node that it is capturing */
};

static char contexts[GPUS];
static _Thread_local void *current;
static _Thread_local FakeCounts counts;
static _Thread_local uintptr_t *seen;
static _Thread_local int seen_count;
static _Thread_local long kernels_run, kernels_awaited;
static _Thread_local void (*load_interruption)(void *), *load_state;
static atomic_long objects, bytes, stalls;

static long setting(const char *name, long usual)
{
    return getenv(name) ? strtol(getenv(name), NULL, 10) : usual;
}

static void require(bool holds, const char *rule)
{
    if (!holds) {
        fprintf(stderr, "fake driver: %s\n", rule);
        abort();
    }
}

static int create(Handle *object)
{
    require(current, "there is no current context");
    *object = calloc(1, sizeof **object);
    (*object)->context = current;
    objects++;
    return 0;
}

static int destroy(Handle object)
{
    require(object->context == current, "an object belongs to another context");
    free(object->nodes);
    free(object);
    objects--;
    return 0;
}

static void execute(const Launch *launch, Handle stream)
{
    counts.last_stream = stream;
    counts.races += stream->follows < kernels_run && kernels_awaited < kernels_run;
    stream->follows = ++kernels_run;
    for (int i = 0; seen && i < WORDS && seen_count < MOST_SEEN; i++)
        seen[seen_count++] = launch->words[i];
}

FakeCounts fake_counts(void)
{
    counts.objects = objects;
    counts.bytes = bytes;
    return counts;
}

bool fake_has_seen(const void *address)
{
    for (int i = 0; i < seen_count; i++)
        if (seen[i] == (uintptr_t)address)
            return true;
    return false;
}

void fake_forget(void)
{
    static uintptr_t room[MOST_SEEN];
    seen = room;
    seen_count = 0;
}

long fake_stalls(void)
{
    return stalls;
}

void fake_during_next_load(void (*interruption)(void *), void *state)
{
    load_interruption = interruption;
    load_state = state;
}

int cuModuleLoadData(Handle *module, const void *code)
{
    void (*const interruption)(void *) = load_interruption;
    load_interruption = NULL;
    stalls++;
    if (interruption)
        interruption(load_state);
    return create(module);
}

// clang-format off
int cuInit(unsigned flags) { return 0; }
int cuGetExportTable(const void **table, const void *id) { *table = NULL; return 1; } /* NVRTC asks */
int cuDriverGetVersion(int *version) { *version = (int)setting("FAKE_CUDA_VERSION", 13000); return 0; }
int cuGetErrorString(int error, const char **text) { *text = "out of memory"; return 0; }
int cuDeviceGetCount(int *count) { *count = GPUS; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Fake GPU"); return 0; }
int cuDeviceTotalMem_v2(size_t *total, int device) { *total = (size_t)8e9; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int ordinal) { *context = &contexts[ordinal]; return 0; }
int cuCtxGetCurrent(void **context) { *context = current; return 0; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size, Handle stream) { memcpy(to, from, size); return 0; }
int cuStreamCreate(void **stream, unsigned flags) { return create((Handle *)stream); }
int cuStreamDestroy_v2(void *stream) { return destroy(stream); }
int cuStreamIsCapturing(Handle stream, int *status) { *status = stream->source != NULL; return 0; }
int cuStreamEndCapture(Handle stream, Handle *graph) { *graph = stream->source; stream->source = NULL; return 0; }
int cuGraphDestroy(Handle graph) { return destroy(graph); }
int cuGraphExecDestroy(Handle graph) { return destroy(graph); }
int cuEventCreate(Handle *event, unsigned flags) { return create(event); }
int cuEventDestroy_v2(Handle event) { return destroy(event); }
int cuEventElapsedTime(float *time, Handle from, Handle to) { *time = (float)(to->time - from->time); return 0; }
int cuModuleUnload(Handle module) { return destroy(module); }
int cuModuleGetFunction(Handle *function, Handle module, const char *name) { *function = module; return 0; }
int cuFuncSetAttribute(Handle function, int attribute, int value) { return 0; }
// clang-format on

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    const int capability = (int)setting("FAKE_CUDA_CAPABILITY", 90);
    *value = attribute == CUDA_MAJOR ? capability / 10 : attribute == CUDA_MINOR ? capability % 10 : 100;
    return 0;
}

int cuMemAllocHost_v2(void **address, size_t size)
{
    require(current && size, "an allocation needs a context and a size");
    size_t *header = NULL;
    if (posix_memalign((void **)&header, ALIGNMENT, ALIGNMENT + size))
        return CUDA_OUT_OF_MEMORY;
    bytes += (long)(*header = size);
    *address = memset((char *)header + ALIGNMENT, 0, size);
    ((void **)*address)[-1] = *address;
    return 0;
}

int cuMemFree_v2(void *address)
{
    size_t *header = (size_t *)((char *)address - ALIGNMENT);
    stalls++;
    bytes -= (long)*header;
    free(header);
    return 0;
}

int cuMemAlloc_v2(void **address, size_t size)
{
    return bytes + (long)size > setting("FAKE_CUDA_BYTES", INT64_MAX) ? CUDA_OUT_OF_MEMORY
                                                                      : cuMemAllocHost_v2(address, size);
}

int cuMemFreeHost(void *address) __attribute__((alias("cuMemFree_v2")));

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size, Handle stream)
{
    if (setting("FAKE_CUDA_CHECKS_SOURCES", 0))
        require(((const void *const *)from)[-1] == from, "a copy from the GPU reads the host's memory");
    memcpy(to, from, size);
    return 0;
}

int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t size, Handle stream)
{
    counts.device_copies++;
    return cuMemcpyDtoHAsync_v2(to, from, size, stream);
}

int cuStreamSynchronize(Handle stream)
{
    counts.waits++;
    if (stream && stream->follows > kernels_awaited)
        kernels_awaited = stream->follows;
    return 0;
}

int cuStreamWaitEvent(Handle stream, Handle event, unsigned flags)
{
    counts.handovers++;
    if (event->follows > stream->follows)
        stream->follows = event->follows;
    return 0;
}

/* With FAKE_CUDA_SHARED=N, every kernel takes 0.1 ms, and another program has the GPU for 2 ms after one in N. */
static double milliseconds_now(void)
{
    static _Thread_local double elsewhere;
    static _Thread_local unsigned seed;
    const long rarity = setting("FAKE_CUDA_SHARED", 0);
    if (rarity) {
        elsewhere += rand_r(&seed) % rarity ? 0 : 2;
        return 0.1 * (double)kernels_run + elsewhere;
    }
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec * 1e-6;
}

int cuEventRecord(Handle event, Handle stream)
{
    event->time = milliseconds_now();
    event->follows = stream->follows;
    return 0;
}

int cuTensorMapEncodeTiled(TensorMap *map, int type, unsigned rank, void *address)
{
    require((uintptr_t)map % 64 == 0 && (uintptr_t)address % 16 == 0, "a tensor map is not aligned");
    *map = (TensorMap){{(uintptr_t)address}};
    return 0;
}

int cuTensorMapEncodeIm2col(TensorMap *map, int type, unsigned rank, void *address)
    __attribute__((alias("cuTensorMapEncodeTiled")));

int cuLaunchKernelEx(const LaunchConfig *config, Handle function, void **arguments, void **extra)
{
    Handle stream = config->stream, graph = stream->source;
    require(function->context == current && stream->context == current, "a launch mixes contexts");
    if (graph) {
        require(graph->node_count < MOST_NODES, "the graph is too large for the fake");
        memcpy(stream->last = (Handle)&graph->nodes[graph->node_count++], *arguments, sizeof(Launch));
    } else {
        counts.launches++;
        execute(*arguments, stream);
    }
    return 0;
}

int cuStreamBeginCapture_v2(Handle stream, int mode)
{
    counts.captures++;
    create(&stream->source);
    stream->source->nodes = calloc(MOST_NODES, sizeof(Launch));
    return 0;
}

int cuStreamGetCaptureInfo_v2(Handle stream, int *status, uint64_t *id, Handle *graph, const Handle **nodes,
                              size_t *count)
{
    *nodes = &stream->last;
    *count = *status = stream->source != NULL;
    return 0;
}

int cuGraphInstantiateWithFlags(Handle *instance, Handle graph, unsigned long long flags)
{
    create(instance);
    (*instance)->nodes = memcpy(calloc(MOST_NODES, sizeof(Launch)), graph->nodes, graph->node_count * sizeof(Launch));
    (*instance)->node_count = graph->node_count;
    (*instance)->source = graph;
    return 0;
}

int cuGraphExecKernelNodeSetParams(Handle instance, Handle node, const KernelNode *kernel)
{
    counts.changed_nodes++;
    memcpy(&instance->nodes[(Launch *)node - instance->source->nodes], *kernel->arguments, sizeof(Launch));
    return 0;
}

int cuGraphLaunch(Handle instance, Handle stream)
{
    counts.graph_launches++;
    for (int i = 0; i < instance->node_count; i++)
        execute(&instance->nodes[i], stream);
    return 0;
}
// NOLINTEND(misc-unused-parameters,readability-non-const-parameter)
