/* Steps with reductions: norms, softmax, pooling. */
#include "cuda/families/reduce.h"

#include "cuda/emit/costs.h"
#include "cuda/emit/steps.h"

enum { IN_REGISTERS = 32, MOST_LANES = 1024, LOOPED = 0 };

/* Added to a tactic's lanes where each thread takes a run of neighbouring rows, as of channels in a pooling. */
enum { RUNS_OF_ROWS = 1 << 16, MOST_LANES_ON_RUNS = 128 };

/* Times the number of blocks, where a team is a cluster. A block's own lanes are added to that. */
enum { CLUSTERED = 1 << 17, LARGEST_CLUSTER = 8 };

enum { LONG_ROW = 4096 };

typedef struct Teams {
    int run, lanes, turns; /* the lanes are those in one block */
    int blocks;
    bool is_across; /* neighbouring threads have neighbouring rows, and a run is of rows too */
    bool holds_all; /* every load starts before the first reduction, since time counts for more than registers */
} Teams;

static int power_of_two_above(int64_t number, int most)
{
    int power = 1;
    while (power < number && power < most)
        power *= 2;
    return power;
}

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_REDUCE;
}

static int64_t row_length(const Kernel *kernel)
{
    return shape_span(&kernel->space, kernel->space.rank - kernel->reduced_rank, kernel->space.rank);
}

/* By step: the loads that some reduction reads. A short row keeps them in registers. */
static bool *loads_to_hold(Arena *arena, const Kernel *kernel)
{
    const Step *steps = kernel->steps.items;
    bool *is_held = NEW_ARRAY(arena, bool, kernel->steps.count);
    for (int goal = 0; goal < kernel->steps.count; goal++) {
        if (steps[goal].kind != STEP_REDUCE)
            continue;
        const bool *takes_part = sweep_at(arena, kernel, goal);
        for (int i = 0; i < goal; i++)
            is_held[i] |= takes_part[i] && steps[i].kind == STEP_LOAD && !steps[i].per_row;
    }
    return is_held;
}

/* How many neighbouring rows a thread can take at once. Their totals meet in shared memory, a word each. */
static int longest_run_of_rows(const Kernel *kernel)
{
    enum { LONGEST = 8 };
    for (const Step *step = kernel->steps.items; step <= kernel_store(kernel); step++)
        if (step->kind == STEP_REDUCE && dtype_size(step->type) > 4)
            return 1;
    if (!kernel_reduces_across(kernel) || kernel->space.rank == MAX_RANK)
        return 1;
    return longest_run_within(kernel, from_last(&kernel->space, kernel->reduced_rank) | LONGEST);
}

static int team_count(const Teams *teams)
{
    enum { FEWEST_THREADS = 128, WARP = 32, FEWEST_ACROSS = 8 };
    const int64_t across = teams->is_across ? max_i64(FEWEST_ACROSS, WARP / teams->run) : 1;
    return (int)min_i64(max_i64(across, FEWEST_THREADS / teams->lanes), MOST_LANES / teams->lanes);
}

/* Of each load that is held. A block of many threads leaves each few registers. */
static int64_t most_values_held(Arena *arena, const Kernel *kernel, const Teams *teams)
{
    if (!teams->is_across || teams->run == 1)
        return IN_REGISTERS * 3 / 2;
    const bool *is_held = loads_to_hold(arena, kernel);
    int loads = 0;
    for (int i = 0; i < kernel->steps.count; i++)
        loads += is_held[i];
    return (team_count(teams) * teams->lanes <= 256 ? 2 * IN_REGISTERS : IN_REGISTERS) / max_i64(1, loads);
}

