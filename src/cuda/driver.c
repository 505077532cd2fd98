#include "cuda/driver.h"

#include <dlfcn.h>

#include "base/containers.h"

Status driver_load(Driver *driver, int *gpu_count, Error *err)
{
#define DRIVER_SYMBOL(name, symbol, ...) {#symbol, offsetof(Driver, name)},
    static const struct {
        const char *name;
        size_t offset;
    } symbols[] = {DRIVER_FUNCTIONS(DRIVER_SYMBOL)};
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return fail(err, KILN_DEVICE_FAILED, "there is no NVIDIA driver (%s); install one, or use --device cpu",
                    dlerror());
    for (int i = 0; i < COUNT_OF(symbols); i++)
        if (!(*(void **)((char *)driver + symbols[i].offset) = dlsym(library, symbols[i].name)))
            return fail(err, KILN_DEVICE_FAILED, "the NVIDIA driver lacks %s; install one for CUDA 12 or later",
                        symbols[i].name);
    TRY(driver_check(driver, driver->init(0), "start the driver", err));
    return driver_check(driver, driver->device_count(gpu_count), "count the GPUs", err);
}

Status driver_check(const Driver *driver, int result, const char *doing, Error *err)
{
    if (!result)
        return KILN_OK;
    const char *text = NULL;
    driver->error_text(result, &text);
    return fail(err, result == CUDA_OUT_OF_MEMORY ? KILN_NO_MEMORY : KILN_DEVICE_FAILED,
                "CUDA could not %s: %s (error %d)", doing, text ? text : "unknown", result);
}

typedef struct Owned {
    const Driver *driver;
    int (*release)(void *);
    void *object;
} Owned;

static void release_owned(void *resource)
{
    const Owned *owned = resource;
    owned->driver->context_set(owned->driver->context);
    owned->release(owned->object);
}

void driver_own(Arena *arena, const Driver *driver, int (*release)(void *), void *object)
{
    arena_own(arena, release_owned, arena_copy(arena, &(Owned){driver, release, object}, sizeof(Owned)));
}

Status driver_allocate(Arena *arena, const Driver *driver, size_t bytes, void **address, Error *err)
{
    driver->context_set(driver->context);
    /* Whole words, since a scatter swaps those. */
    const Status status = driver_check(driver, driver->allocate(address, (bytes + 7) & ~(size_t)7), "allocate", err);
    TRY(add_context(err, status, "%zu bytes of GPU memory were needed; try smaller shapes", bytes));
    driver_own(arena, driver, driver->free, *address);
    return KILN_OK;
}
