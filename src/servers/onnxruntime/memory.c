#include "servers/onnxruntime/memory.h"

#include <pthread.h>

/* Allocating through the driver takes longer than a small model runs, so blocks are kept. */
typedef struct Block {
    struct Block *next;
    char *address;
    size_t bytes;
    /* Of another provider, whose work on the block may still be queued when it is freed. Only that stream may have it
     * again. Null for kiln's own, which is over by then. */
    const void *stream;
    bool is_used;
} Block;

typedef struct Pool {
    OrtAllocator allocator;
    int ordinal;
    OrtMemoryInfo *info;
    kiln_gpu *gpu;
    Block *blocks;
} Pool;

static Pool pools[MOST_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* ---- Blocks. These need the lock. ---- */

static void free_unused(Pool *pool)
{
    for (Block **link = &pool->blocks; *link;) {
        Block *block = *link;
        if (block->is_used) {
            link = &block->next;
            continue;
        }
        *link = block->next;
        kiln_gpu_free(pool->gpu, KILN_DEVICE_MEMORY, block->address);
        free(block);
    }
}

static Block *add_block(Pool *pool, size_t bytes, const void *stream)
{
    void *address;
    if (kiln_gpu_allocate(pool->gpu, KILN_DEVICE_MEMORY, bytes, &address, NULL) != KILN_OK) {
        free_unused(pool);
        if (kiln_gpu_allocate(pool->gpu, KILN_DEVICE_MEMORY, bytes, &address, NULL) != KILN_OK)
            return NULL;
    }
    Block *block = malloc(sizeof *block);
    if (!block) {
        kiln_gpu_free(pool->gpu, KILN_DEVICE_MEMORY, address);
        return NULL;
    }
    *block = (Block){pool->blocks, address, bytes, stream};
    return pool->blocks = block;
}

/* Sizes are powers of two, so that tensors of changing shapes share a few blocks. */
static Block *find_block(Pool *pool, size_t size, const void *stream)
{
    size_t bytes = 256;
    while (bytes < size)
        bytes *= 2;
    for (Block *block = pool->blocks; block; block = block->next)
        if (!block->is_used && block->bytes == bytes && block->stream == stream)
            return block;
    return add_block(pool, bytes, stream);
}

/* ---- The allocator ---- */

static void *allocate_on_stream(OrtAllocator *allocator, size_t size, OrtSyncStream *stream)
{
    Pool *pool = (Pool *)allocator;
    if (!size || size > SIZE_MAX / 2 || discard(memory_gpu(pool->ordinal, &(kiln_gpu *){NULL})))
        return NULL;
    pthread_mutex_lock(&lock);
    Block *block = find_block(pool, size, stream);
    if (block)
        block->is_used = true;
    pthread_mutex_unlock(&lock);
    return block ? block->address : NULL;
}

static void *allocate(OrtAllocator *allocator, size_t size)
{
    return allocate_on_stream(allocator, size, NULL);
}

static void release(OrtAllocator *allocator, void *address)
{
    pthread_mutex_lock(&lock);
    for (Block *block = ((Pool *)allocator)->blocks; block; block = block->next)
        if (block->address == address)
            block->is_used = false;
    pthread_mutex_unlock(&lock);
}

static const OrtMemoryInfo *get_info(const OrtAllocator *allocator)
{
    return ((const Pool *)allocator)->info;
}

OrtStatus *memory_describe(int ordinal, const OrtMemoryInfo **info)
{
    Pool *pool = &pools[ordinal];
    OrtStatus *status = NULL;
    pthread_mutex_lock(&lock);
    if (!pool->info) {
        pool->allocator = (OrtAllocator){
            INTERFACE_VERSION, allocate, release, get_info, .Reserve = allocate, .AllocOnStream = allocate_on_stream};
        pool->ordinal = ordinal;
        /* With no alignment named, this is the same device as the CUDA provider's and as a binding's "cuda". */
        status = ort->CreateMemoryInfo_V2("kiln", OrtMemoryInfoDeviceType_GPU, NVIDIA_VENDOR, ordinal,
                                          OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator, &pool->info);
    }
    *info = pool->info;
    pthread_mutex_unlock(&lock);
    return status;
}

OrtStatus *memory_gpu(int ordinal, kiln_gpu **gpu)
{
    kiln_error error;
    kiln_status status = KILN_OK;
    pthread_mutex_lock(&lock);
    if (!pools[ordinal].gpu)
        status = kiln_gpu_open(ordinal, &pools[ordinal].gpu, &error);
    *gpu = pools[ordinal].gpu;
    pthread_mutex_unlock(&lock);
    return status == KILN_OK ? NULL : kiln_failure(status, &error);
}

OrtAllocator *memory_allocator(int ordinal)
{
    return &pools[ordinal].allocator;
}

bool memory_is_pooled(int ordinal, const void *address)
{
    bool is_pooled = false;
    pthread_mutex_lock(&lock);
    for (const Block *block = pools[ordinal].blocks; block; block = block->next)
        is_pooled |= (uintptr_t)address - (uintptr_t)block->address < block->bytes;
    pthread_mutex_unlock(&lock);
    return is_pooled;
}

void memory_trim(int ordinal)
{
    pthread_mutex_lock(&lock);
    free_unused(&pools[ordinal]);
    pthread_mutex_unlock(&lock);
}

/* ---- Copies ---- */

static _Thread_local void *callers_stream;

void memory_copy_on(void *stream)
{
    callers_stream = stream;
}

static bool is_gpu(const OrtMemoryDevice *device)
{
    return ort_ep->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
           ort_ep->MemoryDevice_GetVendorId(device) == NVIDIA_VENDOR &&
           ort_ep->MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_DEFAULT &&
           ort_ep->MemoryDevice_GetDeviceId(device) < MOST_GPUS;
}

static bool is_host(const OrtMemoryDevice *device)
{
    return ort_ep->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU ||
           ort_ep->MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

bool memory_is_on_host(const OrtValue *value)
{
    return is_host(ort_ep->Value_GetMemoryDevice(value));
}

static bool can_copy(const OrtDataTransferImpl *copier, const OrtMemoryDevice *from, const OrtMemoryDevice *to)
{
    (void)copier;
    return (is_gpu(from) && (is_gpu(to) || is_host(to))) || (is_host(from) && is_gpu(to));
}

/* Waits for the copy, since no stream of ONNX Runtime's orders it before kiln's work. */
static OrtStatus *copy_tensor(const OrtValue *from, OrtValue *to, OrtSyncStream *given)
{
    const OrtMemoryDevice *source = ort_ep->Value_GetMemoryDevice(from), *target = ort_ep->Value_GetMemoryDevice(to);
    kiln_direction direction = KILN_DEVICE_TO_DEVICE;
    if (is_host(source))
        direction = KILN_HOST_TO_DEVICE;
    else if (is_host(target))
        direction = KILN_DEVICE_TO_HOST;
    kiln_gpu *gpu;
    const void *source_data;
    void *target_data;
    size_t bytes;
    TRY(memory_gpu((int)ort_ep->MemoryDevice_GetDeviceId(is_gpu(source) ? source : target), &gpu));
    TRY(ort->GetTensorData(from, &source_data));
    TRY(ort->GetTensorMutableData(to, &target_data));
    TRY(ort->GetTensorSizeInBytes(from, &bytes));
    void *stream = callers_stream ? callers_stream : kiln_gpu_stream(gpu);
    if (given)
        stream = ort->SyncStream_GetHandle(given);
    TRY_KILN(kiln_gpu_copy, gpu, direction, target_data, source_data, bytes, stream);
    TRY_KILN(kiln_gpu_wait, gpu, stream);
    return NULL;
}

static OrtStatus *copy_tensors(OrtDataTransferImpl *copier, const OrtValue **from, OrtValue **to,
                               OrtSyncStream **streams, size_t count)
{
    (void)copier;
    for (size_t i = 0; i < count; i++)
        TRY(copy_tensor(from[i], to[i], streams ? streams[i] : NULL));
    return NULL;
}

static void keep_copier(OrtDataTransferImpl *copier)
{
    (void)copier;
}

OrtDataTransferImpl *memory_copier(void)
{
    static OrtDataTransferImpl copier = {INTERFACE_VERSION, keep_copier, can_copy, copy_tensors};
    return &copier;
}
