/* Between kiln and Triton: failures, the log, and element types. */
#pragma once

#include "kiln/kiln.h"
#include "servers/scratch.h"
#include "servers/triton/server.h"

/* Returns from the calling function if `call` fails. */
#define TRY(call)                          \
    do {                                   \
        Failure *failure_of_call = (call); \
        if (failure_of_call)               \
            return failure_of_call;        \
    } while (0)

/* The same for a function of kiln, whose last argument, the error, is left out. */
#define TRY_KILN(function, ...)                                                   \
    do {                                                                          \
        kiln_error error_of_call;                                                 \
        const kiln_status status_of_call = function(__VA_ARGS__, &error_of_call); \
        if (status_of_call != KILN_OK)                                            \
            return kiln_failure(status_of_call, &error_of_call);                  \
    } while (0)

/* Assigns memory, and returns from the calling function if there is none. */
#define OBTAIN(target, value)                                \
    do {                                                     \
        if (!((target) = (value)))                           \
            return failure(ERROR_INTERNAL, "out of memory"); \
    } while (0)
#define ALLOCATE(scratch, pointer, count) OBTAIN(pointer, scratch_allocate(scratch, count, sizeof *(pointer)))

enum { ON_CPU = -1, MOST_AXES = 16 };

Failure *failure(ErrorCode code, const char *format, ...) __attribute__((format(printf, 2, 3), returns_nonnull));
Failure *kiln_failure(kiln_status status, const kiln_error *error) __attribute__((returns_nonnull));
/* For a failure that nobody can be told of: logs it and deletes it. It may be null. */
void log_failure(Failure *failed);
void say(LogLevel level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Sends kiln's messages to Triton's log. */
extern const kiln_reporter REPORTER;

/* TYPE_INVALID for one that Triton lacks. */
DataType triton_type(kiln_dtype type);
