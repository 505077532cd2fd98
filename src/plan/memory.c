/* Buffers are placed as they come alive, each in the smallest gap that holds it. */
#include "plan/memory.h"

#include <stdlib.h>
#include <string.h>

/* Among more spans than this, looking for gaps would take quadratic time. */
enum { MOST_SEARCHED = 512 };

typedef struct Span {
    int64_t start, end;
} Span;

typedef VEC(Span) Spans; /* by rising start */
typedef VEC(int64_t) Starts;

static int64_t claim(Arena *arena, Spans *spans, int64_t bytes)
{
    int best = spans->count;
    int64_t best_gap = INT64_MAX;
    for (int i = 0; i < min_i64(spans->count, MOST_SEARCHED); i++) {
        const int64_t gap = spans->items[i].start - (i ? spans->items[i - 1].end : 0);
        if (gap >= bytes && gap < best_gap) {
            best = i;
            best_gap = gap;
        }
    }
    const int64_t start = best ? spans->items[best - 1].end : 0;
    PUSH(arena, *spans, (Span){0});
    memmove(&spans->items[best + 1], &spans->items[best], (spans->count - 1 - best) * sizeof(Span));
    spans->items[best] = (Span){start, start + bytes};
    return start;
}

static int by_start(const void *start, const void *span)
{
    const int64_t a = *(const int64_t *)start, b = ((const Span *)span)->start;
    return (a > b) - (a < b);
}

static void release(Spans *spans, int64_t start)
{
    Span *span = bsearch(&start, spans->items, spans->count, sizeof *span, by_start);
    memmove(span, span + 1, (spans->items + --spans->count - span) * sizeof *span);
}

static void expect_written(const Plan *plan, const bool *is_placed, int number)
{
    const Buffer *buffer = &plan->buffers.items[number];
    if (buffer->kind == BUFFER_WORKSPACE && buffer->count && !is_placed[number])
        raise_error(KILN_INTERNAL, "a kernel reads buffer %d before any has written it", number);
}

static void check_reads(const Plan *plan, const bool *is_placed, const Kernel *kernel)
{
    for (int i = 0; i < kernel->operand_count; i++)
        expect_written(plan, is_placed, kernel->operands[i].buffer);
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        if (step->kind == STEP_LOAD || step->kind == STEP_GATHER || step->kind == STEP_TOTAL)
            expect_written(plan, is_placed, step->buffer);
}

typedef struct Placer {
    Arena *scratch;
    Plan *plan;
    bool reuses;
    int *last_kernel; /* by buffer */
    bool *is_placed;
    Spans spans;
    Starts *leaving; /* by kernel */
} Placer;

static void place_targets(Placer *placer, const Kernel *kernel)
{
    Plan *plan = placer->plan;
    const BufferNumbers targets = kernel_targets(placer->scratch, kernel);
    for (const int *target = targets.items; target < targets.items + targets.count; target++) {
        Buffer *buffer = &plan->buffers.items[*target];
        if (buffer->kind != BUFFER_WORKSPACE || !buffer->count || placer->is_placed[*target])
            continue;
        const int64_t bytes = round_up(buffer->count * dtype_size(buffer->type), BUFFER_ALIGNMENT);
        buffer->offset = claim(placer->scratch, &placer->spans, bytes);
        plan->workspace_bytes = max_i64(plan->workspace_bytes, buffer->offset + bytes);
        if (placer->reuses)
            PUSH(placer->scratch, placer->leaving[placer->last_kernel[*target]], buffer->offset);
        placer->is_placed[*target] = true;
    }
}

/* The next kernel with an early part may run beside this one, and beside any between them. */
static void place_early_targets(Placer *placer, int kernel)
{
    const Kernels *kernels = &placer->plan->kernels;
    for (int next = kernel + 1; next < kernels->count; next++) {
        if (kernel_has_early_part(&kernels->items[next])) {
            place_targets(placer, &kernels->items[next]);
            return;
        }
    }
}

void place_buffers(Arena *scratch, Plan *plan, bool reuses)
{
    int *last_kernel = NEW_ARRAY(scratch, int, plan->buffers.count);
    for (int k = 0; k < plan->kernels.count; k++) {
        const Kernel *kernel = &plan->kernels.items[k];
        for (int i = 0; i < kernel->operand_count; i++)
            last_kernel[kernel->operands[i].buffer] = k;
        for (int i = 0; i < kernel->steps.count; i++)
            if (step_touches_memory(&kernel->steps.items[i]))
                last_kernel[kernel->steps.items[i].buffer] = k;
        if (!kernel->steps.count)
            last_kernel[kernel->result.buffer] = k;
    }
    Placer placer = {scratch,
                     plan,
                     reuses,
                     last_kernel,
                     NEW_ARRAY(scratch, bool, plan->buffers.count),
                     .leaving = NEW_ARRAY(scratch, Starts, plan->kernels.count)};
    for (int k = 0; k < plan->kernels.count; k++) {
        const Kernel *kernel = &plan->kernels.items[k];
        check_reads(plan, placer.is_placed, kernel);
        /* All that a kernel writes is placed before anything that it reads is released, so they never overlap. */
        place_targets(&placer, kernel);
        if (k == 0 || kernel_has_early_part(kernel))
            place_early_targets(&placer, k);
        for (int i = 0; i < placer.leaving[k].count; i++)
            release(&placer.spans, placer.leaving[k].items[i]);
    }
}
