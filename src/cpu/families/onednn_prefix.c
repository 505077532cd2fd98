#include "cpu/families/onednn_prefix.h"

/* A step that applies `op` to `step` without rounding, and its other operand. -1 if there is none. */
static int find_reader(const Kernel *kernel, int step, ScalarOp op, int *other)
{
    for (int at = step + 1; at < kernel->steps.count; at++) {
        const Step *reader = &kernel->steps.items[at];
        if (reader->kind != STEP_SCALAR || reader->op != op || reader->rounds)
            continue;
        for (int i = 0; i < reader->in_count; i++) {
            *other = reader->in[1 - i];
            if (reader->in[i] == step)
                return at;
        }
    }
    return -1;
}

static bool is_bias(const Kernel *kernel, const Step *step)
{
    return step_is_column_vector(kernel, step) && step->type == KILN_F32 &&
           step->access.strides[kernel->space.rank - 1] == 1;
}

/* Steps that are no longer needed stay in the list, as numbers, which cost nothing. */
static int move_result(Kernel *kernel, int from, int to, int unneeded)
{
    kernel->steps.items[from] = kernel->steps.items[unneeded] = (Step){STEP_NUMBER, KILN_F32};
    kernel->steps.items[to] = (Step){STEP_RESULT, KILN_F32};
    return to;
}

Prefix take_prefix(Arena *arena, const Kernel *kernel)
{
    Prefix prefix = {.rest = *kernel};
    Kernel *rest = &prefix.rest;
    rest->steps.items = arena_copy(arena, kernel->steps.items, kernel->steps.count * sizeof(Step));
    int result = (int)(kernel_result(kernel) - kernel->steps.items), other = 0;
    if (kernel_result(kernel)->rounds)
        return prefix;
    const int sum = find_reader(rest, result, SCALAR_ADD, &other);
    if (sum >= 0 && kernel_count_reads(rest, result) == 1 && kernel_count_reads(rest, other) == 1 &&
        is_bias(kernel, &kernel->steps.items[other])) {
        prefix.bias = &kernel->steps.items[other];
        result = move_result(rest, result, sum, other);
    }
    const int sigmoid = find_reader(rest, result, SCALAR_SIGMOID, &other),
              product = find_reader(rest, result, SCALAR_MUL, &other);
    prefix.has_swish = sigmoid >= 0 && product >= 0 && other == sigmoid && kernel_count_reads(rest, result) == 2 &&
                       kernel_count_reads(rest, sigmoid) == 1;
    if (prefix.has_swish)
        result = move_result(rest, result, product, sigmoid);
    prefix.is_all = kernel_store(rest)->in[0] == result;
    return prefix;
}
