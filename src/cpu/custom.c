/* A custom operator, by its plug-in's own function. */
#include "primitives/custom.h"

#include "cpu/work.h"

static void *address_of(const Run *run, const Operand *operand)
{
    return run->addresses[operand->buffer] + operand->access.offset * dtype_size(operand->type);
}

Status run_custom(const Task *task, const Run *run, Error *err)
{
    const Kernel *kernel = task->kernel;
    void *operands[MAX_OPERANDS] = {0};
    for (int i = 0; i < kernel->operand_count; i++)
        operands[i] = address_of(run, &kernel->operands[i]);
    return custom_run(kernel->attr.custom.call, operands, address_of(run, &kernel->result), err);
}
