/* Siblings of one shape that read the same tensor, as the halves of a rotary embedding do, become one list of steps,
 * which loads what they share once. Any others become parts of one kernel. */
#include "plan/siblings.h"

#include <string.h>

enum { MOST_STORES = 4 }; /* of a joined list, each of which takes registers */

static bool is_joinable(const Kernel *kernel)
{
    /* A transposition is best left to a kernel that goes by tiles. */
    return kernel->kind == KERNEL_MAP && !kernel_transposes(kernel);
}

int64_t count_arguments(const Kernel *kernel)
{
    int64_t rank = kernel->space.rank;
    for (int i = 0; i < kernel->parts.count; i++)
        rank = max_i64(rank, kernel->parts.items[i].space.rank);
    int64_t count = (2 * rank + 2) * kernel_part_count(kernel);
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        count += step_touches_memory(step) ? rank + 3 : step->kind == STEP_NUMBER;
    return count;
}

static bool kernel_reads(const Kernel *kernel, int buffer)
{
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if ((step->kind == STEP_LOAD || step->kind == STEP_GATHER) && step->buffer == buffer)
            return true;
    return false;
}

bool reads_any(const Kernel *reader, const Kernel *kernel, StepKind kind)
{
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if (step->kind == kind && kernel_reads(reader, step->buffer))
            return true;
    return false;
}

/* How many kernels from `first` on can share a launch. No map writes an element that an earlier one reads or writes,
 * so only reading what an earlier one wrote keeps them apart. */
static int count_siblings(const Kernel *first, const Kernel *end)
{
    int64_t arguments = 0;
    for (const Kernel *next = first; next < end; next++) {
        arguments += count_arguments(next);
        bool joins = is_joinable(next) && arguments <= MOST_ARGUMENTS;
        for (const Kernel *earlier = first; earlier < next; earlier++)
            joins = joins && !reads_any(next, earlier, STEP_STORE);
        if (!joins)
            return (int)max_i64(1, next - first);
    }
    return (int)(end - first);
}

static bool is_same_step(const Step *a, const Step *b)
{
    return a->kind == b->kind && a->type == b->type && a->op == b->op && a->in[0] == b->in[0] && a->in[1] == b->in[1] &&
           a->in[2] == b->in[2] && a->rounds == b->rounds && a->buffer == b->buffer &&
           a->number.integer == b->number.integer && access_equal(&a->access, &b->access) &&
           !memcmp(&a->plane, &b->plane, sizeof a->plane);
}

/* Appends a kernel's steps. Those that are there already, from `shared_from` on, are not repeated. */
static void append_steps(Arena *arena, Kernel *joined, const Kernel *kernel, int shared_from)
{
    const int shared_end = joined->steps.count;
    int *moved = NEW_ARRAY(arena, int, kernel->steps.count);
    for (int i = 0; i < kernel->steps.count; i++) {
        Step step = kernel->steps.items[i];
        for (int j = 0; j < step.in_count; j++)
            step.in[j] = moved[step.in[j]];
        moved[i] = joined->steps.count;
        for (int at = shared_from; at < shared_end; at++)
            if (step.kind != STEP_STORE && is_same_step(&step, &joined->steps.items[at]))
                moved[i] = at;
        if (moved[i] == joined->steps.count)
            PUSH(arena, joined->steps, step);
    }
}

void append_nodes(Arena *arena, Names *nodes, const Names *more)
{
    for (int i = 0; i < more->count; i++) {
        int at = 0;
        while (at < nodes->count && nodes->items[at] != more->items[i])
            at++;
        if (at == nodes->count)
            PUSH(arena, *nodes, more->items[i]);
    }
}

