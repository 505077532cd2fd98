/* Scatters, which replace elements or combine with them. */
#include "cuda/emit/costs.h"
#include "cuda/emit/dense.h"
#include "cuda/emit/steps.h"

enum { THREADS = 256 };

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_SCATTER;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const double bytes_an_update = 64; /* a sector, read and written */
    const double updates = (double)shape_count(&problem->kernel->operands[0].shape);
    add_tactic(tactics, 0, LAUNCH_MICROSECONDS + cache_microseconds(problem, bytes_an_update * updates),
               "a thread an update");
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    const Kernel *kernel = draft->kernel;
    draft->template = "scatter.cu";
    const int64_t updates = shape_count(&kernel->operands[0].shape);
    const bool replaces = kernel->attr.op == SCALAR_CAST;
    draft->blocks = ceil_div(updates, THREADS);
    add_dense_operands(draft, THREADS, updates);
    text_format(&draft->constants, "#define COMBINE %s\n",
                replaces ? "scalar::replace" : scalar_function(draft, kernel->attr.op));
    define(draft, "REPLACES", replaces);
    add_index(draft, "room", shape_count(&kernel->space));
}

const Family scatter_family = {"scatter", applies, .offer = offer, .write = write_kernel};
