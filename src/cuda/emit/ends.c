#include "cuda/emit/ends.h"

static int count_reads(const Kernel *kernel, int value)
{
    int reads = 0;
    for (const Step *step = kernel->steps.items; step <= kernel_store(kernel); step++)
        for (int i = 0; i < step->in_count; i++)
            reads += step->in[i] == value;
    return reads;
}

/* As the epilogue numbers them, or -1. */
static int table_of(const Kernel *kernel, int value, int most_tables)
{
    int table = 0;
    for (int i = 0; i < value; i++)
        table += step_is_column_vector(kernel, &kernel->steps.items[i]);
    return step_is_column_vector(kernel, &kernel->steps.items[value]) && table < most_tables ? table : -1;
}

void take_bias(Draft *draft, int most_tables)
{
    const Kernel *kernel = draft->kernel;
    const Step *result = kernel_result(kernel);
    const int sums = (int)(result - kernel->steps.items);
    const bool is_read_once = result->type == KILN_F32 && count_reads(kernel, sums) == 1;
    int table = -1;
    for (Step *step = kernel->steps.items; is_read_once && step < kernel_store(kernel); step++) {
        if (step->kind != STEP_SCALAR || step->op != SCALAR_ADD || step->in[0] != sums)
            continue;
        table = table_of(kernel, step->in[1], most_tables);
        if (table >= 0)
            *step = (Step){STEP_SCALAR, KILN_F32, SCALAR_CAST, {sums}, 1};
    }
    define(draft, "BIAS_TABLE", table);
}

/* Whether it does that to a float, and rounds no more than the store does. */
static bool is_plain(const Kernel *kernel, const Step *step, ScalarOp op)
{
    const DType stored = kernel_store(kernel)->type, given = kernel->steps.items[step->in[0]].type;
    return step->kind == STEP_SCALAR && step->op == op && (step->type == stored || step->type == KILN_F32) &&
           (given == stored || given == KILN_F32);
}

/* If the stored value is the `op` of a number and another value, stores that other, and returns the number. */
static const Step *take_bound(const Kernel *kernel, ScalarOp op)
{
    Step *steps = kernel->steps.items, *store = &steps[kernel->steps.count - 1];
    const Step *last = &steps[store->in[0]];
    while (is_plain(kernel, last, SCALAR_CAST))
        last = &steps[last->in[0]];
    if (!is_plain(kernel, last, op) || steps[last->in[1]].kind != STEP_NUMBER)
        return NULL;
    /* The store must be given its own type, so the step that it reads becomes a cast. */
    const Step *bound = &steps[last->in[1]];
    steps[store->in[0]] = (Step){STEP_SCALAR, store->type, SCALAR_CAST, {last->in[0]}, 1};
    return bound;
}

/* A number twice, as it would be stored. */
static const char *add_pair(Draft *draft, const Step *number)
{
    uint32_t word = 0;
    Tensor pair = {kernel_store(draft->kernel)->type, SHAPE(2), &word};
    for (int i = 0; i < 2; i++)
        tensor_set(&pair, i, number->number.real);
    return add_number(draft, NULL, KILN_U32, (Scalar){.integer = word});
}

void take_clamp(Draft *draft)
{
    const Step *highest = take_bound(draft->kernel, SCALAR_MIN), *lowest = take_bound(draft->kernel, SCALAR_MAX);
    const char *type = type_name(kernel_store(draft->kernel)->type);
    EMIT(draft, "DEVICE Run<%s, 2> clamped(const Arguments &args, Run<%s, 2> pair)\n{\n", type, type);
    if (lowest)
        EMIT(draft, "    pair = scalar::paired_max(pair, {%s});\n", add_pair(draft, lowest));
    if (highest)
        EMIT(draft, "    pair = scalar::paired_min(pair, {%s});\n", add_pair(draft, highest));
    EMIT(draft, "    return pair;\n}\n\n");
}
