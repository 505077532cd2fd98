#include "engine/pool.h"

Status pool_resize(MemoryPool *pool, Allocation *allocation, size_t bytes, Error *err)
{
    TRY(pool->backend->finish(pool->queue, err));
    arena_destroy(allocation->arena);
    *allocation = (Allocation){0};
    allocation->arena = arena_create(pool->arena);
    TRY(pool->backend->allocate(allocation->arena, pool->device, bytes, &allocation->address, err));
    allocation->bytes = bytes;
    return KILN_OK;
}

Status pool_grow(MemoryPool *pool, Allocation *allocation, size_t bytes, Error *err)
{
    const int64_t ample = round_up((int64_t)(allocation->bytes + allocation->bytes / 4), BUFFER_ALIGNMENT);
    if (ample > (int64_t)bytes && !pool->backend->is_host && pool_resize(pool, allocation, ample, err) == KILN_OK)
        return KILN_OK;
    return pool_resize(pool, allocation, bytes, err);
}

static bool fits_better(size_t size, size_t best, size_t wanted)
{
    return best < wanted ? size > best : size >= wanted && size < best;
}

Status pool_take(MemoryPool *pool, size_t bytes, Allocation **taken, Error *err)
{
    Allocation *best = NULL;
    bytes = round_up((int64_t)bytes + !bytes, BUFFER_ALIGNMENT);
    while (pool->first_free < pool->allocations.count && pool->allocations.items[pool->first_free]->users)
        pool->first_free++;
    for (int i = pool->first_free; i < pool->allocations.count; i++) {
        Allocation *allocation = pool->allocations.items[i];
        if (!allocation->users && (!best || fits_better(allocation->bytes, best->bytes, bytes)))
            best = allocation;
        if (best && best->bytes == bytes)
            break;
    }
    if (!best)
        PUSH(pool->arena, pool->allocations, best = NEW(pool->arena, Allocation));
    if (best->bytes < bytes)
        TRY(pool_grow(pool, best, bytes, err));
    best->users = 1;
    *taken = best;
    return KILN_OK;
}

void pool_release(MemoryPool *pool, Allocation *allocation)
{
    if (!--allocation->users)
        pool->first_free = 0;
}

void pool_free_all(MemoryPool *pool)
{
    pool->first_free = 0;
    for (int i = 0; i < pool->allocations.count; i++)
        pool->allocations.items[i]->users = 0;
}
