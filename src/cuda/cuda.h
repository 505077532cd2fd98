/* The back end for NVIDIA GPUs. The driver and NVRTC are loaded at run time, so kiln starts without them. */
#pragma once

#include "plan/backend.h"

extern const Backend cuda_backend;

/* Whether there is a driver and a GPU. */
bool cuda_is_present(void);
