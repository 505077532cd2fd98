#include "data/polygraphy.h"

#include <resolv.h>

#include "data/npy.h"

Status polygraphy_open(Arena *arena, const char *path, const json_t **batches, Error *err)
{
    json_t *file;
    TRY(json_read(arena, path, &file, err));
    *batches = json_is_array(file) ? file : json_array_get(json_array_get(json_object_get(file, "lst"), 0), 1);
    return json_array_size(*batches)
               ? KILN_OK
               : fail(err, KILN_BAD_DATA, "%s has none of Polygraphy's saved inputs or outputs", path);
}

/* An array is a .npy file in base 64, which outputs wrap once more. */
static Status read_array(Arena *arena, const json_t *value, Tensor *tensor, Error *err)
{
    const json_t *wrapped = json_object_get(value, "values"),
                 *text = json_object_get(wrapped ? wrapped : value, "array");
    uint8_t *bytes = arena_alloc(arena, json_string_length(text) + 1, 1);
    const int size = json_is_string(text) ? b64_pton(json_string_value(text), bytes, json_string_length(text)) : -1;
    return size < 0 ? fail(err, KILN_BAD_DATA, "it is not a NumPy array as Polygraphy saves one")
                    : npy_decode(arena, (Bytes){bytes, size}, tensor, err);
}

Status polygraphy_read(Arena *arena, const json_t *batch, NamedTensors *tensors, Error *err)
{
    const char *name;
    json_t *value,
        *arrays = json_object_get(batch, "runner_name") ? json_object_get(batch, "outputs") : (json_t *)batch;
    json_object_foreach(arrays, name, value) {
        Tensor tensor;
        TRY(add_context(err, read_array(arena, value, &tensor, err), "\"%s\"", name));
        PUSH(arena, *tensors, (NamedTensor){name, tensor});
    }
    return KILN_OK;
}
