#include "plan/moments.h"

#include "plan/groups.h"
#include "plan/siblings.h"

enum { MOST_READERS = 8 };

/* 0 if a reduction sums the values that `load` gives, 1 if it sums their squares, and otherwise -1. */
static int moment_of(const Step *steps, const Step *reduce, const Step *load)
{
    const Step *x = &steps[reduce->in[0]];
    const bool is_square = x->kind == STEP_SCALAR && x->op == SCALAR_MUL && x->in[0] == x->in[1];
    if (is_square)
        x = &steps[x->in[0]];
    const bool widens = x->kind == STEP_SCALAR && x->op == SCALAR_CAST && &steps[x->in[0]] == load;
    return widens && reduce->op == SCALAR_ADD && reduce->type == KILN_F32 ? is_square : -1;
}

/* If a kernel gives only functions of the first two moments of the rows of one matrix: its load of that. */
static const Step *matrix_under(const Plan *plan, const Kernel *kernel)
{
    if (kernel->kind != KERNEL_REDUCE || kernel->parts.count || kernel->space.rank != 2 ||
        kernel->space.dims[1] % SHORTEST_MOMENT_SPAN)
        return NULL;
    const Step *load = NULL;
    for (const Step *step = kernel->steps.items; step <= kernel_store(kernel); step++) {
        if (step->kind == STEP_LOAD && !load &&
            is_whole(&kernel->space, &step->access, plan->buffers.items[step->buffer].count)) {
            load = step;
        } else if (step->kind == STEP_STORE) {
            const Buffer *buffer = &plan->buffers.items[step->buffer];
            if (!step->per_row || step->type != KILN_F32 || buffer->kind != BUFFER_WORKSPACE ||
                buffer->count != kernel->space.dims[0] || step->access.strides[0] != 1)
                return NULL;
        } else if (step_touches_memory(step) ||
                   (step->kind == STEP_REDUCE && moment_of(kernel->steps.items, step, load) < 0)) {
            return NULL;
        }
    }
    return load;
}

static bool has_plain_epilogue(const Kernel *kernel)
{
    return kernel->kind == KERNEL_MATMUL && !kernel->parts.count;
}

static Kernel without_steps(const Kernel *kernel)
{
    Kernel empty = *kernel;
    empty.steps.items = NULL;
    empty.steps.count = empty.steps.capacity = 0;
    return empty;
}

static int append_moved(Arena *arena, Kernel *kernel, Step step, const int *moved)
{
    for (int i = 0; i < step.in_count; i++)
        step.in[i] = moved[step.in[i]];
    step.per_row = false;
    PUSH(arena, kernel->steps, step);
    return kernel->steps.count - 1;
}

/* ---- The product that stores the matrix ---- */

static bool add_moments(Arena *arena, const Kernel *product, const Step *matrix, Step moments, Kernel *changed)
{
    const int last = (int)product->space.rank - 1;
    if (!has_plain_epilogue(product) || kernel_has_pairs(product) ||
        product->space.dims[last] != matrix->access.strides[0])
        return false;
    *changed = without_steps(product);
    int *moved = NEW_ARRAY(arena, int, product->steps.count);
    for (int i = 0; i < product->steps.count; i++) {
        const Step *step = &product->steps.items[i];
        if (step->kind == STEP_MOMENTS)
            return false;
        if (step->kind == STEP_STORE && step->buffer == matrix->buffer) {
            bool keeps_rows = step->access.strides[last] == 1 && !step->access.offset;
            for (int axis = 0; axis < last; axis++) {
                keeps_rows &= step->access.strides[axis] % product->space.dims[last] == 0;
                moments.access.strides[axis] = step->access.strides[axis] / product->space.dims[last];
            }
            if (!keeps_rows)
                return false;
            moments.in[moments.in_count++] = step->in[0];
            append_moved(arena, changed, moments, moved);
        }
        moved[i] = append_moved(arena, changed, *step, moved);
    }
    return moments.in_count;
}

/* ---- The products that read the statistics ---- */

static const Step *store_to(const Kernel *kernel, int buffer)
{
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if (step->kind == STEP_STORE && step->buffer == buffer)
            return step;
    return NULL;
}

static bool reads_from(const Kernel *reader, const Kernel *statistics)
{
    for (int i = 0; i < reader->operand_count; i++)
        if (store_to(statistics, reader->operands[i].buffer))
            return true;
    return reads_any(reader, statistics, STEP_STORE);
}

/* Appends the steps of `statistics` from the totals on, and gives where each went. */
static const int *append_statistics(Arena *arena, Kernel *product, const Kernel *statistics, const Step *matrix,
                                    Step total)
{
    int *moved = NEW_ARRAY(arena, int, statistics->steps.count);
    for (int i = 0; i < statistics->steps.count; i++) {
        const Step *step = &statistics->steps.items[i];
        if (step->kind == STEP_REDUCE)
            total.number.integer = moment_of(statistics->steps.items, step, matrix);
        if (step->per_row && step->kind != STEP_STORE)
            moved[i] = append_moved(arena, product, step->kind == STEP_REDUCE ? total : *step, moved);
    }
    return moved;
}

