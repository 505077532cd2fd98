/* Products of two computed operands, or by a batch of weights. */
#include "cpu/bands.h"
#include "cpu/costs.h"
#include "cpu/float_sums.h"
#include "cpu/steps.h"

static bool multiply_band(const Task *task, const Run *run, int64_t first_row, int64_t count)
{
    const Operand *left = &task->kernel->operands[0], *right = &task->kernel->operands[1];
    const int64_t depth = from_last(&right->shape, 1), width = from_last(&right->shape, 0);
    const int64_t matrix = first_row / shape_span(&left->shape, right->shape.rank - 2, left->shape.rank - 1);
    float *sums = (float *)thread_scratch(run), *room = sums + count * width;
    const Matrix a = rows_of(run, left, first_row, count, &room), b = rows_of(run, right, matrix * depth, depth, &room);
    const bool succeeded = multiply_matrices(sums, a, b, count, width, depth, 1);
    steps_run_range(task->steps, run, sums, first_row * width, (first_row + count) * width);
    return succeeded;
}

static Status run_matmul(const Task *task, const Run *run, Error *err)
{
    return run_bands(task, run, multiply_band, err);
}

/* One matrix of weights is better packed, which the family onednn does. */
static bool applies(const Problem *problem)
{
    const Operand *right = &problem->kernel->operands[1];
    return problem->kernel->kind == KERNEL_MATMUL &&
           (right->shape.rank > 2 || !operand_is_constant(problem->plan, right));
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, cpu_microseconds(problem, 0.5), "%s", float_sums_name(problem->kernel));
}

static void write_task(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    Task *task = draft->task;
    task->kernel = with_float_sums(draft->arena, task->kernel);
    const int64_t depth = from_last(&task->kernel->operands[1].shape, 1), width = from_last(&task->kernel->space, 0);
    task->thread_bytes = (BAND * (width + depth) + depth * width) * sizeof(float);
    task->run = run_matmul;
}

const Family cpu_sgemm_family = {"sgemm", applies, float_sums_refusal, .offer = offer, .write = write_task};
