#include "cuda/emit/epilogue.h"

#include <string.h>

#include "cuda/emit/row_steps.h"

EpilogueNeeds epilogue_needs(const Kernel *kernel, int most_tables)
{
    const RowSteps rows = find_row_steps(kernel);
    EpilogueNeeds needs = {.row_tables = rows.count};
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++) {
        if (is_row_step(&rows, (int)(step - kernel->steps.items)))
            continue;
        needs.operations += step->kind == STEP_MOMENTS ? 3 : 0;
        if (step_is_column_vector(kernel, step) && needs.tables < most_tables)
            needs.tables++;
        else if (step->kind == STEP_LOAD)
            needs.fetched_bytes += dtype_size(step->type);
        needs.operations += step->kind == STEP_SCALAR && !scalar_changes_type(step->op);
    }
    return needs;
}

/* Memory takes about as long for a request of 32 bytes as for one of 64, so bytes go 16 at a time. */
int longest_run(const Kernel *kernel, int columns, int most_tables)
{
    enum { SHORT_RUN = 8, LONG_RUN = 16, LONG_SPAN = 4 * LONG_RUN };
    const int last = (int)kernel->space.rank - 1;
    bool suits = columns % LONG_SPAN == 0 && kernel->space.dims[last] % LONG_SPAN == 0;
    const RowSteps rows = find_row_steps(kernel);
    int tables = 0;
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++) {
        if (!step_touches_memory(step) || is_row_step(&rows, (int)(step - kernel->steps.items)) ||
            (step_is_column_vector(kernel, step) && tables++ < most_tables))
            continue;
        suits &= dtype_size(step->type) == 1 && step->access.strides[last] == 1 && step->access.offset % LONG_RUN == 0;
        for (int axis = 0; axis < last; axis++)
            suits &= step->access.strides[axis] % LONG_RUN == 0;
    }
    return suits ? LONG_RUN : SHORT_RUN;
}

bool stores_single_elements(const Kernel *kernel)
{
    const int last = (int)kernel->space.rank - 1;
    const Step *store = kernel_store(kernel);
    if (kernel_count_steps(kernel, STEP_STORE) > 1 || kernel_has_pairs(kernel) || kernel_moment_span(kernel) ||
        dtype_size(store->type) < 2 || store->access.strides[last] != 1)
        return false;
    int64_t offsets = store->access.offset;
    for (int axis = 0; axis < last; axis++)
        offsets |= store->access.strides[axis];
    return kernel->space.dims[last] % 8 || offsets * dtype_size(store->type) % 16;
}

/* Merges the axes of the rows, and keeps the columns apart. */
static StepWriter epilogue_writer(Draft *draft, int run)
{
    const Kernel *kernel = draft->kernel;
    const int last = (int)kernel->space.rank - 1;
    StepWriter writer = step_writer(draft, run);
    Access **all = NEW_ARRAY(draft->arena, Access *, kernel->steps.count);
    for (int i = 0; i < kernel->steps.count; i++)
        all[i] = &writer.accesses[i];
    Shape *shape = &writer.axes.shape;
    shape->rank = last;
    access_coalesce(shape, all, kernel->steps.count);
    for (int i = 0; i < kernel->steps.count; i++)
        all[i]->strides[shape->rank] = kernel->steps.items[i].access.strides[last];
    shape->dims[shape->rank++] = kernel->space.dims[last];
    writer.last_step = 1;
    writer.is_ragged = kernel->space.dims[last] % run;
    if (writer.is_ragged)
        writer.count = arena_format(draft->arena, "min(Index(RUN), %s - column)",
                                    add_index(draft, NULL, kernel->space.dims[last]));
    return writer;
}

/* Writes find_place, which turns a row and a column of the sums into those of the result. What has been cut off gets
 * the first row, and false. Runs never cross from one phase to the next. */
static void emit_phases(Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    const Convolution *conv = &kernel->attr.conv;
    const int last = (int)kernel->space.rank - 1;
    Axes phases = {{last}, "phase"};
    memcpy(phases.shape.dims + 1, conv->phases, (last - 1) * sizeof *conv->phases);
    EMIT(draft, "DEVICE bool find_place(const Arguments &args, Index &row, Index &column)\n{\n");
    EMIT(draft, "    Index phase = column;\n    column = peel(phase, %s);\n",
         add_extent(draft, NULL, kernel->space.dims[last]));
    emit_indices(draft, &phases, 1, last, "phase");
    emit_indices(draft, &(Axes){kernel_sums(kernel), "place"}, 0, last, "row");
    EMIT(draft, "    bool exists = true;\n    row = place0;\n");
    for (int axis = 1; axis < last; axis++) {
        const char *count = add_index(draft, NULL, conv->phases[axis - 1]);
        const char *cut = add_index(draft, NULL, conv->cut_before[axis - 1]);
        const char *extent = add_index(draft, NULL, kernel->space.dims[axis]);
        EMIT(draft, "    const Index at%d = place%d * %s + phase%d - %s;\n", axis, axis, count, axis, cut);
        EMIT(draft, "    exists &= is_below(at%d, %s);\n    row = row * %s + at%d;\n", axis, extent, extent, axis);
    }
    EMIT(draft, "    row = exists ? row : 0;\n    return exists;\n}\n\n");
}

