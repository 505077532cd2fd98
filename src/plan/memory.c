/* Buffers are placed as they come alive, each in the smallest gap that holds it. */
#include "plan/memory.h"

#include <string.h>

typedef struct Tenant {
    int64_t start, end;
    int last_kernel;
} Tenant;

typedef VEC(Tenant) Tenants; /* by rising start */

static int64_t move_in(Arena *arena, Tenants *tenants, int64_t bytes, int last_kernel)
{
    int best = tenants->count;
    int64_t best_gap = INT64_MAX;
    for (int i = 0; i < tenants->count; i++) {
        const int64_t gap = tenants->items[i].start - (i ? tenants->items[i - 1].end : 0);
        if (gap >= bytes && gap < best_gap) {
            best = i;
            best_gap = gap;
        }
    }
    const int64_t start = best ? tenants->items[best - 1].end : 0;
    PUSH(arena, *tenants, (Tenant){0});
    memmove(&tenants->items[best + 1], &tenants->items[best], (tenants->count - 1 - best) * sizeof(Tenant));
    tenants->items[best] = (Tenant){start, start + bytes, last_kernel};
    return start;
}

static void move_out(Tenants *tenants, int kernel)
{
    int kept = 0;
    for (int i = 0; i < tenants->count; i++)
        if (tenants->items[i].last_kernel > kernel)
            tenants->items[kept++] = tenants->items[i];
    tenants->count = kept;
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
    for (int k = 0; k < plan->kernels.count; k++) {
        const int target = kernel_target(&plan->kernels.items[k]);
        Buffer *buffer = &plan->buffers.items[target];
        if (buffer->kind == BUFFER_WORKSPACE && !is_placed[target]) {
            const int64_t bytes = round_up(buffer->count * dtype_size(buffer->type), BUFFER_ALIGNMENT);
            buffer->offset = move_in(scratch, &tenants, bytes, last_kernel[target]);
            plan->workspace_bytes = max_i64(plan->workspace_bytes, buffer->offset + bytes);
            is_placed[target] = true;
        }
        if (reuses)
            move_out(&tenants, k);
    }
}
