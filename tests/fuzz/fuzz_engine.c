/* Checksums would stop every change, so after one try they are made right, as a hostile file's would be. */
#include <xxhash.h>

#include "base/tensor.h"
#include "harness.h"

enum { HEADER = 24, ENTRY = 24, ALIGNMENT = 64 };

static void seal(uint64_t *words, size_t size)
{
    const size_t sections = words[1] >> 32, front = round_up((int64_t)(HEADER + sections * ENTRY), ALIGNMENT);
    if (front > size)
        return;
    for (size_t i = 0, at = front; i < sections; i++) {
        uint64_t *entry = words + 3 + 3 * i;
        const size_t length = entry[1] <= size ? (size_t)round_up((int64_t)entry[1], ALIGNMENT) : SIZE_MAX;
        if (length > size - at)
            break;
        entry[2] = XXH3_64bits((char *)words + at, length);
        at += length;
    }
    words[2] = XXH3_64bits_withSeed(words + 3, front - HEADER, XXH3_64bits(words, 16));
}

Status fuzz(Arena *arena, Bytes input, Error *err)
{
    if (tolerate(plan_and_run(arena, input, err), err) == KILN_OK || input.size < HEADER)
        return KILN_OK;
    uint64_t *words = arena_copy(arena, input.data, input.size);
    seal(words, input.size);
    return plan_and_run(arena, (Bytes){(uint8_t *)words, input.size}, err);
}
