/* A custom operator, by its plug-in's own function. */
#include "primitives/custom.h"

#include "cpu/costs.h"
#include "cpu/task.h"

static void *address_of(const Run *run, const Operand *operand)
{
    return run->addresses[operand->buffer] + operand->access.offset * dtype_size(operand->type);
}

static Status run_custom(const Task *task, const Run *run, Error *err)
{
    const Kernel *kernel = task->kernel;
    void *operands[MAX_OPERANDS] = {0};
    for (int i = 0; i < kernel->operand_count; i++)
        operands[i] = address_of(run, &kernel->operands[i]);
    return custom_run(kernel->attr.custom.call, operands, address_of(run, &kernel->result), err);
}

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_CUSTOM;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, cpu_microseconds(problem, 1), "plug-in");
}

static void write_task(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    draft->task->run = run_custom;
}

const Family cpu_custom_family = {"custom", applies, .offer = offer, .write = write_task};
