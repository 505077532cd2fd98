/* What a back end provides. Each of its objects belongs to the arena that it was made in, and goes with it. */
#pragma once

#include "base/file.h"
#include "base/report.h"
#include "plan/selector.h"

/* What the plans of one model share: packed weights and compiled kernels. Any number of threads may plan and `prepare`
 * for it at once. `survey`, `compile` and `import_cache` need it to themselves. */
typedef struct Device Device;
/* An ordered stream of work, for one thread at a time. */
typedef struct Queue Queue;
/* A plan made ready to run, on one queue at a time. It must go before its device and its plan. */
typedef struct Executable Executable;

typedef struct DeviceOptions {
    int ordinal;        /* which GPU */
    int threads;        /* on the CPU; 0 for all */
    const char *target; /* if set, such as "sm_90a": no GPU is opened, and the device can only compile */
    Route route;
    const char *debug_dir; /* if set, an existing folder that gets the text of each kernel */
    Reporter reporter;
    const char *timing_cache; /* a file; null for the usual one */
    int64_t most_workspace;   /* of a plan, in bytes; zero for no limit */
    bool never_compiles;
} DeviceOptions;

/* Device addresses from `allocate`. The workspace has the plan's workspace_bytes or more. */
typedef struct Bindings {
    void *const *inputs;
    void *const *outputs;
    void *workspace;
    bool have_moving_ports; /* the inputs and outputs are the caller's, and may lie elsewhere each time */
    IndexFault *fault;      /* from `allocate_staging`; null to clamp an index out of range in silence */
} Bindings;

/* Of any buffer but a constant. */
static inline void *bound_address(const Bindings *bindings, const Buffer *buffer)
{
    if (buffer->kind == BUFFER_WORKSPACE)
        return (char *)bindings->workspace + buffer->offset;
    if (buffer->kind == BUFFER_FAULT)
        return bindings->fault;
    return (buffer->kind == BUFFER_INPUT ? bindings->inputs : bindings->outputs)[buffer->port];
}

typedef enum Launch { LAUNCH_GRAPH, LAUNCH_EACH_KERNEL } Launch;

/* Which of a plan's code belongs in the engine. */
typedef enum Keeping {
    KEEPS_NOTHING,
    KEEPS_CHOSEN, /* that of each kernel's tactic */
    KEEPS_ENOUGH, /* that of the general tactics, and of the best one where nothing that is kept comes near it */
} Keeping;

/* What has happened to a plan whose numbers were changed in place. */
typedef struct Changes {
    const bool *has_changed; /* by kernel: now, or at any time before */
    /* Gives such a kernel its tactic. It is called for each in order, at the latest by the next run. */
    void (*choose)(void *state, int kernel);
    void *state;
} Changes;

typedef Status Transfer(Queue *queue, void *to, const void *from, size_t bytes, Error *err);

typedef struct Backend {
    const char *name; /* "cpu" or "cuda" */
    bool is_host;
    size_t alignment; /* that kernels need of their inputs and outputs */

    Status (*open)(Arena *arena, const DeviceOptions *options, Device **device, Error *err);
    /* For people, such as "cuda:0 (NVIDIA H100 80GB HBM3)". */
    const char *(*describe)(const Device *device);
    /* What its kernels are compiled for: "cpu", "sm_90a" and so on. */
    const char *(*target)(const Device *device);
    /* Its families, its hardware, and the tactics that won their timings. */
    Selector *(*selector)(Device *device);
    /* A hash of the back end's own choices for a plan. */
    uint64_t (*identify)(Arena *arena, const Device *device, const Plan *plan);

    /* A new object that says how a kernel is launched. May be null. */
    json_t *(*describe_launch)(Arena *arena, const Device *device, const Plan *plan, const Kernel *kernel);

    /* These five are null if the back end compiles nothing. `survey` takes note of a plan that may be run later, and
     * says whether it has kept any more code. `compile` makes the kernels of all of those plans. The cache holds those
     * that are kept, which then serve other shapes too. A cache from another release or GPU is ignored. */
    bool (*survey)(Device *device, const Plan *plan, Keeping keeping);
    bool (*has_kept_code)(Arena *scratch, Device *device, const Plan *plan); /* for each kernel's tactic */
    Status (*compile)(Device *device, Error *err);
    Bytes (*export_cache)(Arena *arena, const Device *device);
    void (*import_cache)(Device *device, Bytes cache);

    /* Packs the plan's constants and compiles its kernels, unless the device has them already. If it fails, destroy
     * the arena at once, since other threads may be waiting for what it had begun. */
    Status (*prepare)(Arena *arena, Device *device, const Plan *plan, Executable **executable, Error *err);
    /* Follows its plan. Most of that work is left for the next run, which does it while the device is busy. */
    Status (*reshape)(Queue *queue, Executable *executable, const Changes *changes, Error *err);
    /* Does what it can of the next run's work on the host, taking the bindings to be those of the last. For both, the
     * queue is null if it has never run. Both are null if a new executable costs no more. */
    Status (*anticipate)(Queue *queue, Executable *executable, Error *err);
    /* Takes one kernel from an executable of the same plan with other tactics. Both must have run last on the bindings
     * that will be used. Null if the back end's tactics are never timed. */
    void (*adopt)(Executable *executable, const Executable *from, int kernel);

    /* Aligned to BUFFER_ALIGNMENT, and not cleared. `allocate_staging` gives host memory that transfers quickly. */
    Status (*allocate)(Arena *arena, Device *device, size_t bytes, void **address, Error *err);
    Status (*allocate_staging)(Arena *arena, Device *device, size_t bytes, void **address, Error *err);

    /* Work on a queue may still be running when these return: `finish` waits for it. */
    Status (*create_queue)(Arena *arena, Device *device, Queue **queue, Error *err);
    Transfer *upload, *download, *copy; /* the last is within the device */
    Status (*run)(Queue *queue, Executable *executable, const Bindings *bindings, Launch launch, Error *err);
    Status (*finish)(Queue *queue, Error *err);

    /* Between these two the queue works on the caller's stream, in order with what came before and comes after. Both
     * may be null. */
    Status (*borrow_stream)(Queue *queue, void *stream, Error *err);
    Status (*return_stream)(Queue *queue, Error *err);

    /* `mark` notes the device's time at this point of the queue. `take_marks` waits, gives the times of all marks
     * since it was last called, in milliseconds after the first of them, and forgets them. */
    Status (*mark)(Queue *queue, Error *err);
    Status (*take_marks)(Queue *queue, double *milliseconds, Error *err);
    /* Runs once and waits, giving the time of each of the plan's kernels. */
    Status (*profile)(Queue *queue, Executable *executable, const Bindings *bindings, double *milliseconds, Error *err);
} Backend;
