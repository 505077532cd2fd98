/* The part of the CUDA driver that kiln uses, declared here so that building needs no toolkit. */
#pragma once

#include <stddef.h>

#include "base/arena.h"

typedef struct CudaObject *Handle; /* a context, stream, event, module, function or graph */

typedef struct TensorMap {
    _Alignas(64) uint64_t opaque[16];
} TensorMap;

typedef struct LaunchAttribute {
    int id;
    _Alignas(8) int value[16];
} LaunchAttribute;

typedef struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    Handle stream;
    LaunchAttribute *attributes;
    unsigned attribute_count;
} LaunchConfig;

typedef struct KernelNode {
    Handle function;
    unsigned grid[3], block[3], shared_bytes;
    void **arguments, **extra;
} KernelNode;

enum {
    CUDA_UNTIMED_EVENT = 2,
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_CLOCK = 13,
    CUDA_MULTIPROCESSORS = 16,
    CUDA_MEMORY_CLOCK = 36,
    CUDA_BUS_WIDTH = 37,
    CUDA_MAJOR = 75,
    CUDA_MINOR = 76,
    CUDA_MAX_DYNAMIC_SHARED = 8,
    CUDA_DEPENDENT_LAUNCH = 6,
    CUDA_NON_BLOCKING = 1,
    CUDA_CAPTURE_RELAXED = 2,
};

// NOLINTBEGIN(bugprone-macro-parentheses): these are declarations
#define DRIVER_FUNCTIONS(X)                                                                                            \
    X(init, cuInit, unsigned)                                                                                          \
    X(version, cuDriverGetVersion, int *)                                                                              \
    X(error_text, cuGetErrorString, int, const char **)                                                                \
    X(device_count, cuDeviceGetCount, int *)                                                                           \
    X(device_get, cuDeviceGet, int *, int)                                                                             \
    X(device_name, cuDeviceGetName, char *, int, int)                                                                  \
    X(device_attribute, cuDeviceGetAttribute, int *, int, int)                                                         \
    X(context_retain, cuDevicePrimaryCtxRetain, Handle *, int)                                                         \
    X(context_set, cuCtxSetCurrent, Handle)                                                                            \
    X(context_get, cuCtxGetCurrent, Handle *)                                                                          \
    X(device_memory, cuDeviceTotalMem_v2, size_t *, int)                                                               \
    X(copy, cuMemcpyDtoDAsync_v2, void *, const void *, size_t, Handle)                                                \
    X(stream_follow, cuStreamWaitEvent, Handle, Handle, unsigned)                                                      \
    X(stream_is_capturing, cuStreamIsCapturing, Handle, int *)                                                         \
    X(capture_state, cuStreamGetCaptureInfo_v2, Handle, int *, uint64_t *, Handle *, const Handle **, size_t *)        \
    X(graph_change_kernel, cuGraphExecKernelNodeSetParams, Handle, Handle, const KernelNode *)                         \
    X(allocate, cuMemAlloc_v2, void **, size_t)                                                                        \
    X(free, cuMemFree_v2, void *)                                                                                      \
    X(allocate_host, cuMemAllocHost_v2, void **, size_t)                                                               \
    X(free_host, cuMemFreeHost, void *)                                                                                \
    X(upload, cuMemcpyHtoDAsync_v2, void *, const void *, size_t, Handle)                                              \
    X(download, cuMemcpyDtoHAsync_v2, void *, const void *, size_t, Handle)                                            \
    X(stream_create, cuStreamCreate, Handle *, unsigned)                                                               \
    X(stream_destroy, cuStreamDestroy_v2, void *)                                                                      \
    X(stream_wait, cuStreamSynchronize, Handle)                                                                        \
    X(capture_begin, cuStreamBeginCapture_v2, Handle, int)                                                             \
    X(capture_end, cuStreamEndCapture, Handle, Handle *)                                                               \
    X(graph_instantiate, cuGraphInstantiateWithFlags, Handle *, Handle, unsigned long long)                            \
    X(graph_destroy, cuGraphDestroy, void *)                                                                           \
    X(graph_launch, cuGraphLaunch, Handle, Handle)                                                                     \
    X(instance_destroy, cuGraphExecDestroy, void *)                                                                    \
    X(event_create, cuEventCreate, Handle *, unsigned)                                                                 \
    X(event_destroy, cuEventDestroy_v2, void *)                                                                        \
    X(event_record, cuEventRecord, Handle, Handle)                                                                     \
    X(event_interval, cuEventElapsedTime, float *, Handle, Handle)                                                     \
    X(module_load, cuModuleLoadData, Handle *, const void *)                                                           \
    X(module_unload, cuModuleUnload, void *)                                                                           \
    X(module_function, cuModuleGetFunction, Handle *, Handle, const char *)                                            \
    X(function_attribute, cuFuncSetAttribute, Handle, int, int)                                                        \
    X(launch, cuLaunchKernelEx, const LaunchConfig *, Handle, void **, void **)                                        \
    X(encode_windows, cuTensorMapEncodeIm2col, TensorMap *, int, unsigned, void *, const uint64_t *, const uint64_t *, \
      const int *, const int *, uint32_t, uint32_t, const uint32_t *, int, int, int, int)                              \
    X(encode_map, cuTensorMapEncodeTiled, TensorMap *, int, unsigned, void *, const uint64_t *, const uint64_t *,      \
      const uint32_t *, const uint32_t *, int, int, int, int)

#define DRIVER_MEMBER(name, symbol, ...) int (*name)(__VA_ARGS__);
// NOLINTEND(bugprone-macro-parentheses)

/* The driver, and one GPU's primary context. */
typedef struct Driver {
    DRIVER_FUNCTIONS(DRIVER_MEMBER)
    Handle context;
    int ordinal;
} Driver;

/* Loads the library, and counts the GPUs. */
Status driver_load(Driver *driver, int *gpu_count, Error *err);

/* Fails in a child of the process that started the driver, where any call into it may hang. */
Status driver_check_process(Error *err);

/* Turns a result into a status. `doing` completes "could not ...". */
Status driver_check(const Driver *driver, int result, const char *doing, Error *err);

/* Makes the driver's context this thread's, and gives the driver. driver_restore_context puts back the one that the
 * thread had, so that the program's own CUDA calls still go to the GPU that it chose. */
const Driver *driver_enter(const Driver *driver);
void driver_restore_context(void);

/* Calls `release(object)` in the driver's context when the arena goes. */
void driver_own(Arena *arena, const Driver *driver, int (*release)(void *), void *object);

Status driver_allocate(Arena *arena, const Driver *driver, size_t bytes, void **address, Error *err);
