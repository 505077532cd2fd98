/* Writing a message in the wire format of Protocol Buffers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A zeroed one is empty. Its owner frees `bytes`. */
typedef struct Message {
    char *bytes;
    size_t size, capacity;
    bool has_failed; /* memory ran out, and nothing more is written */
} Message;

void put_integer(Message *message, int field, int64_t value);
void put_float(Message *message, int field, float value);
void put_bytes(Message *message, int field, const void *bytes, size_t size);
void put_text(Message *message, int field, const char *text);

/* What is put between these two is a message inside the field. The second takes what the first returned. */
size_t message_open(Message *message, int field);
void message_close(Message *message, size_t start);
