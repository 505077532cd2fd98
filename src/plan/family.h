/* A family is one way to run some kernels: which it takes, how their operands must lie, and its tactics. A back end is
 * a table of families. docs/extending.md adds one. */
#pragma once

#include "plan/hardware.h"
#include "plan/plan.h"

/* One kernel on one device. */
typedef struct Problem {
    const Hardware *hardware;
    const Route *route;
    const Plan *plan;
    const Kernel *kernel;
    struct Known *known; /* the selector's */
} Problem;

typedef struct Family Family;

/* What a family makes of a kernel. Each back end has its own. */
typedef struct Draft Draft;

/* One setting of a family, such as a tile size. */
struct Tactic {
    const Family *family;
    char name[24];
    double microseconds; /* an estimate */
    int setting;         /* the family's own number for it */
    bool is_general;     /* its code suits sizes that the others' does not, so an engine with a range keeps it */
    bool starts_early;   /* beside the kernel before it, so timing it alone understates it */
    const Draft *draft;  /* if one was written to choose it, and is still there */
};

typedef struct Tactics {
    Arena *arena;
    const Family *offering;
    Tactic *items;
    int count, capacity;
    const struct Tactics *wanted; /* if not null, others are dropped, so a family need not estimate them */
} Tactics;

/* The one of the same family and name, or null. */
Tactic *find_tactic(const Tactics *tactics, const Tactic *like);
/* For `offer`: whether it is worth estimating a tactic with that setting. */
bool tactic_is_wanted(const Tactics *tactics, int setting);
/* For `offer`. A name that was offered already gives that tactic again. The result lasts until the next call. */
Tactic *add_tactic(Tactics *tactics, int setting, double microseconds, const char *name, ...) PRINTF_LIKE(4, 5);

struct Family {
    /* A fallback's starts with "plain". It runs only what no other family takes. */
    const char *name;
    /* Whether this is the kind of work, and of device, that it is for. */
    bool (*applies)(const Problem *problem);
    /* Why it cannot take such a kernel after all, for the user to read; null if it can. May itself be null. */
    const char *(*refuses)(const Problem *problem);
    /* True, with the strides that it needs, if an operand must be copied first. May be null. */
    bool (*wants_layout)(const Problem *problem, int operand, Access *layout);
    void (*offer)(const Problem *problem, Tactics *tactics);
    void (*write)(Draft *draft, const Tactic *tactic);
    /* The value of the knob -schedule that pins it, if any does. */
    const char *schedule;
    /* It is not asked about kernels that have these, unless it says so: a prologue, a STEP_PAIR, parts that reduce or
     * are early, moments, a pool. */
    bool takes_prologue, takes_pairs, takes_parts, takes_moments, takes_pool;
};

bool family_is_fallback(const Family *family);

/* The most operations a second that a device can do in the type of this kernel's products. */
double product_rate(const Kernel *kernel, const Route *route, const Rates *rates);
