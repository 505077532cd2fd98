/* OpenMP and oneDNN end the process when they are refused a thread or memory. These ask for it just before they do,
 * and raise KILN_NO_MEMORY instead. */
#pragma once

#include <stdbool.h>

/* For the `if` clause of every parallel region. Returns its argument, unless threads have been lost. */
bool with_threads(bool is_worth_it);

/* Room for a library's own structures and generated code. */
void require_spare_memory(void);

/* How many forks lie between this process and the one that loaded kiln. */
int fork_depth(void);
/* True after a fork, under an OpenMP too old to survive one. Every parallel region must then have one thread. */
bool has_lost_threads(void);
