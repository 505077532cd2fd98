#include "data/npy.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "data/arrays.h"

static const char MAGIC[] = "\x93NUMPY";
enum { MAGIC_SIZE = sizeof MAGIC - 1, HEADER_ALIGNMENT = 64 };

static const struct {
    const char *code;
    DType type;
} TYPES[] = {
    {"f4", KILN_F32}, {"f2", KILN_F16},  {"f8", KILN_F64},     {"i1", KILN_I8},      {"i2", KILN_I16},
    {"i4", KILN_I32}, {"i8", KILN_I64},  {"u1", KILN_U8},      {"u2", KILN_U16},     {"u4", KILN_U32},
    {"u8", KILN_U64}, {"b1", KILN_BOOL}, {"V1", UNTYPED_BYTE}, {"V2", UNTYPED_PAIR}, {"f1", UNTYPED_BYTE},
};

/* What follows a key of the header, which is a Python dictionary. Empty if the key is missing. */
static const char *header_field(const char *header, const char *quoted_key)
{
    const char *at = strstr(header, quoted_key);
    if (!at)
        return "";
    at += strlen(quoted_key);
    return at + strspn(at, ": ");
}

/* Strings, objects, dates, records and complex numbers have no type. */
static DType read_type(const char *field, bool *is_big_endian)
{
    char order = 0, code[8] = "";
    if (sscanf(field, "'%c%7[^']", &order, code) != 2)
        return KILN_NO_TYPE;
    *is_big_endian = order == '>';
    for (int i = 0; i < COUNT_OF(TYPES); i++)
        if (!strcmp(code, TYPES[i].code))
            return TYPES[i].type;
    return KILN_NO_TYPE;
}

static Status read_shape(const char *field, Shape *shape, Error *err)
{
    *shape = (Shape){0};
    if (*field++ != '(')
        return fail(err, KILN_BAD_DATA, "its header has no shape");
    for (char *end; *field != ')'; field = end + strspn(end, "L, ")) {
        if (shape->rank == MAX_MODEL_RANK)
            return fail(err, KILN_BAD_DATA, "its rank is above %d", MAX_MODEL_RANK);
        shape->dims[shape->rank++] = strtoll(field, &end, 10);
        if (end == field || !shape_is_valid(shape))
            return fail(err, KILN_BAD_DATA, "its shape is damaged or too large");
    }
    return KILN_OK;
}

static Tensor rearranged(Arena *arena, const Tensor *stored, bool is_fortran, bool is_big_endian)
{
    const Tensor tensor = tensor_create(arena, stored->type, &stored->shape);
    const int size = dtype_size(tensor.type);
    const Access dense = access_dense(&tensor.shape);
    Access layout = dense;
    if (is_fortran)
        for (int axis = 0; axis < tensor.shape.rank; axis++)
            layout.strides[axis] = tensor.shape.dims[axis] > 1 ? shape_span(&tensor.shape, 0, axis) : 0;
    copy_strided(tensor.data, &dense, stored->data, &layout, &tensor.shape, size);
    if (!is_big_endian)
        return tensor;
    for (uint8_t *element = tensor.data, *end = element + tensor_bytes(&tensor); element < end; element += size) {
        uint8_t bytes[8];
        memcpy(bytes, element, size);
        for (int i = 0; i < size; i++)
            element[i] = bytes[size - 1 - i];
    }
    return tensor;
}

Status npy_decode_header(Arena *arena, Bytes front, size_t whole_size, NpyHeader *header, Error *err)
{
    if (front.size < MAGIC_SIZE + 6 || memcmp(front.data, MAGIC, MAGIC_SIZE) != 0)
        return fail(err, KILN_BAD_DATA, "it is not a NumPy array; write it with numpy.save");
    const size_t start = MAGIC_SIZE + (front.data[MAGIC_SIZE] == 1 ? 4 : 6);
    size_t text_size = 0;
    memcpy(&text_size, front.data + MAGIC_SIZE + 2, start - MAGIC_SIZE - 2);
    if (text_size > front.size - start)
        return fail(err, KILN_BAD_DATA, "it is cut short");
    const char *text = memcpy(arena_alloc(arena, text_size + 1, 1), front.data + start, text_size);
    *header = (NpyHeader){.descr = header_field(text, "'descr'"), .size = start + text_size};
    header->is_fortran = *header_field(text, "'fortran_order'") == 'T';
    Tensor *tensor = &header->tensor;
    tensor->type = read_type(header->descr, &header->is_big_endian);
    TRY(read_shape(header_field(text, "'shape'"), &tensor->shape, err));
    if (tensor->type && tensor_bytes(tensor) > whole_size - header->size)
        return fail(err, KILN_BAD_DATA, "it is cut short: %s%s takes %zu bytes, and it has %zu",
                    dtype_name(tensor->type), shape_text(&tensor->shape).chars, tensor_bytes(tensor),
                    whole_size - header->size);
    return KILN_OK;
}

Status npy_decode(Arena *arena, Bytes bytes, Tensor *tensor, Error *err)
{
    NpyHeader header;
    TRY(npy_decode_header(arena, bytes, bytes.size, &header, err));
    if (!header.tensor.type)
        return fail(err, KILN_BAD_DATA, "its type is %.*s; save a plain numeric array", (int)strcspn(header.descr, ","),
                    header.descr);
    *tensor = (Tensor){header.tensor.type, header.tensor.shape, (void *)(bytes.data + header.size)};
    if (header.is_fortran || header.is_big_endian || (uintptr_t)tensor->data % dtype_size(tensor->type))
        *tensor = rearranged(arena, tensor, header.is_fortran, header.is_big_endian);
    if (tensor->type == KILN_BOOL)
        *tensor = tensor_convert(arena, &(Tensor){KILN_U8, tensor->shape, tensor->data}, KILN_BOOL);
    return KILN_OK;
}

Bytes npy_encode(Arena *arena, Tensor *tensor)
{
    if (tensor->type == KILN_BF16 || tensor->type == KILN_E4M3 || tensor->type == KILN_E5M2)
        *tensor = tensor_convert(arena, tensor, KILN_F32);
    if (tensor->type == KILN_I4 || tensor->type == KILN_U4)
        tensor->type = tensor->type == KILN_I4 ? KILN_I8 : KILN_U8;
    int known = 0;
    while (TYPES[known].type != tensor->type)
        known++;
    Text header = text_create(arena);
    text_append(&header, "\x93NUMPY\1\0..", MAGIC_SIZE + 4);
    text_format(&header, "{'descr': '<%s', 'fortran_order': False, 'shape': (", TYPES[known].code);
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        text_format(&header, "%" PRId64 ",", tensor->shape.dims[axis]);
    text_format(&header, ")}%*s\n", (int)(-(header.length + 3) % HEADER_ALIGNMENT), "");
    memcpy(header.chars + MAGIC_SIZE + 2, &(uint16_t){header.length - MAGIC_SIZE - 4}, 2);
    return (Bytes){(uint8_t *)header.chars, header.length};
}