/* A tactic is the number of lanes in a team, or LOOPED, whose code suits any shape. */
static Teams teams_of(Arena *arena, const Kernel *kernel, int setting)
{
    Teams teams = {1, 32, .blocks = 1, .is_across = kernel_reduces_across(kernel)};
    if (setting == LOOPED) {
        if (!teams.is_across && row_length(kernel) > LONG_ROW)
            teams.lanes = MOST_LANES / 2;
        return teams;
    }
    teams.lanes = setting % RUNS_OF_ROWS;
    if (setting > CLUSTERED) {
        teams.blocks = setting / CLUSTERED;
        teams.run = longest_aligned_run(kernel);
        teams.turns = (int)ceil_div(row_length(kernel) / teams.run, (int64_t)teams.blocks * teams.lanes);
        return teams;
    }
    if (setting > RUNS_OF_ROWS)
        teams.run = longest_run_of_rows(kernel);
    else if (!teams.is_across)
        teams.run = longest_aligned_run(kernel);
    const int64_t turns = ceil_div(row_length(kernel) / (teams.is_across ? 1 : teams.run), teams.lanes);
    if (turns * teams.run <= most_values_held(arena, kernel, &teams))
        teams.turns = (int)(turns <= 4 ? turns : round_up(turns, 4));
    return teams;
}

static int usual_lanes(const Kernel *kernel)
{
    enum { ENOUGH_THREADS = 1 << 16 };
    const int64_t length = row_length(kernel), rows = shape_count(&kernel->space) / length;
    if (kernel_reduces_across(kernel))
        return rows < ENOUGH_THREADS && length > IN_REGISTERS ? 32 : 1;
    return (int)max_i64(power_of_two_above(length / longest_aligned_run(kernel), 32),
                        power_of_two_above(length / IN_REGISTERS, MOST_LANES));
}

/* Loads of single elements across the rows keep too few bytes in flight, and short stretches use part of each line. */
static double waste(const Kernel *kernel, const Teams *teams)
{
    if (teams->is_across)
        return teams->run == 1 ? 1.7 : 1;
    return kernel->reduced_rank > 1 && row_length(kernel) > LONG_ROW ? 1.4 + 12.0 / (double)from_last(&kernel->space, 0)
                                                                     : 1;
}

static double estimate(Arena *arena, const Problem *problem, int setting)
{
    const double clocks_an_instruction = 7; /* of a warp that has its multiprocessor to itself */
    const Kernel *kernel = problem->kernel;
    const Teams teams = teams_of(arena, kernel, setting);
    const int64_t length = row_length(kernel), rows_a_team = teams.is_across ? teams.run : 1;
    const int64_t turns = teams.turns ? teams.turns : ceil_div(length * rows_a_team / teams.run, teams.lanes);
    int reductions = 0;
    for (int i = 0; i < kernel->steps.count; i++)
        reductions += kernel->steps.items[i].kind == STEP_REDUCE;
    const double a_step = teams.run > 1 ? 0.68 : 1.7; /* a lone element shares its addressing with none */
    const double instructions = 95 + a_step * (double)(turns * teams.run * kernel->steps.count) +
                                4.7 * reductions * (double)rows_a_team * __builtin_ctz(teams.lanes);
    int64_t threads = shape_count(&kernel->space) / length / rows_a_team * teams.lanes * teams.blocks;
    if (length > LONG_ROW && !teams.is_across) /* a few large blocks leave some multiprocessors idle */
        threads = round_up(threads, (int64_t)teams.lanes * problem->hardware->multiprocessors);
    const double meetings = teams.blocks > 1 ? 0.25 * reductions : 0;
    const double work = issue_microseconds(problem, (double)threads, instructions) +
                        clocks_in_microseconds(problem, clocks_an_instruction * instructions);
    return LAUNCH_MICROSECONDS + meetings + overlapped(work, memory_microseconds(problem) * waste(kernel, &teams));
}

/* About eight turns for each lane, or fewer if the device would be idle. */
static void offer_runs_of_rows(const Problem *problem, int run, Tactics *tactics)
{
    enum { TURNS = 8, ENOUGH_THREADS = 1 << 16 };
    const int64_t length = row_length(problem->kernel), teams = shape_count(&problem->kernel->space) / length / run;
    int usual = length <= 2 * (int64_t)TURNS ? 1 : power_of_two_above(ceil_div(length, TURNS), 32);
    while (teams * usual < ENOUGH_THREADS && usual < min_i64(MOST_LANES_ON_RUNS, length / 4))
        usual *= 2;
    for (int lanes = usual; lanes >= max_i64(1, usual / 4); lanes /= 2)
        add_tactic(tactics, RUNS_OF_ROWS + lanes, estimate(tactics->arena, problem, RUNS_OF_ROWS + lanes),
                   "%d lanes on %d rows", lanes, run);
}

