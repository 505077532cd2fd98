#include "data/results.h"

#include <string.h>

#include "base/file.h"

static bool has_rows(const Tensor *tensor, int64_t rows)
{
    return rows && tensor->shape.rank && tensor->shape.dims[0] == rows;
}

Status result_path(Arena *arena, const char *folder, const char *stem, const char **path, Error *err)
{
    *path = arena_format(arena, "%s/%s.npz", folder, stem);
    return folder_create(arena, arena_format(arena, "%.*s", (int)(strrchr(*path, '/') - *path), *path), err);
}

Status results_write(Arena *arena, const char *path, const NamedTensor *outputs, int count, Filling filling, Error *err)
{
    NamedTensor *own = NEW_ARRAY(arena, NamedTensor, count);
    for (int i = 0; i < count; i++) {
        own[i] = outputs[i];
        if (has_rows(&own[i].tensor, filling.all_rows))
            own[i].tensor.shape.dims[0] = filling.own_rows;
    }
    return npz_write(arena, path, own, count, err);
}

Status results_read(Arena *arena, const char *folder, const char *stem, Filling filling, int64_t most_bytes,
                    NamedTensors *outputs, Error *err)
{
    TRY(npz_read(arena, arena_format(arena, "%s/%s.npz", folder, stem), most_bytes, outputs, err));
    for (NamedTensor *output = outputs->items; output < outputs->items + outputs->count; output++)
        if (has_rows(&output->tensor, filling.own_rows))
            output->tensor = array_repeat_rows(arena, &output->tensor, filling.all_rows);
    return KILN_OK;
}
