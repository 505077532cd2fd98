/* The files that a job reads, which nothing that it writes may replace. A file is known by what it is and not by its
 * name, so hard and symbolic links change nothing. Each thread has a list of its own. */
#pragma once

#include "base/arena.h"

/* Starts this thread's list, which lasts as long as the arena. Without one, nothing is protected. */
void read_files_begin(Arena *arena);
/* `path` may be null, or name no file. */
void read_files_add(const char *path);
/* Also watches it, for a file that stays mapped: whoever writes into that changes what the job holds. */
void read_files_add_mapped(const char *path);
/* Fails if a watched file has been written into. */
Status read_files_verify(Error *err);
/* Fails with KILN_BAD_USAGE if `path` is on the list. */
Status read_files_protect(const char *path, Error *err);
