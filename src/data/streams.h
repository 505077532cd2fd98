/* The data of a model with state is a stream: its batches are steps, in order, and need not give the state. */
#pragma once

#include "data/inputs.h"

/* As inputs_open. */
Status stream_open(Arena *arena, const Model *model, const char *path, const PhotoOptions *photo, const Shape *shapes,
                   BatchSource *files, Error *err);

/* As inputs_match and inputs_match_optional together. A state that the batch does not give is left with no type. */
Status stream_match(Arena *arena, const Model *model, const BatchSource *files, const Shape *shapes, Batch *batch,
                    Tensor *inputs, NamedTensors *optional, Error *err);
