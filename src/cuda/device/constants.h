/* Device memory for constants. Most new shapes bring a few small ones, such as positions. Freeing memory waits for the
 * whole GPU, and copying on the default stream waits for much of it, so a new shape does neither. */
#pragma once

#include "cuda/device/driver.h"

enum { BLOCK_SIZES = 11 }; /* powers of two, from 256 bytes */

/* Any number of threads may share it. */
typedef struct ConstantStore {
    Arena *arena;
    const Driver *driver;
    Handle stream;
    pthread_mutex_t lock;
    struct SmallBlock *spare[BLOCK_SIZES];
} ConstantStore;

Status constant_store_open(Arena *arena, const Driver *driver, ConstantStore *store, Error *err);

/* Waits for the copy. It lasts as long as `holder`, which must outlast every kernel that reads it. */
Status constant_store_upload(Arena *holder, ConstantStore *store, const void *data, size_t bytes, void **address,
                             Error *err);
