#include "base/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct Guard {
    jmp_buf exit;
    Error *err;
    volatile Status status;
} Guard;

/* Mirrors the call stack: it is null again whenever a public call returns. */
static _Thread_local Guard *innermost;

void error_set(Error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
}

Status add_context(Error *err, Status status, const char *format, ...)
{
    if (status == KILN_OK)
        return status;
    const Error cause = *err;
    char context[sizeof err->message / 4];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    return fail(err, status, "%s: %s", context, cause.message);
}

void raise_error(Status status, const char *format, ...)
{
    if (!innermost)
        abort(); /* only a caller inside kiln that forgot its guard gets here */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(innermost->err->message, sizeof innermost->err->message, format, arguments);
    va_end(arguments);
    innermost->status = status;
    longjmp(innermost->exit, 1);
}

Status guarded(Status (*work)(void *state, Error *err), void *state, Error *err)
{
    Guard *const outer = innermost;
    Guard guard = {.err = err};
    innermost = &guard;
    if (!setjmp(guard.exit))
        guard.status = work(state, err);
    innermost = outer;
    return guard.status;
}

Status guarded_under(pthread_mutex_t *lock, Status (*work)(void *state, Error *err), void *state, Error *err)
{
    pthread_mutex_lock(lock);
    const Status status = guarded(work, state, err);
    pthread_mutex_unlock(lock);
    return status;
}
