/* The two kinds of round in a sort: selecting from pieces of a row, and merging their sorted runs. */
#include <math.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/dense.h"

enum { MERGING_THREADS = 128 };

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

typedef struct Block {
    int threads, items;
} Block;

/* The last takes any piece. */
static const Block BLOCKS[] = {{64, 8},    {256, 8},   {256, 16},  {1024, 4},
                               {1024, 10}, {1024, 16}, {1024, 24}, {1024, MOST_SELECTED_FROM / 1024}};

static double selection_microseconds(const Problem *problem, Block block)
{
    const Sorting *sort = &problem->kernel->attr.sort;
    const bool sorts_all = sort->piece <= min_i64(2 * (int64_t)block.threads, max_i64(128, 2 * sort->count));
    const double sorted = fmax(64, sorts_all ? (double)sort->piece : 1.25 * (double)sort->count);
    const double merges = ceil(log2(sorted)), stages = merges * (merges + 1) / 2;
    const double digits = sorts_all ? 0 : ceil(20 / log2(2.0 * block.threads));
    const double a_key = sorts_all ? 0 : 4 * sort->count > 3 * (int64_t)block.threads ? 18 + 10 * digits : 18;
    const double instructions = block.threads * (60 + 60 * digits + a_key * block.items) + exp2(merges) * 8 * stages;
    const double alone = clocks_in_microseconds(problem, 2000 + 50 * stages + 500 * digits + instructions / 128);
    const double all = issue_microseconds(problem, (double)count_pieces(problem->kernel), 2 * instructions);
    return LAUNCH_MICROSECONDS + overlapped(alone, all);
}

/* Of blocks with as many threads, only the one with the fewest items that suffice. */
static void offer_selection(const Problem *problem, Tactics *tactics)
{
    const Sorting *sort = &problem->kernel->attr.sort;
    int offered_threads = 0;
    for (int i = 0; i < COUNT_OF(BLOCKS); i++) {
        const Block block = BLOCKS[i];
        const bool is_general = i == COUNT_OF(BLOCKS) - 1;
        const bool fits =
            sort->count <= 2 * (int64_t)block.threads && sort->piece <= (int64_t)block.threads * block.items;
        if (!is_general && (!fits || block.threads == offered_threads))
            continue;
        offered_threads = block.threads;
        add_tactic(tactics, i, selection_microseconds(problem, block), "%d threads of %d", block.threads, block.items)
            ->is_general = is_general;
    }
}

static void write_selection(Draft *draft, const Tactic *tactic)
{
    const Kernel *kernel = draft->kernel;
    draft->template = "select.cu";
    draft->blocks = count_pieces(kernel);
    add_sorting(draft, BLOCKS[tactic->setting].threads);
    define(draft, "ITEMS", BLOCKS[tactic->setting].items);
    add_extent(draft, "pieces", ceil_div(row_length(kernel), kernel->attr.sort.piece));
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
        issue_microseconds(problem, (double)shape_count(&problem->kernel->operands[0].shape), 30 * probes);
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
    define(draft, "MOST_RUNS", MOST_SORTED_RUNS);
    add_index(draft, "total", total);
    add_index(draft, "run", draft->kernel->attr.sort.run);
}

const Family merge_family = {"merge", merges_runs, .offer = offer_merge, .write = write_merge};
