#include "base/containers.h"

#include <limits.h>
#include <stdarg.h>
#include <string.h>
#include <xxhash.h>

#include "base/format.h"

void *vec_make_room(Arena *arena, void *items, int count, int *capacity, size_t size)
{
    if (count < *capacity)
        return items;
    if (count > INT_MAX / 2)
        raise_error(KILN_NO_MEMORY, "a list has grown past %d items", count);
    const int wanted = count < 2 ? 4 : 2 * count;
    void *larger = arena_alloc(arena, wanted, size);
    *capacity = wanted;
    return count ? memcpy(larger, items, count * size) : larger;
}

uint64_t hash_bytes(const void *bytes, size_t size, uint64_t seed)
{
    return XXH3_64bits_withSeed(bytes, size, seed);
}

uint64_t hash_number(uint64_t number, uint64_t seed)
{
    const uint64_t both[] = {number, seed};
    return XXH3_64bits(both, sizeof both);
}

typedef struct TableEntry {
    const void *key;
    size_t size;
    uint64_t hash;
    void *value;
} TableEntry;

/* The entry that holds `key`, or the empty one where it would go. */
static TableEntry *find_entry(const Table *table, const void *key, size_t size, uint64_t hash)
{
    for (size_t at = hash;; at++) {
        TableEntry *entry = &table->entries[at & (table->capacity - 1)];
        if (!entry->key || (entry->hash == hash && entry->size == size && !memcmp(entry->key, key, size)))
            return entry;
    }
}

void table_reserve(Arena *arena, Table *table, size_t count)
{
    if (2 * count <= table->capacity)
        return;
    Table larger = {.count = table->count, .capacity = 16};
    while (larger.capacity < 2 * count)
        larger.capacity *= 2;
    larger.entries = NEW_ARRAY(arena, TableEntry, larger.capacity);
    for (size_t i = 0; i < table->capacity; i++) {
        const TableEntry *entry = &table->entries[i];
        if (entry->key)
            *find_entry(&larger, entry->key, entry->size, entry->hash) = *entry;
    }
    *table = larger;
}

void *table_get(const Table *table, const void *key, size_t size)
{
    return table->count ? find_entry(table, key, size, hash_bytes(key, size, 0))->value : NULL;
}

void table_set(Arena *arena, Table *table, const void *key, size_t size, void *value)
{
    table_reserve(arena, table, table->count + 1);
    const uint64_t hash = hash_bytes(key, size, 0);
    TableEntry *entry = find_entry(table, key, size, hash);
    if (!entry->key) {
        *entry = (TableEntry){.key = arena_copy(arena, key, size), .size = size, .hash = hash};
        table->count++;
    }
    entry->value = value;
}

void *table_get_name(const Table *table, const char *name)
{
    return table_get(table, name, strlen(name));
}

void table_set_name(Arena *arena, Table *table, const char *name, void *value)
{
    table_set(arena, table, name, strlen(name), value);
}

Text text_create(Arena *arena)
{
    return (Text){.arena = arena, .chars = arena_alloc(arena, 64, 1), .capacity = 64};
}

/* Lengthens the text, and returns where the new characters go. */
static char *extend(Text *text, size_t size)
{
    if (text->length + size >= text->capacity) {
        const size_t capacity = 2 * text->capacity + size;
        text->chars = memcpy(arena_alloc(text->arena, capacity, 1), text->chars, text->length);
        text->capacity = capacity;
    }
    text->length += size;
    text->chars[text->length] = '\0';
    return text->chars + text->length - size;
}

enum { DIGEST_LETTERS = 16 };

Text text_create_digest(Arena *arena)
{
    return (Text){.arena = arena, .chars = arena_alloc(arena, DIGEST_LETTERS + 1, 1), .digest = 1};
}

/* Four bits to a letter. */
static void set_digest(Text *text, uint64_t digest)
{
    const uint64_t low = 0x0f0f0f0f0f0f0f0f, letter = 0x4040404040404040;
    memcpy(text->chars, (uint64_t[]){(digest & low) | letter, (digest >> 4 & low) | letter}, DIGEST_LETTERS);
    text->length = DIGEST_LETTERS;
    text->digest = digest ? digest : 1;
}

void text_append(Text *text, const void *bytes, size_t size)
{
    if (text->digest)
        set_digest(text, hash_bytes(bytes, size, text->digest));
    else if (size)
        memcpy(extend(text, size), bytes, size);
}

static bool digest_format(Text *text, const char *format, va_list arguments)
{
    va_list copy;
    va_copy(copy, arguments);
    uint64_t digest = text->digest;
    const bool is_simple = format_digest(&digest, format, copy);
    va_end(copy);
    if (is_simple)
        set_digest(text, digest);
    return is_simple;
}

void text_format_list(Text *text, const char *format, va_list arguments)
{
    if (text->digest && digest_format(text, format, arguments))
        return;
    char first_try[256], *chars = first_try;
    va_list copy;
    va_copy(copy, arguments);
    const size_t size = format_into(first_try, sizeof first_try, format, copy);
    va_end(copy);
    if (size >= sizeof first_try) {
        chars = arena_alloc(text->arena, size + 1, 1);
        format_into(chars, size + 1, format, arguments);
    }
    text_append(text, chars, size);
}

void text_format(Text *text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    text_format_list(text, format, arguments);
    va_end(arguments);
}

bool name_matches(const char *pattern, const char *name)
{
    const char *star = strchr(pattern, '*');
    if (!star)
        return !strcmp(pattern, name);
    const size_t before = star - pattern, after = strlen(star + 1), length = strlen(name);
    return length >= before + after && !strncmp(pattern, name, before) && !strcmp(star + 1, name + length - after);
}
