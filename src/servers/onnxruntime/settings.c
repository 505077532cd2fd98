#include "servers/onnxruntime/settings.h"

#include <ctype.h>
#include <errno.h>

bool names_data(const char *name)
{
    return !strcmp(name, "data") || !strcmp(name, "validate");
}

bool names_shapes(const char *name)
{
    return !strcmp(name, "shapes") || !strcmp(name, "min-shapes") || !strcmp(name, "opt-shapes") ||
           !strcmp(name, "max-shapes");
}

static bool suits_every_part(const char *name)
{
    return !names_data(name) && !names_shapes(name) && strcmp(name, "max-error") != 0;
}

const char *setting(const Settings *settings, const char *name)
{
    for (size_t i = 0; i < settings->count; i++)
        if (!strcmp(settings->items[i].name, name))
            return settings->items[i].value;
    return NULL;
}

OrtStatus *settings_add(const Settings *settings, bool (*is_wanted)(const char *name), kiln_options *options)
{
    for (const Setting *item = settings->items; item < settings->items + settings->count; item++)
        if (is_wanted(item->name))
            TRY_KILN(kiln_options_set, options, item->name, item->value);
    return NULL;
}

OrtStatus *settings_apply(const Settings *settings, kiln_options **options)
{
    TRY_KILN(kiln_options_create, options);
    kiln_options_set_reporter(*options, &settings->reporter);
    return settings_add(settings, suits_every_part, *options);
}

/* ---- Reading ---- */

static OrtStatus *read_stream(const char *text, void **stream)
{
    enum { LEGACY_STREAM = 1 }; /* how the driver spells the default stream, where null is the context's own */
    char *end;
    errno = 0;
    const uintptr_t handle = strtoull(text, &end, 0);
    if (errno || *end || !isdigit((unsigned char)*text))
        return failure(ORT_INVALID_ARGUMENT, "user_compute_stream takes a stream's handle as a number, not %s", text);
    *stream = (void *)(handle ? handle : LEGACY_STREAM); // NOLINT(performance-no-int-to-ptr)
    return NULL;
}

static OrtStatus *take_setting(Settings *settings, const char *device, const char *name, const char *value)
{
    static const char *const refused[] = {"config", "convert-io", "frames", "state", "target"};
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++)
        if (!strcmp(name, refused[i]))
            return failure(ORT_INVALID_ARGUMENT, "the provider does not take the option %s", name);
    if (!strcmp(name, "engine-cache")) {
        settings->engine_cache = value;
    } else if (!strcmp(name, "user-compute-stream")) {
        return read_stream(value, &settings->stream);
    } else if (!strcmp(name, "device")) {
        if (strcmp(value, device) != 0 && (strcmp(value, "cuda") != 0 || !strcmp(device, "cpu")))
            return failure(ORT_INVALID_ARGUMENT,
                           "the device is %s, not %s; choose it among get_ep_devices(), or with CUDA_VISIBLE_DEVICES",
                           device, value);
    } else if (strcmp(name, "device-id") != 0 && strcmp(name, "idle") != 0) {
        settings->items[settings->count++] = (Setting){name, value};
    }
    return NULL;
}

static int compare_settings(const void *a, const void *b)
{
    return strcmp(((const Setting *)a)->name, ((const Setting *)b)->name);
}

static OrtStatus *take_entries(Scratch *scratch, const OrtKeyValuePairs *entries, const char *prefix,
                               const char *device, Settings *settings)
{
    const char *const *keys, *const *values;
    size_t count;
    ort->GetKeyValuePairs(entries, &keys, &values, &count);
    ALLOCATE(scratch, settings->items, count + 1);
    settings->items[settings->count++] = (Setting){"device", device};
    settings->is_idle = ort->GetKeyValue(entries, settings->idle_key) != NULL;
    for (size_t i = 0; i < count; i++) {
        if (strncmp(keys[i], prefix, strlen(prefix)) != 0)
            continue;
        char *name, *value;
        OBTAIN(name, scratch_format(scratch, "%s", keys[i] + strlen(prefix)));
        OBTAIN(value, scratch_format(scratch, "%s", values[i]));
        for (char *underscore = strchr(name, '_'); underscore; underscore = strchr(name, '_'))
            *underscore = '-';
        TRY(take_setting(settings, device, name, value));
    }
    qsort(settings->items, settings->count, sizeof *settings->items, compare_settings);
    return NULL;
}

/* Finds a wrong option now, and not at the first run. */
static OrtStatus *check_settings(const Settings *settings, kiln_options **options)
{
    TRY(settings_apply(settings, options));
    TRY(settings_add(settings, names_shapes, *options));
    const char *precision = setting(settings, "precision");
    const bool calibrates =
        precision && (!strcmp(precision, "int8") || !strcmp(precision, "fp8") || !strcmp(precision, "auto"));
    if (calibrates && !setting(settings, "data"))
        return failure(ORT_INVALID_ARGUMENT, "the precision %s needs the option data", precision);
    return NULL;
}

OrtStatus *settings_read(Scratch *scratch, const OrtSessionOptions *options, const char *provider, const char *device,
                         Settings *settings)
{
    char *prefix;
    OBTAIN(prefix, scratch_format(scratch, "ep.%s.", provider));
    for (char *letter = prefix; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    OBTAIN(settings->idle_key, scratch_format(scratch, "%sidle", prefix));
    OrtKeyValuePairs *entries;
    TRY(ort->GetSessionOptionsConfigEntries(options, &entries));
    OrtStatus *status = take_entries(scratch, entries, prefix, device, settings);
    ort->ReleaseKeyValuePairs(entries);
    TRY(status);
    kiln_options *trial = NULL;
    status = check_settings(settings, &trial);
    kiln_options_destroy(trial);
    return status;
}
