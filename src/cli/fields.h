/* Reading the library's reports, and failing as it does. */
#pragma once

#include <jansson.h>
#include <math.h>
#include <stdbool.h>

#define EACH(item, list) for (size_t item##_at = 0; ((item) = json_array_get(list, item##_at)); item##_at++)

#define fail(err, status, ...) (snprintf((err)->message, sizeof(err)->message, __VA_ARGS__), status)

/* Returns from the calling function if `call` fails. */
#define TRY(call)                                  \
    do {                                           \
        const kiln_status status_of_call = (call); \
        if (status_of_call != KILN_OK)             \
            return status_of_call;                 \
    } while (0)

static inline const char *text(const json_t *object, const char *key)
{
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : "";
}

/* Reports have null for what is not finite. */
static inline double number(const json_t *object, const char *key)
{
    return json_is_number(json_object_get(object, key)) ? json_number_value(json_object_get(object, key)) : INFINITY;
}

static inline bool is_true(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}
