/* A stand-in for NVIDIA's driver, to test what the host does with it. It has two GPUs whose memory is the host's.
 * Copies happen at once, and kernels compute nothing. It aborts on what the real one would refuse or get wrong.
 *
 * FAKE_CUDA_VERSION (12040), FAKE_CUDA_CAPABILITY (90) and FAKE_CUDA_BYTES (no limit) describe it. With
 * FAKE_CUDA_CHECKS_SOURCES=1, a copy from the GPU must start where one of its allocations does. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#pragma GCC visibility push(default)

typedef struct FakeCounts {
    long objects, bytes; /* that are alive */
    long launches, graph_launches, captures, device_copies, waits, changed_nodes;
    long handovers, races; /* waits for an event, and kernels that might have overtaken the one before */
    void *last_stream;     /* that ran a kernel */
} FakeCounts;

FakeCounts fake_counts(void);
/* Whether any kernel since the last fake_forget() had this address among its arguments. */
bool fake_has_seen(const void *address);
void fake_forget(void);
/* How often memory has been freed or a kernel loaded, either of which may wait for all of a real GPU. */
long fake_stalls(void);
/* Calls it once, when this thread next loads a kernel. */
void fake_during_next_load(void (*interruption)(void *), void *state);

int cuCtxGetCurrent(void **context);
int cuCtxSetCurrent(void *context);
int cuDevicePrimaryCtxRetain(void **context, int ordinal);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamDestroy_v2(void *stream);

#pragma GCC visibility pop
