#include "cuda/device/driver.h"

#include <dlfcn.h>

#include "base/containers.h"
#include "base/resources.h"

enum { OLDEST_DRIVER = 12000 };

static _Atomic int started_at = -1; /* the fork depth of the process that started the driver */

Status driver_check_process(Error *err)
{
    if (started_at < 0 || started_at == fork_depth())
        return KILN_OK;
    return fail(err, KILN_DEVICE_FAILED,
                "CUDA was started before this process forked, and does not survive a fork; use the GPU only in the "
                "workers, or start them with spawn");
}

Status driver_load(Driver *driver, int *gpu_count, Error *err)
{
#define DRIVER_SYMBOL(name, symbol, ...) {#symbol, offsetof(Driver, name)},
    static const struct {
        const char *name;
        size_t offset;
    } symbols[] = {DRIVER_FUNCTIONS(DRIVER_SYMBOL)};
    TRY(driver_check_process(err));
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return fail(err, KILN_DEVICE_FAILED, "there is no NVIDIA driver (%s); install one, or use --device cpu",
                    dlerror());
    const char *lacking = NULL;
    for (int i = 0; i < COUNT_OF(symbols); i++)
        if (!(*(void **)((char *)driver + symbols[i].offset) = dlsym(library, symbols[i].name)))
            lacking = symbols[i].name;
    int version = 0;
    if (driver->version && !driver->version(&version) && version < OLDEST_DRIVER)
        return fail(err, KILN_DEVICE_FAILED,
                    "the NVIDIA driver is for CUDA %d.%d; install one for CUDA 12 or later, or use --device cpu",
                    version / 1000, version % 1000 / 10);
    if (lacking)
        return fail(err, KILN_DEVICE_FAILED, "the NVIDIA driver lacks %s; install one for CUDA 12 or later", lacking);
    TRY(driver_check(driver, driver->init(0), "start the driver", err));
    started_at = fork_depth();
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

/* Empty again whenever a public call returns. */
static _Thread_local struct {
    int (*set)(Handle);
    Handle context;
} displaced;

const Driver *driver_enter(const Driver *driver)
{
    if (!displaced.set && !driver->context_get(&displaced.context))
        displaced.set = driver->context_set;
    driver->context_set(driver->context);
    return driver;
}

void driver_restore_context(void)
{
    if (displaced.set)
        displaced.set(displaced.context);
    displaced.set = NULL;
}

typedef struct Owned {
    const Driver *driver;
    int (*release)(void *);
    void *object;
} Owned;

static void release_owned(void *resource)
{
    const Owned *owned = resource;
    if (driver_check_process(&(Error){0}) != KILN_OK) /* the object is the parent's */
        return;
    driver_enter(owned->driver);
    owned->release(owned->object);
}

void driver_own(Arena *arena, const Driver *driver, int (*release)(void *), void *object)
{
    arena_own(arena, release_owned, arena_copy(arena, &(Owned){driver, release, object}, sizeof(Owned)));
}

Status driver_allocate(Arena *arena, const Driver *driver, size_t bytes, void **address, Error *err)
{
    driver_enter(driver);
    /* A scatter swaps whole words, and cp.async touches all 16 bytes of a piece that it takes only part of. */
    const Status status = driver_check(driver, driver->allocate(address, (bytes + 15) & ~(size_t)15), "allocate", err);
    TRY(add_context(err, status, "%zu bytes of GPU memory were needed; try smaller shapes", bytes));
    driver_own(arena, driver, driver->free, *address);
    return KILN_OK;
}