static void emit_position(StepWriter *writer)
{
    const int last = (int)writer->axes.shape.rank - 1;
    emit_indices(writer->draft, &writer->axes, 0, last, "row");
    EMIT(writer->draft, "    const Index i%d = column;\n", last);
}

static DType sum_type(const Kernel *kernel)
{
    const Step *result = kernel_result(kernel);
    if (dtype_is_float(result->type))
        return result->type == KILN_F64 ? KILN_F64 : KILN_F32;
    return dtype_size(result->type) == 8 ? KILN_I64 : KILN_I32;
}

/* x sigmoid(x), where x is the product's result times a table plus a table. Halving those is exact, and free. */
typedef struct Swish {
    int product, scale, bias; /* steps, or -1 */
} Swish;

static bool is_scalar(const Step *step, ScalarOp op)
{
    return step->kind == STEP_SCALAR && step->op == op && !step->rounds && dtype_is_float(step->type) &&
           step->type != KILN_F64;
}

static Swish find_swish(const Kernel *kernel, const int *tables)
{
    if (!ends_by_quantizing(kernel))
        return (Swish){-1, -1, -1};
    const Step *steps = kernel->steps.items;
    for (int i = 0; i < kernel->steps.count; i++) {
        int x = steps[i].in[0];
        const int gate = steps[i].in[1];
        if (!is_scalar(&steps[i], SCALAR_MUL) || !is_scalar(&steps[gate], SCALAR_SIGMOID) || steps[gate].in[0] != x ||
            kernel_count_reads(kernel, gate) != 1 || kernel_count_reads(kernel, x) != 2)
            continue;
        while (is_scalar(&steps[x], SCALAR_CAST) && kernel_count_reads(kernel, steps[x].in[0]) == 1)
            x = steps[x].in[0];
        const int scaled = steps[x].in[0], bias = steps[x].in[1], scale = steps[scaled].in[1];
        if (is_scalar(&steps[x], SCALAR_ADD) && is_scalar(&steps[scaled], SCALAR_MUL) && tables[scale] >= 0 &&
            tables[bias] >= 0 && kernel_count_reads(kernel, scaled) == 1 && kernel_count_reads(kernel, scale) == 1 &&
            kernel_count_reads(kernel, bias) == 1)
            return (Swish){i, scale, bias};
    }
    return (Swish){-1, -1, -1};
}

/* The steps from the first STEP_PAIR on, in a scope where a run is half as long. */
static void emit_pairs(StepWriter writer, int first)
{
    Draft *draft = writer.draft;
    const Kernel *kernel = draft->kernel;
    writer.run /= 2;
    if (writer.is_ragged)
        writer.count = arena_format(draft->arena, "min(Index(RUN), (%s - column) / 2)",
                                    add_index(draft, NULL, from_last(&kernel->space, 0)));
    EMIT(draft, "    {\n    constexpr int RUN = %d;\n    const Index i%d = column / 2;\n", writer.run,
         (int)writer.axes.shape.rank - 1);
    for (int i = first; i < kernel->steps.count; i++) {
        const Step *step = &kernel->steps.items[i];
        const char *type = type_name(step->type);
        if (step->kind == STEP_PAIR)
            EMIT(draft, "    Held<%s> v%d[RUN];\n    EACH(e, RUN) v%d[e] = rounded<%s>(v%d[2 * e + %d]);\n", type, i, i,
                 type, step->in[0], (int)step->number.integer);
        else
            emit_step(&writer, i);
    }
    EMIT(draft, "    }\n");
}

static void emit_read_columns(Draft *draft, const int *tables, Swish swish)
{
    const Kernel *kernel = draft->kernel;
    const Step *steps = kernel->steps.items;
    EMIT(draft, "DEVICE void read_columns(const Arguments &args, Index column, float (&values)[TABLE_ROOM])\n{\n");
    if (kernel_has_phases(kernel))
        EMIT(draft, "    Index row = 0;\n    find_place(args, row, column);\n");
    for (int i = 0; i < kernel->steps.count; i++) {
        if (tables[i] < 0)
            continue;
        const char *address = add_address(draft, NULL, steps[i].buffer, steps[i].type, steps[i].access.offset);
        const DType stored = steps[i].type == KILN_I32 ? KILN_F32 : steps[i].type; /* a table keeps an integer's bits */
        EMIT(draft, "    values[%d] = load<%s>(%s, column * %s)%s;\n", tables[i], type_name(stored), address,
             add_index(draft, NULL, steps[i].access.strides[kernel->space.rank - 1]),
             i == swish.scale || i == swish.bias ? " / 2" : "");
    }
    EMIT(draft, "}\n\n");
}

