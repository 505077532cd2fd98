#include "engine/lending.h"

#include <errno.h>
#include <linux/futex.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "primitives/in_place.h"

static bool memory_overlaps(const void *a, size_t a_bytes, const void *b, size_t b_bytes)
{
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* The kernel ORs the byte's word with zero. Where a write of ours would end the process, it reports a fault. */
static bool refuses_writes(char *byte)
{
    uint32_t unwatched = 0;
    char *word = byte - (uintptr_t)byte % sizeof unwatched;
    const int operation = FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0);
    return syscall(SYS_futex, &unwatched, FUTEX_WAKE_OP_PRIVATE, 0, NULL, word, operation) < 0 && errno == EFAULT;
}

/* Judged by its first and last bytes. */
static bool memory_is_read_only(void *address, size_t bytes)
{
    enum { SMALLEST_PAGE = 4096 };
    if (!bytes)
        return false;
    char *first = address, *last = first + bytes - 1;
    const bool is_one_page = (uintptr_t)first / SMALLEST_PAGE == (uintptr_t)last / SMALLEST_PAGE;
    return refuses_writes(first) || (!is_one_page && refuses_writes(last));
}

bool is_usable_in_place(const Context *context, const void *address)
{
    return (!context->call.is_in_host_memory || context->backend->is_host) && address &&
           (uintptr_t)address % context->backend->alignment == 0;
}

/* Kernels read their inputs while they write, so memory that served twice would give wrong results. */
static Status check_room(const Context *context, int index, Error *err)
{
    const Graph *graph = context->walk.model->graph;
    const Allocation *room = &context->lent_outputs[index];
    const char *name = graph->outputs.items[index]->name;
    if (room->bytes && !room->address)
        return fail(err, KILN_NO_MEMORY, "the caller has no room for output \"%s\"", name);
    for (int i = 0; i < context->inputs.count; i++) {
        const Allocation *input = &context->lent_inputs[i];
        if (memory_overlaps(room->address, room->bytes, input->address, input->bytes))
            return fail(err, KILN_BAD_USAGE, "the memory for output \"%s\" overlaps input \"%s\"; give it its own",
                        name, context->inputs.items[i]->name);
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        const Allocation *other = &context->lent_outputs[i];
        if (i != index && memory_overlaps(room->address, room->bytes, other->address, other->bytes))
            return fail(err, KILN_BAD_USAGE, "the memory for output \"%s\" overlaps output \"%s\"; give it its own",
                        name, graph->outputs.items[i]->name);
    }
    const bool is_on_host = context->call.is_in_host_memory || context->backend->is_host;
    if (is_on_host && memory_is_read_only(room->address, room->bytes))
        return fail(err, KILN_BAD_USAGE, "the memory for output \"%s\" is read-only", name);
    return KILN_OK;
}

/* Asks once for each output. */
static Status ask_for_room(Context *context, int index, const Tensor *output, Error *err)
{
    if (context->is_placed[index])
        return KILN_OK;
    void *address = context->call.place_output(context->call.state, index, &(Tensor){output->type, output->shape});
    context->lent_outputs[index] = (Allocation){NULL, address, tensor_bytes(output)};
    context->is_placed[index] = true;
    return check_room(context, index, err);
}

Status place_plan_output(Context *context, const Stage *stage, int port, Allocation **allocation, Error *err)
{
    const Prim *prim = stage->segment->program->outputs.items[port];
    const size_t bytes = stage->output_bytes[port];
    const Graph *graph = context->walk.model->graph;
    if (is_in_place(prim)) {
        *allocation = stage->allocations[stage->segment->program->outputs.count + written_input(prim)->attr.input];
        (*allocation)->users++;
        return KILN_OK;
    }
    if (!context->call.place_output || stage->graph != graph)
        return pool_take(&context->pool, bytes, allocation, err);
    for (int i = 0; i < stage->segment->results.count; i++) {
        const SegmentResult *result = &stage->segment->results.items[i];
        if (result->kind != RESULT_COMPUTED || result->port != port || is_state(context, result->target))
            continue;
        for (int index = 0; index < graph->outputs.count; index++) {
            if (graph->outputs.items[index]->id != result->target)
                continue;
            TRY(ask_for_room(context, index, &result->tensor, err));
            if (is_usable_in_place(context, (*allocation = &context->lent_outputs[index])->address))
                return KILN_OK;
        }
    }
    return pool_take(&context->pool, bytes, allocation, err);
}

Status deliver_outputs(Context *context, Error *err)
{
    for (int i = 0; i < context->walk.model->graph->outputs.count; i++) {
        const int number = context->walk.model->graph->outputs.items[i]->id;
        if (is_state(context, number))
            continue;
        const Tensor output = held_tensor(context, number);
        TRY(ask_for_room(context, i, &output, err));
        if (tensor_bytes(&output) && output.data != context->lent_outputs[i].address)
            TRY((context->call.is_in_host_memory ? context->backend->download : context->backend->copy)(
                context->queue, context->lent_outputs[i].address, output.data, tensor_bytes(&output), err));
    }
    return KILN_OK;
}
