/* Loaded before the command, this fails one allocation or one write, and counts what is never freed.
 *
 * FAULT_KIND is "allocation" or "write", and FAULT_AT says which, from 1. Only the calls of kiln, Jansson and libzip
 * count: oneDNN and OpenMP are tested under `ulimit -v`. FAULT_LOG names a file that gets how many there were, and how
 * many blocks were left. */
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(default)

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void __libc_free(void *memory);

enum { MOST_RANGES = 32, SLOTS = 1 << 18 };

static struct {
    uintptr_t start, end;
} ranges[MOST_RANGES];
static int range_count;
static bool fails_writes;
static long calls, wanted, alive;
static void *blocks[SLOTS]; /* open addressing; a freed slot points at the table */

static int note_library(struct dl_phdr_info *info, size_t size, void *unused)
{
    (void)size, (void)unused;
    const bool counts = strstr(info->dlpi_name, "libkiln") || strstr(info->dlpi_name, "libjansson") ||
                        strstr(info->dlpi_name, "libzip");
    for (int i = 0; counts && i < info->dlpi_phnum; i++) {
        if (info->dlpi_phdr[i].p_flags & PF_X) {
            ranges[range_count].start = info->dlpi_addr + info->dlpi_phdr[i].p_vaddr;
            ranges[range_count].end = ranges[range_count].start + info->dlpi_phdr[i].p_memsz;
            range_count++;
        }
    }
    return 0;
}

__attribute__((constructor)) static void begin(void)
{
    fails_writes = !strcmp(getenv("FAULT_KIND"), "write");
    wanted = strtol(getenv("FAULT_AT"), NULL, 10);
    dl_iterate_phdr(note_library, NULL);
}

__attribute__((destructor)) static void end(void)
{
    FILE *log = fopen(getenv("FAULT_LOG"), "w");
    fprintf(log, "%ld %ld\n", calls, alive);
    fclose(log);
}

static bool is_watched(const void *caller)
{
    for (int i = 0; i < range_count; i++)
        if ((uintptr_t)caller >= ranges[i].start && (uintptr_t)caller < ranges[i].end)
            return true;
    return false;
}

static bool should_fail(const void *caller, bool is_write)
{
    const bool does = is_write == fails_writes && is_watched(caller) && ++calls == wanted;
    errno = does ? is_write ? ENOSPC : ENOMEM : errno;
    return does;
}

static void **slot_of(const void *memory, const void *or_else)
{
    size_t at = (uintptr_t)memory / 16 % SLOTS;
    while (blocks[at] && blocks[at] != memory && blocks[at] != or_else)
        at = (at + 1) % SLOTS;
    return &blocks[at];
}

static void *noted(void *memory, const void *caller)
{
    if (memory && is_watched(caller)) {
        *slot_of(memory, blocks) = memory;
        alive++;
    }
    return memory;
}

#define CALLER __builtin_return_address(0)
#define NEXT(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
void *malloc(size_t size)
{
    return should_fail(CALLER, false) ? NULL : noted(__libc_malloc(size), CALLER);
}

void *calloc(size_t count, size_t size)
{
    return should_fail(CALLER, false) ? NULL : noted(__libc_calloc(count, size), CALLER);
}

void free(void *memory)
{
    void **slot = slot_of(memory, NULL);
    if (memory && *slot == memory) {
        *slot = blocks;
        alive--;
    }
    __libc_free(memory);
}

size_t fwrite(const void *bytes, size_t size, size_t count, FILE *stream)
{
    if (!should_fail(CALLER, true))
        return NEXT(fwrite)(bytes, size, count, stream);
    stream->_flags |= _IO_ERR_SEEN;
    return 0;
}

int fflush(FILE *stream)
{
    return should_fail(CALLER, true) ? EOF : NEXT(fflush)(stream);
}

int fsync(int descriptor);
int fsync(int descriptor)
{
    return should_fail(CALLER, true) ? -1 : NEXT(fsync)(descriptor);
}

int rename(const char *from, const char *to)
{
    return should_fail(CALLER, true) ? -1 : NEXT(rename)(from, to);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
