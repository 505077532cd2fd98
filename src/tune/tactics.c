/* Each round runs the whole plan with other tactics, so that every kernel meets the caches, the data and the clock that
 * it will have in use. Short kernels overlap in use, and cannot while each is timed, so the time of the whole graph
 * then has the last word. */
#include "tune/tactics.h"

#include <math.h>
#include <stdlib.h>

#include "base/statistics.h"
#include "data/random.h"
#include "tune/timing_cache.h"

enum { REPEATS = 7 };

/* Kernels that are alike enter one contest. */
typedef struct Contest {
    uint64_t key;
    const Kernel *kernel; /* the first of them */
    Tactics candidates;
    double *milliseconds; /* by candidate, of all the members together */
    int members, winner;
} Contest;

typedef struct Tuning {
    Arena *arena;
    const Backend *backend;
    Device *device;
    Selector *selector;
    const Reporter *reporter;
    TimingCache *cache;

    const Plan *plan;
    Contest **of_kernel; /* null where there is nothing to choose */
    VEC(Contest *) contests;
    int rounds;

    Queue *queue;
    Bindings bindings;
    Executable **of_round, *of_winners;
    double apart; /* the milliseconds of the first round, kernel by kernel */
} Tuning;

/* ---- Entering ---- */

static Contest *enter(Tuning *tuning, Table *by_key, const Kernel *kernel)
{
    const uint64_t key = selector_key(tuning->selector, kernel);
    Contest *contest = table_get(by_key, &key, sizeof key);
    if (contest || selector_winner(tuning->selector, key))
        return contest;
    const Problem problem = selector_problem(tuning->selector, tuning->plan, kernel);
    const Tactics candidates = selector_candidates(tuning->arena, tuning->selector, &problem);
    if (candidates.count == 1)
        return NULL;
    const char *known = timing_cache_find(tuning->cache, key);
    if (known) {
        selector_add_winner(tuning->selector, key, known);
        return NULL;
    }
    contest = NEW(tuning->arena, Contest);
    *contest = (Contest){key, kernel, candidates, NEW_ARRAY(tuning->arena, double, candidates.count)};
    table_set(tuning->arena, by_key, &key, sizeof key, contest);
    PUSH(tuning->arena, tuning->contests, contest);
    tuning->rounds = (int)max_i64(tuning->rounds, candidates.count);
    return contest;
}

/* In each round, each contest that has candidates left runs the next one. */
static Plan *plan_of_round(const Tuning *tuning, const Plan *usual, int round)
{
    Plan *plan = arena_copy(tuning->arena, usual, sizeof *plan);
    plan->kernels.items = arena_copy(tuning->arena, usual->kernels.items, usual->kernels.count * sizeof(Kernel));
    for (int i = 0; i < plan->kernels.count; i++) {
        const Contest *contest = tuning->of_kernel[i];
        if (contest && round < contest->candidates.count)
            plan->kernels.items[i].tactic = &contest->candidates.items[round];
    }
    return plan;
}

/* ---- Timing each kernel ---- */

static Status invent_bindings(const Tuning *tuning, Queue *queue, Bindings *bindings, Error *err)
{
    const Plan *plan = tuning->plan;
    void **inputs = NEW_ARRAY(tuning->arena, void *, plan->input_count + plan->output_count);
    *bindings = (Bindings){inputs, inputs + plan->input_count};
    for (const Buffer *buffer = plan->buffers.items; buffer < plan->buffers.items + plan->buffers.count; buffer++) {
        const size_t bytes = buffer->count * dtype_size(buffer->type);
        void **address = inputs + (buffer->kind == BUFFER_OUTPUT ? plan->input_count : 0) + buffer->port;
        if (buffer->kind == BUFFER_INPUT || buffer->kind == BUFFER_OUTPUT)
            TRY(tuning->backend->allocate(tuning->arena, tuning->device, bytes + 1, address, err));
        if (buffer->kind == BUFFER_INPUT && bytes)
            TRY(tuning->backend->upload(queue, *address,
                                        random_tensor(tuning->arena, buffer->type, &SHAPE(buffer->count), 1, 256).data,
                                        bytes, err));
    }
    return tuning->backend->allocate(tuning->arena, tuning->device, plan->workspace_bytes + 1, &bindings->workspace,
                                     err);
}

