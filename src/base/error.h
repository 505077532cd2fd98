/* Failures travel as a status, and each level prefixes the message with what it alone knows. */
#pragma once

#include <pthread.h>

#include "kiln/types.h"

typedef kiln_status Status;
typedef kiln_error Error;

#define PRINTF_LIKE(text_at, arguments_at) __attribute__((format(printf, text_at, arguments_at)))

/* Returns from the calling function if `call` fails. */
#define TRY(call)                             \
    do {                                      \
        const Status status_of_call = (call); \
        if (status_of_call != KILN_OK)        \
            return status_of_call;            \
    } while (0)

void error_set(Error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Sets the message and gives `status`. A macro, so that static analysis sees the result. */
#define fail(err, status, ...) (error_set(err, __VA_ARGS__), (Status)(status))

/* Puts "context: " before the message of a failure, and returns `status` either way. */
Status add_context(Error *err, Status status, const char *format, ...) PRINTF_LIKE(3, 4);

/* Two kinds of code raise instead of returning a status, because their calls nest inside expressions: arenas, when
 * memory runs out, and the builders of primitives. Raising leaves for this thread's innermost `guarded`, so whatever
 * needs freeing must belong to an arena. Every public entry point is guarded. Never raise in a parallel region. */
_Noreturn void raise_error(Status status, const char *format, ...) PRINTF_LIKE(2, 3);
Status guarded(Status (*work)(void *state, Error *err), void *state, Error *err);
/* The same, holding a lock. */
Status guarded_under(pthread_mutex_t *lock, Status (*work)(void *state, Error *err), void *state, Error *err);