static Kernel join(Arena *arena, const Kernel *siblings, int count)
{
    Kernel joined = {KERNEL_MAP, SHAPE(0)};
    int stores = 0; /* in the last part */
    for (const Kernel *next = siblings; next < siblings + count; next++) {
        stores += kernel_count_steps(next, STEP_STORE);
        const bool shares_steps = next > siblings && stores <= MOST_STORES &&
                                  shape_equal(&next->space, &next[-1].space) && reads_any(next, next - 1, STEP_LOAD);
        if (!shares_steps) {
            PUSH(arena, joined.parts, (KernelPart){next->space, joined.steps.count});
            joined.space.dims[0] += shape_count(&next->space);
            stores = kernel_count_steps(next, STEP_STORE);
        }
        KernelPart *part = &joined.parts.items[joined.parts.count - 1];
        append_steps(arena, &joined, next, part->first_step);
        part->step_count = joined.steps.count - part->first_step;
        append_nodes(arena, &joined.nodes, &next->nodes);
    }
    if (joined.parts.count == 1)
        return (Kernel){KERNEL_MAP, siblings->space, .steps = joined.steps, .nodes = joined.nodes};
    return joined;
}

/* Its time is all its launch. State is written in order, so what does that stays where it is. */
static bool is_tiny_map(const Plan *plan, const Kernel *kernel)
{
    enum { MOST_POINTS = 1 << 12 };
    bool is = is_joinable(kernel) && shape_count(&kernel->space) <= MOST_POINTS && !plan->assumes_large;
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        is &= step->kind != STEP_STORE || plan->buffers.items[step->buffer].kind != BUFFER_INPUT;
    return is;
}

void hoist_tiny_maps(Arena *scratch, Plan *plan)
{
    Kernel *kernels = plan->kernels.items;
    int *writers = NEW_ARRAY(scratch, int, plan->buffers.count); /* how many tiny maps had stayed by then */
    int stayed = 0, end = 0;                                     /* of the last of them, and those that joined it */
    for (int k = 0; k < plan->kernels.count; k++) {
        const Kernel kernel = kernels[k];
        const bool is_tiny = is_tiny_map(plan, &kernel);
        bool moves = is_tiny && stayed;
        for (const Step *step = kernel.steps.items; step < kernel.steps.items + kernel.steps.count; step++)
            moves = moves && (!step_touches_memory(step) || writers[step->buffer] < stayed);
        if (moves) {
            memmove(kernels + end + 1, kernels + end, (k - end) * sizeof kernel);
            kernels[end++] = kernel;
        } else if (is_tiny) {
            stayed++;
            end = k + 1;
        }
        const BufferNumbers targets = kernel_targets(scratch, &kernel);
        for (int i = 0; i < targets.count; i++)
            writers[targets.items[i]] = stayed;
    }
}

static bool stores_only_totals(const Kernel *kernel)
{
    bool does = kernel->kind == KERNEL_REDUCE && !kernel->parts.count;
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        does &= step->kind != STEP_STORE || step->per_row;
    return does;
}

/* Such as the sums and the squares of one tensor, which are then read once. */
static bool reduce_together(const Kernel *first, const Kernel *second)
{
    return stores_only_totals(first) && stores_only_totals(second) && shape_equal(&first->space, &second->space) &&
           first->reduced_rank == second->reduced_rank && reads_any(second, first, STEP_LOAD) &&
           !reads_any(second, first, STEP_STORE) &&
           kernel_count_steps(first, STEP_STORE) + kernel_count_steps(second, STEP_STORE) <= MOST_STORES &&
           count_arguments(first) + count_arguments(second) <= MOST_ARGUMENTS;
}

void join_reductions(Arena *arena, Plan *plan)
{
    Kernel *kernels = plan->kernels.items;
    const int count = plan->kernels.count;
    plan->kernels.count = 0;
    for (int k = 0; k < count; k++) {
        const int last = plan->kernels.count - 1;
        if (last >= 0 && reduce_together(&kernels[last], &kernels[k])) {
            append_steps(arena, &kernels[last], &kernels[k], 0);
            append_nodes(arena, &kernels[last].nodes, &kernels[k].nodes);
        } else {
            kernels[plan->kernels.count++] = kernels[k];
        }
    }
}

void join_siblings(Arena *arena, Plan *plan)
{
    Kernel *kernels = plan->kernels.items;
    const int count = plan->kernels.count;
    plan->kernels.count = 0;
    for (int first = 0, siblings; first < count; first += siblings) {
        siblings = count_siblings(kernels + first, kernels + count);
        kernels[plan->kernels.count++] = siblings > 1 ? join(arena, kernels + first, siblings) : kernels[first];
    }
}
