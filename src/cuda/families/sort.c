/* The two kinds of round in a sort: selecting from pieces of a row, and merging their sorted runs. */
#include <math.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/dense.h"

enum { MOST_ITEMS = 32, MERGING_THREADS = 128 };

static int64_t row_length(const Kernel *kernel)
{
    return from_last(&kernel->operands[0].shape, 0);
}

static void add_sorting(Draft *draft, int threads)
{
    const Kernel *kernel = draft->kernel;
    add_dense_operands(draft, threads, row_length(kernel));
    define(draft, "DESCENDS", kernel->attr.sort.descends);
    add_index(draft, "piece", kernel->attr.sort.piece);
    add_index(draft, "count", kernel->attr.sort.count);
    add_index(draft, "width", from_last(&kernel->space, 0));
}

/* ---- Selecting ---- */

static bool selects(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_ARGSORT && !problem->kernel->attr.sort.run;
}

static int64_t count_pieces(const Kernel *kernel)
{
    return shape_count(&kernel->operands[0].shape) / row_length(kernel) *
           ceil_div(row_length(kernel), kernel->attr.sort.piece);
}

/* How many candidates a block sorts. A few to spare let its selection stop after fewer digits. */
static int64_t room_for(const Sorting *sort, int threads)
{
    const int64_t wanted = min_i64(sort->piece, sort->count + sort->count / 8 + 16);
    int64_t room = 2;
    while (room < min_i64(wanted, 2 * (int64_t)threads))
        room *= 2;
    return room;
}

/* A tactic is the size of a block. The largest takes any piece. */
static void offer_selection(const Problem *problem, Tactics *tactics)
{
    const Sorting *sort = &problem->kernel->attr.sort;
    for (int threads = 64; threads <= MOST_SORTED / 2; threads *= 4) {
        const bool is_largest = threads == MOST_SORTED / 2;
        const int64_t room = room_for(sort, threads), items = ceil_div(sort->piece, threads);
        if (room < sort->count || items > MOST_ITEMS)
            continue;
        const double merges = log2((double)room), stages = merges * (merges + 1) / 2;
        const double digits = sort->piece > room ? ceil(20 / log2(2.0 * threads)) : 0;
        const double instructions = 12 * stages + digits * 60 + (digits ? (double)items * (15 + 6 * digits) : 0);
        const double alone =
            clocks_in_microseconds(problem, 1000 + 70 * stages + 400 * digits + instructions * threads / 128);
        const double all =
            issue_microseconds(problem, (double)count_pieces(problem->kernel) * threads, 2 * instructions);
        add_tactic(tactics, threads, LAUNCH_MICROSECONDS + overlapped(alone, all), "%d threads", threads)->is_general =
            is_largest;
    }
}

static void write_selection(Draft *draft, const Tactic *tactic)
{
    const Kernel *kernel = draft->kernel;
    draft->template = "select.cu";
    draft->blocks = count_pieces(kernel);
    add_sorting(draft, tactic->setting);
    define(draft, "ITEMS", MOST_ITEMS);
    add_extent(draft, "pieces", ceil_div(row_length(kernel), kernel->attr.sort.piece));
    add_index(draft, "room", room_for(&kernel->attr.sort, tactic->setting));
}

const Family select_family = {"select", selects, .offer = offer_selection, .write = write_selection};

/* ---- Merging ---- */

static bool merges_runs(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_ARGSORT && problem->kernel->attr.sort.run;
}

static void offer_merge(const Problem *problem, Tactics *tactics)
{
    const Sorting *sort = &problem->kernel->attr.sort;
    const double probes = (double)ceil_div(sort->piece, sort->run) * log2((double)sort->run);
    const double all =
        issue_microseconds(problem, (double)shape_count(&problem->kernel->operands[0].shape), 20 * probes);
    add_tactic(tactics, 0, LAUNCH_MICROSECONDS + overlapped(all, clocks_in_microseconds(problem, 80 * probes)),
               "by rank");
}

static void write_merge(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    const int64_t total = shape_count(&draft->kernel->operands[0].shape);
    draft->template = "merge.cu";
    draft->blocks = ceil_div(total, MERGING_THREADS);
    add_sorting(draft, MERGING_THREADS);
    add_index(draft, "total", total);
    add_index(draft, "run", draft->kernel->attr.sort.run);
}

const Family merge_family = {"merge", merges_runs, .offer = offer_merge, .write = write_merge};
