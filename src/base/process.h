/* Running other programs. */
#pragma once

#include "base/containers.h"
#include "base/report.h"

typedef struct Finished {
    const char *output; /* what it wrote to standard output */
    int status;         /* its exit status, if `signal` is zero */
    int signal;
    bool timed_out; /* and was killed */
} Finished;

typedef struct Spawn {
    const char *const *arguments; /* the program first, and null last */
    bool captures_errors;         /* standard error joins the output; otherwise it is the caller's */
    double time_limit;            /* in seconds; zero for none */
    const Reporter *reporter;     /* may cancel it, and is shown the rest */
    const char *task;
    int64_t done, total;
} Spawn;

/* Starts a fresh program, never a fork, and waits for it. */
Status process_run(Arena *arena, const Spawn *spawn, Finished *finished, Error *err);
