/* The JSON files of Polygraphy's --save-inputs and --save-outputs. */
#pragma once

#include "base/json.h"
#include "data/arrays.h"

/* A list with an entry for each batch, which belongs to the arena. Of several runners' outputs it has the first's. */
Status polygraphy_open(Arena *arena, const char *path, const json_t **batches, Error *err);
Status polygraphy_read(Arena *arena, const json_t *batch, NamedTensors *tensors, Error *err);
