#include "cuda/emit/row_steps.h"

bool is_row_step(const RowSteps *rows, int step)
{
    return rows && step < MOST_ROW_STEPS && rows->is_of_row[step];
}

static bool depends_on_row_alone(const Kernel *kernel, const RowSteps *rows, const Step *step)
{
    if (step->kind == STEP_LOAD)
        return step->type == KILN_F32 && !step->access.strides[kernel->space.rank - 1];
    bool reads_rows = false, reads_others = false;
    for (int i = 0; i < step->in_count; i++) {
        reads_rows |= is_row_step(rows, step->in[i]);
        reads_others |= !is_row_step(rows, step->in[i]) && kernel->steps.items[step->in[i]].kind != STEP_NUMBER;
    }
    return step->kind == STEP_TOTAL || (step->kind == STEP_SCALAR && reads_rows && !reads_others);
}

static int table_of(const RowSteps *rows, int step)
{
    for (int table = 0; table < rows->count; table++)
        if (rows->tables[table] == step)
            return table;
    return -1;
}

RowSteps find_row_steps(const Kernel *kernel)
{
    RowSteps rows = {0};
    for (int i = 0; i < kernel->steps.count; i++) {
        const Step *step = &kernel->steps.items[i];
        if (i < MOST_ROW_STEPS && depends_on_row_alone(kernel, &rows, step)) {
            rows.is_of_row[i] = true;
            continue;
        }
        for (const int *in = step->in; in < step->in + step->in_count; in++) {
            if (!is_row_step(&rows, *in) || table_of(&rows, *in) >= 0)
                continue;
            if (rows.count == MOST_ROW_TABLES || kernel->steps.items[*in].type != KILN_F32)
                return (RowSteps){0};
            rows.tables[rows.count++] = *in;
        }
    }
    return rows;
}

bool has_stray_total(const Kernel *kernel)
{
    const RowSteps rows = find_row_steps(kernel);
    for (int i = 0; i < kernel->steps.count; i++)
        if (kernel->steps.items[i].kind == STEP_TOTAL && !is_row_step(&rows, i))
            return true;
    return false;
}

/* As arguments: the buffer of a step's moments, how many rows each span has there, and this row. */
static const char *moments_text(StepWriter *writer, int number)
{
    Draft *draft = writer->draft;
    const Step *step = &draft->kernel->steps.items[number];
    const Access *access = &writer->accesses[number];
    const char *address = add_address(draft, NULL, step->buffer, KILN_F32, 2 * access->offset);
    const char *rows = add_index(draft, NULL, draft->plan->buffers.items[step->buffer].count / step->count / 2);
    const char *row = offset_text(draft, &writer->axes, 0, (int)writer->axes.shape.rank - 1, access->strides);
    return arena_format(draft->arena, "%s, %s, %s", address, rows, row);
}

/* Both moments come in one load, which belongs to the first step that wants either. */
static int first_total(const Kernel *kernel, int number)
{
    const Step *steps = kernel->steps.items;
    int first = 0;
    while (steps[first].kind != STEP_TOTAL || steps[first].buffer != steps[number].buffer)
        first++;
    return first;
}

static bool loads_spans(const Kernel *kernel, int number)
{
    return kernel->steps.items[number].kind == STEP_TOTAL && first_total(kernel, number) == number;
}

int span_registers(const Kernel *kernel)
{
    enum { IN_FLIGHT = 32 };
    int64_t spans = 0;
    for (int i = 0; i < kernel->steps.count; i++)
        spans += loads_spans(kernel, i) ? min_i64(kernel->steps.items[i].count, IN_FLIGHT) : 0;
    return 2 * (int)spans;
}

static void emit_row_moments(StepWriter *writer)
{
    Draft *draft = writer->draft;
    const Kernel *kernel = draft->kernel;
    EMIT(draft, "struct RowMoments {\n");
    for (int i = 0; i < kernel->steps.count; i++)
        if (loads_spans(kernel, i))
            EMIT(draft, "    Spans<%d> spans%d;\n", (int)kernel->steps.items[i].count, i);
    EMIT(draft, "};\n\nDEVICE RowMoments load_moments(const Arguments &args, Index row)\n{\n    RowMoments loaded;\n");
    if (span_registers(kernel))
        emit_indices(draft, &writer->axes, 0, (int)writer->axes.shape.rank - 1, "row");
    for (int i = 0; i < kernel->steps.count; i++)
        if (loads_spans(kernel, i))
            EMIT(draft, "    loaded.spans%d.load(%s);\n", i, moments_text(writer, i));
    EMIT(draft, "    return loaded;\n}\n\n");
}

void emit_row_functions(StepWriter writer, const RowSteps *rows)
{
    Draft *draft = writer.draft;
    const Kernel *kernel = draft->kernel;
    const int last = (int)writer.axes.shape.rank - 1;
    define(draft, "ROW_TABLES", rows->count);
    define(draft, "ROW_ROOM", max_i64(rows->count, 1));
    define(draft, "MOMENT_SPAN", max_i64(kernel_moment_span(kernel), SHORTEST_MOMENT_SPAN));
    writer.run = 1;
    EMIT(draft, "#include \"moments.cuh\"\n\n");
    emit_row_moments(&writer);
    EMIT(draft, "DEVICE void read_rows(const Arguments &args, Index row, const RowMoments &loaded, float "
                "(&values)[ROW_ROOM])\n{\n");
    if (rows->count) {
        EMIT(draft, "    constexpr int RUN = 1;\n");
        emit_indices(draft, &writer.axes, 0, last, "row");
    }
    for (int i = 0; i < kernel->steps.count; i++) {
        if (kernel->steps.items[i].kind == STEP_TOTAL)
            EMIT(draft, "    const float v%d[] = {loaded.spans%d.total().%s};\n", i, first_total(kernel, i),
                 kernel->steps.items[i].number.integer ? "squares" : "sum");
        else if (is_row_step(rows, i))
            emit_step(&writer, i);
    }
    for (int table = 0; table < rows->count; table++)
        EMIT(draft, "    values[%d] = v%d[0];\n", table, rows->tables[table]);
    EMIT(draft, "}\n\nDEVICE void store_moments(const Arguments &args, Index row, Index column, Moments moments, bool "
                "is_inside)\n{\n");
    for (int i = 0; i < kernel->steps.count; i++) {
        if (kernel->steps.items[i].kind != STEP_MOMENTS)
            continue;
        emit_indices(draft, &writer.axes, 0, last, "row");
        EMIT(draft, "    store_span(%s, u32(column) / MOMENT_SPAN, moments, is_inside);\n", moments_text(&writer, i));
    }
    EMIT(draft, "}\n\n");
}

void emit_row_value(Draft *draft, const RowSteps *rows, int step)
{
    if (table_of(rows, step) >= 0)
        EMIT(draft, "    float v%d[RUN];\n    EACH(e, RUN) v%d[e] = fetched.rows[%d];\n", step, step,
             table_of(rows, step));
}