static bool add_totals(Arena *arena, const Kernel *product, const Kernel *statistics, const Step *matrix, Step total,
                       Kernel *changed)
{
    if (!has_plain_epilogue(product) || store_to(statistics, product->operands[0].buffer) ||
        store_to(statistics, product->operands[1].buffer))
        return false;
    *changed = without_steps(product);
    int *moved = NEW_ARRAY(arena, int, product->steps.count);
    const int *computed = NULL;
    for (int i = 0; i < product->steps.count; i++) {
        const Step *step = &product->steps.items[i];
        const Step *store = step_touches_memory(step) ? store_to(statistics, step->buffer) : NULL;
        if (!store) {
            moved[i] = append_moved(arena, changed, *step, moved);
            continue;
        }
        if (step->kind != STEP_LOAD || step->access.strides[product->space.rank - 1] ||
            (computed && !access_equal(&step->access, &total.access)))
            return false;
        total.access = step->access;
        if (!computed)
            computed = append_statistics(arena, changed, statistics, matrix, total);
        moved[i] = computed[store->in[0]];
    }
    return true;
}

/* ---- Going through the plan ---- */

/* The only kernel that writes a buffer, or null. */
static Kernel *sole_writer(const Plan *plan, const Kernel *reader, int buffer)
{
    Kernel *writer = NULL;
    for (Kernel *kernel = plan->kernels.items; kernel < reader; kernel++) {
        if (kernel->steps.count ? !store_to(kernel, buffer) : kernel->result.buffer != buffer)
            continue;
        if (writer)
            return NULL;
        writer = kernel;
    }
    return writer;
}

/* Every tile that reads the rows adds up all their spans, so long ones are quicker. But a tile must store whole spans,
 * and few rows need narrow tiles. */
static int64_t span_count(const Plan *plan, const Shape *matrix)
{
    enum { MANY_ROWS = 2048, LONGEST = 128, FEW_SPANS = 4 };
    const int64_t columns = matrix->dims[1];
    int64_t span = SHORTEST_MOMENT_SPAN;
    while (matrix->dims[0] >= MANY_ROWS && !plan->assumes_large && span < LONGEST && columns % (2 * span) == 0 &&
           columns / span > FEW_SPANS)
        span *= 2;
    return columns / span;
}

static bool spread(Arena *arena, Plan *plan, const Selector *selector, const Kernel *statistics, const Step *matrix)
{
    Kernel *places[1 + MOST_READERS] = {sole_writer(plan, statistics, matrix->buffer)}, changed[1 + MOST_READERS];
    const int64_t spans = span_count(plan, &statistics->space);
    Step step = {STEP_MOMENTS, KILN_F32, .buffer = plan->buffers.count, .count = spans};
    if (!places[0] || shape_count(&places[0]->space) != shape_count(&statistics->space) ||
        !add_moments(arena, places[0], matrix, step, &changed[0]))
        return false;
    step.kind = STEP_TOTAL;
    int count = 1;
    for (int k = (int)(statistics - plan->kernels.items) + 1; k < plan->kernels.count; k++) {
        Kernel *reader = &plan->kernels.items[k];
        if (!reads_from(reader, statistics))
            continue;
        if (count > MOST_READERS || !add_totals(arena, reader, statistics, matrix, step, &changed[count]))
            return false;
        places[count++] = reader;
    }
    add_buffer(arena, plan, (Buffer){BUFFER_WORKSPACE, KILN_F32, spans * statistics->space.dims[0] * 2});
    for (int i = 0; i < count; i++) {
        if (!selector_takes(selector, plan, &changed[i])) {
            plan->buffers.count--;
            return false;
        }
    }
    for (int i = 0; i < count; i++)
        *places[i] = changed[i];
    append_nodes(arena, &places[0]->nodes, &statistics->nodes);
    return true;
}

void spread_moments(Arena *arena, Arena *scratch, Plan *plan, const Selector *selector)
{
    Kernel *kernels = plan->kernels.items;
    const int count = plan->kernels.count;
    bool *is_spread = NEW_ARRAY(scratch, bool, count);
    for (int k = 0; k < count; k++) {
        const Step *matrix = matrix_under(plan, &kernels[k]);
        is_spread[k] = matrix && spread(arena, plan, selector, &kernels[k], matrix);
    }
    plan->kernels.count = 0;
    for (int k = 0; k < count; k++)
        if (!is_spread[k])
            kernels[plan->kernels.count++] = kernels[k];
}
