/* Running totals along the last axis. */
#include "cuda/emit/dense.h"
#include "cuda/emit/steps.h"

enum { THREADS = 256 };

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_SCAN;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const double stretches = (double)ceil_div(from_last(&problem->kernel->space, 0), THREADS);
    add_tactic(tactics, 0, rows_microseconds(problem, THREADS, 800 * stretches), "a block a row");
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    const Kernel *kernel = draft->kernel;
    draft->template = "scan.cu";
    const DType type = kernel->operands[0].type;
    add_dense_rows(draft, THREADS);
    text_format(&draft->constants, "#define COMBINE %s\n", scalar_function(draft, kernel->attr.op));
    add_number(draft, "identity", type, scalar_identity(kernel->attr.op, type));
}

const Family scan_family = {"scan", applies, .offer = offer, .write = write_kernel};
