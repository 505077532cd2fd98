/* Non-maximum suppression of boxes that are sorted already. */
#include "cuda/emit/dense.h"

enum { THREADS = 1024 };

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_SUPPRESS;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const int64_t length = from_last(&problem->kernel->space, 0);
    const double kept = (double)min_i64(problem->kernel->attr.suppress.limit, length);
    add_tactic(tactics, 0, rows_microseconds(problem, THREADS, 600 * kept * (double)ceil_div(length, THREADS)),
               "greedy");
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    const Kernel *kernel = draft->kernel;
    draft->template = "suppress.cu";
    add_dense_rows(draft, THREADS);
    add_index(draft, "limit", min_i64(kernel->attr.suppress.limit, from_last(&kernel->space, 0)));
    add_number(draft, "overlap", KILN_F32, (Scalar){.real = kernel->attr.suppress.overlap});
}

const Family suppress_family = {"suppress", applies, .offer = offer, .write = write_kernel};
