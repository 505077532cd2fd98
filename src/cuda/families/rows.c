/* Writes the kernels that are steps alone: maps, and rows with reductions. */
#include "cuda/emit/steps.h"

/* The longest run that divides the last axis and moves no more than 16 bytes of the narrowest tensor. A store that is
 * not aligned for it is quicker an element to a thread. */
static int run_length(const Kernel *kernel, int variant)
{
    const Step *store = kernel_store(kernel);
    int narrowest = 4, widest = 1;
    for (const Step *step = kernel->steps.items; step <= store; step++) {
        if (step_touches_memory(step) && !step->per_row) {
            narrowest = (int)min_i64(narrowest, dtype_size(step->type));
            widest = (int)max_i64(widest, dtype_size(step->type));
        }
    }
    int64_t offsets = from_last(&kernel->space, 0) | (widest == 1 ? 16 : narrowest <= 2 ? 8 : 4);
    for (int axis = 0; kernel->kind == KERNEL_MAP && axis < kernel->space.rank; axis++)
        offsets |= axis ? store->access.strides[axis - 1] : store->access.offset;
    return 1 << __builtin_ctzll(offsets) >> variant;
}

/* One element to a thread leaves too few loads in flight. So a run goes down a few rows, as one more axis. */
static int run_down_rows(Draft *draft)
{
    enum { ROWS = 4, MANY_POINTS = 1 << 19 };
    const int rank = (int)draft->kernel->space.rank;
    if (rank < 2 || rank == MAX_RANK || from_last(&draft->kernel->space, 1) % ROWS ||
        shape_count(&draft->kernel->space) < MANY_POINTS)
        return 1;
    Kernel *kernel = arena_copy(draft->arena, draft->kernel, sizeof *kernel);
    kernel->steps.items = arena_copy(draft->arena, kernel->steps.items, kernel->steps.count * sizeof(Step));
    kernel->space.dims[rank - 2] /= ROWS;
    kernel->space.dims[kernel->space.rank++] = ROWS;
    for (Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++) {
        step->access.strides[rank] = step->access.strides[rank - 2];
        step->access.strides[rank - 2] *= ROWS;
    }
    draft->kernel = kernel;
    return ROWS;
}

bool write_map(Draft *draft, int variant)
{
    int run = run_length(draft->kernel, variant);
    if (variant && !run_length(draft->kernel, variant - 1))
        return false;
    run = run == 1 ? run_down_rows(draft) : run ? run : 1;
    const Kernel *kernel = draft->kernel;
    StepWriter writer = step_writer(draft, run);
    const int64_t runs = shape_count(&writer.axes.shape);
    draft->template = "map.cu";
    define(draft, "THREADS", draft->threads = 256);
    draft->blocks = ceil_div(runs, draft->threads);
    add_index(draft, "runs", runs);
    add_mirror(draft, draft->blocks);
    EMIT(draft, "DEVICE void at_run(const Arguments &args, Index run)\n{\n");
    emit_indices(draft, &writer.axes, 0, (int)kernel->space.rank, "run");
    for (int i = 0; i < kernel->steps.count; i++)
        emit_step(&writer, i);
    EMIT(draft, "}\n");
    return true;
}

/* ---- Reductions ---- */

typedef struct Teams {
    int run, lanes, turns;
    bool is_across;
} Teams;

static int power_of_two_above(int64_t number, int most)
{
    int power = 1;
    while (power < number && power < most)
        power *= 2;
    return power;
}

/* The last variant suits any shape. */
static bool choose_teams(const Kernel *kernel, int variant, Teams *teams)
{
    enum { IN_REGISTERS = 32, ENOUGH_THREADS = 1 << 16 };
    const int kept = (int)kernel->space.rank - kernel->reduced_rank;
    const int64_t length = shape_span(&kernel->space, kept, kernel->space.rank),
                  rows = shape_span(&kernel->space, 0, kept);
    *teams = (Teams){1, 32, .is_across = kernel_reduces_across(kernel)};
    if (variant)
        return variant == 1;
    if (teams->is_across) {
        teams->lanes = rows < ENOUGH_THREADS && length > IN_REGISTERS ? 32 : 1;
    } else {
        teams->run = run_length(kernel, 0);
        teams->lanes =
            (int)max_i64(power_of_two_above(length / teams->run, 32), power_of_two_above(length / IN_REGISTERS, 1024));
    }
    const int64_t turns = ceil_div(length / teams->run, teams->lanes);
    teams->turns = turns * teams->run > IN_REGISTERS * 3 / 2 ? 0 : (int)(turns <= 4 ? turns : round_up(turns, 4));
    return true;
}

