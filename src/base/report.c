#include "base/report.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

void report(const Reporter *reporter, kiln_log_level level, const char *format, ...)
{
    if (!reporter || !reporter->log)
        return;
    char message[sizeof(Error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    reporter->log(reporter->user, level, message);
}

Status report_progress(const Reporter *reporter, const char *task, int64_t done, int64_t total, Error *err)
{
    if (reporter && reporter->progress && !reporter->progress(reporter->user, task, done, total))
        return fail(err, KILN_CANCELLED, "cancelled while %s", task);
    return KILN_OK;
}

double clock_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
