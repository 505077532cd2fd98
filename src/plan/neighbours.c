#include "plan/neighbours.h"

#include "plan/demands.h"
#include "plan/siblings.h"

int *count_users(Arena *arena, const Plan *plan)
{
    int *counts = NEW_ARRAY(arena, int, plan->buffers.count), *last = NEW_ARRAY(arena, int, plan->buffers.count);
    for (int k = 0; k < plan->kernels.count; k++) {
        const Kernel *kernel = &plan->kernels.items[k];
        const int steps = kernel->steps.count;
        for (int i = 0; i < steps + kernel->operand_count; i++) {
            if (i < steps && !step_touches_memory(&kernel->steps.items[i]))
                continue;
            const int buffer = i < steps ? kernel->steps.items[i].buffer : kernel->operands[i - steps].buffer;
            counts[buffer] += last[buffer] != k + 1;
            last[buffer] = k + 1;
        }
        if (!steps)
            counts[kernel->result.buffer]++;
    }
    return counts;
}

static void append_step(Arena *arena, Kernel *joined, Step step, int shift)
{
    for (int i = 0; i < step.in_count; i++)
        step.in[i] += shift;
    PUSH(arena, joined->steps, step);
}

void append_parts(Arena *arena, Kernel *joined, const Kernel *kernel)
{
    const int shift = joined->steps.count;
    if (!kernel->parts.count)
        PUSH(arena, joined->parts, (KernelPart){kernel->space, shift, kernel->steps.count, kernel->reduced_rank});
    for (int i = 0; i < kernel->parts.count; i++) {
        KernelPart part = kernel->parts.items[i];
        part.first_step += shift;
        PUSH(arena, joined->parts, part);
    }
    for (int i = 0; i < kernel->steps.count; i++)
        append_step(arena, joined, kernel->steps.items[i], shift);
    append_nodes(arena, &joined->nodes, &kernel->nodes);
}

/* The same kernel, with no steps yet. */
static Kernel emptied(const Kernel *kernel)
{
    Kernel empty = *kernel;
    empty.steps.items = NULL;
    empty.steps.count = empty.steps.capacity = 0;
    empty.nodes = (Names){0};
    return empty;
}

/* ---- Two kernels, of which the first writes a tensor for the second alone ---- */

typedef bool Join(Arena *arena, const Kernel *first, const Kernel *second, Kernel *joined);

bool hands_over(const Plan *plan, const int *users, const Kernel *kernel)
{
    if (kernel->parts.count || !kernel->steps.count)
        return false;
    const Step *store = kernel_store(kernel);
    const Buffer *buffer = &plan->buffers.items[store->buffer];
    return buffer->kind == BUFFER_WORKSPACE && users[store->buffer] == 2 &&
           is_whole(&kernel->space, &store->access, buffer->count);
}

static void join_each(Arena *arena, Plan *plan, const Selector *selector, Join *join)
{
    Arena *scratch = arena_create(arena);
    const int *users = count_users(scratch, plan);
    Kernel *kernels = plan->kernels.items, joined;
    const int count = plan->kernels.count;
    plan->kernels.count = 0;
    for (int k = 0; k < count; k++) {
        const bool may_join = k + 1 < count && !kernels[k + 1].parts.count && hands_over(plan, users, &kernels[k]);
        if (may_join && join(arena, &kernels[k], &kernels[k + 1], &joined) && selector_takes(selector, plan, &joined)) {
            plan->buffers.items[kernel_store(&kernels[k])->buffer].count = 0;
            kernels[++k] = joined;
        }
        kernels[plan->kernels.count++] = kernels[k];
    }
    arena_destroy(scratch);
}

/* Rewrites a step of a map as one of a product's epilogue, over `pairs`. False if it cannot be. */
static bool as_paired_step(const Kernel *product, const Kernel *map, const Shape *pairs, Step *step)
{
    if (!step_touches_memory(step))
        return step->op != SCALAR_CHECK_INDEX;
    const Access dense = access_dense(pairs);
    if (!access_compose(pairs, &dense, &map->space, &step->access, &step->access))
        return false;
    if (step->kind == STEP_STORE)
        return true;
    const Step *handed = kernel_store(product);
    const int64_t which = step->access.offset;
    bool is_pair = step->kind == STEP_LOAD && step->buffer == handed->buffer && (which == 0 || which == 1);
    for (int axis = 0; axis < pairs->rank; axis++)
        is_pair &= step->access.strides[axis] == 2 * dense.strides[axis];
    *step = (Step){STEP_PAIR, step->type, .in = {handed->in[0]}, .in_count = 1, .number.integer = which};
    return is_pair;
}

static bool with_pairs(Arena *arena, const Kernel *product, const Kernel *map, Kernel *joined)
{
    const bool is_product = product->kind == KERNEL_MATMUL || product->kind == KERNEL_PACKED_MATMUL;
    if (!is_product || map->kind != KERNEL_MAP || from_last(&product->space, 0) % 2 ||
        2 * shape_count(&map->space) != shape_count(&product->space) || kernel_count_steps(map, STEP_STORE) != 1 ||
        kernel_count_steps(product, STEP_STORE) != 1 || !kernel_count_steps(map, STEP_LOAD))
        return false;
    Shape pairs = product->space;
    pairs.dims[pairs.rank - 1] /= 2;
    *joined = emptied(product);
    const int shift = product->steps.count - 1;
    for (int i = 0; i < shift; i++)
        append_step(arena, joined, product->steps.items[i], 0);
    for (int i = 0; i < map->steps.count; i++) {
        Step step = map->steps.items[i];
        if (!as_paired_step(product, map, &pairs, &step))
            return false;
        append_step(arena, joined, step, step.kind == STEP_PAIR ? 0 : shift);
    }
    append_nodes(arena, &joined->nodes, &product->nodes);
    append_nodes(arena, &joined->nodes, &map->nodes);
    return true;
}