static Status prepare_rounds(Tuning *tuning, Error *err)
{
    const Backend *backend = tuning->backend;
    Plan *usual = plan_of_round(tuning, tuning->plan, 0);
    selector_choose(tuning->arena, tuning->selector, usual); /* now with the winners that the cache knew */
    const Plan **plans = NEW_ARRAY(tuning->arena, const Plan *, tuning->rounds);
    for (int round = 0; round < tuning->rounds; round++) {
        plans[round] = plan_of_round(tuning, usual, round);
        backend->survey(tuning->device, plans[round], KEEPS_NOTHING); /* so that all are compiled side by side */
    }
    tuning->of_round = NEW_ARRAY(tuning->arena, Executable *, tuning->rounds);
    for (int round = 0; round < tuning->rounds; round++)
        TRY(backend->prepare(tuning->arena, tuning->device, plans[round], &tuning->of_round[round], err));
    TRY(backend->prepare(tuning->arena, tuning->device, plans[0], &tuning->of_winners, err));
    TRY(backend->create_queue(tuning->arena, tuning->device, &tuning->queue, err));
    return invent_bindings(tuning, tuning->queue, &tuning->bindings, err);
}

/* Each kernel has a median of its own. Another program on the GPU delays some kernel of nearly every run, but seldom
 * the same one again. */
static Status time_apart(Tuning *tuning, Error *err)
{
    typedef double Repeats[REPEATS];
    const int count = tuning->plan->kernels.count;
    double *milliseconds = NEW_ARRAY(tuning->arena, double, count);
    Repeats *times = NEW_ARRAY(tuning->arena, Repeats, (int64_t)tuning->rounds * count);
    /* The first two turns bind each executable and capture its graph, and are not counted. */
    for (int repeat = -2; repeat < REPEATS; repeat++) {
        TRY(report_progress(tuning->reporter, "Timing kernels", repeat + 2, REPEATS + 2, err));
        for (int round = 0; round < tuning->rounds; round++) {
            TRY(tuning->backend->profile(tuning->queue, tuning->of_round[round], &tuning->bindings, milliseconds, err));
            if (repeat < 0)
                continue;
            for (int i = 0; i < count; i++)
                times[round * count + i][repeat] = milliseconds[i];
        }
    }
    for (int round = 0; round < tuning->rounds; round++) {
        for (int i = 0; i < count; i++) {
            const double median = percentile(times[round * count + i], REPEATS, 50);
            Contest *contest = tuning->of_kernel[i];
            tuning->apart += round ? 0 : median;
            if (contest && round < contest->candidates.count)
                contest->milliseconds[round] += median;
        }
    }
    return KILN_OK;
}

static double microseconds_of(const Contest *contest, int candidate)
{
    return contest->milliseconds[candidate] * 1e3 / contest->members;
}

/* The first candidate is the estimate's choice, and stays unless it is beaten by more than noise. */
static int quickest(const Contest *contest, bool may_start_early)
{
    const double margin = 0.985;
    int best = 0;
    double least = INFINITY;
    for (int i = 0; i < contest->candidates.count; i++) {
        if ((may_start_early || !contest->candidates.items[i].starts_early) &&
            microseconds_of(contest, i) < least * (best ? 1 : margin)) {
            best = i;
            least = microseconds_of(contest, i);
        }
    }
    return best;
}

static void choose(const Tuning *tuning, Contest *contest, int candidate)
{
    contest->winner = candidate;
    for (int i = 0; i < tuning->plan->kernels.count; i++)
        if (tuning->of_kernel[i] == contest)
            tuning->backend->adopt(tuning->of_winners, tuning->of_round[candidate], i);
}

static void choose_quickest(const Tuning *tuning, bool may_start_early)
{
    for (int i = 0; i < tuning->contests.count; i++)
        choose(tuning, tuning->contests.items[i], quickest(tuning->contests.items[i], may_start_early));
}

/* ---- Timing the graph ---- */

