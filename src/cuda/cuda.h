/* The back end for NVIDIA GPUs. The driver and NVRTC are loaded at run time, so kiln starts without them. */
#pragma once

#include "plan/backend.h"

extern const Backend cuda_backend;

/* Fails, saying why, unless there is a driver and a GPU. */
Status cuda_find_gpu(Error *err);
/* Gives this thread back the CUDA context that it had before kiln used a GPU. */
void cuda_restore_context(void);
/* A new object: "gpus", and "driver" and "nvrtc", each with its "version" or its "problem". */
json_t *cuda_examine(void);
