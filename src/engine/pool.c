#include "engine/pool.h"

Status pool_resize(MemoryPool *pool, Allocation *block, size_t bytes, Error *err)
{
    TRY(pool->backend->finish(pool->queue, err));
    arena_destroy(block->arena);
    *block = (Allocation){0};
    block->arena = arena_create(pool->arena);
    TRY(pool->backend->allocate(block->arena, pool->device, bytes, &block->address, err));
    block->bytes = bytes;
    return KILN_OK;
}

Status pool_take(MemoryPool *pool, size_t bytes, Allocation **taken, Error *err)
{
    Allocation *best = NULL;
    bytes = round_up((int64_t)bytes + !bytes, BUFFER_ALIGNMENT);
    while (pool->first_free < pool->blocks.count && pool->blocks.items[pool->first_free]->users)
        pool->first_free++;
    for (int i = pool->first_free; i < pool->blocks.count && !(best && best->bytes == bytes); i++) {
        Allocation *block = pool->blocks.items[i];
        if (!block->users && (!best || (best->bytes < bytes ? block->bytes > best->bytes
                                                            : block->bytes >= bytes && block->bytes < best->bytes)))
            best = block;
    }
    if (!best)
        PUSH(pool->arena, pool->blocks, best = NEW(pool->arena, Allocation));
    if (best->bytes < bytes)
        TRY(pool_resize(pool, best, bytes, err));
    best->users = 1;
    *taken = best;
    return KILN_OK;
}

void pool_release(MemoryPool *pool, Allocation *block)
{
    if (!--block->users)
        pool->first_free = 0;
}

void pool_free_all(MemoryPool *pool)
{
    pool->first_free = 0;
    for (int i = 0; i < pool->blocks.count; i++)
        pool->blocks.items[i]->users = 0;
}
