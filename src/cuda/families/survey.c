/* Which keys each query of attention sees, found once for all the layers and heads that share a mask. */
#include "cuda/emit/costs.h"
#include "cuda/emit/scores.h"

enum { THREADS = 256, ROWS = THREADS / 32 };

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_SURVEY;
}

static int64_t row_count(const Kernel *kernel)
{
    return shape_count(&kernel->space) / SIGHT_WORDS;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const Kernel *kernel = problem->kernel;
    const double instructions = 30 * (double)ceil_div(kernel->attr.attention.keys, 32);
    const double work = overlapped(issue_microseconds(problem, 32 * (double)row_count(kernel), instructions),
                                   clocks_in_microseconds(problem, 4 * instructions));
    add_tactic(tactics, 0, LAUNCH_MICROSECONDS + overlapped(work, memory_microseconds(problem)), "warps");
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    const Kernel *kernel = draft->kernel;
    draft->template = "survey.cu";
    draft->blocks = ceil_div(row_count(kernel), ROWS);
    define(draft, "THREADS", draft->threads = THREADS);
    text_format(&draft->constants, "constexpr float HIDING_GAP = %g;\n", HIDING_GAP);
    add_address(draft, "result", kernel->result.buffer, kernel->result.type, 0);
    add_index(draft, "rows", row_count(kernel));
    add_extent(draft, "queries", from_last(&kernel->space, 1));
    emit_scores(draft, 0);
}

const Family survey_family = {"survey", applies, .offer = offer, .write = write_kernel};
