/* Reading files by mapping them, and writing them whole or not at all. Errors name the path. */
#pragma once

#include <stdio.h>

#include "base/arena.h"

typedef struct Bytes {
    const uint8_t *data;
    size_t size;
} Bytes;

/* The mapping is read-only, and lasts as long as the arena. */
Status file_map(Arena *arena, const char *path, Bytes *contents, Error *err);

/* The same for text, which is given as plain UTF-8 even if Windows saved it with a byte-order mark, or as UTF-16. */
Status text_file_map(Arena *arena, const char *path, Bytes *contents, Error *err);
/* A copy that behaves as a mapped file. */
Bytes map_copy(Arena *arena, Bytes bytes);
/* Takes part of a mapping out of this process's resident memory. It can still be read. */
void file_drop_pages(Bytes mapped);

bool file_exists(const char *path);
bool is_folder(const char *path);
bool is_same_file(const char *a, const char *b);
/* Absolute, and with links followed. Null if there is no such file. */
const char *real_path(Arena *arena, const char *path);
/* Like `mkdir -p`. */
Status folder_create(Arena *arena, const char *path, Error *err);

/* A new folder among the temporary files, which goes with the arena, and so does all that is in it. */
Status temporary_folder(Arena *arena, const char **path, Error *err);

/* A temporary file beside `path`, which takes its name on commit. Otherwise it goes with the arena. */
typedef struct NewFile {
    FILE *stream;
    const char *path;
    char *temporary_path;
} NewFile;

Status new_file_open(Arena *arena, const char *path, NewFile **file, Error *err);
/* Also reports any earlier write to the stream that failed. */
Status new_file_commit(NewFile *file, Error *err);

/* The same for a file that something else writes: the path to write to, and then the step that gives it its name. */
const char *pending_file(Arena *arena, const char *path);
Status pending_file_commit(Arena *arena, const char *path, Error *err);

Status file_write(Arena *arena, const char *path, const void *data, size_t size, Error *err);

/* Where kiln keeps what only saves time. Null if there is to be none. */
const char *cache_folder(Arena *arena);
