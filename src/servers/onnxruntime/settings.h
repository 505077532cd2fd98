/* A session's options for the provider: a few of its own, and any of `kiln build`. */
#pragma once

#include "servers/onnxruntime/host.h"

typedef struct Setting {
    const char *name, *value; /* the name has dashes */
} Setting;

typedef struct Settings {
    Setting *items; /* kiln's */
    size_t count;
    const char *engine_cache;
    void *stream;
    bool is_idle;         /* in the session that makes data for the parts */
    const char *idle_key; /* the entry of a session's configuration that sets that */
    kiln_reporter reporter;
} Settings;

/* `device` is the one that ONNX Runtime chose, as kiln's option names it. */
OrtStatus *settings_read(Scratch *scratch, const OrtSessionOptions *options, const char *provider, const char *device,
                         Settings *settings);
/* Null if it was not given. */
const char *setting(const Settings *settings, const char *name);
bool names_data(const char *name);
bool names_shapes(const char *name);

/* Options for kiln with all but the data, the shapes and the limits on errors, which depend on the part.
 * The caller destroys them, even after a failure. */
OrtStatus *settings_apply(const Settings *settings, kiln_options **options);
/* Adds those that `is_wanted` picks. */
OrtStatus *settings_add(const Settings *settings, bool (*is_wanted)(const char *name), kiln_options *options);
