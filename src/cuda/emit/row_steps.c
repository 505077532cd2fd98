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

/* Both moments come in one load. */
static void emit_total(StepWriter *writer, int number)
{
    Draft *draft = writer->draft;
    const Step *steps = draft->kernel->steps.items, *step = &steps[number];
    int first = 0;
    while (steps[first].kind != STEP_TOTAL || steps[first].buffer != step->buffer)
        first++;
    if (first == number)
        EMIT(draft, "    const Moments totals%d = load_totals<%d>(%s);\n", first, (int)step->count,
             moments_text(writer, number));
    EMIT(draft, "    const float v%d[] = {totals%d.%s};\n", number, first, step->number.integer ? "squares" : "sum");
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
    EMIT(draft, "#include \"moments.cuh\"\n\nDEVICE void read_rows(const Arguments &args, Index row, float "
                "(&values)[ROW_ROOM])\n{\n");
    if (rows->count) {
        EMIT(draft, "    constexpr int RUN = 1;\n");
        emit_indices(draft, &writer.axes, 0, last, "row");
    }
    for (int i = 0; i < kernel->steps.count; i++) {
        if (kernel->steps.items[i].kind == STEP_TOTAL)
            emit_total(&writer, i);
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