/* For a few long rows, as in a group norm: enough blocks to hold each row in registers, and to fill the device. */
static void offer_clusters(const Problem *problem, Tactics *tactics)
{
    enum { FEWEST_VALUES = 8, FEWEST_LANES = 256 };
    const int64_t length = row_length(problem->kernel), rows = shape_count(&problem->kernel->space) / length;
    for (int blocks = 2; blocks <= LARGEST_CLUSTER; blocks *= 2) {
        for (int lanes = FEWEST_LANES; lanes <= MOST_LANES; lanes *= 2) {
            const int64_t values = ceil_div(length, (int64_t)blocks * lanes);
            const bool is_needed =
                rows < problem->hardware->multiprocessors || length > (int64_t)MOST_LANES * IN_REGISTERS;
            const int setting = blocks * CLUSTERED + lanes;
            if (is_needed && values >= FEWEST_VALUES && values <= IN_REGISTERS + (lanes < MOST_LANES) * FEWEST_VALUES)
                add_tactic(tactics, setting, estimate(tactics->arena, problem, setting), "%d blocks of %d", blocks,
                           lanes);
        }
    }
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const Kernel *kernel = problem->kernel;
    const bool is_across = kernel_reduces_across(kernel);
    const int usual = usual_lanes(kernel), run_of_rows = longest_run_of_rows(kernel);
    const int64_t runs = row_length(kernel) / (is_across ? 1 : longest_aligned_run(kernel));
    const int along[] = {usual, usual / 2, 2 * usual, 4 * usual}, across[] = {1, 8, 32, 0};
    if (run_of_rows > 1)
        offer_runs_of_rows(problem, run_of_rows, tactics);
    if (!is_across && problem->hardware->has_wgmma)
        offer_clusters(problem, tactics);
    for (int i = 0; i < COUNT_OF(along); i++) {
        const int lanes = is_across ? across[i] : along[i];
        if (lanes == usual || (lanes && lanes <= min_i64(MOST_LANES, runs)))
            add_tactic(tactics, lanes, estimate(tactics->arena, problem, lanes), "%d lanes", lanes);
    }
    add_tactic(tactics, LOOPED, 1.2 * estimate(tactics->arena, problem, LOOPED), "looped")->is_general = true;
}

/* ---- The kernel ---- */

typedef struct RowWriter {
    StepWriter steps;
    int first_reduced, end_reduced; /* axes */
    bool *is_held, *is_done;        /* by step */
} RowWriter;

static void begin_turn(RowWriter *writer)
{
    Draft *draft = writer->steps.draft;
    EMIT(draft, "    EACH_TURN(args.runs) {\n    const bool is_inside = run < args.runs;\n    Index place = "
                "is_inside ? run : 0;\n");
    emit_indices(draft, &writer->steps.axes, writer->first_reduced, writer->end_reduced, "place");
}

/* Begins a walk along the row, up to its reduction or its stores. Unrolled, the compiler sees what earlier walks have
 * computed. */
static void begin_sweep(RowWriter *writer, const bool *takes_part)
{
    Draft *draft = writer->steps.draft;
    const Step *steps = draft->kernel->steps.items;
    begin_turn(writer);
    for (int i = 0; i < draft->kernel->steps.count; i++) {
        if (!takes_part[i] || steps[i].per_row || steps[i].kind == STEP_STORE)
            continue;
        if (writer->is_held[i])
            EMIT(draft, "    const auto &v%d = held%d[turn];\n", i, i);
        else
            emit_step(&writer->steps, i);
    }
}

