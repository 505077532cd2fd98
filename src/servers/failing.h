/* Calls that return from the calling function if they fail. Each plug-in has its own kiln_failure, which turns one
 * of kiln's errors into its host's. */
#pragma once

#include "kiln/kiln.h"
#include "servers/scratch.h"

/* For a function of kiln, whose last argument, the error, is left out. */
#define TRY_KILN(function, ...)                                                   \
    do {                                                                          \
        kiln_error error_of_call;                                                 \
        const kiln_status status_of_call = function(__VA_ARGS__, &error_of_call); \
        if (status_of_call != KILN_OK)                                            \
            return kiln_failure(status_of_call, &error_of_call);                  \
    } while (0)

/* Assigns memory or text from a Scratch. */
#define OBTAIN(target, value)                                                    \
    do {                                                                         \
        if (!((target) = (value)))                                               \
            return kiln_failure(KILN_NO_MEMORY, &(kiln_error){"out of memory"}); \
    } while (0)
#define ALLOCATE(scratch, pointer, count) OBTAIN(pointer, scratch_allocate(scratch, count, sizeof *(pointer)))
