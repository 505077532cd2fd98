#include "data/arrays.h"

#include <math.h>
#include <string.h>
#include <zip.h>

#include "base/file_kinds.h"
#include "data/listing.h"
#include "data/npy.h"

const Tensor *named_tensor_find(const NamedTensors *tensors, const char *name)
{
    for (int i = 0; i < tensors->count; i++)
        if (!strcmp(tensors->items[i].name, name))
            return &tensors->items[i].tensor;
    return NULL;
}

Status npy_read(Arena *arena, const char *path, Tensor *tensor, Error *err)
{
    Bytes bytes;
    TRY(file_map(arena, path, &bytes, err));
    return explain_wrong_file(err, add_context(err, npy_decode(arena, bytes, tensor, err), "%s", path), path, bytes);
}

/* libzip's own release would write an archive that had been changed. */
static void discard_archive(void *slot)
{
    zip_discard(*(zip_t **)slot);
}

static Status open_archive(Arena *arena, const char *path, int flags, zip_t ***archive, Error *err)
{
    *archive = NEW(arena, zip_t *);
    arena_own(arena, discard_archive, *archive);
    int code = 0;
    if ((**archive = zip_open(path, flags, &code)))
        return KILN_OK;
    zip_error_t reason;
    zip_error_init_with_code(&reason, code);
    error_set(err, "cannot open %s as an .npz file: %s", path, zip_error_strerror(&reason));
    zip_error_fini(&reason);
    return flags & ZIP_RDONLY ? KILN_BAD_DATA : KILN_IO_FAILED;
}

static Status read_member(Arena *arena, zip_t *archive, const zip_stat_t *member, Tensor *tensor, Error *err)
{
    uint8_t *bytes = arena_alloc(arena, member->size + 1, 1);
    zip_file_t *file = zip_fopen_index(archive, member->index, 0);
    if (!file)
        return fail(err, KILN_BAD_DATA, "%s", zip_strerror(archive));
    /* Reading to the very end is what checks the CRC. */
    const bool is_whole = zip_fread(file, bytes, member->size + 1) == (zip_int64_t)member->size;
    if (zip_fclose(file) || !is_whole)
        return fail(err, KILN_BAD_DATA, "it is damaged");
    return npy_decode(arena, (Bytes){bytes, member->size}, tensor, err);
}

static Status peek_member(Arena *arena, zip_t *archive, const zip_stat_t *member, Tensor *tensor, Error *err)
{
    uint8_t front[10240]; /* NumPy itself reads no longer header */
    zip_file_t *file = zip_fopen_index(archive, member->index, 0);
    if (!file)
        return fail(err, KILN_BAD_DATA, "%s", zip_strerror(archive));
    const zip_int64_t size = zip_fread(file, front, member->size < sizeof front ? member->size : sizeof front);
    zip_fclose(file);
    if (size < 0)
        return fail(err, KILN_BAD_DATA, "it is damaged");
    NpyHeader header;
    TRY(npy_decode_header(arena, (Bytes){front, size}, member->size, &header, err));
    *tensor = header.tensor;
    return KILN_OK;
}

typedef struct Unpacking {
    const char *path;
    uint64_t packed, room; /* what is left of the file's size, and of the limit */
    bool wants_data;
} Unpacking;

static Status read_members(Arena *arena, Unpacking unpacking, NamedTensors *tensors, Error *err)
{
    const uint64_t best_compression = 1100; /* of deflate */
    const char *path = unpacking.path;
    zip_t **archive;
    TRY(open_archive(arena, path, ZIP_RDONLY, &archive, err));
    *tensors = (NamedTensors){0};
    for (zip_int64_t i = 0; i < zip_get_num_entries(*archive, 0); i++) {
        zip_stat_t member;
        if (zip_stat_index(*archive, i, 0, &member))
            return fail(err, KILN_BAD_DATA, "%s: %s", path, zip_strerror(*archive));
        if (member.comp_size > unpacking.packed || member.size / best_compression > member.comp_size)
            return fail(err, KILN_BAD_DATA, "%s: the size of \"%s\" is damaged", path, member.name);
        unpacking.packed -= member.comp_size;
        if (!has_extension(member.name, "npy") || !strncmp(member.name, "__MACOSX/", strlen("__MACOSX/")))
            continue;
        const char *name = arena_format(arena, "%.*s", (int)(strlen(member.name) - strlen(".npy")), member.name);
        Tensor tensor = {0};
        TRY(add_context(err, peek_member(arena, *archive, &member, &tensor, err), "%s: array \"%s\"", path, name));
        if (!tensor.type)
            continue;
        if (member.size > unpacking.room)
            return fail(err, KILN_UNSUPPORTED, "%s is too large once unpacked; --max-unpacked-bytes allows more", path);
        unpacking.room -= member.size;
        if (unpacking.wants_data)
            TRY(add_context(err, read_member(arena, *archive, &member, &tensor, err), "%s: array \"%s\"", path, name));
        PUSH(arena, *tensors, (NamedTensor){name, tensor});
    }
    return KILN_OK;
}

Status npz_read(Arena *arena, const char *path, int64_t most_bytes, NamedTensors *tensors, Error *err)
{
    Bytes bytes;
    TRY(file_map(arena, path, &bytes, err));
    const Unpacking unpacking = {path, bytes.size, most_bytes, .wants_data = true};
    return explain_wrong_file(err, read_members(arena, unpacking, tensors, err), path, bytes);
}

