/* The first byte of a file tells which kind of data it is given as. */
#include "data/batches.h"
#include "harness.h"

Status fuzz(Arena *arena, Bytes input, Error *err)
{
    const int first = input.size ? *input.data : 0;
    const char *name = first == 0x93                  ? "x.npy"
                       : first == 'P'                 ? "x.npz"
                       : first == '[' || first == '{' ? "x.json"
                                                      : "x.jpg";
    BatchSource source;
    Batch batch;
    TRY(batches_open(arena, saved_as(arena, name, input), &(Names){0}, 1 << 20, &source, err));
    source.folders.items->photo.height = source.folders.items->photo.width = 8;
    source.folders.items->photo.scaling = SCALING_OF_STORED;
    source.folders.items->photo.fit = input.size % 2 ? PHOTO_STRETCH : input.size % 4 ? PHOTO_CROP : PHOTO_LETTERBOX;
    TRY(batches_read(arena, &source, batches_count(&source) - 1, &batch, err));
    for (int i = 0; i < batch.tensors.count; i++)
        TRY(array_adopt_type(arena, &batch.tensors.items[i].tensor, input.size % 2 ? KILN_F16 : KILN_I32, err));
    return KILN_OK;
}