static Status time_graph(const Tuning *tuning, double *milliseconds, Error *err)
{
    double marks[REPEATS + 1];
    for (int run = -2; run <= REPEATS; run++) {
        TRY(tuning->backend->run(tuning->queue, tuning->of_winners, &tuning->bindings, LAUNCH_GRAPH, err));
        if (run >= 0)
            TRY(tuning->backend->mark(tuning->queue, err));
    }
    TRY(tuning->backend->take_marks(tuning->queue, marks, err));
    for (int run = 0; run < REPEATS; run++)
        marks[run] = marks[run + 1] - marks[run];
    *milliseconds = percentile(marks, REPEATS, 50);
    return KILN_OK;
}

static Status replay_contest(const Tuning *tuning, Contest *contest, double *least, Error *err)
{
    const double hopeless = 1.4, least_gain = 1e-4, noise = 2e-4; /* in milliseconds, and as a share */
    const int holder = contest->winner;
    int best = holder;
    TRY(time_graph(tuning, least, err));
    for (int i = 0; i < contest->candidates.count; i++) {
        if (i == holder || microseconds_of(contest, i) > hopeless * microseconds_of(contest, holder))
            continue;
        double milliseconds;
        choose(tuning, contest, i);
        TRY(time_graph(tuning, &milliseconds, err));
        if (milliseconds < *least - fmax(least_gain, noise * *least)) {
            best = i;
            *least = milliseconds;
        }
    }
    choose(tuning, contest, best);
    return KILN_OK;
}

/* Under a long load the clock wanders, so two tactics take turns, and each turn is compared with its neighbour. Gives
 * the median of the challenger's times over the holder's. */
static Status duel(const Tuning *tuning, Contest *contest, int holder, int challenger, double *ratio, Error *err)
{
    enum { TURNS = 3 };
    double ratios[TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        double held;
        choose(tuning, contest, holder);
        TRY(time_graph(tuning, &held, err));
        choose(tuning, contest, challenger);
        TRY(time_graph(tuning, &ratios[turn], err));
        ratios[turn] /= held;
    }
    *ratio = percentile(ratios, TURNS, 50);
    return KILN_OK;
}

/* A tactic that is quickest alone may draw more power, or leave less in the cache, than one that is close behind. */
static Status settle_thorough_contests(const Tuning *tuning, Error *err)
{
    const double close = 1.1, clear_gain = 0.998;
    for (int i = 0; i < tuning->contests.count; i++) {
        Contest *contest = tuning->contests.items[i];
        if (selector_effort(tuning->selector->route, contest->kernel) != EVERY_TACTIC)
            continue;
        const int quickest_alone = contest->winner;
        int best = quickest_alone;
        for (int rival = 0; rival < contest->candidates.count; rival++) {
            if (rival == quickest_alone ||
                microseconds_of(contest, rival) > close * microseconds_of(contest, quickest_alone))
                continue;
            double ratio;
            TRY(report_progress(tuning->reporter, "Timing the graph", i, tuning->contests.count, err));
            TRY(duel(tuning, contest, best, rival, &ratio, err));
            best = ratio < clear_gain ? rival : best;
        }
        choose(tuning, contest, best);
    }
    return KILN_OK;
}

static int costliest_first(const void *a, const void *b)
{
    const Contest *left = *(Contest *const *)a, *right = *(Contest *const *)b;
    const double more =
        microseconds_of(right, right->winner) * right->members - microseconds_of(left, left->winner) * left->members;
    return more != 0 ? (more > 0) - (more < 0) : (int)(left->kernel - right->kernel);
}

/* Kernels that start early pay only beside others that do, so the search starts from the better of all or none. */
static Status settle_by_graph(const Tuning *tuning, Error *err)
{
    const double little_overlap = 0.8, seconds_a_round = 2;
    const double long_kernel = 0.015; /* in milliseconds; under such a load the clock wanders by more than is won */
    const Reporter *reporter = tuning->reporter;
    double first, late, least = 0;
    TRY(time_graph(tuning, &first, err));
    if (first >= fmin(little_overlap * tuning->apart, long_kernel * tuning->plan->kernels.count))
        return settle_thorough_contests(tuning, err);
    choose_quickest(tuning, false);
    TRY(time_graph(tuning, &late, err));
    choose_quickest(tuning, first <= late);
    /* Each candidate needs a new graph, which is slow for thousands of kernels. */
    qsort(tuning->contests.items, tuning->contests.count, sizeof(Contest *), costliest_first);
    const double deadline = clock_seconds() + seconds_a_round * tuning->rounds;
    for (int i = 0; i < tuning->contests.count; i++) {
        if (clock_seconds() >= deadline)
            break;
        TRY(report_progress(reporter, "Timing the graph", i, tuning->contests.count, err));
        TRY(replay_contest(tuning, tuning->contests.items[i], &least, err));
    }
    report(reporter, KILN_LOG_DEBUG, "the graph took %.4f ms, %.4f with no early start, and %.4f in the end", first,
           late, least);
    return KILN_OK;
}

