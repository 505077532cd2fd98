/* Recurrences of any type and size. Shared memory keeps what it can of the weights, and the rest come from L2. */
#include <inttypes.h>
#include <math.h>

#include "cuda/emit/recurrence.h"

enum { LANES = 8, MOST_TEAMS = 64, MOST_ROWS = 4 };

typedef struct Layout {
    Crew crew;
    int turns, depth, kept;
} Layout;

/* False if the states alone are too large. */
static bool lay_out(const Problem *problem, int blocks, int rows, Layout *layout)
{
    enum { BARRIER_BYTES = 16, TEAMS_A_WARP = 32 / LANES };
    const Kernel *kernel = problem->kernel;
    const int64_t size = kernel_recurrence_sizes(kernel).size, element = dtype_size(kernel->result.type);
    const int64_t depth = ceil_div(size, LANES), units = ceil_div(depth * LANES, blocks);
    const int64_t turns = ceil_div(units, MOST_TEAMS), teams = round_up(ceil_div(units, turns), TEAMS_A_WARP);
    const int64_t states = 2 * turns * teams * blocks * rows * max_i64(element, sizeof(float)) + BARRIER_BYTES;
    if (states > problem->hardware->shared_bytes)
        return false;
    const int64_t slice = turns * teams * LANES * kernel->attr.recur.cell * element;
    const int64_t kept = min_i64(depth, (problem->hardware->shared_bytes - states) / slice);
    *layout =
        (Layout){{blocks, (int)teams * LANES, (int)(states + kept * slice), rows}, (int)turns, (int)depth, (int)kept};
    return true;
}

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_RECUR;
}

static double step_clocks(const Kernel *kernel, const Layout *layout)
{
    const double warps = layout->crew.threads / 32.0, gates = kernel->attr.recur.cell, rows = layout->crew.rows;
    const double element = dtype_size(kernel->result.type), far = layout->depth - layout->kept;
    const double issue = ceil(warps / 4) * (layout->depth * (gates * (rows + (element < 4)) + 2) + 70 * gates);
    const double reads = warps * (layout->depth * rows / 2 + layout->kept * gates * element / 4);
    const double from_cache = fmax(warps * far * gates * 4, 300 * ceil(far / 8));
    return layout->turns * (450 + 1.5 * fmax(issue, reads) + 1.5 * from_cache);
}

/* A tactic is the size of a cluster, and how many rows it takes. */
static void offer(const Problem *problem, Tactics *tactics)
{
    const int64_t size = kernel_recurrence_sizes(problem->kernel).size;
    Layout layout;
    if (!lay_out(problem, 1, 1, &layout))
        raise_error(KILN_UNSUPPORTED, "a hidden state of %" PRId64 " does not fit in this GPU's shared memory", size);
    for (int blocks = 1; blocks <= largest_cluster(problem->hardware); blocks *= 2) {
        for (int rows = 1; rows <= MOST_ROWS; rows *= 2) {
            if ((blocks > 1 && size < (int64_t)blocks * LANES) || !lay_out(problem, blocks, rows, &layout))
                continue;
            add_tactic(tactics, blocks * (MOST_ROWS + 1) + rows,
                       recurrence_microseconds(problem, layout.crew, step_clocks(problem->kernel, &layout)),
                       "%d rows on %d blocks", rows, blocks);
        }
    }
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Problem problem = draft_problem(draft);
    Layout layout = {0};
    lay_out(&problem, tactic->setting / (MOST_ROWS + 1), tactic->setting % (MOST_ROWS + 1), &layout);
    draft->template = "recurrent_fma.cu";
    define(draft, "LANES", LANES);
    define(draft, "TURNS", layout.turns);
    define(draft, "KEPT", layout.kept);
    write_recurrence(draft, layout.crew);
}

const Family recurrent_fma_family = {"recurrent-fma", applies, .offer = offer, .write = write_kernel};
