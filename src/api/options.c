/* The object that holds options. */
#include "api/call.h"
#include "kiln/kiln.h"
#include "options/settings.h"

typedef struct Creation {
    Settings draft, *created;
} Creation;

static Status create(void *state, Error *err)
{
    (void)err;
    Creation *creation = state;
    creation->draft.arena = arena_create(NULL);
    creation->created = arena_copy(creation->draft.arena, &creation->draft, sizeof creation->draft);
    return KILN_OK;
}

kiln_status kiln_options_create(kiln_options **options, kiln_error *err)
{
    Creation creation = {settings_or_defaults(NULL)};
    const Status status = public_call(create, &creation, err);
    if (status != KILN_OK)
        arena_destroy(creation.draft.arena);
    *options = creation.created;
    return status;
}

void kiln_options_destroy(kiln_options *options)
{
    arena_destroy(options ? options->arena : NULL);
}

typedef struct Request {
    Settings *settings;
    const char *name, *value;
} Request;

static Status assign(void *state, Error *err)
{
    const Request *request = state;
    return settings_assign(request->settings, request->name, request->value, err);
}

kiln_status kiln_options_set(kiln_options *options, const char *name, const char *value, kiln_error *err)
{
    return public_call(assign, &(Request){options, name, value}, err);
}

void kiln_options_set_reporter(kiln_options *options, const kiln_reporter *reporter)
{
    options->reporter = reporter ? *reporter : (Reporter){0};
}

const char *kiln_version(void)
{
    return KILN_VERSION;
}

const char *kiln_dtype_name(kiln_dtype type)
{
    return dtype_name(type);
}
