/* The GPUs of kiln/serving.h. */
#include "api/call.h"
#include "cuda/device/driver.h"
#include "kiln/serving.h"

struct kiln_gpu {
    Arena *arena;
    Driver driver;
    Handle stream;
    char name[256];
};

/* Ends a call that went straight to the driver, and so raised nothing. */
static Status conclude_call(const kiln_gpu *gpu, int result, const char *doing, Error *err)
{
    driver_restore_context();
    if (!result)
        return KILN_OK;
    return driver_check(&gpu->driver, result, doing, err ? err : &(Error){0});
}

int kiln_gpu_count(void)
{
    int count = 0;
    return driver_load(&(Driver){0}, &count, &(Error){0}) == KILN_OK ? count : 0;
}

typedef struct Opening {
    int ordinal;
    Arena *arena;
    kiln_gpu *opened;
} Opening;

static Status open_gpu(void *state, Error *err)
{
    Opening *opening = state;
    opening->arena = arena_create(NULL);
    kiln_gpu *gpu = NEW(opening->arena, kiln_gpu);
    Driver *driver = &gpu->driver;
    int count, device;
    gpu->arena = opening->arena;
    TRY(driver_load(driver, &count, err));
    if (opening->ordinal < 0 || opening->ordinal >= count)
        return fail(err, KILN_BAD_USAGE, "there is no GPU %d among the %d here", opening->ordinal, count);
    driver->ordinal = opening->ordinal;
    TRY(driver_check(driver, driver->device_get(&device, opening->ordinal), "find the GPU", err));
    TRY(driver_check(driver, driver->device_name(gpu->name, sizeof gpu->name, device), "name the GPU", err));
    TRY(driver_check(driver, driver->context_retain(&driver->context, device), "open the GPU", err));
    driver_enter(driver);
    TRY(driver_check(driver, driver->stream_create(&gpu->stream, CUDA_NON_BLOCKING), "create a stream", err));
    driver_own(gpu->arena, driver, driver->stream_destroy, gpu->stream);
    opening->opened = gpu;
    return KILN_OK;
}

kiln_status kiln_gpu_open(int ordinal, kiln_gpu **gpu, kiln_error *err)
{
    Opening opening = {ordinal};
    const Status status = public_call(open_gpu, &opening, err);
    if (status != KILN_OK)
        public_destroy(opening.arena);
    *gpu = opening.opened;
    return status;
}

void kiln_gpu_close(kiln_gpu *gpu)
{
    public_destroy(gpu ? gpu->arena : NULL);
}

const char *kiln_gpu_name(const kiln_gpu *gpu)
{
    return gpu->name;
}

void *kiln_gpu_stream(const kiln_gpu *gpu)
{
    return gpu->stream;
}

kiln_status kiln_gpu_allocate(kiln_gpu *gpu, kiln_memory kind, size_t bytes, void **address, kiln_error *err)
{
    const Driver *driver = driver_enter(&gpu->driver);
    const size_t padded = bytes ? (bytes + 15) & ~(size_t)15 : 16; /* as driver_allocate pads */
    *address = NULL;
    const int result =
        kind == KILN_PINNED_MEMORY ? driver->allocate_host(address, padded) : driver->allocate(address, padded);
    return conclude_call(gpu, result, "allocate", err);
}

void kiln_gpu_free(kiln_gpu *gpu, kiln_memory kind, void *address)
{
    if (!address)
        return;
    const Driver *driver = driver_enter(&gpu->driver);
    conclude_call(gpu, kind == KILN_PINNED_MEMORY ? driver->free_host(address) : driver->free(address), "free", NULL);
}

kiln_status kiln_gpu_copy(kiln_gpu *gpu, kiln_direction direction, void *to, const void *from, size_t bytes,
                          void *stream, kiln_error *err)
{
    if (!bytes)
        return KILN_OK;
    const Driver *driver = driver_enter(&gpu->driver);
    if (direction == KILN_HOST_TO_DEVICE)
        return conclude_call(gpu, driver->upload(to, from, bytes, stream), "copy to the GPU", err);
    if (direction == KILN_DEVICE_TO_HOST)
        return conclude_call(gpu, driver->download(to, from, bytes, stream), "copy from the GPU", err);
    return conclude_call(gpu, driver->copy(to, from, bytes, stream), "copy on the GPU", err);
}

kiln_status kiln_gpu_wait(kiln_gpu *gpu, void *stream, kiln_error *err)
{
    return conclude_call(gpu, driver_enter(&gpu->driver)->stream_wait(stream), "finish a stream's work", err);
}
