#include "onnx/wire.h"

#include <string.h>

#include "base/containers.h"

enum { VARINT = 0, EIGHT_BYTES = 1, SIZED = 2, FOUR_BYTES = 5 };
enum { RAW_FIELD = 9, RAW_OFFSET_FIELD = 500000001, RAW_SIZE_FIELD = 500000002 };

typedef struct Field {
    uint64_t number;
    int wire_type;
    Bytes whole, contents;
} Field;

static bool take_varint(Bytes *rest, uint64_t *value)
{
    *value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        if (!rest->size)
            return false;
        const uint8_t byte = *rest->data++;
        rest->size--;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

static bool take_field(Bytes *rest, Field *field)
{
    const uint8_t *start = rest->data;
    uint64_t tag, size = 0, ignored;
    if (!take_varint(rest, &tag) || tag < 8 || tag > UINT32_MAX)
        return false;
    *field = (Field){tag >> 3, (int)(tag & 7)};
    if (field->wire_type == EIGHT_BYTES || field->wire_type == FOUR_BYTES)
        size = field->wire_type == EIGHT_BYTES ? 8 : 4;
    else if (field->wire_type > SIZED || !take_varint(rest, field->wire_type == SIZED ? &size : &ignored))
        return false;
    if (size > rest->size)
        return false;
    field->contents = (Bytes){rest->data, size};
    *rest = (Bytes){rest->data + size, rest->size - size};
    field->whole = (Bytes){start, rest->data - start};
    return true;
}

static void put_varint(Text *out, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        text_append(out, &(uint8_t){value | 0x80}, 1);
    text_append(out, &(uint8_t){value}, 1);
}

static void put_number(Text *out, uint64_t field, uint64_t value)
{
    put_varint(out, field << 3 | VARINT);
    put_varint(out, value);
}

/* Sizes take five bytes whatever their value, so they can be filled in once the contents are written. */
static void fill_in_size(Text *out, size_t at)
{
    const size_t size = out->length - at - 5;
    for (int i = 0; i < 5; i++)
        out->chars[at + i] = (char)((size >> 7 * i & 0x7f) | (i < 4 ? 0x80 : 0));
}

/* protobuf-c gives C strings, so two names that differ only after a NUL would be taken for one. */
static bool goes_on_after_nul(Bytes text)
{
    while (text.size && !text.data[text.size - 1])
        text.size--;
    return memchr(text.data, 0, text.size) != NULL;
}

/* Graphs are the only messages of the schema that can hold themselves. `levels` more of them may follow. */
static Status copy_without_weights(Text *out, const ProtobufCMessageDescriptor *type, Bytes rest, const uint8_t *file,
                                   int levels, Error *err)
{
    if (type == &onnx_graph__descriptor && levels-- < 0)
        return fail(err, KILN_UNSUPPORTED, "its graphs are nested too deeply; --max-nesting allows more");
    const bool is_tensor = type == &onnx_tensor__descriptor;
    for (Field field; rest.size;) {
        if (!take_field(&rest, &field))
            return fail(err, KILN_BAD_MODEL, "it is not an ONNX model, or it is damaged or cut short (at byte %td)",
                        rest.data - file);
        const ProtobufCFieldDescriptor *known = protobuf_c_message_descriptor_get_field(type, field.number);
        if (known && known->type == PROTOBUF_C_TYPE_STRING && type != &onnx_property__descriptor &&
            goes_on_after_nul(field.contents))
            return fail(err, KILN_BAD_MODEL, "the name at byte %td has a NUL inside it", field.contents.data - file);
        if (known && known->type == PROTOBUF_C_TYPE_MESSAGE && field.wire_type == SIZED) {
            put_varint(out, field.number << 3 | SIZED);
            const size_t size_at = out->length;
            text_append(out, "size?", 5);
            TRY(copy_without_weights(out, known->descriptor, field.contents, file, levels, err));
            fill_in_size(out, size_at);
        } else if (is_tensor && field.number == RAW_FIELD && field.wire_type == SIZED) {
            put_number(out, RAW_OFFSET_FIELD, field.contents.data - file);
            put_number(out, RAW_SIZE_FIELD, field.contents.size);
        } else if (!is_tensor || field.number < RAW_OFFSET_FIELD) {
            text_append(out, field.whole.data, field.whole.size);
        }
    }
    return KILN_OK;
}

static void *allocate(void *arena, size_t size)
{
    return arena_alloc(arena, size, 1);
}

static void leave_to_arena(void *arena, void *memory)
{
    (void)arena, (void)memory;
}

Status wire_unpack(Arena *arena, Bytes bytes, int nesting, const OnnxModel **model, Error *err)
{
    Text slim = text_create(arena_create(arena));
    TRY(copy_without_weights(&slim, &onnx_model__descriptor, bytes, bytes.data, nesting, err));
    ProtobufCAllocator allocator = {allocate, leave_to_arena, arena};
    *model = slim.length <= INT32_MAX ? onnx_model__unpack(&allocator, slim.length, (uint8_t *)slim.chars) : NULL;
    arena_destroy(slim.arena);
    if (!*model || !(*model)->graph)
        return fail(err, KILN_BAD_MODEL, "it is not an ONNX model, or it is damaged: no graph could be read from it");
    return KILN_OK;
}