void join_pairs(Arena *arena, Plan *plan, const Selector *selector)
{
    join_each(arena, plan, selector, with_pairs);
}

static bool has_plain_rows(const Kernel *kernel)
{
    return kernel->kind == KERNEL_REDUCE && !kernel->parts.count && !kernel_reduces_across(kernel);
}

static bool with_prologue(Arena *arena, const Kernel *norm, const Kernel *product, Kernel *joined)
{
    const Operand *left = &product->operands[0];
    if (!has_plain_rows(norm) || norm->space.rank != 2 || !product->operand_count || !product->steps.count ||
        left->buffer != kernel_store(norm)->buffer || reads_any(product, norm, STEP_STORE) ||
        from_last(&left->shape, 0) != norm->space.dims[1] ||
        !is_whole(&left->shape, &left->access, shape_count(&norm->space)))
        return false;
    *joined = emptied(product);
    append_parts(arena, joined, norm);
    append_parts(arena, joined, product);
    return true;
}

void join_prologues(Arena *arena, Plan *plan, const Selector *selector)
{
    join_each(arena, plan, selector, with_prologue);
}

/* ---- Independent kernels ---- */

/* Its time is nearly all its launch, and a warp is enough for a row. */
static bool is_small_reduction(const Kernel *kernel)
{
    enum { LONGEST_ROW = 512, MOST_POINTS = 1 << 17 };
    const Shape *space = &kernel->space;
    return has_plain_rows(kernel) && shape_count(space) <= MOST_POINTS &&
           shape_span(space, space->rank - kernel->reduced_rank, space->rank) <= LONGEST_ROW;
}

static bool is_plain_map(const Kernel *kernel)
{
    return kernel->kind == KERNEL_MAP && (kernel->parts.count || !kernel_transposes(kernel));
}

/* How many kernels can share a launch with `first`, which is one of them. */
static int count_companions(const Kernel *first, const Kernel *end)
{
    int count = 0, reductions = 0;
    int64_t arguments = 0;
    for (const Kernel *next = first; next < end; next++) {
        arguments += count_arguments(next);
        bool joins =
            (is_small_reduction(next) || is_plain_map(next)) && !kernel_samples(next) && arguments <= MOST_ARGUMENTS;
        for (const Kernel *earlier = first; earlier < next; earlier++)
            joins = joins && !reads_any(next, earlier, STEP_STORE);
        if (!joins)
            break;
        count++;
        reductions += next->kind == KERNEL_REDUCE;
    }
    return reductions ? count : 1;
}

void join_small_reductions(Arena *arena, Plan *plan, const Selector *selector)
{
    Kernel *kernels = plan->kernels.items;
    const int count = plan->kernels.count;
    plan->kernels.count = 0;
    for (int k = 0; k < count; k++) {
        const int companions = count_companions(kernels + k, kernels + count);
        if (companions > 1) {
            Kernel joined = {KERNEL_REDUCE, SHAPE(0)};
            for (int i = k; i < k + companions; i++) {
                append_parts(arena, &joined, &kernels[i]);
                joined.space.dims[0] += shape_count(&kernels[i].space);
            }
            if (selector_takes(selector, plan, &joined))
                kernels[k += companions - 1] = joined;
        }
        kernels[plan->kernels.count++] = kernels[k];
    }
}

/* ---- Parts that need not wait ---- */

static bool copies_inputs(const Plan *plan, const bool *is_written, const Kernel *kernel, const KernelPart *part)
{
    enum { FEWEST_POINTS = 1 << 16 };
    const Step *first = kernel->steps.items + part->first_step;
    for (const Step *step = first; step < first + part->step_count; step++) {
        if (step->kind == STEP_LOAD) {
            if (plan->buffers.items[step->buffer].kind != BUFFER_INPUT || is_written[step->buffer])
                return false;
        } else if (step->kind == STEP_STORE) {
            if (plan->buffers.items[step->buffer].kind == BUFFER_INPUT)
                return false;
        } else if (step->kind != STEP_SCALAR || !scalar_changes_type(step->op)) {
            return false;
        }
    }
    return plan->assumes_large || shape_count(&part->space) >= FEWEST_POINTS;
}

void mark_early_parts(Arena *arena, Plan *plan)
{
    Arena *scratch = arena_create(arena);
    bool *is_written = NEW_ARRAY(scratch, bool, plan->buffers.count);
    for (int k = 0; k < plan->kernels.count; k++) {
        const BufferNumbers targets = kernel_targets(scratch, &plan->kernels.items[k]);
        for (int i = 0; i < targets.count; i++)
            is_written[targets.items[i]] = true;
    }
    for (int k = 1; k < plan->kernels.count; k++) {
        const Kernel *kernel = &plan->kernels.items[k];
        int waiting = kernel->operand_count || kernel_samples(kernel) ? 0 : kernel->parts.count;
        for (int i = 0; i < kernel->parts.count; i++) {
            KernelPart *part = &kernel->parts.items[i];
            part->is_early = waiting > 1 && copies_inputs(plan, is_written, kernel, part);
            waiting -= part->is_early;
        }
    }
    arena_destroy(scratch);
}
