#include "onnx/tensors.h"
#include "base/file_kinds.h"

#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

static size_t raw_size(const Tensor *tensor)
{
    return dtype_has_four_bits(tensor->type) ? (tensor_bytes(tensor) + 1) / 2 : tensor_bytes(tensor);
}

Bytes tensor_raw(Arena *arena, const Tensor *tensor)
{
    if (!dtype_has_four_bits(tensor->type))
        return (Bytes){tensor->data, tensor_bytes(tensor)};
    uint8_t *pairs = arena_alloc(arena, raw_size(tensor), 1);
    for (size_t i = 0, count = tensor_bytes(tensor); i < count; i++)
        pairs[i / 2] |= (((const uint8_t *)tensor->data)[i] & 0xf) << i % 2 * 4;
    return (Bytes){pairs, raw_size(tensor)};
}

static void spread_pairs(Arena *arena, Tensor *tensor)
{
    const uint8_t *pairs = tensor->data, sign = tensor->type == KILN_I4 ? 8 : 0;
    *tensor = tensor_create(arena, tensor->type, &tensor->shape);
    for (size_t i = 0, count = tensor_bytes(tensor); i < count; i++)
        ((uint8_t *)tensor->data)[i] = ((pairs[i / 2] >> i % 2 * 4 & 0xf) ^ sign) - sign;
}

static Status read_shape(const TensorStore *store, const int64_t *dims, size_t rank, Shape *shape, Error *err)
{
    if (rank > (size_t)store->bounds.rank)
        return fail(err, KILN_UNSUPPORTED, "it has rank %zu, and --max-rank is %d", rank, store->bounds.rank);
    *shape = (Shape){(int64_t)rank};
    for (size_t axis = 0; axis < rank; axis++)
        shape->dims[axis] = dims[axis];
    if (!shape_is_valid(shape))
        return fail(err, KILN_BAD_MODEL, "its shape %s is negative or too large", shape_text(shape).chars);
    return KILN_OK;
}

static const char *external_field(const OnnxTensor *stored, const char *key, const char *fallback)
{
    for (size_t i = 0; i < stored->n_external; i++)
        if (!strcmp(stored->external[i]->key, key))
            return stored->external[i]->value;
    return fallback;
}

static const char *folder_of(Arena *arena, const char *path)
{
    return dirname(arena_string(arena, path));
}

static bool lies_under(Arena *arena, const char *file, const char *folder)
{
    const char *real = real_path(arena, folder), *prefix = arena_format(arena, "%s/", real && real[1] ? real : "");
    return real && !strncmp(file, prefix, strlen(prefix));
}

/* Hugging Face's cache has links in CACHE/models--NAME/snapshots. They lead to the repository's own "blobs" folder, or
 * on to the one that the whole cache shares. All these paths are real, so "blobs" cannot itself lead elsewhere. */
static bool is_blob_of_snapshot(Arena *arena, const char *file, const char *folder)
{
    for (const char *repository = folder; (repository = strstr(repository, "/models--")); repository++) {
        const char *end = strchrnul(repository + 1, '/');
        const char *own = arena_format(arena, "%.*s/blobs/", (int)(end - folder), folder);
        const char *shared = arena_format(arena, "%.*s/blobs/", (int)(repository - folder), folder);
        if (!strncmp(end, "/snapshots/", strlen("/snapshots/")) &&
            (!strncmp(file, own, strlen(own)) || !strncmp(file, shared, strlen(shared))))
            return true;
    }
    return false;
}

/* Links are followed, the model's own too. */
static bool is_beside_model(const TensorStore *store, const char *path)
{
    Arena *arena = store->arena;
    const char *file = real_path(arena, path), *model = real_path(arena, store->path);
    const char *folder = real_path(arena, folder_of(arena, store->path));
    if (!file) /* reading it will say so */
        return true;
    return (folder && (lies_under(arena, file, folder) || is_blob_of_snapshot(arena, file, folder))) ||
           (model && lies_under(arena, file, folder_of(arena, model)));
}

static Status map_location(TensorStore *store, const char *location, Bytes *file, Error *err)
{
    Arena *arena = store->arena;
    if (!store->path && !store->external.data)
        return fail(err, KILN_BAD_MODEL, "its data is in \"%s\"; load the model from its path", location);
    Bytes *mapped = store->path ? table_get_name(&store->mapped, location) : &store->external;
    if (!mapped) {
        const char *path =
            *location == '/' ? location : arena_format(arena, "%s/%s", folder_of(arena, store->path), location);
        const bool climbs = *location == '/' || strstr(arena_format(arena, "/%s/", location), "/../");
        if (!store->bounds.trusts_paths && (climbs || !is_beside_model(store, path)))
            return fail(err, KILN_BAD_MODEL,
                        "its data is in \"%s\", outside the model's folder; move it there, or give --trust-paths",
                        location);
        mapped = NEW(arena, Bytes);
        TRY(add_context(err, (store->copies_files ? file_map_copy : file_map)(arena, path, mapped, err),
                        "its data is in another file, which must lie beside the model"));
        table_set_name(arena, &store->mapped, location, mapped);
        PUSH(arena, store->files, path);
    }
    *file = *mapped;
    return KILN_OK;
}

