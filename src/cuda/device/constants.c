#include "cuda/device/constants.h"

static const size_t SMALLEST_BLOCK = 256;

typedef struct SmallBlock {
    ConstantStore *store;
    int size_class;
    void *address;
    struct SmallBlock *next;
} SmallBlock;

Status constant_store_open(Arena *arena, const Driver *driver, ConstantStore *store, Error *err)
{
    *store = (ConstantStore){arena_create(arena), driver, .lock = PTHREAD_MUTEX_INITIALIZER};
    driver_enter(driver);
    TRY(driver_check(driver, driver->stream_create(&store->stream, CUDA_NON_BLOCKING), "create a stream", err));
    driver_own(store->arena, driver, driver->stream_destroy, store->stream);
    return KILN_OK;
}

typedef struct BlockRequest {
    ConstantStore *store;
    int size_class;
    SmallBlock *block;
} BlockRequest;

static Status take_block(void *state, Error *err)
{
    BlockRequest *request = state;
    ConstantStore *store = request->store;
    SmallBlock **spare = &store->spare[request->size_class];
    if (*spare) {
        request->block = *spare;
        *spare = request->block->next;
        return KILN_OK;
    }
    SmallBlock *block = request->block = NEW(store->arena, SmallBlock);
    *block = (SmallBlock){store, request->size_class};
    return driver_allocate(store->arena, store->driver, SMALLEST_BLOCK << block->size_class, &block->address, err);
}

static void return_block(void *resource)
{
    SmallBlock *block = resource;
    ConstantStore *store = block->store;
    pthread_mutex_lock(&store->lock);
    block->next = store->spare[block->size_class];
    store->spare[block->size_class] = block;
    pthread_mutex_unlock(&store->lock);
}

static Status make_room(Arena *holder, ConstantStore *store, size_t bytes, void **address, Error *err)
{
    if (bytes > SMALLEST_BLOCK << (BLOCK_SIZES - 1))
        return driver_allocate(holder, store->driver, bytes, address, err);
    BlockRequest request = {store};
    while (SMALLEST_BLOCK << request.size_class < bytes)
        request.size_class++;
    TRY(guarded_under(&store->lock, take_block, &request, err));
    arena_own(holder, return_block, request.block);
    *address = request.block->address;
    return KILN_OK;
}

Status constant_store_upload(Arena *holder, ConstantStore *store, const void *data, size_t bytes, void **address,
                             Error *err)
{
    const Driver *driver = driver_enter(store->driver);
    TRY(make_room(holder, store, bytes, address, err));
    TRY(driver_check(driver, driver->upload(*address, data, bytes, store->stream), "upload weights", err));
    return driver_check(driver, driver->stream_wait(store->stream), "upload weights", err);
}
