/* A sweep tries routes one after another, each in a worker of its own, and records each in the tuning cache. */
#pragma once

#include "base/json.h"
#include "base/report.h"
#include "tune/moves.h"

/* A trial must take less than this share of another's time to count as faster. */
#define NOISE_MARGIN 0.98

typedef struct Trial {
    Route route;
    const char *text;          /* of the expression's knobs */
    const char *plan_id;       /* null if it is not known */
    json_t *row;               /* as in the cache */
    double milliseconds;       /* infinite if it crashed or was inaccurate */
    double final_milliseconds; /* zero unless it was a finalist */
} Trial;

/* How trials are run. */
typedef struct Workers {
    const char *program, *engine; /* the command, and the lowered model that it builds again */
    Names inspecting, building;   /* further arguments */
    const char *metric;           /* whose value is each output's loss */
    const char *kept;             /* if set, the engine of trial N is written to this path and ".iterN" */
    const char *scratch;          /* and otherwise to this one */
    double seconds, time_limit;   /* for timing a trial, and for all of one */
} Workers;

typedef struct Sweep {
    Arena *arena;
    const Reporter *reporter;
    Expression expression;
    SearchKind kind;
    Moves moves; /* of a search of sites */
    Route base;
    Workers workers;
    const char *cache;         /* may be null */
    json_t *header, *finished; /* the second has the rows of an earlier run */
    double deadline;           /* zero for none */
    VEC(Trial) trials;
    int planned;
    bool was_cut_short;
} Sweep;

Status sweep_run(Sweep *sweep, Error *err);
/* Fills in `trial`'s plan_id, row and time. Only cancelling, and failing to start a worker, are failures. */
Status run_trial(const Sweep *sweep, Trial *trial, int number, Error *err);
Status identify_plan(const Sweep *sweep, Trial *trial, Error *err);
/* The command that lies beside the library, or that KILN_WORKER names. */
Status find_worker(Arena *arena, const char **program, Error *err);
