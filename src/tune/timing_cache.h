/* The fastest tactic of each kernel that has been timed, in a file that builds share. docs/tuning.md has the format. */
#pragma once

#include "base/containers.h"

typedef struct TimingCache {
    Arena *arena;
    const char *path; /* null for none */
    const char *gpu;
    bool is_users; /* so failing to use it is an error */
    Table tactics; /* by kernel */
} TimingCache;

/* `path` may be null, for the usual place. */
TimingCache timing_cache_create(Arena *arena, const char *path, const char *gpu);
/* Takes in what the file holds now. The first entry for a kernel stands, so builds that raced agree. */
Status timing_cache_read(TimingCache *cache, Error *err);
const char *timing_cache_find(const TimingCache *cache, uint64_t kernel);
Status timing_cache_add(TimingCache *cache, uint64_t kernel, const char *tactic, double microseconds, Error *err);
