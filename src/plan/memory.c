/* Buffers are placed as they come alive, each in the smallest gap that holds it. */
#include "plan/memory.h"

#include <stdlib.h>
#include <string.h>

/* Among more tenants than this, looking for gaps would take quadratic time. */
enum { MOST_SEARCHED = 512 };

typedef struct Tenant {
    int64_t start, end;
} Tenant;

typedef VEC(Tenant) Tenants; /* by rising start */
typedef VEC(int64_t) Starts;

static int64_t move_in(Arena *arena, Tenants *tenants, int64_t bytes)
{
    int best = tenants->count;
    int64_t best_gap = INT64_MAX;
    for (int i = 0; i < tenants->count && i < MOST_SEARCHED; i++) {
        const int64_t gap = tenants->items[i].start - (i ? tenants->items[i - 1].end : 0);
        if (gap >= bytes && gap < best_gap) {
            best = i;
            best_gap = gap;
        }
    }
    const int64_t start = best ? tenants->items[best - 1].end : 0;
    PUSH(arena, *tenants, (Tenant){0});
    memmove(&tenants->items[best + 1], &tenants->items[best], (tenants->count - 1 - best) * sizeof(Tenant));
    tenants->items[best] = (Tenant){start, start + bytes};
    return start;
}

static int by_start(const void *start, const void *tenant)
{
    const int64_t a = *(const int64_t *)start, b = ((const Tenant *)tenant)->start;
    return (a > b) - (a < b);
}

static void move_out(Tenants *tenants, int64_t start)
{
    Tenant *tenant = bsearch(&start, tenants->items, tenants->count, sizeof *tenant, by_start);
    memmove(tenant, tenant + 1, (tenants->items + --tenants->count - tenant) * sizeof *tenant);
}

void place_buffers(Arena *scratch, Plan *plan, bool reuses)
{
    int *last_kernel = NEW_ARRAY(scratch, int, plan->buffers.count);
    bool *is_placed = NEW_ARRAY(scratch, bool, plan->buffers.count);
    for (int k = 0; k < plan->kernels.count; k++) {
        const Kernel *kernel = &plan->kernels.items[k];
        for (int i = 0; i < kernel->operand_count; i++)
            last_kernel[kernel->operands[i].buffer] = k;
        for (int i = 0; i < kernel->steps.count; i++)
            if (step_touches_memory(&kernel->steps.items[i]))
                last_kernel[kernel->steps.items[i].buffer] = k;
        last_kernel[kernel_target(kernel)] = k;
    }
    Tenants tenants = {0};
    Starts *leaving = NEW_ARRAY(scratch, Starts, plan->kernels.count);
    for (int k = 0; k < plan->kernels.count; k++) {
        const int target = kernel_target(&plan->kernels.items[k]);
        Buffer *buffer = &plan->buffers.items[target];
        if (buffer->kind == BUFFER_WORKSPACE && buffer->count && !is_placed[target]) {
            const int64_t bytes = round_up(buffer->count * dtype_size(buffer->type), BUFFER_ALIGNMENT);
            buffer->offset = move_in(scratch, &tenants, bytes);
            plan->workspace_bytes = max_i64(plan->workspace_bytes, buffer->offset + bytes);
            PUSH(scratch, leaving[last_kernel[target]], buffer->offset);
            is_placed[target] = true;
        }
        for (int i = 0; reuses && i < leaving[k].count; i++)
            move_out(&tenants, leaving[k].items[i]);
    }
}
