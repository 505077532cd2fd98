#include "base/arena.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/format.h"

#ifdef KILN_SEPARATE_BLOCKS
#include <sanitizer/asan_interface.h>
#endif

enum { FIRST_BLOCK = 4 << 10, LARGEST_BLOCK = 256 << 10, CACHE_LINE = 64 };

typedef struct Chunk {
    struct Chunk *next;
    size_t size;
} Chunk;

typedef struct Resource {
    struct Resource *older, *newer;
    void (*release)(void *resource);
    void *resource;
} Resource;

struct Arena {
    Arena *parent;
    Resource in_parent; /* lives here, so that short-lived children cost their parent nothing */
    Resource *newest;
    Chunk *chunks;
    char *free_space;
    size_t room, next_block_size;
};

static void *zeroed_or_raise(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        raise_error(KILN_NO_MEMORY, "out of memory: could not allocate %zu bytes", size);
    return memory;
}

static void link_resource(Arena *arena, Resource *resource)
{
    resource->older = arena->newest;
    if (arena->newest)
        arena->newest->newer = resource;
    arena->newest = resource;
}

static void unlink_resource(Arena *arena, const Resource *resource)
{
    if (resource->older)
        resource->older->newer = resource->newer;
    if (resource->newer)
        resource->newer->older = resource->older;
    else
        arena->newest = resource->older;
}

static void destroy_child(void *child)
{
    ((Arena *)child)->parent = NULL;
    arena_destroy(child);
}

Arena *arena_create(Arena *parent)
{
    Arena *arena = zeroed_or_raise(sizeof *arena);
    arena->parent = parent;
    arena->next_block_size = FIRST_BLOCK;
    arena->in_parent = (Resource){.release = destroy_child, .resource = arena};
    if (parent)
        link_resource(parent, &arena->in_parent);
    return arena;
}

static void release_resources(Arena *arena)
{
    while (arena->newest) {
        Resource *const entry = arena->newest, newest = *entry;
        if ((arena->newest = newest.older))
            newest.older->newer = NULL;
        if (newest.release != destroy_child)
            free(entry);
        newest.release(newest.resource);
    }
}

/* Gives how much they held. */
static size_t free_chunks(Arena *arena)
{
    size_t size = 0;
    while (arena->chunks) {
        Chunk *chunk = arena->chunks;
        arena->chunks = chunk->next;
        size += chunk->size;
        free(chunk);
    }
    arena->free_space = NULL;
    arena->room = 0;
    return size;
}

void arena_destroy(Arena *arena)
{
    if (!arena)
        return;
    if (arena->parent)
        unlink_resource(arena->parent, &arena->in_parent);
    release_resources(arena);
    free_chunks(arena);
    free(arena);
}

void arena_own(Arena *arena, void (*release)(void *resource), void *resource)
{
    Resource *entry = malloc(sizeof *entry);
    if (!entry) {
        release(resource);
        raise_error(KILN_NO_MEMORY, "out of memory");
    }
    *entry = (Resource){.release = release, .resource = resource};
    link_resource(arena, entry);
}

static size_t padding_for(const char *address, size_t alignment)
{
    return -(uintptr_t)address & (alignment - 1);
}

static char *add_chunk(Arena *arena, size_t size)
{
    Chunk *chunk = zeroed_or_raise(sizeof(Chunk) + CACHE_LINE + size);
    *chunk = (Chunk){arena->chunks, size};
    arena->chunks = chunk;
    char *start = (char *)(chunk + 1);
    return start + padding_for(start, CACHE_LINE);
}

void arena_empty(Arena *arena)
{
    release_resources(arena);
#ifdef KILN_SEPARATE_BLOCKS
    free_chunks(arena);
#else
    const Chunk *only = arena->chunks;
    if (only && !only->next && arena->free_space) {
        const size_t used = only->size - arena->room;
        arena->free_space = memset(arena->free_space - used, 0, used);
        arena->room = only->size;
        return;
    }
    const size_t size = free_chunks(arena);
    arena->free_space = add_chunk(arena, size);
    arena->room = size;
#endif
}

void *arena_alloc(Arena *arena, size_t count, size_t size)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX / 2)
        raise_error(KILN_NO_MEMORY, "out of memory: could not allocate %zu items of %zu bytes", count, size);
#ifdef KILN_SEPARATE_BLOCKS
    char *alone = add_chunk(arena, bytes); /* so that overruns are seen */
    ASAN_POISON_MEMORY_REGION(alone + bytes, (char *)(arena->chunks + 1) + CACHE_LINE - alone);
    return alone;
#else
    size_t padding = padding_for(arena->free_space, bytes >= 256 ? CACHE_LINE : 16);
    if (!arena->free_space || padding + bytes > arena->room) {
        if (bytes > arena->next_block_size / 4)
            return add_chunk(arena, bytes);
        arena->free_space = add_chunk(arena, arena->next_block_size);
        arena->room = arena->next_block_size;
        if (arena->next_block_size < LARGEST_BLOCK)
            arena->next_block_size *= 2;
        padding = 0;
    }
    char *memory = arena->free_space + padding;
    arena->free_space = memory + bytes;
    arena->room -= padding + bytes;
    return memory;
#endif
}

void *arena_copy(Arena *arena, const void *bytes, size_t size)
{
    void *copy = arena_alloc(arena, size, 1);
    return size ? memcpy(copy, bytes, size) : copy;
}

char *arena_string(Arena *arena, const char *text)
{
    return arena_copy(arena, text, strlen(text) + 1);
}

/* Most texts are short, and are formatted only once. */
char *arena_format(Arena *arena, const char *format, ...)
{
    char first_try[256];
    va_list arguments;
    va_start(arguments, format);
    const size_t size = format_into(first_try, sizeof first_try, format, arguments) + 1;
    va_end(arguments);
    if (size <= sizeof first_try)
        return arena_copy(arena, first_try, size);
    char *text = arena_alloc(arena, size, 1);
    va_start(arguments, format);
    format_into(text, size, format, arguments);
    va_end(arguments);
    return text;
}
