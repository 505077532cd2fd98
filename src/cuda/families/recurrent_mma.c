/* Recurrences in 16 bits whose weights fit in the registers and shared memory of a block, or of a cluster. */
#include <math.h>

#include "cuda/emit/recurrence.h"
#include "cuda/emit/tensor_cores.h"

enum { ROWS = 8, UNITS_A_WARP = 8, MOST_WARPS = 16, FRAGMENT_BYTES = 16 };

typedef struct Layout {
    Crew crew;
    int padded, tiles, slices, kept;
} Layout;

/* False if it does not fit. */
static bool lay_out(const Problem *problem, int blocks, Layout *layout)
{
    enum { REGISTERS = 1 << 16, MOST_OF_A_THREAD = 255, FOR_THE_CELLS = 88 };
    const int64_t size = kernel_recurrence_sizes(problem->kernel).size;
    const int64_t slices = ceil_div(size, 32) * 2, warps = ceil_div(slices * 16, (int64_t)blocks * UNITS_A_WARP);
    if (warps > MOST_WARPS)
        return false;
    const int tiles = ((int)problem->kernel->attr.recur.cell + 1) / 2, threads = (int)warps * 32;
    const int registers = (int)min_i64(MOST_OF_A_THREAD, REGISTERS / round_up(threads, 128));
    const int kept = (int)min_i64(slices, (registers - FOR_THE_CELLS) / (4 * tiles));
    const int padded = (int)warps * blocks * UNITS_A_WARP;
    const int bytes = (2 * padded + 1 + ((int)slices - kept) * tiles * threads) * FRAGMENT_BYTES;
    *layout = (Layout){{blocks, threads, bytes, ROWS}, padded, tiles, (int)slices, kept};
    return bytes <= problem->hardware->shared_bytes;
}

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_RECUR && dtype_size(problem->kernel->result.type) == 2;
}

static const char *refuses(const Problem *problem)
{
    const char *refusal = type_refusal(problem);
    if (refusal)
        return refusal;
    return lay_out(problem, largest_cluster(problem->hardware), &(Layout){0}) ? NULL
                                                                              : "its weights do not fit on the chip";
}

/* Each quarter of a multiprocessor takes its warps in turn, and all of them share the reading of shared memory. */
static double step_clocks(const Layout *layout)
{
    const int warps = layout->crew.threads / 32;
    const double turns = ceil(warps / 4.0), products = turns * layout->tiles * layout->slices * 8;
    const double reads = warps * (2.0 * layout->slices + 4.0 * (layout->slices - layout->kept) * layout->tiles);
    return 1.5 * fmax(products, reads) + 60 + turns * 340;
}

/* A tactic is the size of a cluster. */
static void offer(const Problem *problem, Tactics *tactics)
{
    for (int blocks = 1; blocks <= largest_cluster(problem->hardware); blocks *= 2) {
        Layout layout;
        if (lay_out(problem, blocks, &layout))
            add_tactic(tactics, blocks, recurrence_microseconds(problem, layout.crew, step_clocks(&layout)),
                       "clusters of %d", blocks);
    }
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Problem problem = draft_problem(draft);
    Layout layout = {0};
    lay_out(&problem, tactic->setting, &layout);
    draft->template = "recurrent_mma.cu";
    define(draft, "PADDED", layout.padded);
    define(draft, "KEPT", layout.kept);
    write_recurrence(draft, layout.crew);
}

const Family recurrent_mma_family = {"recurrent-mma", applies, refuses, .offer = offer, .write = write_kernel};
