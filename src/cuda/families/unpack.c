/* Expands packed weights into the workspace. */
#include "cuda/emit/codes.h"
#include "cuda/emit/costs.h"

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_UNPACK;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, LAUNCH_MICROSECONDS + memory_microseconds(problem), "a tile a warp")->is_general = true;
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    const Operand *weights = &draft->kernel->result;
    const Shape *codes = &draft->kernel->operands[0].shape;
    const int64_t tiles = shape_span(codes, 0, 2);
    draft->template = "unpack.cu";
    define(draft, "THREADS", draft->threads = 256);
    draft->blocks = ceil_div(tiles, draft->threads / 32);
    add_codes(draft);
    add_address(draft, "weights", weights->buffer, weights->type, weights->access.offset);
    add_index(draft, "tiles", tiles);
    add_extent(draft, "steps", codes->dims[1]);
}

const Family unpack_family = {"unpack", applies, .offer = offer, .write = write_kernel};
