/* Compiles and runs one small kernel, to find out whether the driver, a GPU and NVRTC work together. */
#include <string.h>

#include "base/json.h"
#include "cuda/cuda.h"
#include "cuda/device/compiler.h"
#include "cuda/device/driver.h"
#include "cuda/device/nvrtc.h"

enum { THREADS = 32 };

/* Whatever the cache holds. */
static Status compile_trial(Arena *arena, const char *target, Nvrtc *nvrtc, Bytes *code, Error *err)
{
    TRY(nvrtc_load(arena, target, nvrtc, err));
    if (!nvrtc->suits_driver)
        return fail(err, KILN_DEVICE_FAILED, "%s is newer than the driver; %s", nvrtc->path,
                    nvrtc_advice(arena, target));
    Compiler compiler = compiler_create(arena, target, NULL, NULL);
    Binary *binary = compiler_request(&compiler, "#include \"trial.cu\"\n");
    Error cause;
    if (compiler_rerun(&compiler, binary, &cause) != KILN_OK)
        return fail(err, KILN_DEVICE_FAILED, "%s does not work; %s. %s", nvrtc->path, nvrtc_advice(arena, target),
                    cause.message);
    *code = binary->code;
    return KILN_OK;
}

static Status run_trial(Arena *arena, const Driver *driver, Bytes code, bool *is_right, Error *err)
{
    Handle module, function, stream;
    unsigned *squares = NEW_ARRAY(arena, unsigned, THREADS);
    const size_t size = THREADS * sizeof *squares;
    void *arguments[32] = {0}; /* as much room as every launch has */
    TRY(driver_allocate(arena, driver, size, arguments, err));
    TRY(driver_check(driver, driver->module_load(&module, code.data), "load a kernel", err));
    driver_own(arena, driver, driver->module_unload, module);
    TRY(driver_check(driver, driver->module_function(&function, module, "kernel"), "find a kernel", err));
    TRY(driver_check(driver, driver->stream_create(&stream, CUDA_NON_BLOCKING), "make a stream", err));
    driver_own(arena, driver, driver->stream_destroy, stream);
    const LaunchConfig launch = {{1, 1, 1}, {THREADS, 1, 1}, .stream = stream};
    TRY(driver_check(driver, driver->upload(arguments[0], squares, size, stream), "copy to the GPU", err));
    TRY(driver_check(driver, driver->launch(&launch, function, (void *[]){arguments}, NULL), "launch a kernel", err));
    TRY(driver_check(driver, driver->download(squares, arguments[0], size, stream), "copy from the GPU", err));
    TRY(driver_check(driver, driver->stream_wait(stream), "run a kernel", err));
    *is_right = true;
    for (unsigned i = 0; i < THREADS; i++)
        *is_right &= squares[i] == i * i;
    return KILN_OK;
}

static Status try_gpu(Arena *arena, int index, const char *target, bool *is_right, Error *err)
{
    Driver *driver = NEW(arena, Driver);
    Nvrtc nvrtc;
    Bytes code;
    TRY(driver_load(driver, &(int){0}, err));
    TRY(driver_check(driver, driver->device_get(&driver->ordinal, index), "find the GPU", err));
    TRY(compile_trial(arena, target, &nvrtc, &code, err));
    TRY(driver_check(driver, driver->context_retain(&driver->context, driver->ordinal), "open the GPU", err));
    return run_trial(arena, driver, code, is_right, err);
}

json_t *cuda_try_gpu(Arena *arena, int index, const char *target)
{
    Error problem;
    bool is_right = false;
    if (try_gpu(arena, index, target, &is_right, &problem) != KILN_OK)
        return json_pack("{so}", "problem", json_name(problem.message));
    return json_pack("{sb}", "is_right", is_right);
}

json_t *cuda_try_compiler(Arena *arena, const char *target)
{
    Error problem;
    Nvrtc nvrtc = {0};
    json_t *found = json_owned(arena, json_object());
    if (compile_trial(arena, target, &nvrtc, &(Bytes){0}, &problem) != KILN_OK)
        json_object_set_new(found, "problem", json_name(problem.message));
    if (nvrtc.path) {
        json_object_set_new(found, "version", json_sprintf("%d.%d", nvrtc.version / 1000, nvrtc.version % 1000 / 10));
        json_object_set_new(found, "path", json_name(nvrtc.path));
    }
    return json_incref(found);
}
