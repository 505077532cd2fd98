#include "cuda/cuda.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "cuda/device/device.h"
#include "cuda/device/gpus.h"
#include "cuda/families/families.h"

Status cuda_find_gpu(Error *err)
{
    int count = 0;
    TRY(driver_load(&(Driver){0}, &count, err));
    return count ? KILN_OK : fail(err, KILN_DEVICE_FAILED, "the NVIDIA driver finds no GPU");
}

void cuda_restore_context(void)
{
    driver_restore_context();
}

static json_t *describe_gpus(const Driver *driver, int count)
{
    json_t *gpus = json_array();
    for (int i = 0; i < count; i++) {
        int ordinal = 0, major = 0, minor = 0;
        size_t bytes = 0;
        char name[256] = "";
        driver->device_get(&ordinal, i);
        driver->device_name(name, sizeof name, ordinal);
        driver->device_attribute(&major, CUDA_MAJOR, ordinal);
        driver->device_attribute(&minor, CUDA_MINOR, ordinal);
        driver->device_memory(&bytes, ordinal);
        const int capability = 10 * major + minor;
        json_array_append_new(gpus, json_pack("{so so sI sb sb}", "name", json_name(name), "capability",
                                              json_sprintf("%d.%d", major, minor), "bytes", (json_int_t)bytes,
                                              "is_supported", capability >= OLDEST_CAPABILITY, "has_fp8",
                                              gpu_hardware(capability, "", NULL).has_fp8));
    }
    return gpus;
}

static json_t *version_or_problem(Status status, int version, const Error *problem)
{
    return status == KILN_OK ? json_pack("{so}", "version", json_sprintf("%d.%d", version / 1000, version % 1000 / 10))
                             : json_pack("{so}", "problem", json_name(problem->message));
}

json_t *cuda_examine(void)
{
    Driver driver;
    Error of_driver;
    int count = 0, driver_version = 0;
    const Status loaded = driver_load(&driver, &count, &of_driver);
    if (loaded == KILN_OK)
        driver.version(&driver_version);
    return json_pack("{so so}", "driver", version_or_problem(loaded, driver_version, &of_driver), "gpus",
                     describe_gpus(&driver, count));
}

static int attribute(const Driver *driver, int which)
{
    int value = 0;
    driver->device_attribute(&value, which, driver->ordinal);
    return value;
}

/* The primary context is shared with whatever else the process runs, and is kept: making one takes a third of a second.
 */
static Status open_gpu(Device *device, int *capability, Card *card, Error *err)
{
    Driver *driver = &device->driver;
    int count = 0;
    char name[256] = "";
    TRY(driver_load(driver, &count, err));
    if (device->options.ordinal >= count)
        return fail(err, KILN_DEVICE_FAILED, "there is no cuda:%d; this machine has %d GPU(s)", device->options.ordinal,
                    count);
    TRY(driver_check(driver, driver->device_get(&driver->ordinal, device->options.ordinal), "find the GPU", err));
    driver->device_name(name, sizeof name, driver->ordinal);
    *capability = 10 * attribute(driver, CUDA_MAJOR) + attribute(driver, CUDA_MINOR);
    if (*capability < OLDEST_CAPABILITY)
        return fail(err, KILN_UNSUPPORTED, "the %s is older than Turing; use --device cpu", name);
    *card = (Card){arena_string(device->arena, name), attribute(driver, CUDA_MULTIPROCESSORS),
                   1e3 * attribute(driver, CUDA_CLOCK),
                   2e3 * attribute(driver, CUDA_MEMORY_CLOCK) * attribute(driver, CUDA_BUS_WIDTH) / 8};
    device->description = arena_format(device->arena, "cuda:%d (%s)", device->options.ordinal, name);
    TRY(driver_check(driver, driver->context_retain(&driver->context, driver->ordinal), "open the GPU", err));
    return constant_store_open(device->arena, driver, &device->constants, err);
}

/* 86 for "sm_86", and 0 for a name with no number. */
static int capability_of(const char *target)
{
    return (int)strtol(target + strcspn(target, "0123456789"), NULL, 10);
}

static Status open_device(Arena *arena, const DeviceOptions *options, Device **opened, Error *err)
{
    Device *device = *opened = NEW(arena, Device);
    *device = (Device){arena, *options, .sharing = {PTHREAD_MUTEX_INITIALIZER}, .code_lock = PTHREAD_MUTEX_INITIALIZER};
    int capability = options->target ? capability_of(options->target) : 0;
    Card card;
    if (options->target)
        device->description = arena_string(arena, options->target);
    else
        TRY(open_gpu(device, &capability, &card, err));
    const char *target = arena_format(arena, "sm_%d%s", capability, capability == 90 ? "a" : "");
    /* The driver compiles the PTX of any older GPU, but not that of a newer one. */
    const int other = capability_of(route_value(&options->route, KNOB_AS_GPU));
    const char *architecture = other ? arena_format(arena, "compute_%d", (int)min_i64(other, capability)) : target;
    const Hardware hardware = gpu_hardware(other ? other : capability, target, options->target ? NULL : &card);
    device->compiler = compiler_create(arena, architecture, options->debug_dir, &device->options.reporter);
    device->compiler.is_forbidden = options->never_compiles;
    device->selector =
        (Selector){arena,       GPU_FAMILIES, hardware,         &device->options.route, device->compiler.seed,
                   cuda_settle, device,       .has_twins = true};
    return KILN_OK;
}

static const char *describe(const Device *device)
{
    return device->description;
}

static const char *target(const Device *device)
{
    return device->selector.hardware.target;
}

static Selector *selector(Device *device)
{
    return &device->selector;
}

static Status compile(Device *device, Error *err)
{
    device->compiler.has_kept = true;
    return compiler_run(&device->compiler, err);
}

static Bytes export_cache(Arena *arena, const Device *device)
{
    return compiler_export(arena, &device->compiler);
}

static void import_cache(Device *device, Bytes cache)
{
    compiler_import(&device->compiler, cache);
}

static Status allocate(Arena *arena, Device *device, size_t bytes, void **address, Error *err)
{
    return driver_allocate(arena, &device->driver, bytes, address, err);
}

static Status allocate_staging(Arena *arena, Device *device, size_t bytes, void **address, Error *err)
{
    const Driver *driver = &device->driver;
    driver_enter(driver);
    TRY(driver_check(driver, driver->allocate_host(address, bytes), "pin host memory", err));
    driver_own(arena, driver, driver->free_host, *address);
    return KILN_OK;
}

const Backend cuda_backend = {
    .name = "cuda",
    .alignment = BUFFER_ALIGNMENT,
    .open = open_device,
    .describe = describe,
    .target = target,
    .selector = selector,
    .identify = cuda_identify,
    .describe_launch = cuda_describe_launch,
    .survey = cuda_survey,
    .has_kept_code = cuda_has_kept_code,
    .compile = compile,
    .export_cache = export_cache,
    .import_cache = import_cache,
    .prepare = cuda_prepare,
    .reshape = cuda_reshape,
    .anticipate = cuda_anticipate,
    .adopt = cuda_adopt,
    .allocate = allocate,
    .allocate_staging = allocate_staging,
    .create_queue = cuda_create_queue,
    .upload = cuda_upload,
    .download = cuda_download,
    .copy = cuda_copy,
    .borrow_stream = cuda_borrow_stream,
    .return_stream = cuda_return_stream,
    .run = cuda_run,
    .finish = cuda_finish,
    .mark = cuda_mark,
    .take_marks = cuda_take_marks,
    .profile = cuda_profile,
};
