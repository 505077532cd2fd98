/* The back end for NVIDIA GPUs. The driver and NVRTC are loaded at run time, so kiln starts without them. */
#pragma once

#include "plan/backend.h"

extern const Backend cuda_backend;

/* Fails, saying why, unless there is a driver and a GPU. */
Status cuda_find_gpu(Error *err);
/* Gives this thread back the CUDA context that it had before kiln used a GPU. */
void cuda_restore_context(void);
/* A new object: "gpus", and "driver" with its "version" or its "problem". */
json_t *cuda_examine(void);
/* Compiles a kernel for a target such as "sm_86". A new object: NVRTC's "version" and "path", and any "problem". */
json_t *cuda_try_compiler(Arena *arena, const char *target);
/* Also runs it on a GPU. A new object: "is_right", or the "problem". */
json_t *cuda_try_gpu(Arena *arena, int index, const char *target);
