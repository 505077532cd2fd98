#include "cpu/float_sums.h"

#include <string.h>

#include "cpu/weight_sums.h"
#include "primitives/blocks.h"

static bool stays_exact(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    if (contraction_depth(kernel) <= LARGEST_EXACT / LARGEST_CODE / LARGEST_CODE)
        return true;
    if (!operand_is_constant(problem->plan, &kernel->operands[1]))
        return false;
    return heaviest_weights(problem).both_signs <= LARGEST_EXACT / LARGEST_CODE;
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
    return stays_exact(problem) ? NULL : "its sums could pass 2^24, where FP32 is no longer exact";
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
