#include "base/json.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

#include "base/file.h"
#include "base/read_files.h"

/* Jansson leaves out whatever it cannot allocate, which must not pass for a whole value. So failures are noted here,
 * and raised when a value is next handed over. */
static _Thread_local bool has_starved;

static void *watched_malloc(size_t size)
{
    void *memory = malloc(size);
    has_starved |= !memory;
    return memory;
}

__attribute__((constructor)) static void watch_allocations(void)
{
    json_malloc_t allocate;
    json_get_alloc_funcs(&allocate, NULL);
    if (allocate == malloc)
        json_set_alloc_funcs(watched_malloc, free);
}

bool json_take_starvation(void)
{
    const bool had = has_starved;
    has_starved = false;
    return had;
}

static void require_whole(void)
{
    if (json_take_starvation())
        raise_error(KILN_NO_MEMORY, "out of memory");
}

static void release(void *value)
{
    json_decref(value);
}

json_t *json_owned(Arena *arena, json_t *value)
{
    arena_own(arena, release, value);
    require_whole();
    return value;
}

const char *json_text(Arena *arena, const json_t *value, size_t flags)
{
    const size_t size = json_dumpb(value, NULL, 0, flags);
    char *text = arena_alloc(arena, size + 1, 1);
    json_dumpb(value, text, size, flags);
    require_whole();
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

Status json_read(Arena *arena, const char *path, json_t **value, Error *err)
{
    Bytes text;
    json_error_t problem;
    TRY(text_file_map(arena, path, &text, err));
    if (!(*value = json_owned(arena, json_loadb((const char *)text.data, text.size, 0, &problem))))
        return fail(err, KILN_BAD_DATA, "%s is not JSON: line %d: %s", path, problem.line, problem.text);
    return KILN_OK;
}

Status json_lines_read(Arena *arena, const char *path, json_t **lines, Error *err)
{
    Bytes file;
    *lines = json_owned(arena, json_array());
    TRY(file_map(arena, path, &file, err));
    for (size_t at = 0, length; at < file.size; at += length + 1) {
        const uint8_t *end = memchr(file.data + at, '\n', file.size - at);
        length = end ? (size_t)(end - file.data) - at : file.size - at;
        json_t *line = json_loadb((const char *)file.data + at, length, 0, NULL);
        json_array_append_new(*lines, line ? line : json_null());
    }
    return KILN_OK;
}

Status json_lines_append(Arena *arena, const char *path, const json_t *header, const json_t *line, Error *err)
{
    const char *first = arena_format(arena, "%s\n", json_text(arena, header, 0));
    const char *text = line ? arena_format(arena, "%s\n", json_text(arena, line, JSON_REAL_PRECISION(9))) : "";
    TRY(read_files_protect(path, err));
    if (is_stream(arena, path))
        return file_write(arena, path, text, strlen(text), err);
    FILE *stream = fopen(path, "a+e");
    if (!stream)
        return fail(err, KILN_IO_FAILED, "cannot write %s: %s", path, strerror(errno));
    flock(fileno(stream), LOCK_EX);
    const int last = fseek(stream, -1, SEEK_END) ? EOF : fgetc(stream);
    const bool has_failed = fseek(stream, 0, SEEK_END) || fprintf(stream, "%s%s",
                                                                  last == EOF    ? first
                                                                  : last == '\n' ? ""
                                                                                 : "\n",
                                                                  text) < 0;
    if (fclose(stream) || has_failed)
        return fail(err, KILN_IO_FAILED, "cannot write %s: %s", path, strerror(errno));
    return KILN_OK;
}
