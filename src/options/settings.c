#include "options/settings.h"

#include <string.h>

#include "base/json.h"
#include "options/option_table.h"

Settings settings_or_defaults(const kiln_options *options)
{
    return options ? *options
                   : (Settings){.route = "",
                                .bounds = DEFAULT_BOUNDS,
                                .photo = photo_default_options(),
                                .limits = {.atol = 1e-5, .rtol = 1e-5},
                                .lowering.quantization = {.fitting = {BY_SQUARED_ERROR, 0.65}, .percentile = 99.99},
                                .tuning = {.trial_seconds = 0.4, .trial_limit = 900},
                                .timing = {1, 2, .streams = 1}};
}

/* ---- What was given ---- */

bool was_given(const Settings *settings, const char *name)
{
    for (int i = 0; i < settings->given.count; i++)
        if (!strcmp(settings->given.items[i].option->name, name))
            return true;
    return false;
}

const char *given_in_group(const Settings *settings, const char *group)
{
    const char *name = NULL;
    for (const Assignment *given = settings->given.items; given < settings->given.items + settings->given.count;
         given++)
        if (!strcmp(given->option->group, group) && strcmp(given->value, "false") != 0)
            name = given->option->name;
    return name;
}

/* ---- Files of options ---- */

/* Keys are options, with underscores or dashes. ModelOpt's own names for three of them are understood. */
static Status assign_json(Settings *settings, const Settings *before, const char *key, const json_t *value, Error *err)
{
    char *name = arena_string(settings->arena, !strcmp(key, "low_precision_type") ? "precision"
                                               : !strcmp(key, "calibration_data") ? "data"
                                                                                  : key);
    for (char *at = name; (at = strchr(at, '_'));)
        *at = '-';
    if (!strcmp(name, "keep-io-types") && json_is_boolean(value))
        return assign_json(settings, before, "convert-io", json_boolean(json_is_false(value)), err);
    if (!strcmp(name, "config") || json_is_object(value))
        return fail(err, KILN_BAD_USAGE, "\"%s\" cannot be set in this way", key);
    for (size_t i = 0; i < json_array_size(value); i++)
        TRY(assign_json(settings, before, key, json_array_get(value, i), err));
    if (json_is_array(value) || json_is_null(value) || was_given(before, name))
        return KILN_OK;
    return settings_assign(
        settings, name,
        json_is_string(value) ? json_string_value(value) : json_text(settings->arena, value, JSON_ENCODE_ANY), err);
}

static Status read_config(Settings *settings, const char *path, Error *err)
{
    const Settings before = *settings;
    const char *key;
    json_t *config, *value;
    TRY(json_read(settings->arena, path, &config, err));
    PUSH(settings->arena, settings->configs, arena_string(settings->arena, path));
    if (!json_is_object(config))
        return fail(err, KILN_BAD_USAGE, "it must hold a JSON object, such as {\"precision\": \"bf16\"}");
    json_object_foreach(config, key, value) {
        TRY(assign_json(settings, &before, key, value, err));
    }
    return KILN_OK;
}

/* ---- Setting ---- */

Status settings_assign(Settings *settings, const char *name, const char *value, Error *err)
{
    const Option *option = option_find(name);
    if (!option)
        return fail(err, KILN_BAD_USAGE, "there is no option \"%s\"", name);
    Settings changed = *settings;
    const Status status =
        option->set
            ? option->set(&(Setting){&changed, (char *)&changed + option->offset, value, option->info.value}, err)
            : read_config(&changed, value, err);
    TRY(add_context(err, status, "--%s %s", name, value));
    if (option->set)
        PUSH(changed.arena, changed.given, (Assignment){&option->info, arena_string(changed.arena, value)});
    *settings = changed;
    return KILN_OK;
}
