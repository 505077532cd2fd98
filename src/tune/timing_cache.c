#include "tune/timing_cache.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"

enum { FORMAT_VERSION = 1 };
static const char HEADER[] = "kiln_timing_cache";

TimingCache timing_cache_create(Arena *arena, const char *path, const char *gpu)
{
    const char *folder = cache_folder(arena);
    const char *usual = folder ? arena_format(arena, "%s/timings-%d.jsonl", folder, FORMAT_VERSION) : NULL;
    return (TimingCache){arena, path ? arena_string(arena, path) : usual, gpu, path != NULL};
}

const char *timing_cache_find(const TimingCache *cache, uint64_t kernel)
{
    return table_get(&cache->tactics, &kernel, sizeof kernel);
}

static void note(TimingCache *cache, uint64_t kernel, const char *tactic)
{
    if (!timing_cache_find(cache, kernel))
        table_set(cache->arena, &cache->tactics, &kernel, sizeof kernel, arena_string(cache->arena, tactic));
}

static Status read_lines(Arena *scratch, TimingCache *cache, Error *err)
{
    json_t *lines;
    TRY(json_lines_read(scratch, cache->path, &lines, err));
    json_int_t version = 0;
    for (size_t i = 0; i < json_array_size(lines); i++) {
        const char *gpu, *kernel, *tactic;
        json_t *line = json_array_get(lines, i);
        if (!json_unpack(line, "{sI}", HEADER, &version) && version > FORMAT_VERSION)
            return fail(err, KILN_UNSUPPORTED, "%s has format %lld, and this kiln reads up to %d; upgrade kiln",
                        cache->path, version, FORMAT_VERSION);
        if (!json_unpack(line, "{ss ss ss}", "gpu", &gpu, "kernel", &kernel, "tactic", &tactic) &&
            !strcmp(gpu, cache->gpu))
            note(cache, strtoull(kernel, NULL, 16), tactic);
    }
    return version || !json_array_size(lines)
               ? KILN_OK
               : fail(err, KILN_BAD_DATA, "%s is not one of kiln's timing caches; give another path", cache->path);
}

Status timing_cache_read(TimingCache *cache, Error *err)
{
    if (!cache->path || !file_exists(cache->path))
        return KILN_OK;
    Arena *scratch = arena_create(cache->arena);
    const Status status = read_lines(scratch, cache, err);
    arena_destroy(scratch);
    return cache->is_users ? status : KILN_OK;
}

static Status append(Arena *scratch, const TimingCache *cache, json_t *entry, Error *err)
{
    if (!cache->is_users)
        TRY(folder_create(scratch, cache_folder(scratch), err));
    return json_lines_append(scratch, cache->path, json_owned(scratch, json_pack("{si}", HEADER, FORMAT_VERSION)),
                             entry, err);
}

Status timing_cache_add(TimingCache *cache, uint64_t kernel, const char *tactic, double microseconds, Error *err)
{
    Arena *scratch = arena_create(cache->arena);
    json_t *entry = json_owned(scratch, json_pack("{ss ss ss so}", "gpu", cache->gpu, "kernel",
                                                  arena_format(scratch, "%016" PRIx64, kernel), "tactic", tactic,
                                                  "microseconds", json_measure(microseconds)));
    const Status status = cache->path ? append(scratch, cache, entry, err) : KILN_OK;
    arena_destroy(scratch);
    TRY(cache->is_users ? status : KILN_OK);
    TRY(timing_cache_read(cache, err));
    note(cache, kernel, tactic);
    return KILN_OK;
}
