/* The files that a job reads, which nothing that it writes may replace. A file is known by what it is and not by its
 * name, so hard and symbolic links change nothing. Each thread has a list of its own. */
#pragma once

#include "base/arena.h"

/* Starts this thread's list, which lasts as long as the arena. Without one, nothing is protected. */
void read_files_begin(Arena *arena);
/* `path` may be null, or name no file. */
void read_files_add(const char *path);
/* Fails with KILN_BAD_USAGE if `path` is on the list. */
Status read_files_protect(const char *path, Error *err);
