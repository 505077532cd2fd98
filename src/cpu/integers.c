#include "cpu/integers.h"

#include <stdlib.h>
#include <string.h>

#include "primitives/evaluate.h"

enum { LARGEST_CODE = 128, LARGEST_EXACT = 1 << 24 };

/* The largest sum of one column's, or one filter's, magnitudes. */
static int64_t heaviest_weights(Arena *arena, const Plan *plan, const Kernel *kernel, int64_t depth)
{
    const Operand *weights = &kernel->operands[1];
    const int64_t count = shape_count(&weights->shape), columns = from_last(&kernel->space, 0);
    Arena *scratch = arena_create(arena);
    const Tensor whole = constant_evaluate(scratch, plan->buffers.items[weights->buffer].constant);
    const Access dense = access_dense(&weights->shape);
    int8_t *codes = NEW_ARRAY(scratch, int8_t, count);
    int64_t *sums = NEW_ARRAY(scratch, int64_t, columns), heaviest = 0;
    copy_strided(codes, &dense, whole.data, &weights->access, &weights->shape, 1);
    const int64_t run = kernel->kind == KERNEL_CONV ? depth : columns;
    for (int64_t row = 0; row < count / run; row++)
        for (int64_t i = 0; i < run; i++)
            sums[kernel->kind == KERNEL_CONV ? row : i] += abs(codes[row * run + i]);
    for (int64_t i = 0; i < columns; i++)
        heaviest = max_i64(heaviest, sums[i]);
    arena_destroy(scratch);
    return heaviest;
}

static bool stays_exact(Arena *arena, const Plan *plan, const Kernel *kernel)
{
    const Operand *weights = &kernel->operands[1];
    const int64_t depth = kernel->kind == KERNEL_CONV ? shape_span(&weights->shape, 1, weights->shape.rank)
                                                      : from_last(&weights->shape, 1);
    return depth <= LARGEST_EXACT / LARGEST_CODE / LARGEST_CODE ||
           (operand_is_constant(plan, weights) &&
            heaviest_weights(arena, plan, kernel, depth) <= LARGEST_EXACT / LARGEST_CODE);
}

const Kernel *with_float_sums(Arena *arena, const Plan *plan, const Kernel *kernel)
{
    if (!kernel->steps.count || !kernel->operand_count || kernel->operands[0].type != KILN_I8 ||
        kernel_result(kernel)->type != KILN_I32 || !stays_exact(arena, plan, kernel))
        return NULL;
    Kernel *result = arena_copy(arena, kernel, sizeof *kernel);
    memset(&result->steps, 0, sizeof result->steps);
    PUSH(arena, result->steps, (Step){STEP_RESULT, KILN_F32});
    for (int i = 0; i < kernel->steps.count; i++) {
        Step step = kernel->steps.items[i];
        for (int j = 0; j < step.in_count; j++)
            step.in[j]++;
        PUSH(arena, result->steps,
             step.kind == STEP_RESULT ? (Step){STEP_SCALAR, KILN_I32, SCALAR_CAST, .in_count = 1} : step);
    }
    return result;
}