static void emit_stores(RowWriter *writer, const bool *takes_part)
{
    Draft *draft = writer->steps.draft;
    begin_sweep(writer, takes_part);
    for (int i = 0; i < draft->kernel->steps.count; i++)
        if (takes_part[i] && draft->kernel->steps.items[i].kind == STEP_STORE)
            emit_step(&writer->steps, i);
    EMIT(draft, "    }\n");
}

static const char *combiner_of(Draft *draft, const Step *reduce)
{
    return arena_format(draft->arena, "%s<%s>", scalar_function(draft, reduce->op), type_name(reduce->type));
}

static void emit_accumulation(RowWriter *writer, int step)
{
    Draft *draft = writer->steps.draft;
    const Step *reduce = &draft->kernel->steps.items[step];
    const char *combine = combiner_of(draft, reduce), *value = value_text(&writer->steps, reduce->in[0]);
    if (writer->steps.runs_across_rows) {
        EMIT(draft, "    EACH(e, RUN) v%d[e] = is_inside ? %s(v%d[e], %s) : v%d[e];\n", step, combine, step, value,
             step);
        return;
    }
    EMIT(draft, "    Held<%s> part%d;\n    EACH(e, RUN) part%d = e ? %s(part%d, %s) : %s;\n", type_name(reduce->type),
         step, step, combine, step, value, value);
    EMIT(draft, "    v%d[0] = is_inside ? %s(v%d[0], part%d) : v%d[0];\n", step, combine, step, step, step);
}

static void emit_team_total(RowWriter *writer, int step)
{
    Draft *draft = writer->steps.draft;
    const Step *reduce = &draft->kernel->steps.items[step];
    const char *type = type_name(reduce->type), *combine = combiner_of(draft, reduce);
    if (writer->steps.runs_across_rows)
        EMIT(draft, "    team.all_of_run<Held<%s>, %s>(v%d);\n", type, combine, step);
    else
        EMIT(draft, "    v%d[0] = team.all<Held<%s>, %s, %d>(v%d[0]);\n", step, type, combine, step, step);
    if (reduce->rounds)
        EMIT(draft, "    EACH(e, %s) v%d[e] = rounded<%s>(v%d[e]);\n", writer->steps.runs_across_rows ? "RUN" : "1",
             step, type, step);
}

/* The reduction at `first`, and in the same sweep those later ones that need no other result of the row's. */
static void emit_reductions(RowWriter *writer, int first)
{
    Draft *draft = writer->steps.draft;
    const Step *steps = draft->kernel->steps.items;
    const int count = draft->kernel->steps.count;
    bool *takes_part = NEW_ARRAY(draft->arena, bool, count);
    VEC(int) reductions = {0};
    for (int step = first; step < count; step++) {
        if (steps[step].kind != STEP_REDUCE || writer->is_done[step])
            continue;
        const bool *needed = sweep_at(draft->arena, draft->kernel, step);
        bool is_ready = true;
        for (int i = first; i < step; i++)
            is_ready &= !needed[i] || !steps[i].per_row || steps[i].kind == STEP_NUMBER;
        if (!is_ready)
            continue;
        for (int i = 0; i < step; i++)
            takes_part[i] |= needed[i];
        PUSH(draft->arena, reductions, step);
        writer->is_done[step] = true;
        const char *totals = writer->steps.runs_across_rows ? "RUN" : "1";
        EMIT(draft, "    Held<%s> v%d[%s];\n    EACH(e, %s) v%d[e] = %s;\n", type_name(steps[step].type), step, totals,
             totals, step,
             add_number(draft, NULL, steps[step].type, scalar_identity(steps[step].op, steps[step].type)));
    }
    begin_sweep(writer, takes_part);
    for (int i = 0; i < reductions.count; i++)
        emit_accumulation(writer, reductions.items[i]);
    EMIT(draft, "    }\n");
    for (int i = 0; i < reductions.count; i++)
        emit_team_total(writer, reductions.items[i]);
}

