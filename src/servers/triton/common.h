/* Between kiln and Triton: failures, the log, and element types. */
#pragma once

#include "servers/failing.h"
#include "servers/triton/server.h"

/* Returns from the calling function if `call` fails. */
#define TRY(call)                          \
    do {                                   \
        Failure *failure_of_call = (call); \
        if (failure_of_call)               \
            return failure_of_call;        \
    } while (0)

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