int number_tables(const Kernel *kernel, int most_tables, int *tables)
{
    int count = 0;
    for (int i = 0; i < kernel->steps.count; i++)
        tables[i] = step_is_column_vector(kernel, &kernel->steps.items[i]) && count < most_tables ? count++ : -1;
    return count;
}

static void write_functions(Draft *draft, int run, int most_tables, const RowSteps *rows)
{
    const Kernel *kernel = draft->kernel;
    const Step *steps = kernel->steps.items;
    const DType sum = sum_type(kernel);
    StepWriter writer = epilogue_writer(draft, draft->run = run);
    int *tables = NEW_ARRAY(draft->arena, int, kernel->steps.count);
    const int table_count = number_tables(kernel, most_tables, tables);
    const Swish swish = find_swish(kernel, tables);
    const bool has_phases = kernel_has_phases(kernel);
    if (has_phases)
        emit_phases(draft);
    emit_read_columns(draft, tables, swish);
    define_type(draft, "Sum", sum);
    define(draft, "TABLES", table_count);
    define(draft, "TABLE_ROOM", max_i64(table_count, 1));
    if (rows)
        emit_row_functions(writer, rows);

    EMIT(draft, "struct Fetched {\n");
    for (int i = 0; i < kernel->steps.count; i++)
        if (steps[i].kind == STEP_LOAD && tables[i] < 0 && !is_row_step(rows, i))
            EMIT(draft, "    Run<%s, RUN> v%d;\n", type_name(steps[i].type), i);
    if (rows)
        EMIT(draft, "    float rows[ROW_ROOM];\n");
    EMIT(draft, "};\n\nDEVICE Fetched fetch(const Arguments &args, Index row, Index column)\n{\n");
    if (has_phases)
        EMIT(draft, "    find_place(args, row, column);\n");
    emit_position(&writer);
    EMIT(draft, "    return {\n");
    for (int i = 0; i < kernel->steps.count; i++)
        if (steps[i].kind == STEP_LOAD && tables[i] < 0 && !is_row_step(rows, i))
            EMIT(draft, "        %s,\n", load_text(&writer, i));

    EMIT(draft,
         "    };\n}\n\nDEVICE %s finish(const Arguments &args, Index row, Index column, const Held<Sum> "
         "(&results)[RUN],\n"
         "                   const float (&columns)[TABLE_ROOM][RUN], const Fetched &fetched%s)\n{\n",
         rows || draft->hands_on ? "auto" : "void", draft->hands_on ? ", bool stores" : "");
    if (rows)
        EMIT(draft, "    Moments moments = {};\n");
    if (has_phases)
        EMIT(draft, "    if (!find_place(args, row, column))\n        return%s;\n", rows ? " moments" : "");
    emit_position(&writer);
    for (int i = 0; i < kernel->steps.count; i++) {
        const char *type = type_name(steps[i].type);
        if (steps[i].kind == STEP_PAIR) {
            emit_pairs(writer, i);
            break;
        }
        if (is_row_step(rows, i))
            emit_row_value(draft, rows, i);
        else if (steps[i].kind == STEP_MOMENTS)
            EMIT(draft, "    EACH(e, RUN) moments.add(%s);\n", value_text(&writer, steps[i].in[0]));
        else if (steps[i].kind == STEP_RESULT)
            EMIT(draft,
                 "    Held<%s> v%d[RUN];\n    EACH(e, RUN) v%d[e] = rounded<%s>(scalar::cast<%s, Sum>(results[e]));\n",
                 type, i, i, steps[i].rounds || sum != KILN_F32 ? type : "Sum", type);
        else if (tables[i] >= 0 && steps[i].type == KILN_I32)
            EMIT(draft, "    int v%d[RUN];\n    EACH(e, RUN) v%d[e] = __float_as_int(columns[%d][e]);\n", i, i,
                 tables[i]);
        else if (tables[i] >= 0)
            EMIT(draft, "    const auto &v%d = columns[%d];\n", i, tables[i]);
        else if (steps[i].kind == STEP_LOAD)
            EMIT(draft, "    const auto &v%d = fetched.v%d;\n", i, i);
        else if (steps[i].kind == STEP_STORE && draft->hands_on)
            emit_handing_on(&writer, i);
        else if (i == swish.product)
            EMIT(draft, "    float v%d[RUN];\n    EACH(e, RUN) v%d[e] = scalar::swish_of_half<F32>(v%d[e]);\n", i, i,
                 steps[i].in[0]);
        else
            emit_step(&writer, i);
    }
    EMIT(draft, "%s}\n\n", rows && !draft->hands_on ? "    return moments;\n" : "");
}

void write_epilogue(Draft *draft, int run, int most_tables)
{
    write_functions(draft, run, most_tables, NULL);
}

void write_epilogue_with_rows(Draft *draft, int run, int most_tables)
{
    const RowSteps rows = find_row_steps(draft->kernel);
    write_functions(draft, run, most_tables, &rows);
}
