#include "cuda/emit/ends.h"

#include "cuda/emit/epilogue.h"

/* The step that adds a table to the sums, if nothing else reads those. Otherwise null. */
static Step *find_bias(const Kernel *kernel, const int *tables)
{
    const Step *result = kernel_result(kernel);
    const int sums = (int)(result - kernel->steps.items);
    if (result->type != KILN_F32 || kernel_count_reads(kernel, sums) != 1)
        return NULL;
    for (Step *step = kernel->steps.items; step < kernel_store(kernel); step++)
        if (step->kind == STEP_SCALAR && step->op == SCALAR_ADD && step->in[0] == sums && tables[step->in[1]] >= 0)
            return step;
    return NULL;
}

void take_bias(Draft *draft, int most_tables)
{
    int *tables = NEW_ARRAY(draft->arena, int, draft->kernel->steps.count);
    number_tables(draft->kernel, most_tables, tables);
    Step *addition = find_bias(draft->kernel, tables);
    define(draft, "BIAS_TABLE", addition ? tables[addition->in[1]] : -1);
    if (addition)
        *addition = (Step){STEP_SCALAR, KILN_F32, SCALAR_CAST, {addition->in[0]}, 1};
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
