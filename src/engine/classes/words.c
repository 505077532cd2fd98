#include <string.h>

#include "engine/classes/class.h"

static size_t block_bytes(const Plan *plan)
{
    size_t bytes = plan->kernels.count * sizeof(Kernel) + plan->buffers.count * sizeof(Buffer);
    for (const Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++)
        bytes += kernel->steps.count * sizeof(Step) + kernel->parts.count * sizeof(KernelPart);
    return bytes;
}

static void *append(char **next, const void *items, size_t bytes)
{
    void *start = *next;
    if (bytes)
        *next = mempcpy(start, items, bytes);
    return start;
}

#define APPEND_LIST(next, list) \
    ((list).items = append(next, (list).items, (list).count * sizeof *(list).items), (list).capacity = (list).count)

Plan *plan_clone(Arena *arena, const Plan *plan)
{
    Plan *clone = arena_copy(arena, plan, sizeof *plan);
    char *next = arena_alloc(arena, block_bytes(plan), 1);
    clone->arena = arena;
    APPEND_LIST(&next, clone->kernels);
    APPEND_LIST(&next, clone->buffers);
    for (Kernel *kernel = clone->kernels.items; kernel < clone->kernels.items + clone->kernels.count; kernel++) {
        APPEND_LIST(&next, kernel->steps);
        APPEND_LIST(&next, kernel->parts);
    }
    return clone;
}

/* A pointer that is not known here differs from plan to plan, so no formula fits it, and the class is not made. */
Numbers plan_words(Arena *arena, const Plan *plan)
{
    const Plan *clone = plan_clone(arena, plan);
    for (Kernel *kernel = clone->kernels.items; kernel < clone->kernels.items + clone->kernels.count; kernel++) {
        kernel->steps.items = NULL;
        kernel->parts.items = NULL;
        kernel->nodes = (Names){0};
    }
    for (Buffer *buffer = clone->buffers.items; buffer < clone->buffers.items + clone->buffers.count; buffer++) {
        buffer->offset = buffer->constant ? (int64_t)buffer->constant->fingerprint : 0;
        buffer->constant = NULL;
    }
    return (Numbers){(int64_t *)clone->kernels.items, (int)(block_bytes(plan) / sizeof(int64_t))};
}

void plan_set_words(Plan *plan, const Fit *fit, const int64_t *values)
{
    char *block = (char *)plan->kernels.items;
    for (const Term *term = fit->terms.items; term < fit->terms.items + fit->terms.count; term++)
        memcpy(block + term->at * sizeof *values, &values[term->formula], sizeof *values);
}

static uint64_t kernel_form(const Kernel *kernel, uint64_t hash)
{
    const int64_t facts[] = {kernel->kind, kernel->space.rank, kernel->reduced_rank, kernel->result.buffer};
    hash = hash_bytes(facts, sizeof facts, hash);
    for (const Operand *operand = kernel->operands; operand < kernel->operands + kernel->operand_count; operand++)
        hash = hash_number(operand->buffer, hash_number(operand->shape.rank, hash));
    for (const KernelPart *part = kernel->parts.items; part < kernel->parts.items + kernel->parts.count; part++)
        hash = hash_number(part->step_count, hash_number(part->space.rank, hash_number(part->is_early, hash)));
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++) {
        const int form[] = {step->kind,  step->type,   step->op,      step->in[0], step->in[1],
                            step->in[2], step->rounds, step->per_row, step->buffer};
        hash = hash_bytes(form, sizeof form, hash);
    }
    return hash;
}

uint64_t plan_form(const Plan *plan)
{
    uint64_t hash = plan->kernels.count;
    for (int i = 0; i < plan->kernels.count; i++)
        hash = kernel_form(&plan->kernels.items[i], hash);
    for (const Buffer *buffer = plan->buffers.items; buffer < plan->buffers.items + plan->buffers.count; buffer++)
        hash = hash_number(buffer->kind << 8 | buffer->type, hash);
    return hash;
}
