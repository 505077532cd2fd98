#include "tune/cache.h"

#include <string.h>

#include "base/file.h"

Status tuning_cache_read(Arena *arena, const char *path, json_t **header, json_t **rows, Error *err)
{
    json_t *lines = NULL;
    *header = *rows = NULL;
    TRY(file_exists(path) ? json_lines_read(arena, path, &lines, err) : KILN_OK);
    json_t *first = json_array_get(lines, 0);
    if (json_array_size(lines) <= 1 && !json_is_object(first))
        return KILN_OK;
    const json_int_t version = json_integer_value(json_object_get(first, TUNING_CACHE_KEY));
    if (version < 1)
        return fail(err, KILN_BAD_DATA, "%s is not one of kiln's tuning caches; start afresh, without --continue",
                    path);
    if (version > TUNING_CACHE_VERSION)
        return fail(err, KILN_UNSUPPORTED, "%s has format %lld, and this kiln reads up to %d; upgrade kiln", path,
                    version, TUNING_CACHE_VERSION);
    *header = first;
    *rows = json_owned(arena, json_array());
    for (size_t i = 1; json_is_string(json_object_get(json_array_get(lines, i), "build_route")); i++)
        json_array_append(*rows, json_array_get(lines, i));
    return KILN_OK;
}

Status tuning_cache_match(const char *path, const json_t *old, const json_t *header, Error *err)
{
    static const char *const keys[][2] = {{"model_hash", "model"},       {"device", "device"},
                                          {"shapes", "shape"},           {"precision", "precision"},
                                          {"tuning_expr", "expression"}, {"searching_algorithm", "search"},
                                          {"limits", "accuracy limit"}};
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (!json_equal(json_object_get(old, keys[i][0]), json_object_get(header, keys[i][0])))
            return fail(err, KILN_BAD_DATA, "%s is for another %s; start afresh, without --continue", path, keys[i][1]);
    return KILN_OK;
}

Status tuning_cache_begin(Arena *arena, const char *path, const json_t *header, const json_t *rows, Error *err)
{
    Text text = text_create(arena);
    for (size_t i = 0; i <= json_array_size(rows); i++)
        text_format(&text, "%s\n", json_text(arena, i ? json_array_get(rows, i - 1) : header, JSON_REAL_PRECISION(9)));
    if (!rows)
        TRY(file_back_up(arena, path, err));
    return file_write(arena, path, text.chars, text.length, err);
}