Status arrays_peek(Arena *arena, const char *path, const char *name, int64_t most_bytes, NamedTensors *tensors,
                   Error *err)
{
    Bytes bytes;
    NpyHeader header;
    *tensors = (NamedTensors){0};
    TRY(file_map(arena, path, &bytes, err));
    if (has_extension(path, "npz"))
        return read_members(arena, (Unpacking){path, bytes.size, most_bytes}, tensors, err);
    TRY(npy_decode_header(arena, bytes, bytes.size, &header, err));
    if (header.tensor.type)
        PUSH(arena, *tensors, (NamedTensor){name, header.tensor});
    return KILN_OK;
}

static bool add_member(Arena *arena, zip_t *archive, const NamedTensor *named)
{
    Tensor tensor = named->tensor;
    const Bytes header = npy_encode(arena, &tensor);
    const zip_buffer_fragment_t parts[] = {{(uint8_t *)header.data, header.size}, {tensor.data, tensor_bytes(&tensor)}};
    const char *name = arena_format(arena, "%s.npy", named->name);
    zip_source_t *source = zip_source_buffer_fragment(archive, parts, parts[1].length ? 2 : 1, false);
    const zip_int64_t index = source ? zip_file_add(archive, name, source, ZIP_FL_OVERWRITE) : -1;
    if (index < 0)
        zip_source_free(source);
    return index >= 0 && !zip_set_file_compression(archive, index, ZIP_CM_STORE, 0);
}

/* libzip writes to a temporary file, and renames it. */
Status npz_write(Arena *arena, const char *path, const NamedTensor *tensors, int count, Error *err)
{
    zip_t **archive;
    TRY(open_archive(arena, path, ZIP_CREATE | ZIP_TRUNCATE, &archive, err));
    int added = 0;
    while (added < count && add_member(arena, *archive, &tensors[added]))
        added++;
    if (added < count || zip_close(*archive))
        return fail(err, KILN_IO_FAILED, "cannot write %s: %s", path, zip_strerror(*archive));
    *archive = NULL;
    return KILN_OK;
}

/* Floats may be rounded, but not to infinity or NaN. */
static bool holds_value(const Tensor *adopted, const Tensor *given, int64_t index)
{
    const double value = tensor_get(given, index);
    if (dtype_is_float(adopted->type) && dtype_is_float(given->type))
        return isfinite(tensor_get(adopted, index)) || !isfinite(value);
    return tensor_get(adopted, index) == value;
}

Status array_adopt_type(Arena *arena, Tensor *tensor, DType type, Error *err)
{
    const bool is_untyped = tensor->type == UNTYPED_BYTE || tensor->type == UNTYPED_PAIR;
    if (is_untyped && dtype_is_float(type) && dtype_size(type) == dtype_size(tensor->type))
        tensor->type = type;
    if (tensor->type == type)
        return KILN_OK;
    const Tensor adopted = tensor_convert(arena, tensor, type);
    const bool holds_all =
        dtype_is_float(type) && dtype_is_float(tensor->type) && dtype_highest(type) >= dtype_highest(tensor->type);
    const int64_t checked = holds_all ? 0 : shape_count(&tensor->shape);
    for (int64_t i = 0; i < checked; i++)
        if (!holds_value(&adopted, tensor, i))
            return fail(err, KILN_BAD_DATA, "the data is %s and holds %g, which the model's %s cannot",
                        dtype_name(tensor->type), tensor_get(tensor, i), dtype_name(type));
    *tensor = adopted;
    return KILN_OK;
}

Tensor array_repeat_rows(Arena *arena, const Tensor *array, int64_t rows)
{
    Shape shape = array->shape;
    shape.dims[0] = rows;
    const Tensor filled = tensor_create(arena, array->type, &shape);
    const size_t row_bytes = tensor_bytes(&filled) / rows;
    for (int64_t row = 0; row < rows; row++)
        memcpy((char *)filled.data + row * row_bytes,
               (const char *)array->data + row % array->shape.dims[0] * row_bytes, row_bytes);
    return filled;
}

Status array_adopt_raw(NamedTensor *raw, DType type, const Shape *shape, Error *err)
{
    const size_t size = tensor_bytes(&raw->tensor);
    Tensor adopted = {type, *shape, raw->tensor.data};
    int open = 0;
    while (open < shape->rank && shape->dims[open] >= 0)
        open++;
    if (open < shape->rank)
        adopted.shape.dims[open] = 1;
    if (!shape_is_valid(&adopted.shape))
        return fail(err, KILN_BAD_DATA, "a raw file does not say its shape; give --shapes that fit its %zu bytes",
                    size);
    if (open < shape->rank && tensor_bytes(&adopted))
        adopted.shape.dims[open] = max_i64(1, (int64_t)(size / tensor_bytes(&adopted)));
    if (tensor_bytes(&adopted) != size)
        return fail(err, KILN_BAD_DATA,
                    "%s%s takes %zu bytes, and its raw file has %zu bytes; check its type, or give --shapes",
                    dtype_name(type), shape_text(&adopted.shape).chars, tensor_bytes(&adopted), size);
    const size_t booleans = type == KILN_BOOL ? size : 0;
    for (size_t i = 0; i < booleans; i++)
        if (((const uint8_t *)adopted.data)[i] > 1)
            return fail(err, KILN_BAD_DATA, "its raw file has bytes other than 0 and 1");
    *raw = (NamedTensor){raw->name, adopted};
    return KILN_OK;
}
