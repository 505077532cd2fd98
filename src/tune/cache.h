/* The tuning cache: a header, and a line for each trial. docs/tuning.md specifies it. */
#pragma once

#include "base/json.h"

/* A header has this key, with the version of the format. */
#define TUNING_CACHE_KEY "kiln_tuning_cache"
enum { TUNING_CACHE_VERSION = 1 };

/* Gives a null header if the file is missing, or was cut before its first line ended. Rows stop at the first that is
 * not whole. */
Status tuning_cache_read(Arena *arena, const char *path, json_t **header, json_t **rows, Error *err);
/* Fails unless the two headers are for the same sweep of the same model on the same device. */
Status tuning_cache_match(const char *path, const json_t *old, const json_t *header, Error *err);
/* Writes the header and the rows. With no rows, what was there moves to "<path>.bak". */
Status tuning_cache_begin(Arena *arena, const char *path, const json_t *header, const json_t *rows, Error *err);
