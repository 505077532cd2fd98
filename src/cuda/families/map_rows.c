/* Maps that repeat some of their loads from row to row, as a norm does its statistics and gains. A thread takes the
 * same run of several rows, and loads those once. */
#include "cuda/emit/costs.h"
#include "cuda/emit/steps.h"

enum { THREADS = 256, WARP = 32, FEWEST_ROWS = 16, FEWEST_POINTS = 1 << 18 };

typedef struct Rows {
    int axis;           /* that they lie along; -1 if no load repeats along any */
    int run;            /* along the last axis, or the last two as one */
    bool joins_columns; /* so a run may cross from one group of channels into the next */
} Rows;

static bool walks_columns_as_one(const Kernel *kernel, const Step *step)
{
    const int last = (int)kernel->space.rank - 1;
    return step->access.strides[last - 1] == step->access.strides[last] * kernel->space.dims[last];
}

/* The same kernel with its last two axes as one. */
static const Kernel *with_columns_joined(Arena *arena, const Kernel *kernel)
{
    const int last = (int)kernel->space.rank - 1;
    Kernel *joined = arena_copy(arena, kernel, sizeof *kernel);
    joined->steps.items = arena_copy(arena, kernel->steps.items, kernel->steps.count * sizeof(Step));
    joined->space.dims[last - 1] *= kernel->space.dims[last];
    joined->space.dims[--joined->space.rank] = 0;
    for (Step *step = joined->steps.items; step < joined->steps.items + joined->steps.count; step++) {
        step->access.strides[last - 1] = step->access.strides[last];
        step->access.strides[last] = 0;
    }
    return joined;
}

/* What does not walk them as one is loaded an element at a time, so it must serve all the rows. */
static bool can_join_columns(const Kernel *kernel, int axis)
{
    bool can = axis < kernel->space.rank - 2;
    for (const Step *step = kernel->steps.items; step <= kernel_store(kernel); step++)
        can = can && (walks_columns_as_one(kernel, step) || (step->kind == STEP_LOAD && !step->access.strides[axis]));
    return can;
}

static int count_repeated_loads(const Kernel *kernel, int axis)
{
    int count = 0;
    for (const Step *step = kernel->steps.items; step <= kernel_store(kernel); step++)
        count += step->kind == STEP_LOAD && !step->access.strides[axis];
    return count;
}

static Rows find_rows(Arena *arena, const Kernel *kernel)
{
    Rows rows = {-1, longest_aligned_run(kernel)};
    int most = 1;
    for (int axis = 0; axis < kernel->space.rank - 1; axis++) {
        if (kernel->space.dims[axis] >= FEWEST_ROWS && count_repeated_loads(kernel, axis) >= most) {
            most = count_repeated_loads(kernel, axis);
            rows.axis = axis;
        }
    }
    if (rows.axis < 0 || !can_join_columns(kernel, rows.axis))
        return rows;
    const int longer = longest_aligned_run(with_columns_joined(arena, kernel));
    return longer > rows.run ? (Rows){rows.axis, longer, true} : rows;
}

static bool applies(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    return kernel->kind == KERNEL_MAP && !kernel->parts.count && shape_count(&kernel->space) >= FEWEST_POINTS &&
           !kernel_transposes(kernel);
}

/* A tactic is the number of rows that a thread takes. */
static void offer(const Problem *problem, Tactics *tactics)
{
    const Kernel *kernel = problem->kernel;
    const Rows rows = find_rows(tactics->arena, kernel);
    if (rows.axis < 0)
        return;
    const int repeated = count_repeated_loads(kernel, rows.axis);
    const double once = 150 + 10.0 * (double)kernel->space.rank + repeated * (rows.joins_columns ? 8 * rows.run : 4);
    const int64_t extent = kernel->space.dims[rows.axis], runs = shape_count(&kernel->space) / extent / rows.run;
    for (int count = 2; count <= 8; count *= 2) {
        const double instructions = once + count * (20 + 0.7 * rows.run * (kernel->steps.count - repeated));
        const double work = issue_microseconds(problem, (double)(runs * ceil_div(extent, count)), instructions) +
                            clocks_in_microseconds(problem, 2 * instructions);
        add_tactic(tactics, count, LAUNCH_MICROSECONDS + overlapped(work, memory_microseconds(problem)),
                   "%d rows of %d", count, rows.run);
    }
}

/* ---- The kernel ---- */

static bool *steps_that_vary(Arena *arena, const Kernel *kernel, int axis)
{
    bool *varies = NEW_ARRAY(arena, bool, kernel->steps.count);
    for (int i = 0; i < kernel->steps.count; i++) {
        const Step *step = &kernel->steps.items[i];
        varies[i] = step->kind == STEP_STORE || step->access.strides[axis];
        for (int j = 0; j < step->in_count; j++)
            varies[i] |= varies[step->in[j]];
    }
    return varies;
}

