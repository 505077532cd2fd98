#include "engine/lending.h"

#include <errno.h>
#include <linux/futex.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

bool memory_overlaps(const void *a, size_t a_bytes, const void *b, size_t b_bytes)
{
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* The kernel ORs the byte's word with zero. Where a write of ours would end the process, it reports a fault. */
static bool refuses_writes(char *byte)
{
    uint32_t unwatched = 0;
    char *word = byte - (uintptr_t)byte % sizeof unwatched;
    const int operation = FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0);
    return syscall(SYS_futex, &unwatched, FUTEX_WAKE_OP_PRIVATE, 0, NULL, word, operation) < 0 && errno == EFAULT;
}

bool memory_is_read_only(void *address, size_t bytes)
{
    enum { SMALLEST_PAGE = 4096 };
    if (!bytes)
        return false;
    char *first = address, *last = first + bytes - 1;
    const bool is_one_page = (uintptr_t)first / SMALLEST_PAGE == (uintptr_t)last / SMALLEST_PAGE;
    return refuses_writes(first) || (!is_one_page && refuses_writes(last));
}