static void begin_turn(StepWriter *writer)
{
    const Kernel *kernel = writer->draft->kernel;
    EMIT(writer->draft, "    EACH_TURN(args.runs) {\n    const bool is_inside = run < args.runs;\n    Index place = "
                        "is_inside ? run : 0;\n");
    emit_indices(writer->draft, &writer->axes, (int)kernel->space.rank - kernel->reduced_rank, (int)kernel->space.rank,
                 "place");
}

/* Walks the row for one reduction or for the store. Unrolled, the compiler sees what earlier walks have computed. */
static void emit_sweep(StepWriter *writer, int goal, const bool *is_held)
{
    Draft *draft = writer->draft;
    const Step *steps = draft->kernel->steps.items, *last = &steps[goal];
    const bool *needs = steps_leading_to(draft->arena, draft->kernel, goal);
    const char *type = type_name(last->type),
               *combine = arena_format(draft->arena, "%s<%s>", scalar_function(draft, last->op), type);
    if (last->kind == STEP_REDUCE)
        EMIT(draft, "    Held<%s> total%d = %s;\n", type, goal,
             add_number(draft, NULL, last->type, scalar_identity(last->op, last->type)));
    begin_turn(writer);
    for (int i = 0; i < goal; i++) {
        if (needs[i] && is_held[i])
            EMIT(draft, "    const auto &v%d = held%d[turn];\n", i, i);
        else if (needs[i] && !steps[i].per_row)
            emit_step(writer, i);
    }
    if (last->kind != STEP_REDUCE) {
        emit_step(writer, goal);
        EMIT(draft, "    }\n");
        return;
    }
    const char *value = value_text(writer, last->in[0]);
    EMIT(draft, "    Held<%s> part;\n    EACH(e, RUN) part = e ? %s(part, %s) : %s;\n", type, combine, value, value);
    EMIT(draft, "    total%d = is_inside ? %s(total%d, part) : total%d;\n    }\n", goal, combine, goal, goal);
    EMIT(draft, "    const Held<%s> v%d[] = {%s%s%s(team.all<Held<%s>, %s>(total%d))};\n", type, goal,
         last->rounds ? "rounded<" : "", last->rounds ? type : "", last->rounds ? ">" : "", type, combine, goal);
}

bool write_reduce(Draft *draft, int variant)
{
    const Kernel *kernel = draft->kernel;
    const Step *steps = kernel->steps.items;
    const int kept = (int)kernel->space.rank - kernel->reduced_rank;
    Teams teams;
    if (!choose_teams(kernel, variant, &teams))
        return false;
    StepWriter writer = step_writer(draft, teams.run);
    const int64_t rows = shape_span(&kernel->space, 0, kept);
    draft->template = "reduce.cu";
    draft->threads = (int)max_i64(128, teams.is_across ? 32 * teams.lanes : teams.lanes);
    draft->blocks = ceil_div(rows, draft->threads / teams.lanes);
    define(draft, "THREADS", draft->threads);
    define(draft, "LANES", teams.lanes);
    define(draft, "TURNS", teams.turns);
    define(draft, "ACROSS", teams.is_across);
    add_index(draft, "rows", rows);
    add_mirror(draft, draft->blocks);
    add_index(draft, "runs", shape_span(&writer.axes.shape, kept, kernel->space.rank));
    EMIT(draft, "#include \"team.cuh\"\n\nDEVICE void at_row(const Arguments &args, Index row, const Team &team)\n{\n");
    emit_indices(draft, &writer.axes, 0, kept, "row");

    bool *is_held = NEW_ARRAY(draft->arena, bool, kernel->steps.count);
    for (int goal = 0; teams.turns && goal < kernel->steps.count; goal++) {
        const bool *needs = steps[goal].kind == STEP_REDUCE ? steps_leading_to(draft->arena, kernel, goal) : NULL;
        for (int i = 0; needs && i < goal; i++) {
            if (!needs[i] || is_held[i] || steps[i].kind != STEP_LOAD || steps[i].per_row)
                continue;
            is_held[i] = true;
            EMIT(draft, "    Run<%s, RUN> held%d[TURNS];\n", type_name(steps[i].type), i);
            begin_turn(&writer);
            EMIT(draft, "    held%d[turn] = %s;\n    }\n", i, load_text(&writer, i));
        }
    }
    for (int i = 0; i < kernel->steps.count; i++) {
        if (steps[i].kind == STEP_REDUCE || (steps[i].kind == STEP_STORE && !steps[i].per_row))
            emit_sweep(&writer, i, is_held);
        else if (steps[i].per_row)
            emit_step(&writer, i);
    }
    EMIT(draft, "}\n");
    return true;
}
