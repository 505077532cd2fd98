/* Growing arrays, hash tables and text, all in arenas. A zeroed one is empty and ready for use. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>

#include "base/arena.h"

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

#define VEC(Type)            \
    struct {                 \
        Type *items;         \
        int count, capacity; \
    }

/* Appends an item, which must not itself push to `vec`. Pointers to earlier items go stale. */
#define PUSH(arena, vec, ...)                                                                                         \
    ((vec).items = vec_make_room(arena, (vec).items, (vec).count, &(vec).capacity, sizeof(__typeof__(*(vec).items))), \
     (vec).items[(vec).count] = (__VA_ARGS__), (void)(vec).count++)

void *vec_make_room(Arena *arena, void *items, int count, int *capacity, size_t size);

typedef VEC(const char *) Names;

/* The first * in a pattern stands for any text, as in trtexec. */
bool name_matches(const char *pattern, const char *name);

uint64_t hash_bytes(const void *bytes, size_t size, uint64_t seed);
uint64_t hash_number(uint64_t number, uint64_t seed);

/* From byte strings to pointers. Keys are copied; a missing key reads as null. */
typedef struct Table {
    struct TableEntry *entries;
    size_t count, capacity;
} Table;

void *table_get(const Table *table, const void *key, size_t size);
void table_reserve(Arena *arena, Table *table, size_t count);
void table_set(Arena *arena, Table *table, const void *key, size_t size, void *value);
void *table_get_name(const Table *table, const char *name);
void table_set_name(Arena *arena, Table *table, const char *name, void *value);

/* `chars` is always terminated. */
typedef struct Text {
    Arena *arena;
    char *chars;
    size_t length, capacity;
    uint64_t digest; /* zero, unless text_create_digest made it */
} Text;

Text text_create(Arena *arena);
/* One that keeps only a hash of what is written to it, which is far quicker, and has that as its `chars`. Within a
 * process, equal hashes mean equal texts, though equal texts may have other hashes. Formats must be literals. */
Text text_create_digest(Arena *arena);
void text_append(Text *text, const void *bytes, size_t size);
void text_format(Text *text, const char *format, ...) PRINTF_LIKE(2, 3);
void text_format_list(Text *text, const char *format, va_list arguments);
