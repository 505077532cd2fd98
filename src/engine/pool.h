/* The device memory of one context. Its queue is in order, so an allocation may be handed out again while earlier work
 * still uses it. */
#pragma once

#include "plan/backend.h"

typedef struct Allocation {
    Arena *arena; /* null if the memory is the caller's */
    void *address;
    size_t bytes;
    int users;
} Allocation;

typedef struct MemoryPool {
    Arena *arena;
    const Backend *backend;
    Device *device;
    Queue *queue;
    VEC(Allocation *) allocations;
    int first_free; /* no allocation before it is free */
} MemoryPool;

/* Loses the contents. The allocation need not be one of the pool's. */
Status pool_resize(MemoryPool *pool, Allocation *allocation, size_t bytes, Error *err);
/* The same, with room to spare, so that a tensor that grows at each run seldom needs it. */
Status pool_grow(MemoryPool *pool, Allocation *allocation, size_t bytes, Error *err);
/* The smallest free allocation that is large enough, or else the largest, enlarged. The caller is its one user. */
Status pool_take(MemoryPool *pool, size_t bytes, Allocation **taken, Error *err);
void pool_release(MemoryPool *pool, Allocation *allocation);
void pool_free_all(MemoryPool *pool);