static void emit_held(RowWriter *writer, int step, const char *text)
{
    Draft *draft = writer->steps.draft;
    EMIT(draft, "    Run<%s, RUN> held%d[TURNS];\n", type_name(draft->kernel->steps.items[step].type), step);
    begin_turn(writer);
    EMIT(draft, "    held%d[turn] = %s;\n    }\n", step, text);
    writer->is_held[step] = true;
}

static void emit_row(RowWriter *writer, const Teams *teams)
{
    const bool holds = teams->turns > 0;
    Draft *draft = writer->steps.draft;
    const Kernel *kernel = draft->kernel;
    const Step *steps = kernel->steps.items;
    const bool *is_reduced = loads_to_hold(draft->arena, kernel);
    for (int i = 0; i < kernel->steps.count; i++)
        if (holds && (is_reduced[i] || (teams->holds_all && steps[i].kind == STEP_LOAD && !steps[i].per_row)))
            emit_held(writer, i, load_text(&writer->steps, i));
    for (int i = 0; i < kernel->steps.count; i++) {
        const bool *takes_part = sweep_at(draft->arena, kernel, i);
        if (writer->is_done[i])
            continue;
        if (steps[i].kind == STEP_REDUCE)
            emit_reductions(writer, i);
        else if (takes_part)
            emit_stores(writer, takes_part);
        else if (steps[i].per_row)
            emit_step(&writer->steps, i);
        else if (holds && gathers_runs(&writer->steps, i) && steps[steps[i].in[0]].per_row)
            emit_held(writer, i, gather_text(&writer->steps, i));
    }
}

static void write_teams(Draft *draft, Teams teams, int teams_a_block)
{
    const int rank = (int)draft->kernel->space.rank, kept = rank - draft->kernel->reduced_rank;
    const bool runs_across_rows = teams.is_across && teams.run > 1;
    if (runs_across_rows)
        draft->kernel = with_runs_along(draft->arena, draft->kernel, kept - 1, teams.run);
    const Kernel *kernel = draft->kernel;
    RowWriter writer = {step_writer(draft, teams.run), kept, rank, NEW_ARRAY(draft->arena, bool, kernel->steps.count),
                        NEW_ARRAY(draft->arena, bool, kernel->steps.count)};
    writer.steps.runs_across_rows = runs_across_rows;
    const int64_t rows = shape_span(&kernel->space, 0, kept);
    draft->template = "reduce.cu";
    draft->threads = teams_a_block * teams.lanes;
    draft->blocks = ceil_div(rows, teams_a_block) * teams.blocks;
    text_format(&draft->constants, "#define CLUSTER%s\n", teams.blocks > 1 ? " __cluster_dims__(BLOCKS, 1, 1)" : "");
    define(draft, "BLOCKS", teams.blocks);
    define(draft, "THREADS", draft->threads);
    define(draft, "LANES", teams.lanes);
    define(draft, "TURNS", teams.turns);
    define(draft, "ACROSS", teams.is_across);
    add_index(draft, "rows", rows);
    add_mirror(draft, draft->blocks / teams.blocks);
    add_index(draft, "runs", shape_span(&writer.steps.axes.shape, kept, rank));
    EMIT(draft, "#include \"team.cuh\"\n\nDEVICE void at_row(const Arguments &args, Index row, const Team &team)\n{\n");
    emit_indices(draft, &writer.steps.axes, 0, kept, "row");
    if (runs_across_rows)
        EMIT(draft, "    const Index i%d = 0;\n", rank);
    emit_row(&writer, &teams);
    EMIT(draft, "}\n");
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Teams teams = teams_of(draft->arena, draft->kernel, tactic->setting);
    write_teams(draft, teams, team_count(&teams));
}

void write_rows(Draft *draft, int lanes, int threads)
{
    Teams teams = teams_of(draft->arena, draft->kernel, lanes);
    teams.holds_all = teams.turns && teams.turns <= 4;
    write_teams(draft, teams, threads / teams.lanes);
}

const Family reduce_family = {"reduce", applies, .offer = offer, .write = write_kernel};
