/* The user's data, a batch at a time, so that memory does not grow with the amount of it. */
#pragma once

#include "data/arrays.h"
#include "data/photo.h"

typedef struct Batch {
    const char *path;     /* of its file, or of its first photo */
    const char *stem;     /* that file's name, less the folder and the extension */
    NamedTensors tensors; /* a .npy file or photos give one, whose name is "" */
} Batch;

/* A list of files. It holds no position, so it can be read again, in any order, and from several threads. */
typedef struct BatchSource {
    Names paths;
    bool has_photos; /* and then nothing else */
    /* The caller may change these two once it knows that there are photos. They start as the defaults, and 1. */
    PhotoOptions photo;
    int photos_per_batch; /* above 1 needs a size in `photo`; the last batch may be short */
} BatchSource;

/* `path` is a .npy, .npz, JPEG or PNG file, or a folder of them, which is read in the order of the names. Hidden files
 * and files of other kinds are skipped, as are photos that lie beside arrays. Fails if nothing is left. */
Status batches_open(Arena *arena, const char *path, BatchSource *source, Error *err);
int batches_count(const BatchSource *source);
/* Give each batch an arena of its own, and destroy it when the batch is done. */
Status batches_read(Arena *arena, const BatchSource *source, int index, Batch *batch, Error *err);