static Status find_external(TensorStore *store, const OnnxTensor *stored, size_t size, Bytes *raw, Error *err)
{
    const char *location = external_field(stored, "location", ""), *length = external_field(stored, "length", NULL);
    const uint64_t offset = strtoull(external_field(stored, "offset", "0"), NULL, 10);
    Bytes file;
    TRY(map_location(store, location, &file, err));
    raw->size = length ? strtoull(length, NULL, 10) : size;
    if (offset > file.size || raw->size > file.size - offset) {
        error_set(err, "it needs %zu bytes at %" PRIu64 " of %s, which has %zu; is it cut short?", raw->size, offset,
                  location, file.size);
        return explain_wrong_file(err, KILN_BAD_MODEL, location, file);
    }
    raw->data = file.data + offset;
    return KILN_OK;
}

/* Keeps the low bytes of each item. */
static Bytes narrow_list(Arena *arena, const void *items, size_t count, size_t item_size, size_t size)
{
    uint8_t *narrow = arena_alloc(arena, count, size);
    for (size_t i = 0; i < count; i++)
        memcpy(narrow + i * size, (const char *)items + i * item_size, size);
    return (Bytes){narrow, count * size};
}

static Bytes find_listed(Arena *arena, const OnnxTensor *stored, DType type)
{
    switch (type) {
    case KILN_F32:
        return (Bytes){(uint8_t *)stored->floats, stored->n_floats * sizeof(float)};
    case KILN_F64:
        return (Bytes){(uint8_t *)stored->doubles, stored->n_doubles * sizeof(double)};
    case KILN_I64:
        return (Bytes){(uint8_t *)stored->integers, stored->n_integers * sizeof(int64_t)};
    case KILN_U32:
    case KILN_U64:
        return narrow_list(arena, stored->unsigned_integers, stored->n_unsigned_integers, 8, dtype_size(type));
    default:
        return narrow_list(arena, stored->small_integers, stored->n_small_integers, 4, dtype_size(type));
    }
}

Status tensor_read(TensorStore *store, const OnnxTensor *stored, Tensor *tensor, Error *err)
{
    enum { WORTH_MAPPING = 1 << 16 };
    if (!dtype_is_supported(stored->element_type))
        return fail(err, KILN_UNSUPPORTED, "it has the type %s, which kiln does not support",
                    dtype_name(stored->element_type));
    *tensor = (Tensor){stored->element_type};
    TRY(read_shape(store, stored->dims, stored->n_dims, &tensor->shape, err));
    Bytes raw = {store->message.data + stored->raw_offset, stored->raw_size};
    if (stored->is_external)
        TRY(find_external(store, stored, raw_size(tensor), &raw, err));
    const bool is_in_file = raw.size > 0;
    if (!is_in_file)
        raw = find_listed(store->arena, stored, tensor->type);
    if (raw.size != raw_size(tensor))
        return fail(err, KILN_BAD_MODEL, "%s%s takes %zu bytes, but the file gives it %zu", dtype_name(tensor->type),
                    shape_text(&tensor->shape).chars, raw_size(tensor), raw.size);
    tensor->is_mapped = is_in_file && raw.size >= WORTH_MAPPING;
    tensor->data = raw.size < WORTH_MAPPING ? arena_copy(store->arena, raw.data, raw.size) : (void *)raw.data;
    if (dtype_has_four_bits(tensor->type))
        spread_pairs(store->arena, tensor);
    if (tensor->type == KILN_BOOL)
        *tensor = tensor_convert(store->arena, &(Tensor){KILN_U8, tensor->shape, tensor->data}, KILN_BOOL);
    return KILN_OK;
}

/* Indices are [count], into the flat tensor, or [count, rank]. Gives -1 for one that is outside. */
static int64_t sparse_position(const Tensor *indices, int64_t which, const Shape *shape)
{
    const Shape flat = SHAPE(shape_count(shape));
    if (indices->shape.rank == 1)
        shape = &flat;
    int64_t position = 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        const int64_t index = tensor_get_integer(indices, which * shape->rank + axis);
        if (index < 0 || index >= shape->dims[axis])
            return -1;
        position = position * shape->dims[axis] + index;
    }
    return position;
}

Status sparse_tensor_read(TensorStore *store, const OnnxSparseTensor *stored, Tensor *tensor, Error *err)
{
    if (!stored->values || !stored->indices)
        return fail(err, KILN_BAD_MODEL, "a sparse tensor lacks its values or its indices");
    Tensor values, indices;
    Shape shape;
    TRY(tensor_read(store, stored->values, &values, err));
    TRY(tensor_read(store, stored->indices, &indices, err));
    TRY(read_shape(store, stored->dims, stored->n_dims, &shape, err));
    const int64_t count = shape_count(&values.shape), size = dtype_size(values.type);
    if (shape_count(&indices.shape) != count * (indices.shape.rank == 1 ? 1 : shape.rank))
        return fail(err, KILN_BAD_MODEL, "a sparse tensor's indices do not fit its values");
    if (shape_count(&shape) > store->bounds.unpacked_bytes / size)
        return fail(err, KILN_UNSUPPORTED, "a sparse tensor of %s is too large; --max-unpacked-bytes allows more",
                    shape_text(&shape).chars);
    *tensor = tensor_create(store->arena, values.type, &shape);
    for (int64_t i = 0; i < count; i++) {
        const int64_t position = sparse_position(&indices, i, &shape);
        if (position < 0)
            return fail(err, KILN_BAD_MODEL, "a sparse tensor has an index outside %s", shape_text(&shape).chars);
        memcpy((char *)tensor->data + position * size, (const char *)values.data + i * size, size);
    }
    return KILN_OK;
}
