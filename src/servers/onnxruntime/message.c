#include "servers/onnxruntime/message.h"

#include <stdlib.h>
#include <string.h>

enum { VARINT = 0, DELIMITED = 2, FIXED_32 = 5 };

static void insert(Message *message, size_t at, const void *bytes, size_t size)
{
    if (message->has_failed || !size)
        return;
    if (message->size + size > message->capacity) {
        const size_t capacity = 2 * (message->size + size);
        char *larger = realloc(message->bytes, capacity);
        message->has_failed = !larger;
        if (!larger)
            return;
        message->bytes = larger;
        message->capacity = capacity;
    }
    memmove(message->bytes + at + size, message->bytes + at, message->size - at);
    memcpy(message->bytes + at, bytes, size);
    message->size += size;
}

static void insert_varint(Message *message, size_t at, uint64_t value)
{
    uint8_t bytes[10];
    size_t count = 0;
    for (; value >= 0x80; value >>= 7)
        bytes[count++] = (uint8_t)(value | 0x80);
    bytes[count++] = (uint8_t)value;
    insert(message, at, bytes, count);
}

static void put_tag(Message *message, int field, int wire_type)
{
    insert_varint(message, message->size, (uint64_t)field << 3 | wire_type);
}

void put_integer(Message *message, int field, int64_t value)
{
    put_tag(message, field, VARINT);
    insert_varint(message, message->size, (uint64_t)value);
}

void put_float(Message *message, int field, float value)
{
    put_tag(message, field, FIXED_32);
    insert(message, message->size, &value, sizeof value);
}

void put_bytes(Message *message, int field, const void *bytes, size_t size)
{
    put_tag(message, field, DELIMITED);
    insert_varint(message, message->size, size);
    insert(message, message->size, bytes, size);
}

void put_text(Message *message, int field, const char *text)
{
    put_bytes(message, field, text, strlen(text));
}

size_t message_open(Message *message, int field)
{
    put_tag(message, field, DELIMITED);
    return message->size;
}

void message_close(Message *message, size_t start)
{
    insert_varint(message, start, message->size - start);
}
