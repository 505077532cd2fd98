/* The user's data, a batch at a time, so that memory does not grow with the amount of it. */
#pragma once

#include "base/json.h"
#include "data/arrays.h"
#include "data/listing.h"
#include "data/photo.h"

/* Where a model fixes its batch size and the data runs out, the last rows repeat the first. Both are zero otherwise. */
typedef struct Filling {
    int64_t own_rows, all_rows;
} Filling;

/* One batch of a file that stacks several along its first axis. */
typedef struct Piece {
    int file;
    int index, count; /* among that file's batches */
    int64_t rows;     /* of the whole file; zero if it is not split */
    int64_t step;     /* the rows of a full batch */
} Piece;

typedef struct Batch {
    const char *path;     /* of its file, or of its first photo */
    const char *stem;     /* that file's path inside the data, less the extension; no other batch has it */
    NamedTensors tensors; /* a .npy file or photos give one, with their folder's name */
    Piece piece;          /* if it has rows, the tensors are the whole file's, and last until the next batch is read */
    Filling filling;      /* set by inputs_match */
} Batch;

/* The files of one input, or of all if it has no name. */
typedef struct Folder {
    const char *name;
    Names paths, stems;
    bool has_photos;    /* and then nothing else */
    PhotoOptions photo; /* the caller may change it; it starts as the defaults */
} Folder;

/* The stacked file that was read last, which the next piece is likely to need. */
typedef struct HeldFile {
    Arena *parent, *arena;
    int file;
    NamedTensors tensors;
} HeldFile;

/* Lists of files, which match by name. It holds no position, so it can be read again, in any order. */
typedef struct BatchSource {
    VEC(Folder) folders;
    Names left_out;       /* the other files in them, less the hidden ones */
    int file_count;       /* in each, or the number of `saved` or `pieces`; the caller may lower it */
    int photos_per_batch; /* starts as 1. More needs a size in each `photo`; the last batch may be short. */
    int64_t most_bytes;   /* of one file, unpacked */
    const json_t *saved;  /* if set, the one file is Polygraphy's, and these are its batches */
    const Piece *pieces;  /* if set, some files are split, and these are all the batches */
    HeldFile *held;
    const Tensor *stand_ins;         /* if set, one for each input, for those that have no files */
    const Shape *smallest, *largest; /* that a raw file may have, for each input; null, or rank -1, for no bounds */
} BatchSource;

/* `path` is a .npy or .npz file, a photo, or a folder of them (see list_data). Each of the `inputs` may instead have a
 * folder or a .npy file of its name inside, or one given as "name:folder,other:folder". There a file of any other kind
 * is raw, and a semicolon starts another batch. A .json file is Polygraphy's. */
Status batches_open_preferring(Arena *arena, const char *path, const Names *inputs, int64_t most_bytes,
                               Preference preference, BatchSource *source, Error *err);
/* The same with ARRAYS_IF_ANY. */
Status batches_open(Arena *arena, const char *path, const Names *inputs, int64_t most_bytes, BatchSource *source,
                    Error *err);
int batches_count(const BatchSource *source);
/* Give each batch an arena of its own, and destroy it when the batch is done. */
Status batches_read(Arena *arena, const BatchSource *source, int index, Batch *batch, Error *err);
/* The names, types and shapes of the arrays in one file of each folder, without their data. */
Status batches_peek(Arena *arena, const BatchSource *source, int file, NamedTensors *tensors, Error *err);
