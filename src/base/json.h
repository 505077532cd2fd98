/* Jansson, with arenas. */
#pragma once

#include <jansson.h>

#include "base/containers.h"
#include "base/tensor.h"

/* Hands the caller's reference to the arena, and returns the value. */
json_t *json_owned(Arena *arena, json_t *value);
const char *json_text(Arena *arena, const json_t *value, size_t flags);

/* Whether Jansson has run out of memory on this thread, unnoticed by those two. Asking forgets it. */
bool json_take_starvation(void);

/* A whole file. The value belongs to the arena. */
Status json_read(Arena *arena, const char *path, json_t **value, Error *err);

/* These give new references. A name need not be UTF-8; a number that is not finite becomes null. */
json_t *json_name(const char *name);
json_t *json_names(const Names *names);
json_t *json_measure(double number);
json_t *json_shape(const Shape *shape);

/* ---- Files of one JSON value a line, which survive a kill and several writers ---- */

/* An array, with null for each line that is not JSON. */
Status json_lines_read(Arena *arena, const char *path, json_t **lines, Error *err);
/* Writes `header` first if the file is new or empty. `line` may be null. */
Status json_lines_append(Arena *arena, const char *path, const json_t *header, const json_t *line, Error *err);
