/* Inputs for a model, a batch at a time: the user's data matched to the model, or seeded random tensors. */
#pragma once

#include "data/batches.h"
#include "graph/graph.h"

/* It holds no position, so it can be read any number of times. */
typedef struct Samples {
    const Model *model;
    BatchSource files;
    const Tensor *invented; /* if set, the only batch, and there are no files */
} Samples;

typedef struct Sample {
    const char *path;     /* for messages */
    const char *stem;     /* of its file */
    const Tensor *inputs; /* in the order and the types of the model's inputs */
} Sample;

/* Whatever `photo` leaves open (a size of zero) is taken from the model's input, as are channels and their place. */
Status samples_open(Arena *arena, const Model *model, const char *path, const PhotoOptions *photo, Samples *samples,
                    Error *err);
/* One batch, with a shape for each input. Integers that index a table stay inside it. */
Samples samples_invent(Arena *arena, const Model *model, const Shape *shapes);

int samples_count(const Samples *samples);
/* Give each sample an arena of its own, and destroy it when the sample is done. */
Status samples_read(Arena *arena, const Samples *samples, int index, Sample *sample, Error *err);
