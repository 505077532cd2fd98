/* Messages and progress, through the caller's callbacks. A null reporter hears nothing. */
#pragma once

#include "base/error.h"

typedef kiln_reporter Reporter;

void report(const Reporter *reporter, kiln_log_level level, const char *format, ...) PRINTF_LIKE(3, 4);

/* Fails with KILN_CANCELLED if the caller asks to stop. */
Status report_progress(const Reporter *reporter, const char *task, int64_t done, int64_t total, Error *err);

/* A steady clock, for timing on the host. */
double clock_seconds(void);
