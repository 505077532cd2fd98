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
/* The same from a copy in memory, which nothing that happens to the file can change. */
Status file_map_copy(Arena *arena, const char *path, Bytes *contents, Error *err);

/* The same for text, which is given as plain UTF-8 even if Windows saved it with a byte-order mark, or as UTF-16. */
Status text_file_map(Arena *arena, const char *path, Bytes *contents, Error *err);
/* A copy that behaves as a mapped file. */
Bytes map_copy(Arena *arena, Bytes bytes);
/* Takes part of a mapping out of this process's resident memory. It can still be read. */
void file_drop_pages(Bytes mapped);

bool file_exists(const char *path);
bool is_folder(const char *path);
bool is_same_file(const char *a, const char *b);
/* Whether writing to one would write the other, though neither need exist. */
bool is_same_place(Arena *arena, const char *a, const char *b);
/* A pipe, a device, or a descriptor such as /dev/stdout. */
bool is_stream(Arena *arena, const char *path);
/* Absolute, and with links followed. Null if there is no such file. */
const char *real_path(Arena *arena, const char *path);
/* Like `mkdir -p`. */
Status folder_create(Arena *arena, const char *path, Error *err);

/* The system's folder for temporary files. */
const char *temporary_root(void);
/* A new folder among the temporary files, which goes with the arena, and so does all that is in it. */
Status temporary_folder(Arena *arena, const char **path, Error *err);

/* A temporary file, which becomes `path` on commit, and otherwise goes with the arena. A file that it replaces keeps
 * its mode and its owner, a link is followed, and a pipe or a device is written to. A job's own inputs are refused. */
typedef struct NewFile {
    FILE *stream;
    const char *path;
    char *temporary_path;
    const char *target; /* where the links lead; null for a pipe or a device */
    const char *like;   /* the file whose permissions it takes, if that exists */
} NewFile;

Status new_file_open(Arena *arena, const char *path, NewFile **file, Error *err);
/* The same with no stream, for a library that writes to `temporary_path` itself. */
Status new_file_reserve(Arena *arena, const char *path, NewFile **file, Error *err);
/* Also reports any earlier write to the stream that failed. */
Status new_file_commit(NewFile *file, Error *err);

Status file_write(Arena *arena, const char *path, const void *data, size_t size, Error *err);
/* Copies a file, if there is one, to its name and ".bak". */
Status file_back_up(Arena *arena, const char *path, Error *err);

/* Where kiln keeps what only saves time. Null if there is to be none. */
const char *cache_folder(Arena *arena);
