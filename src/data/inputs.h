/* The user's data, matched to the inputs of a model. */
#pragma once

#include "data/batches.h"
#include "graph/graph.h"

/* Only finds the files. */
Status inputs_list(Arena *arena, const Model *model, const char *path, const PhotoOptions *photo, BatchSource *files,
                   Error *err);
/* Photos take their channels and layout from the model's inputs. Their size is the model's, or else `photo`'s, or else
 * that of `shapes`, which may be null. */
Status inputs_open(Arena *arena, const Model *model, const char *path, const PhotoOptions *photo, const Shape *shapes,
                   BatchSource *files, Error *err);
/* What inputs_open does once it has found the files. */
Status inputs_form_batches(Arena *arena, const Model *model, const PhotoOptions *photo, const Shape *shapes,
                           BatchSource *files, Error *err);

/* Fills `inputs`, in the order and the types of the model's. `shapes` are those of raw files, and may be null. */
Status inputs_match(Arena *arena, const Model *model, const BatchSource *files, const Shape *shapes, Batch *batch,
                    Tensor *inputs, Error *err);
/* Then adds to `given` the optional inputs that the batch has arrays for. */
Status inputs_match_optional(Arena *arena, const Model *model, const BatchSource *files, Batch *batch,
                             NamedTensors *given, Error *err);
