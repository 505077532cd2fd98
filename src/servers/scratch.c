#include "servers/scratch.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct ScratchBlock {
    struct ScratchBlock *older;
    max_align_t room[];
} ScratchBlock;

void *scratch_allocate(Scratch *scratch, size_t count, size_t size)
{
    if (size && count > (SIZE_MAX - sizeof(ScratchBlock)) / size)
        return NULL;
    ScratchBlock *block = calloc(1, sizeof *block + count * size);
    if (!block)
        return NULL;
    block->older = scratch->newest;
    scratch->newest = block;
    return block->room;
}

char *scratch_format(Scratch *scratch, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = scratch_allocate(scratch, size, 1);
    if (!text)
        return NULL;
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

void scratch_free(Scratch *scratch)
{
    while (scratch->newest) {
        ScratchBlock *block = scratch->newest;
        scratch->newest = block->older;
        free(block);
    }
}
