/* YAML as JSON values, through LibYAML. */
#pragma once

#include "base/json.h"

/* An array of the file's documents, which belongs to the arena. */
Status yaml_read(Arena *arena, const char *path, json_t **documents, Error *err);
