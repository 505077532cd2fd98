/* Messages and the progress bar, on standard error. */
#pragma once

#include <stdio.h>

#include "kiln/kiln.h"

typedef struct Console {
    kiln_log_level level;
    bool draws_bar, bar_is_shown;
    double started, last_drawn; /* in seconds */
} Console;

/* From here on the first Ctrl-C or SIGTERM cancels the work, so that it can clear up, and the second ends the process.
 */
kiln_reporter console_open(Console *console, kiln_log_level level);
void console_erase_bar(Console *console);
void console_log(Console *console, kiln_log_level level, const char *message);

/* Names come from files, and must not be able to steer the terminal: control characters are printed as '?'. */
void print_safely(FILE *stream, const char *text);
