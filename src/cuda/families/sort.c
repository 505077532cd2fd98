/* The order of each row, by a bitonic network. */
#include <math.h>

#include "cuda/emit/dense.h"

enum { THREADS = 1024 };

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_ARGSORT;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const double length = (double)from_last(&problem->kernel->space, 0), merges = ceil(log2(length));
    const double rounds = merges * (merges + 1) / 2 * ceil(length / 2 / THREADS);
    add_tactic(tactics, 0, rows_microseconds(problem, THREADS, 600 * rounds), "bitonic");
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    const Kernel *kernel = draft->kernel;
    draft->template = "sort.cu";
    add_dense_rows(draft, THREADS);
    define(draft, "DESCENDS", kernel->attr.descending);
}

const Family sort_family = {"sort", applies, .offer = offer, .write = write_kernel};
