#include "cuda/emit/recurrence.h"

#include "cuda/emit/costs.h"

RecurrenceSizes kernel_recurrence_sizes(const Kernel *kernel)
{
    return recurrence_sizes(&kernel->attr.recur, &kernel->operands[RECUR_INPUTS].shape);
}

int largest_cluster(const Hardware *hardware)
{
    enum { PORTABLE = 8 };
    return hardware->has_clusters ? PORTABLE : 1;
}

static int64_t count_clusters(const Kernel *kernel, Crew crew)
{
    const RecurrenceSizes n = kernel_recurrence_sizes(kernel);
    return n.directions * ceil_div(n.batch, crew.rows);
}

double recurrence_microseconds(const Problem *problem, Crew crew, double clocks)
{
    const double exchange_clocks = crew.blocks > 1 ? 150 : 60, loading_microseconds = 2;
    const Kernel *kernel = problem->kernel;
    /* A cluster lies in one group of multiprocessors, so large ones leave some of each group idle. */
    const int usable = problem->hardware->multiprocessors * (crew.blocks > 2 ? 7 : 8) / 8;
    const double waves = (double)ceil_div(count_clusters(kernel, crew), max_i64(1, usable / crew.blocks));
    const double step = clocks + exchange_clocks * (1 + multiplies_twice(&kernel->attr.recur));
    const double loop = clocks_in_microseconds(problem, step * (double)kernel_recurrence_sizes(kernel).steps);
    return LAUNCH_MICROSECONDS + waves * (loading_microseconds + loop);
}

static const char *activation_text(Draft *draft, const CellActivation *activation)
{
    const char *alpha = add_number(draft, NULL, KILN_F32, (Scalar){.real = activation->alpha});
    const char *beta = add_number(draft, NULL, KILN_F32, (Scalar){.real = activation->beta});
    return arena_format(draft->arena, "Activations<T, IS_QUICK>{%s, %s}.%s(x)", alpha, beta,
                        cell_function_name(activation->function));
}

static bool are_same(const CellActivation *a, const CellActivation *b)
{
    return a->function == b->function && a->alpha == b->alpha && a->beta == b->beta;
}

static void emit_activations(Draft *draft, int64_t directions)
{
    const Recurrence *recurrence = &draft->kernel->attr.recur;
    EMIT(draft, "#include \"activations.cuh\"\n\n"
                "DEVICE Held<T> activation(const Arguments &args, int direction, int which, Held<T> x)\n{\n");
    for (int i = 0; i < cell_activation_count(recurrence->cell); i++) {
        const CellActivation *first = &recurrence->activations[0][i], *second = &recurrence->activations[1][i];
        if (directions > 1 && !are_same(first, second))
            EMIT(draft, "    if (which == %d && direction)\n        return %s;\n", i, activation_text(draft, second));
        EMIT(draft, "    if (which == %d)\n        return %s;\n", i, activation_text(draft, first));
    }
    EMIT(draft, "    return x;\n}\n");
}

void write_recurrence(Draft *draft, Crew crew)
{
    static const char *const names[] = {"inputs", "weights", "hidden", "memory", "terms", "lengths"};
    static const char *const flags[] = {NULL, NULL, "HAS_HIDDEN", "HAS_MEMORY", "HAS_TERMS", "HAS_LENGTHS"};
    const Kernel *kernel = draft->kernel;
    const Recurrence *recurrence = &kernel->attr.recur;
    const RecurrenceSizes n = kernel_recurrence_sizes(kernel);
    const DType type = kernel->result.type;
    draft->blocks = count_clusters(kernel, crew) * crew.blocks;
    draft->starts_late = true; /* or its blocks would crowd onto the first multiprocessors to come free */
    draft->shared_bytes = crew.shared_bytes;
    define(draft, "THREADS", draft->threads = crew.threads);
    text_format(&draft->constants, "#define CLUSTER %d\n", crew.blocks);
    define(draft, "ROWS", crew.rows);
    define_type(draft, "T", type);
    define(draft, "GATES", recurrence->cell);
    define(draft, "UNITS", n.size);
    define(draft, "DIRECTIONS", n.directions);
    define(draft, "IS_REVERSED", recurrence->is_backward[0]);
    define(draft, "CLIPS", recurrence->clip > 0);
    define(draft, "MULTIPLIES_TWICE", multiplies_twice(recurrence));
    define(draft, "FORGETS_BY_INPUT", recurrence->forgets_by_input);
    define(draft, "IS_QUICK", dtype_size(type) <= 2 && !route_is(draft->route, KNOB_APPROXIMATE, "off"));
    for (int i = 0; i < RECUR_OPERAND_COUNT; i++) {
        const Operand *operand = &kernel->operands[i];
        add_address(draft, names[i], operand->buffer, operand->type, 0);
        if (flags[i])
            define(draft, flags[i], operand->shape.rank > 0);
    }
    add_address(draft, "result", kernel->result.buffer, type, 0);
    add_index(draft, "steps", n.steps);
    add_index(draft, "batch", n.batch);
    add_index(draft, "step_stride", n.directions * (recurrence->is_batch_major ? 1 : n.batch));
    add_index(draft, "row_stride", n.directions * (recurrence->is_batch_major ? n.steps : 1));
    add_number(draft, "clip", KILN_F32, (Scalar){.real = recurrence->clip});
    emit_activations(draft, n.directions);
}
