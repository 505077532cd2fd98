/* The user's data, a batch at a time, so that memory does not grow with the amount of it. */
#pragma once

#include "base/json.h"
#include "data/arrays.h"
#include "data/photo.h"

/* Where a model fixes its batch size and the data runs out, the last rows repeat the first. Both are zero otherwise. */
typedef struct Filling {
    int64_t own_rows, all_rows;
} Filling;

typedef struct Batch {
    const char *path;     /* of its file, or of its first photo */
    const char *stem;     /* that file's name, less the folder and the extension */
    NamedTensors tensors; /* a .npy file or photos give one, with their folder's name */
    Filling filling;
} Batch;

/* The files of one input, or of all if it has no name. */
typedef struct Folder {
    const char *name;
    Names paths;
    bool has_photos;    /* and then nothing else */
    PhotoOptions photo; /* the caller may change it; it starts as the defaults */
} Folder;

/* Lists of files, which match by name. It holds no position, so it can be read again, in any order. */
typedef struct BatchSource {
    VEC(Folder) folders;
    int file_count;       /* in each; the caller may lower it */
    int photos_per_batch; /* starts as 1. More needs a size in each `photo`; the last batch may be short. */
    int64_t most_bytes;   /* of one file, unpacked */
    const json_t *saved;  /* if set, the one file is Polygraphy's, and these are its batches */
} BatchSource;

/* `path` is a .npy, .npz, JPEG or PNG file, or a folder of them, which is read in the order of the names. Hidden files
 * and files of other kinds are skipped, as are photos that lie beside arrays. Fails if nothing is left.
 * Each of the `inputs` may instead have a folder of its name inside, or one given as "name:folder,other:folder".
 * There a file of any other kind is raw, and a semicolon starts another batch. A .json file is Polygraphy's. */
Status batches_open(Arena *arena, const char *path, const Names *inputs, int64_t most_bytes, BatchSource *source,
                    Error *err);
int batches_count(const BatchSource *source);
/* Give each batch an arena of its own, and destroy it when the batch is done. */
Status batches_read(Arena *arena, const BatchSource *source, int index, Batch *batch, Error *err);
