/* The evaluator's own routines, on dense copies: scans, scatters, sorts and suppression, and the products and
 * recurrences that no other family takes. */
#include "primitives/routines.h"

#include "cpu/costs.h"
#include "cpu/steps.h"

static Status run_routine(const Task *task, const Run *run, Error *err)
{
    (void)err;
    static Routine *const routines[] = {
        [KERNEL_MATMUL] = routine_matmul,   [KERNEL_CONV] = routine_conv,       [KERNEL_SCAN] = routine_scan,
        [KERNEL_SCATTER] = routine_scatter, [KERNEL_ARGSORT] = routine_argsort, [KERNEL_SUPPRESS] = routine_suppress,
        [KERNEL_SURVEY] = routine_survey,   [KERNEL_RECUR] = routine_recur};
    const Kernel *kernel = task->kernel;
    Tensor in[MAX_OPERANDS], out = {kernel->result.type, kernel->space, run->addresses[kernel->result.buffer]};
    for (int i = 0; i < kernel->operand_count; i++) {
        const Operand *operand = &kernel->operands[i];
        const Access dense = access_dense(&operand->shape);
        in[i] = tensor_create(run->arena, operand->type, &operand->shape);
        copy_strided(in[i].data, &dense, run->addresses[operand->buffer], &operand->access, &operand->shape,
                     dtype_size(operand->type));
    }
    if (task->steps)
        out = tensor_create(run->arena, kernel_result(kernel)->type, &kernel->space);
    routines[kernel->kind](run->arena, &kernel->attr, in, &out);
    if (task->steps)
        steps_run(task->steps, run, tensor_convert(run->arena, &out, steps_result_type(out.type)).data);
    return KILN_OK;
}

static bool has_no_steps(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    if (kernel->kind == KERNEL_RECUR)
        return kernel->result.type == KILN_F64;
    return !kernel->steps.count && kernel->kind != KERNEL_CUSTOM;
}

static bool is_product(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_MATMUL || problem->kernel->kind == KERNEL_CONV;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, cpu_microseconds(problem, 0.005), "loops");
}

static void write_task(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    draft->task->run = run_routine;
}

const Family cpu_routine_family = {"routine", has_no_steps, .offer = offer, .write = write_task};
const Family cpu_plain_product_family = {"plain-product", is_product, .offer = offer, .write = write_task};
