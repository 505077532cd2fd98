#include "cpu/float_sums.h"

#include <stdlib.h>
#include <string.h>

#include "primitives/blocks.h"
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

static bool stays_exact(const Plan *plan, const Kernel *kernel)
{
    const Operand *weights = &kernel->operands[1];
    const int64_t depth = kernel->kind == KERNEL_CONV ? shape_span(&weights->shape, 1, weights->shape.rank)
                                                      : from_last(&weights->shape, 1);
    if (depth <= LARGEST_EXACT / LARGEST_CODE / LARGEST_CODE)
        return true;
    if (!operand_is_constant(plan, weights))
        return false;
    const uint64_t key = hash_number(kernel->kind, operand_key(plan, weights));
    int64_t *heaviest = table_get(plan->known, &key, sizeof key);
    if (!heaviest) {
        heaviest = NEW(plan->arena, int64_t);
        *heaviest = heaviest_weights(plan->arena, plan, kernel, depth);
        table_set(plan->arena, plan->known, &key, sizeof key, heaviest);
    }
    return *heaviest <= LARGEST_EXACT / LARGEST_CODE;
}

bool multiplies_int8(const Kernel *kernel)
{
    return kernel->operands[0].type == KILN_I8 && kernel_result(kernel)->type == KILN_I32;
}

const char *float_sums_refusal(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    if (held_type(kernel->operands[0].type) == KILN_F32)
        return NULL;
    if (!multiplies_int8(kernel))
        return "it takes floats up to FP32, and INT8";
    return stays_exact(problem->plan, kernel) ? NULL : "its sums could pass 2^24, where FP32 is no longer exact";
}

const char *float_sums_name(const Kernel *kernel)
{
    return multiplies_int8(kernel) ? "int8 in fp32" : "fp32";
}

const Kernel *with_float_sums(Arena *arena, const Kernel *kernel)
{
    if (!multiplies_int8(kernel))
        return kernel;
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
