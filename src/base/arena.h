/* Memory that is freed all at once. Arenas form a tree, and destroying one destroys its children.
 * Allocation never returns null: it raises KILN_NO_MEMORY (see error.h). An arena serves one thread at a time. */
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef struct Arena Arena;

/* `parent` may be null. */
Arena *arena_create(Arena *parent);
void arena_destroy(Arena *arena);
/* As if it were destroyed and made again, but it keeps room for as much as it held. For work that repeats, that spares
 * the system's allocator, which would give the pages back each time. */
void arena_empty(Arena *arena);

/* Calls `release(resource)` when the arena is destroyed. Children and resources go newest first.
 * If it raises, it has released the resource. */
void arena_own(Arena *arena, void (*release)(void *resource), void *resource);

/* Zeroed room for `count` items. Blocks of 256 bytes or more are aligned to 64, the rest to 16. */
void *arena_alloc(Arena *arena, size_t count, size_t size);
void *arena_copy(Arena *arena, const void *bytes, size_t size);
char *arena_string(Arena *arena, const char *text);
char *arena_format(Arena *arena, const char *format, ...) PRINTF_LIKE(2, 3);

#define NEW(arena, Type) ((Type *)arena_alloc(arena, 1, sizeof(Type)))
#define NEW_ARRAY(arena, Type, count) ((Type *)arena_alloc(arena, count, sizeof(Type)))
