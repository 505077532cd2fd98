#include "console.h"

#include <signal.h>
#include <time.h>
#include <unistd.h>

enum { BAR_WIDTH = 30 };

static const double QUIET_START = 0.5, REDRAW_INTERVAL = 0.1; /* in seconds */

static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal)
{
    interrupted = signal;
}

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void print_safely(FILE *stream, const char *text)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        fputc((*at < ' ' && *at != '\n') || *at == 0x7f ? '?' : *at, stream);
}

void console_erase_bar(Console *console)
{
    if (console->bar_is_shown)
        fputs("\r\033[K", stderr);
    console->bar_is_shown = false;
}

void console_log(Console *console, kiln_log_level level, const char *message)
{
    static const char *const prefixes[] = {"kiln: error: ", "kiln: warning: ", "", "debug: "};
    if (level > console->level)
        return;
    console_erase_bar(console);
    fputs(prefixes[level], stderr);
    print_safely(stderr, message);
    fputc('\n', stderr);
}

static void draw_bar(Console *console, const char *task, int64_t done, int64_t total)
{
    const double share = total > 0 ? (double)done / (double)total : 0;
    char bar[BAR_WIDTH + 1] = "";
    for (int i = 0; i < BAR_WIDTH; i++)
        bar[i] = i < share * BAR_WIDTH ? '#' : '.';
    fprintf(stderr, "\r%-24.24s [%s] %3.0f%%  %.0f s\033[K", task, bar, 100 * share, seconds_now() - console->started);
    fflush(stderr);
    console->bar_is_shown = true;
    console->last_drawn = seconds_now();
}

static void on_log(void *console, kiln_log_level level, const char *message)
{
    console_log(console, level, message);
}

static bool on_progress(void *user, const char *task, int64_t done, int64_t total)
{
    Console *console = user;
    const double now = seconds_now();
    const bool is_due = done == 0 || now - console->last_drawn > REDRAW_INTERVAL;
    if (console->draws_bar && is_due && now - console->started > QUIET_START)
        draw_bar(console, task, done, total);
    return !interrupted;
}

static void cancel_on(int signal, int flags)
{
    sigaction(signal, &(struct sigaction){.sa_handler = note_interrupt, .sa_flags = flags | SA_RESTART}, NULL);
}

kiln_reporter console_open(Console *console, kiln_log_level level)
{
    *console = (Console){level, .draws_bar = level >= KILN_LOG_INFO && isatty(STDERR_FILENO), .started = seconds_now()};
    cancel_on(SIGINT, SA_RESETHAND); /* a second one ends the command at once */
    cancel_on(SIGTERM, SA_RESETHAND);
    struct sigaction inherited;
    sigaction(SIGHUP, NULL, &inherited);
    if (inherited.sa_handler != SIG_IGN) /* as it is under nohup */
        cancel_on(SIGHUP, 0);            /* a terminal that closes sends two */
    signal(SIGXFSZ, SIG_IGN);            /* so that the write fails, and is cleared up */
    return (kiln_reporter){on_log, on_progress, console};
}
