/* Ranges kept between runs, as an .npz file named for the model, the data and the settings. */
#pragma once

#include "precision/quantize/quantize.h"

typedef VEC(Range *) Ranges;

/* Null if there is no cache folder. */
Status range_cache_path(Arena *arena, const Model *model, const Sites *sites, const Quantization *how,
                        const Samples *samples, const char **path, Error *err);
/* A cache that is missing, damaged or read-only only costs time. */
bool range_cache_read(Arena *arena, const char *path, const Ranges *ranges);
void range_cache_write(Arena *arena, const char *path, const Ranges *ranges);
