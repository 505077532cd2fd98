/* A folder of outputs, with an .npz file for each batch. Rows that only filled a batch up are not in it. */
#pragma once

#include "data/batches.h"

/* Creates the folders that lead to it. */
Status result_path(Arena *arena, const char *folder, const char *stem, const char **path, Error *err);
Status results_write(Arena *arena, const char *path, const NamedTensor *outputs, int count, Filling filling,
                     Error *err);
/* Fills the batch up again, as its inputs were. */
Status results_read(Arena *arena, const char *folder, const char *stem, Filling filling, int64_t most_bytes,
                    NamedTensors *outputs, Error *err);
