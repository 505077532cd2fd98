/* Steps with reductions: norms, softmax, pooling. */
#include "cuda/emit/costs.h"
#include "cuda/emit/steps.h"

enum { IN_REGISTERS = 32, MOST_LANES = 1024, LOOPED = 0 };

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

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_REDUCE;
}

static int64_t row_length(const Kernel *kernel)
{
    return shape_span(&kernel->space, kernel->space.rank - kernel->reduced_rank, kernel->space.rank);
}

/* A tactic is the number of lanes in a team, or LOOPED, whose code suits any shape. */
static Teams teams_of(const Kernel *kernel, int lanes)
{
    const bool is_across = kernel_reduces_across(kernel);
    if (lanes == LOOPED)
        return (Teams){1, 32, .is_across = is_across};
    const int run = is_across ? 1 : longest_aligned_run(kernel);
    const int64_t turns = ceil_div(row_length(kernel) / run, lanes);
    if (turns * run > IN_REGISTERS * 3 / 2)
        return (Teams){run, lanes, 0, is_across};
    return (Teams){run, lanes, (int)(turns <= 4 ? turns : round_up(turns, 4)), is_across};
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

/* The usual team is taken as the quickest, until a timing says otherwise. */
static void offer(const Problem *problem, Tactics *tactics)
{
    const Kernel *kernel = problem->kernel;
    const int usual = usual_lanes(kernel);
    const bool is_across = kernel_reduces_across(kernel);
    const int64_t runs = row_length(kernel) / teams_of(kernel, usual).run;
    const double work = issue_microseconds(problem, (double)shape_count(&kernel->space), kernel->steps.count);
    const double least = LAUNCH_MICROSECONDS + overlapped(work, memory_microseconds(problem));
    const int others[] = {is_across ? 8 : usual / 2, is_across ? 33 - usual : 2 * usual, is_across ? 0 : 4 * usual};
    add_tactic(tactics, usual, least, "%d lanes", usual);
    for (int i = 0; i < COUNT_OF(others); i++)
        if (others[i] && others[i] <= min_i64(MOST_LANES, runs))
            add_tactic(tactics, others[i], 1.1 * least, "%d lanes", others[i]);
    add_tactic(tactics, LOOPED, 2.5 * least, "looped")->is_general = true;
}

/* ---- The kernel ---- */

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

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Kernel *kernel = draft->kernel;
    const Step *steps = kernel->steps.items;
    const int kept = (int)kernel->space.rank - kernel->reduced_rank;
    const Teams teams = teams_of(kernel, tactic->setting);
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
}

const Family reduce_family = {"reduce", applies, .offer = offer, .write = write_kernel};
