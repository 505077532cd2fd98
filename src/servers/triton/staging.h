/* Joining the pieces of a tensor, which may lie anywhere, on the engine's device; and handing pieces out again. */
#pragma once

#include "servers/triton/common.h"

/* One of Triton's buffers. */
typedef struct Piece {
    void *data;
    size_t bytes;
    MemoryType memory;
    int64_t ordinal; /* of its GPU */
} Piece;

/* Room for one tensor of a batch. A zeroed one is empty. */
typedef struct Staging {
    char *device; /* which is the host, for an engine on the CPU */
    char *pinned; /* for an engine on a GPU, through which the pieces in host memory go in one copy */
    size_t capacity;
} Staging;

/* `gpu` is the engine's, and null on the CPU. Copies are queued on its stream. */
Failure *staging_reserve(kiln_gpu *gpu, Staging *staging, size_t bytes);
void staging_free(kiln_gpu *gpu, Staging *staging);

/* Puts the pieces one after another. */
Failure *staging_gather(kiln_gpu *gpu, Staging *staging, const Piece *pieces, size_t count);
/* The reverse, in two steps with a wait for the stream between. A piece with no data is skipped. */
Failure *staging_start_scatter(kiln_gpu *gpu, const Staging *staging, const Piece *pieces, size_t count);
void staging_finish_scatter(const kiln_gpu *gpu, const Staging *staging, const Piece *pieces, size_t count);
