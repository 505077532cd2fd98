/* Memory that is freed all at once, for the plug-ins, which cannot reach the library's arenas. */
#pragma once

#include <stddef.h>

/* A zeroed one is empty. It serves one thread at a time. */
typedef struct Scratch {
    struct ScratchBlock *newest;
} Scratch;

/* These give null when memory runs out. The room is zeroed. */
void *scratch_allocate(Scratch *scratch, size_t count, size_t size);
char *scratch_format(Scratch *scratch, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Leaves it empty, and ready for use. */
void scratch_free(Scratch *scratch);
