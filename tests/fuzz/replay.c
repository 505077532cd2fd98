/* Stands in for libFuzzer: gives a target each file that is named. */
#include <unistd.h>

#include "harness.h"

enum { HUNG_SECONDS = 20 };

int main(int argc, char **argv)
{
    Error err;
    for (int i = 1; i < argc; i++) {
        Arena *arena = arena_create(NULL);
        Bytes input;
        fprintf(stderr, "%s\n", argv[i]);
        if (file_map(arena, argv[i], &input, &err)) {
            fprintf(stderr, "%s\n", err.message);
            arena_destroy(arena);
            return 1;
        }
        alarm(HUNG_SECONDS);
        LLVMFuzzerTestOneInput(input.data, input.size);
        arena_destroy(arena);
    }
    return 0;
}
