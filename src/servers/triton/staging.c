#include "servers/triton/staging.h"

#include <stdlib.h>
#include <string.h>

void staging_free(kiln_gpu *gpu, Staging *staging)
{
    if (gpu) {
        kiln_gpu_free(gpu, KILN_DEVICE_MEMORY, staging->device);
        kiln_gpu_free(gpu, KILN_PINNED_MEMORY, staging->pinned);
    } else {
        free(staging->device);
    }
    *staging = (Staging){0};
}

Failure *staging_reserve(kiln_gpu *gpu, Staging *staging, size_t bytes)
{
    if (bytes <= staging->capacity)
        return NULL;
    const size_t capacity = bytes > 2 * staging->capacity ? bytes : 2 * staging->capacity;
    staging_free(gpu, staging);
    if (gpu) {
        TRY_KILN(kiln_gpu_allocate, gpu, KILN_DEVICE_MEMORY, capacity, (void **)&staging->device);
        TRY_KILN(kiln_gpu_allocate, gpu, KILN_PINNED_MEMORY, capacity, (void **)&staging->pinned);
    } else {
        OBTAIN(staging->device, malloc(capacity));
    }
    staging->capacity = capacity;
    return NULL;
}

static Failure *queue_copy(kiln_gpu *gpu, kiln_direction direction, void *to, const void *from, size_t bytes)
{
    TRY_KILN(kiln_gpu_copy, gpu, direction, to, from, bytes, kiln_gpu_stream(gpu));
    return NULL;
}

static Failure *copy_and_wait(kiln_gpu *gpu, kiln_direction direction, void *to, const void *from, size_t bytes)
{
    TRY(queue_copy(gpu, direction, to, from, bytes));
    TRY_KILN(kiln_gpu_wait, gpu, kiln_gpu_stream(gpu));
    return NULL;
}

/* For an engine on the CPU, whose neighbour in an ensemble or whose client has the piece on a GPU. */
static Failure *copy_for_cpu(const Piece *piece, kiln_direction direction, void *to, const void *from)
{
    kiln_gpu *gpu;
    TRY_KILN(kiln_gpu_open, (int)piece->ordinal, &gpu);
    Failure *failed = copy_and_wait(gpu, direction, to, from, piece->bytes);
    kiln_gpu_close(gpu);
    return failed;
}

Failure *staging_gather(kiln_gpu *gpu, Staging *staging, const Piece *pieces, size_t count)
{
    size_t total = 0, at = 0;
    bool has_host_piece = false;
    for (const Piece *piece = pieces; piece < pieces + count; piece++)
        total += piece->bytes;
    TRY(staging_reserve(gpu, staging, total));
    for (const Piece *piece = pieces; piece < pieces + count; at += piece++->bytes) {
        if (piece->memory != MEMORY_GPU && piece->bytes) {
            memcpy((gpu ? staging->pinned : staging->device) + at, piece->data, piece->bytes);
            has_host_piece = true;
        }
    }
    if (gpu && has_host_piece)
        TRY(queue_copy(gpu, KILN_HOST_TO_DEVICE, staging->device, staging->pinned, total));
    at = 0;
    for (const Piece *piece = pieces; piece < pieces + count; at += piece++->bytes) {
        if (piece->memory != MEMORY_GPU)
            continue;
        if (gpu)
            TRY(queue_copy(gpu, KILN_DEVICE_TO_DEVICE, staging->device + at, piece->data, piece->bytes));
        else
            TRY(copy_for_cpu(piece, KILN_DEVICE_TO_HOST, staging->device + at, piece->data));
    }
    return NULL;
}

Failure *staging_start_scatter(kiln_gpu *gpu, const Staging *staging, const Piece *pieces, size_t count)
{
    size_t at = 0;
    bool has_host_piece = false;
    for (const Piece *piece = pieces; piece < pieces + count; at += piece++->bytes) {
        if (!piece->data)
            continue;
        if (piece->memory != MEMORY_GPU)
            has_host_piece = true;
        else if (gpu)
            TRY(queue_copy(gpu, KILN_DEVICE_TO_DEVICE, piece->data, staging->device + at, piece->bytes));
        else
            TRY(copy_for_cpu(piece, KILN_HOST_TO_DEVICE, piece->data, staging->device + at));
    }
    return gpu && has_host_piece ? queue_copy(gpu, KILN_DEVICE_TO_HOST, staging->pinned, staging->device, at) : NULL;
}

void staging_finish_scatter(const kiln_gpu *gpu, const Staging *staging, const Piece *pieces, size_t count)
{
    size_t at = 0;
    for (const Piece *piece = pieces; piece < pieces + count; at += piece++->bytes)
        if (piece->data && piece->bytes && piece->memory != MEMORY_GPU)
            memcpy(piece->data, (gpu ? staging->pinned : staging->device) + at, piece->bytes);
}
