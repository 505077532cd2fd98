/* The GPU memory that ONNX Runtime holds tensors in, and its copies to and from there. One pool for each GPU serves
 * all sessions, and lasts as long as the process, since a tensor may outlive its session. */
#pragma once

#include "servers/onnxruntime/host.h"

enum { MOST_GPUS = 16, NVIDIA_VENDOR = 0x10de };

/* Does not open the GPU. */
OrtStatus *memory_describe(int ordinal, const OrtMemoryInfo **info);
/* Opens the GPU, if nothing has yet. */
OrtStatus *memory_gpu(int ordinal, kiln_gpu **gpu);
OrtAllocator *memory_allocator(int ordinal);
OrtDataTransferImpl *memory_copier(void);
/* Until it is called again, this thread's copies follow the work on `stream`, which may be null. */
void memory_copy_on(void *stream);

bool memory_is_on_host(const OrtValue *value);
/* Whether the address lies in the pool, where ONNX Runtime may use it again as soon as a run returns. */
bool memory_is_pooled(int ordinal, const void *address);
/* Gives the blocks that are not in use back to the driver. */
void memory_trim(int ordinal);
