/* OpenMP and oneDNN end the process when they are refused a thread or memory. These ask for it just before they do,
 * and raise KILN_NO_MEMORY instead. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* For the `if` clause of every parallel region. Returns its argument, unless threads have been lost. */
bool with_threads(bool is_worth_it);
/* Calls `work` for each index below `count`, on several threads if that is worth it. Otherwise it keeps out of OpenMP,
 * where even a region of one thread makes a system call. */
void for_each_index(int64_t count, bool is_worth_threads, void (*work)(const void *state, int64_t index),
                    const void *state);

/* Room for a library's own structures and generated code. */
void require_spare_memory(void);

/* How many forks lie between this process and the one that loaded kiln. */
int fork_depth(void);
/* True after a fork, under an OpenMP too old to survive one. Every parallel region must then have one thread. */
bool has_lost_threads(void);
