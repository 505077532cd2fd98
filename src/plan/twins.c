#include "plan/twins.h"

/* A kernel names buffers in slots: its operands, its result and its steps. */
static int count_slots(const Kernel *kernel)
{
    return kernel->operand_count + 1 + kernel->steps.count;
}

/* Null for a slot that is not in use. */
static const int *buffer_in_slot(const Kernel *kernel, int slot)
{
    if (slot < kernel->operand_count)
        return &kernel->operands[slot].buffer;
    if (slot == kernel->operand_count)
        return kernel->steps.count ? NULL : &kernel->result.buffer;
    const Step *step = &kernel->steps.items[slot - kernel->operand_count - 1];
    const bool checks_index = step->kind == STEP_SCALAR && step->op == SCALAR_CHECK_INDEX;
    return step_touches_memory(step) || checks_index ? &step->buffer : NULL;
}

/* -1 if it does not use that buffer. */
static int first_slot_of(const Kernel *kernel, int buffer)
{
    for (int slot = 0; slot < count_slots(kernel); slot++) {
        const int *used = buffer_in_slot(kernel, slot);
        if (used && *used == buffer)
            return slot;
    }
    return -1;
}

/* The kernel's bytes, less its pointers, and with each buffer described in place of its number. Whatever else differs,
 * even padding or a field that is not known here, only keeps two kernels apart. */
static void describe(const Plan *plan, const Kernel *kernel, Text *key)
{
    key->length = 0;
    text_append(key, kernel, sizeof *kernel);
    text_append(key, kernel->steps.items, kernel->steps.count * sizeof(Step));
    text_append(key, kernel->parts.items, kernel->parts.count * sizeof(KernelPart));
    Kernel *copy = (Kernel *)key->chars;
    copy->steps.items = (Step *)(copy + 1);
    for (int slot = 0; slot < count_slots(kernel); slot++) {
        int *number = (int *)buffer_in_slot(copy, slot);
        if (number)
            *number = first_slot_of(kernel, *number);
    }
    copy->steps.items = NULL;
    copy->parts.items = NULL;
    copy->nodes = (Names){0};
    for (int slot = 0; slot < count_slots(kernel); slot++) {
        const int *number = buffer_in_slot(kernel, slot);
        if (!number)
            continue;
        const Buffer *buffer = &plan->buffers.items[*number];
        const int64_t facts[] = {buffer->kind, buffer->type, buffer->count};
        text_append(key, facts, sizeof facts);
    }
}

void find_twins(Arena *scratch, Plan *plan)
{
    Table firsts = {0};
    Text key = text_create(scratch);
    for (Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
        describe(plan, kernel, &key);
        const Kernel *first = table_get(&firsts, key.chars, key.length);
        if (first)
            kernel->twin_distance = (int)(kernel - first);
        else
            table_set(scratch, &firsts, key.chars, key.length, kernel);
    }
}

uint64_t twin_key(const Plan *plan, const Kernel *kernel, Text *room)
{
    describe(plan, kernel, room);
    return hash_bytes(room->chars, room->length, 0);
}

bool kernel_uses_buffer(const Kernel *kernel, int buffer)
{
    return first_slot_of(kernel, buffer) >= 0;
}

const Kernel *first_twin(const Kernel *kernel)
{
    return kernel->twin_distance ? kernel - kernel->twin_distance : NULL;
}

int twin_buffer(const Kernel *kernel, int buffer)
{
    const int slot = first_slot_of(first_twin(kernel), buffer);
    if (slot < 0)
        raise_error(KILN_INTERNAL, "a kernel's code uses buffer %d, which the kernel does not name", buffer);
    return *buffer_in_slot(kernel, slot);
}
