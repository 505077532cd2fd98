/* OpenMP and oneDNN end the process when they are refused a thread or memory. These ask for it just before they do,
 * and raise KILN_NO_MEMORY instead. */
#pragma once

#include <stdbool.h>

/* For the `if` clause of every parallel region. Returns its argument. */
bool with_threads(bool is_worth_it);

/* Room for a library's own structures and generated code. */
void require_spare_memory(void);
