/* Checks on the memory that a caller lends for an output. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

bool memory_overlaps(const void *a, size_t a_bytes, const void *b, size_t b_bytes);
/* Of host memory, judged by its first and last bytes. It changes neither. */
bool memory_is_read_only(void *address, size_t bytes);
