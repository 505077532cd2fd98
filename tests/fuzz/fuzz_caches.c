/* The same bytes as each of the caches: of tuning, of timings, of kernels and of ranges. */
#include "cuda/device/compiler.h"
#include "harness.h"
#include "precision/quantize/range_cache.h"
#include "tune/cache.h"
#include "tune/timing_cache.h"

Status fuzz(Arena *arena, Bytes input, Error *err)
{
    const char *path = saved_as(arena, "cache", input);
    json_t *header, *rows;
    if (!tolerate(tuning_cache_read(arena, path, &header, &rows, err), err) && header)
        tolerate(tuning_cache_match(path, header, json_array_get(rows, 0), err), err);

    Compiler compiler = compiler_create(arena, "sm_90a", NULL, NULL);
    compiler_import(&compiler, (Bytes){arena_copy(arena, input.data, input.size), input.size});
    compiler_export(arena, &compiler);

    Range ranges[] = {{.channels = 1}, {.channels = 3}};
    range_cache_read(arena, path, &(Ranges){(Range *[]){&ranges[0], &ranges[1]}, COUNT_OF(ranges)});

    TimingCache timings = timing_cache_create(arena, path, "GPU");
    TRY(timing_cache_read(&timings, err));
    timing_cache_find(&timings, 1);
    return KILN_OK;
}