/* ---- The result ---- */

static Status declare_winner(const Tuning *tuning, const Contest *contest, Error *err)
{
    const Kernel *kernel = contest->kernel;
    const Tactic *candidates = contest->candidates.items;
    Text results = text_create(tuning->arena);
    for (int i = 0; i < contest->candidates.count; i++)
        text_format(&results, "; %s: %.1f (estimate %.1f)%s", tactic_label(tuning->arena, &candidates[i]),
                    microseconds_of(contest, i), candidates[i].microseconds, i == contest->winner ? " chosen" : "");
    report(tuning->reporter, KILN_LOG_DEBUG, "timed %d %s %s %s, in microseconds%s", contest->members,
           kernel_precision(kernel), kernel_kind_name(kernel->kind), shape_text(&kernel->space).chars, results.chars);
    TRY(timing_cache_add(tuning->cache, contest->key, tactic_label(tuning->arena, &candidates[contest->winner]),
                         microseconds_of(contest, contest->winner), err));
    selector_add_winner(tuning->selector, contest->key, timing_cache_find(tuning->cache, contest->key));
    return KILN_OK;
}

static Status tune_plan(Tuning *tuning, Error *err)
{
    Table by_key = {0};
    for (int i = 0; i < tuning->plan->kernels.count; i++)
        if ((tuning->of_kernel[i] = enter(tuning, &by_key, &tuning->plan->kernels.items[i])))
            tuning->of_kernel[i]->members++;
    if (!tuning->contests.count)
        return KILN_OK;
    report(tuning->reporter, KILN_LOG_INFO, "Timing the tactics of %d kernel(s)", tuning->contests.count);
    TRY(prepare_rounds(tuning, err));
    TRY(time_apart(tuning, err));
    /* This binds it, as `adopt` needs. */
    TRY(tuning->backend->run(tuning->queue, tuning->of_winners, &tuning->bindings, LAUNCH_EACH_KERNEL, err));
    choose_quickest(tuning, true);
    TRY(settle_by_graph(tuning, err));
    for (int i = 0; i < tuning->contests.count; i++)
        TRY(declare_winner(tuning, tuning->contests.items[i], err));
    return KILN_OK;
}

static Status tune_engine(Arena *arena, Engine *engine, Error *err)
{
    const EngineOptions *options = engine_options(engine);
    Selector *selector = engine_selector(engine);
    TimingCache cache = timing_cache_create(arena, options->device.timing_cache, selector->hardware.name);
    Outline outline;
    TRY(timing_cache_read(&cache, err));
    TRY(engine_typical_outline(arena, engine, &outline, err));
    for (const Plan **plan = outline.plans.items; plan < outline.plans.items + outline.plans.count; plan++) {
        Arena *scratch = arena_create(arena);
        Tuning tuning = {scratch,
                         options->backend,
                         engine_device(engine),
                         selector,
                         &options->device.reporter,
                         &cache,
                         *plan,
                         NEW_ARRAY(scratch, Contest *, (*plan)->kernels.count)};
        TRY(tune_plan(&tuning, err));
        arena_destroy(scratch);
    }
    return KILN_OK;
}

Status tune_and_compile(Arena *arena, Engine *engine, Error *err)
{
    const EngineOptions *options = engine_options(engine);
    const Route *route = &options->device.route;
    const bool can_time = options->backend->adopt && !options->device.target && options->shapes.opt;
    if (can_time && (!route_is(route, KNOB_EFFORT, "0") || route_has_pins(route, KNOB_EFFORT))) {
        Arena *scratch = arena_create(arena);
        const Status status = tune_engine(scratch, engine, err);
        arena_destroy(scratch);
        TRY(status);
    }
    return engine_compile(engine, err);
}