/* A load whose own two axes of columns the run crosses. `whole` is the kernel before they were joined. */
static void emit_crossing_load(StepWriter *writer, const Kernel *whole, int number)
{
    Draft *draft = writer->draft;
    const Step *step = &whole->steps.items[number];
    const int outer = (int)whole->space.rank - 2;
    const char *type = type_name(step->type);
    const char *address = add_address(draft, NULL, step->buffer, step->type, step->access.offset);
    const char *start = offset_text(draft, &writer->axes, 0, outer, step->access.strides);
    Axes columns = {SHAPE(whole->space.dims[outer], whole->space.dims[outer + 1]), "c"};
    EMIT(draft, "    Run<%s, RUN> v%d = {};\n    EACH(e, RUN) {\n    Index column = i%d * RUN + e;\n", type, number,
         outer);
    emit_indices(draft, &columns, 0, 2, "column");
    EMIT(draft, "    v%d.set(e, global<%s::Bits>(%s + i64(%s + %s) * SIZE<%s>));\n    }\n", number, type, address,
         start, offset_text(draft, &columns, 0, 2, step->access.strides + outer), type);
}

/* A row past the end is the last one over again, which stores the same values. */
static void begin_turn(Draft *draft, int axis)
{
    EMIT(draft,
         "    EACH(turn, TURNS) {\n    const Index i%d = min(first_row + turn * args.band.size, args.last_row);\n",
         axis);
}

static void emit_turns(StepWriter *writer, const bool *varies, int axis)
{
    Draft *draft = writer->draft;
    const Step *steps = draft->kernel->steps.items;
    const int count = draft->kernel->steps.count;
    for (int i = 0; i < count; i++) {
        if (!varies[i] || steps[i].kind != STEP_LOAD)
            continue;
        EMIT(draft, "    Run<%s, RUN> held%d[TURNS];\n", type_name(steps[i].type), i);
        begin_turn(draft, axis);
        EMIT(draft, "    held%d[turn] = %s;\n    }\n", i, load_text(writer, i));
    }
    begin_turn(draft, axis);
    for (int i = 0; i < count; i++) {
        if (varies[i] && steps[i].kind == STEP_LOAD)
            EMIT(draft, "    const auto &v%d = held%d[turn];\n", i, i);
        else if (varies[i] && steps[i].kind != STEP_STORE)
            emit_step(writer, i);
    }
    for (int i = 0; i < count; i++)
        if (steps[i].kind == STEP_STORE)
            emit_step(writer, i);
    EMIT(draft, "    }\n");
}

/* At each turn, a warp takes a band of neighbouring rows. */
static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Kernel *whole = draft->kernel;
    const Rows rows = find_rows(draft->arena, whole);
    if (rows.joins_columns)
        draft->kernel = with_columns_joined(draft->arena, whole);
    StepWriter writer = step_writer(draft, rows.run);
    Shape *threads = &writer.axes.shape;
    const int64_t extent = threads->dims[rows.axis], turns = tactic->setting;
    const int64_t band = ceil_div(WARP, shape_span(threads, rows.axis + 1, threads->rank));
    threads->dims[rows.axis] = ceil_div(extent, turns * band) * band;
    draft->template = "map.cu";
    draft->blocks = ceil_div(shape_count(threads), THREADS);
    define(draft, "THREADS", draft->threads = THREADS);
    define(draft, "TURNS", turns);
    add_mirror(draft, draft->blocks);
    add_index(draft, "runs", shape_count(threads));
    add_index(draft, "last_row", extent - 1);
    add_extent(draft, "band", band);
    EMIT(draft,
         "DEVICE void at_run(const Arguments &args, Index run)\n{\n    if (run >= args.runs)\n        return;\n");
    emit_indices(draft, &writer.axes, 0, (int)threads->rank, "run");
    EMIT(draft, "    Index bands = i%d;\n    const Index in_band = peel(bands, args.band);\n", rows.axis);
    EMIT(draft, "    const Index first_row = bands * TURNS * args.band.size + in_band;\n");
    const bool *varies = steps_that_vary(draft->arena, draft->kernel, rows.axis);
    for (int i = 0; i < whole->steps.count; i++) {
        if (rows.joins_columns && !walks_columns_as_one(whole, &whole->steps.items[i]))
            emit_crossing_load(&writer, whole, i);
        else if (!varies[i])
            emit_step(&writer, i);
    }
    emit_turns(&writer, varies, rows.axis);
    EMIT(draft, "}\n");
    draft->kernel = whole;
}

const Family map_rows_family = {"map-rows", applies, .offer = offer, .write = write_kernel};
