/* Handing compiled code to the driver. */
#include "cuda/device/device.h"
#include "cuda/device/nvrtc.h"

static Status find_function(Device *device, Binary *binary, Handle module, Error *err)
{
    const Driver *driver = &device->driver;
    Handle function;
    driver_own(device->arena, driver, driver->module_unload, module);
    TRY(driver_check(driver, driver->module_function(&function, module, "kernel"), "find a kernel", err));
    binary->loaded = function;
    return KILN_OK;
}

/* All at once, so that a later shape does not pay for it. One that the driver refuses is left until it is needed. */
Status load_kept_code(Device *device, Error *err)
{
    for (int i = 0; i < device->compiler.binaries.count; i++) {
        Binary *binary = device->compiler.binaries.items[i];
        Handle module;
        if (!binary->is_kept || !binary->code.size || binary->loaded)
            continue;
        if (!device->driver.module_load(&module, binary->code.data))
            TRY(find_function(device, binary, module, err));
    }
    return KILN_OK;
}

static Status load_binary(Device *device, Binary *binary, Error *err)
{
    const Driver *driver = &device->driver;
    Handle module;
    if (driver->module_load(&module, binary->code.data)) {
        /* It may have been compiled elsewhere, for a newer driver. */
        TRY(compiler_rerun(&device->compiler, binary, err));
        const char *doing = arena_format(device->arena, "load a kernel (if NVRTC is newer than the driver: %s)",
                                         nvrtc_advice(device->arena, device->compiler.target));
        TRY(driver_check(driver, driver->module_load(&module, binary->code.data), doing, err));
    }
    return find_function(device, binary, module, err);
}

Status load_function(Device *device, Binary *binary, int shared_bytes, Error *err)
{
    const Driver *driver = &device->driver;
    if (binary->function)
        return KILN_OK;
    if (!binary->loaded)
        TRY(load_binary(device, binary, err));
    TRY(driver_check(driver, driver->function_attribute(binary->loaded, CUDA_MAX_DYNAMIC_SHARED, shared_bytes),
                     "reserve shared memory", err));
    binary->function = binary->loaded;
    return KILN_OK;
}
