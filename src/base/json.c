#include "base/json.h"

#include <math.h>
#include <string.h>

static void release(void *value)
{
    json_decref(value);
}

json_t *json_owned(Arena *arena, json_t *value)
{
    arena_own(arena, release, value);
    return value;
}

const char *json_text(Arena *arena, const json_t *value, size_t flags)
{
    const size_t size = json_dumpb(value, NULL, 0, flags);
    char *text = arena_alloc(arena, size + 1, 1);
    json_dumpb(value, text, size, flags);
    return text;
}

json_t *json_name(const char *name)
{
    json_t *string = json_string(name);
    if (string)
        return string;
    char plain[256] = "";
    for (size_t i = 0; i < strnlen(name, sizeof plain - 1); i++)
        plain[i] = (char)(name[i] & 0x80 ? '?' : name[i]);
    return json_string(plain);
}

json_t *json_names(const Names *names)
{
    json_t *list = json_array();
    for (int i = 0; i < names->count; i++)
        json_array_append_new(list, json_name(names->items[i]));
    return list;
}

json_t *json_measure(double number)
{
    return isfinite(number) ? json_real(number) : json_null();
}

json_t *json_shape(const Shape *shape)
{
    json_t *list = json_array();
    for (int axis = 0; axis < shape->rank; axis++)
        json_array_append_new(list, json_integer(shape->dims[axis]));
    return list;
}
