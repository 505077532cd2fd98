/* The library's two entry points, and the factory that tells ONNX Runtime of kiln's devices. */
#include <stdio.h>

#include "servers/onnxruntime/memory.h"
#include "servers/onnxruntime/provider.h"

typedef struct Factory {
    OrtEpFactory interface;
    char name[]; /* that it was registered under */
} Factory;

static const char *get_name(const OrtEpFactory *factory)
{
    return ((const Factory *)factory)->name;
}

static const char *get_vendor(const OrtEpFactory *factory)
{
    (void)factory;
    return "kiln";
}

static uint32_t get_vendor_id(const OrtEpFactory *factory)
{
    (void)factory;
    return 0;
}

static const char *get_version(const OrtEpFactory *factory)
{
    (void)factory;
    return kiln_version();
}

/* ---- Devices ---- */

/* ONNX Runtime looks for GPUs in sysfs, which may hide them or show more than CUDA does. So kiln counts its own, and
 * the hardware that it names for them is only a label: NVIDIA's if there is any, and else the CPU. */
static const OrtHardwareDevice *find_hardware(const OrtHardwareDevice *const *devices, size_t count, bool wants_gpu)
{
    const OrtHardwareDevice *cpu = NULL;
    for (size_t i = 0; i < count; i++) {
        const OrtHardwareDeviceType type = ort->HardwareDevice_Type(devices[i]);
        if (wants_gpu && type == OrtHardwareDeviceType_GPU && ort->HardwareDevice_VendorId(devices[i]) == NVIDIA_VENDOR)
            return devices[i];
        if (type == OrtHardwareDeviceType_CPU)
            cpu = devices[i];
    }
    return cpu;
}

static OrtStatus *offer_device(OrtEpFactory *factory, const OrtHardwareDevice *hardware, int ordinal,
                               OrtEpDevice **device)
{
    char number[16];
    OrtKeyValuePairs *facts;
    snprintf(number, sizeof number, "%d", ordinal);
    ort->CreateKeyValuePairs(&facts);
    if (ordinal != ON_CPU)
        ort->AddKeyValuePair(facts, "device_id", number);
    OrtStatus *status = ort_ep->CreateEpDevice(factory, hardware, facts, facts, device);
    ort->ReleaseKeyValuePairs(facts);
    if (status || ordinal == ON_CPU)
        return status;
    const OrtMemoryInfo *memory;
    TRY(memory_describe(ordinal, &memory));
    return ort_ep->EpDevice_AddAllocatorInfo(*device, memory);
}

/* One for each GPU, or the CPU if there is none. */
static OrtStatus *get_devices(OrtEpFactory *factory, const OrtHardwareDevice *const *devices, size_t count,
                              OrtEpDevice **offered, size_t most, size_t *offered_count)
{
    const size_t gpu_count = kiln_gpu_count();
    const OrtHardwareDevice *hardware = find_hardware(devices, count, gpu_count);
    *offered_count = 0;
    if (!hardware)
        return NULL;
    if (!gpu_count)
        return offer_device(factory, hardware, ON_CPU, &offered[(*offered_count)++]);
    if (most > MOST_GPUS)
        most = MOST_GPUS;
    if (most > gpu_count)
        most = gpu_count;
    for (; *offered_count < most; ++*offered_count)
        TRY(offer_device(factory, hardware, (int)*offered_count, &offered[*offered_count]));
    return NULL;
}

/* ---- Providers ---- */

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *facts, size_t count, const OrtSessionOptions *options,
                                  const OrtLogger *logger, OrtEp **created)
{
    (void)devices;
    if (count != 1)
        return failure(ORT_INVALID_ARGUMENT, "a session takes one of kiln's devices, and this has %zu", count);
    const char *number = ort->GetKeyValue(facts[0], "device_id");
    const int ordinal = number ? (int)strtol(number, NULL, 10) : ON_CPU;
    return provider_create(get_name(factory), ordinal, options, logger, (Provider **)created);
}

static void release_provider(OrtEpFactory *factory, OrtEp *provider)
{
    (void)factory;
    provider_destroy((Provider *)provider);
}

/* ---- Memory ---- */

static OrtStatus *create_allocator(OrtEpFactory *factory, const OrtMemoryInfo *memory, const OrtKeyValuePairs *options,
                                   OrtAllocator **allocator)
{
    (void)factory, (void)options;
    int ordinal;
    *allocator = NULL;
    if (!memory)
        return NULL;
    TRY(ort->MemoryInfoGetId(memory, &ordinal));
    *allocator = memory_allocator(ordinal);
    return NULL;
}

static void keep_allocator(OrtEpFactory *factory, OrtAllocator *allocator)
{
    (void)factory, (void)allocator;
}

static OrtStatus *create_copier(OrtEpFactory *factory, OrtDataTransferImpl **copier)
{
    (void)factory;
    *copier = kiln_gpu_count() ? memory_copier() : NULL;
    return NULL;
}

/* A session has one kind of stream for a GPU, and the CUDA provider's nodes need it to be theirs. */
static bool is_stream_aware(const OrtEpFactory *factory)
{
    (void)factory;
    return false;
}

static OrtStatus *create_no_stream(OrtEpFactory *factory, const OrtMemoryDevice *device,
                                   const OrtKeyValuePairs *options, OrtSyncStreamImpl **stream)
{
    (void)factory, (void)device, (void)options;
    *stream = NULL;
    return failure(ORT_NOT_IMPLEMENTED, "give the provider a stream with its option user_compute_stream");
}

/* ---- Entry points ---- */

KILN_API OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *base, const OrtLogger *logger,
                                      OrtEpFactory **factories, size_t most, size_t *count);
KILN_API OrtStatus *ReleaseEpFactory(OrtEpFactory *factory);

OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *base, const OrtLogger *logger,
                             OrtEpFactory **factories, size_t most, size_t *count)
{
    (void)logger, (void)most;
    ort = base->GetApi(INTERFACE_VERSION);
    if (!ort)
        return base->GetApi(1)->CreateStatus(ORT_FAIL, "kiln's provider needs ONNX Runtime 1.23 or later");
    ort_ep = ort->GetEpApi();
    ort_release = (int)strtol(strchr(base->GetVersionString(), '.') + 1, NULL, 10);
    Factory *factory;
    OBTAIN(factory, calloc(1, sizeof *factory + strlen(name) + 1));
    factory->interface = (OrtEpFactory){.ort_version_supported = INTERFACE_VERSION,
                                        .GetName = get_name,
                                        .GetVendor = get_vendor,
                                        .GetSupportedDevices = get_devices,
                                        .CreateEp = create_provider,
                                        .ReleaseEp = release_provider,
                                        .GetVendorId = get_vendor_id,
                                        .GetVersion = get_version,
                                        .CreateAllocator = create_allocator,
                                        .ReleaseAllocator = keep_allocator,
                                        .CreateDataTransfer = create_copier,
                                        .IsStreamAware = is_stream_aware,
                                        .CreateSyncStreamForDevice = create_no_stream};
    memcpy(factory->name, name, strlen(name) + 1);
    factories[0] = &factory->interface;
    *count = 1;
    return NULL;
}

OrtStatus *ReleaseEpFactory(OrtEpFactory *factory)
{
    free(factory);
    return NULL;
}
