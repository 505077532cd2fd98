/* Choosing among a kernel's variants by timing them. Each round runs the whole plan with other variants, so that every
 * kernel meets the caches, the data and the clock that it will have in use. Short kernels overlap in use, and cannot
 * while each is timed, so the time of the whole graph then has the last word. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/statistics.h"
#include "cuda/cuda.h"
#include "cuda/device/device.h"
#include "data/random.h"

enum { MOST_CANDIDATES = 16, REPEATS = 7 };

/* Kernels that are alike enter one contest. */
typedef struct Contest {
    uint64_t key;
    const Kernel *kernel; /* the first of them */
    int count, members, winner;
    const char *tactics[MOST_CANDIDATES];
    bool starts_early[MOST_CANDIDATES];
    double milliseconds[MOST_CANDIDATES][REPEATS];
} Contest;

typedef struct Tuning {
    Arena *arena;
    Device *device;
    const Plan *plan;
    Contest **of_kernel; /* null where there is nothing to choose */
    VEC(Contest *) contests;
    int rounds;

    Queue *queue;
    Bindings bindings;
    Executable *of_round[MOST_CANDIDATES], *of_winners;
    double apart; /* the milliseconds of the first round, kernel by kernel */
} Tuning;

static int candidate_count(const Route *route)
{
    static const int counts[] = {1, 2, 4, 6, 10, MOST_CANDIDATES};
    return counts[*route_value(route, KNOB_EFFORT) - '0'];
}

static bool is_worth_timing(const Draft *draft)
{
    const double least_flops = 4e6; /* below which a launch costs more than any variant */
    return draft->tactic && kernel_flops(draft->kernel) >= least_flops;
}

/* Weights, scales and addresses are left out, so other models find it again. */
static uint64_t tactic_key(const Device *device, const Draft *first)
{
    const Kernel *kernel = first->kernel;
    const char *text = draft_text(first);
    uint64_t key = hash_bytes(text, strlen(text), device->compiler.seed + candidate_count(device->gpu.route));
    key = shape_hash(&kernel->space, key);
    for (const Operand *operand = kernel->operands; operand < kernel->operands + kernel->operand_count; operand++)
        key = strides_hash(&operand->access, &operand->shape, shape_hash(&operand->shape, key));
    return kernel->kind == KERNEL_CONV ? hash_bytes(&kernel->attr.conv, sizeof kernel->attr.conv, key) : key;
}

void draft_best(Arena *arena, const Device *device, const Plan *plan, const Kernel *kernel, Draft *draft)
{
    draft_kernel(arena, &device->gpu, plan, kernel, 0, draft);
    const char *chosen = draft->tactic ? compiler_find_note(&device->compiler, tactic_key(device, draft)) : NULL;
    Draft other = *draft;
    for (int variant = 1; chosen && (!other.tactic || strcmp(chosen, other.tactic) != 0); variant++)
        if (!draft_kernel(arena, &device->gpu, plan, kernel, variant, &other))
            return;
    *draft = other;
}

uint64_t cuda_identify(Arena *arena, const Device *device, const Plan *plan)
{
    const Route *route = device->gpu.route;
    uint64_t id =
        plan->kernels.count > 1 && device->gpu.has_dependent_launch && route_is(route, KNOB_DEPENDENT_LAUNCH, "on");
    for (const Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
        Arena *scratch = arena_create(arena);
        Draft draft;
        for (int variant = 0;
             variant < candidate_count(route) && draft_kernel(scratch, &device->gpu, plan, kernel, variant, &draft);
             variant++) {
            const char *text = draft_text(&draft);
            id = hash_bytes(text, strlen(text), id + kernel->goes_backward);
            if (!is_worth_timing(&draft))
                break;
        }
        arena_destroy(scratch);
    }
    return id;
}

/* ---- Entering ---- */

static Contest *enter(Tuning *tuning, Table *by_key, const Kernel *kernel)
{
    Device *device = tuning->device;
    Draft draft;
    draft_kernel(tuning->arena, &device->gpu, tuning->plan, kernel, 0, &draft);
    if (!is_worth_timing(&draft))
        return NULL;
    const uint64_t key = tactic_key(device, &draft);
    const char *known = timing_cache_find(&device->timings, key);
    if (known)
        compiler_keep_note(&device->compiler, key, known);
    Contest *contest = table_get(by_key, &key, sizeof key);
    if (contest || known)
        return contest;
    contest = arena_copy(tuning->arena, &(Contest){key, kernel}, sizeof *contest);
    do {
        contest->starts_early[contest->count] = draft.starts_early;
        contest->tactics[contest->count++] = draft.tactic;
        compiler_request(&device->compiler, draft_text(&draft));
    } while (contest->count < candidate_count(device->gpu.route) &&
             draft_kernel(tuning->arena, &device->gpu, tuning->plan, kernel, contest->count, &draft));
    if (contest->count == 1)
        return NULL;
    table_set(tuning->arena, by_key, &key, sizeof key, contest);
    PUSH(tuning->arena, tuning->contests, contest);
    tuning->rounds = (int)max_i64(tuning->rounds, contest->count);
    return contest;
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
            TRY(cuda_backend.allocate(tuning->arena, tuning->device, bytes + 1, address, err));
        if (buffer->kind == BUFFER_INPUT && bytes)
            TRY(cuda_backend.upload(queue, *address,
                                    random_tensor(tuning->arena, buffer->type, &SHAPE(buffer->count), 1, 256).data,
                                    bytes, err));
    }
    return cuda_backend.allocate(tuning->arena, tuning->device, plan->workspace_bytes + 1, &bindings->workspace, err);
}

static Status prepare_rounds(Tuning *tuning, Error *err)
{
    const int count = tuning->plan->kernels.count;
    int *variants = NEW_ARRAY(tuning->arena, int, count);
    for (int round = 0; round < tuning->rounds; round++) {
        for (int i = 0; i < count; i++)
            variants[i] = tuning->of_kernel[i] && round < tuning->of_kernel[i]->count ? round : BEST_VARIANT;
        TRY(prepare_variants(tuning->arena, tuning->device, tuning->plan, variants, &tuning->of_round[round], err));
    }
    TRY(prepare_variants(tuning->arena, tuning->device, tuning->plan, NULL, &tuning->of_winners, err));
    TRY(cuda_backend.create_queue(tuning->arena, tuning->device, &tuning->queue, err));
    return invent_bindings(tuning, tuning->queue, &tuning->bindings, err);
}

static Status time_apart(Tuning *tuning, Error *err)
{
    const int count = tuning->plan->kernels.count;
    double *milliseconds = NEW_ARRAY(tuning->arena, double, count), totals[REPEATS] = {0};
    /* The first two turns bind each executable and capture its graph, and are not counted. */
    for (int repeat = -2; repeat < REPEATS; repeat++) {
        TRY(report_progress(&tuning->device->options.reporter, "Timing kernels", repeat + 2, REPEATS + 2, err));
        for (int round = 0; round < tuning->rounds; round++) {
            TRY(cuda_profile(tuning->queue, tuning->of_round[round], &tuning->bindings, milliseconds, err));
            for (int i = 0; repeat >= 0 && i < count; i++) {
                totals[repeat] += round ? 0 : milliseconds[i];
                if (tuning->of_kernel[i])
                    tuning->of_kernel[i]->milliseconds[round][repeat] += milliseconds[i];
            }
        }
    }
    tuning->apart = percentile(totals, REPEATS, 50);
    return KILN_OK;
}

static double microseconds_of(Contest *contest, int candidate)
{
    return percentile(contest->milliseconds[candidate], REPEATS, 50) * 1e3 / contest->members;
}

/* The first variant is the estimate's choice, and stays unless it is beaten by more than noise. */
static int quickest(Contest *contest, bool may_start_early)
{
    const double margin = 0.985;
    int best = 0;
    double least = INFINITY;
    for (int i = 0; i < contest->count; i++) {
        if ((may_start_early || !contest->starts_early[i]) &&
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
            adopt_variant(tuning->of_winners, tuning->of_round[candidate], i);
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
        TRY(cuda_run(tuning->queue, tuning->of_winners, &tuning->bindings, LAUNCH_GRAPH, err));
        if (run >= 0)
            TRY(cuda_backend.mark(tuning->queue, err));
    }
    TRY(cuda_backend.take_marks(tuning->queue, marks, err));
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
    for (int i = 0; i < contest->count; i++) {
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

static int costliest_first(const void *a, const void *b)
{
    Contest *left = *(Contest *const *)a, *right = *(Contest *const *)b;
    const double more =
        microseconds_of(right, right->winner) * right->members - microseconds_of(left, left->winner) * left->members;
    return more != 0 ? (more > 0) - (more < 0) : (int)(left->kernel - right->kernel);
}

/* Kernels that start early pay only beside others that do, so the search starts from the better of all or none. */
static Status settle_by_graph(const Tuning *tuning, Error *err)
{
    const double little_overlap = 0.8, seconds_a_round = 2;
    const double long_kernel = 0.015; /* in milliseconds; under such a load the clock wanders by more than is won */
    const Reporter *reporter = &tuning->device->options.reporter;
    double first, late, least = 0;
    TRY(time_graph(tuning, &first, err));
    if (first >= fmin(little_overlap * tuning->apart, long_kernel * tuning->plan->kernels.count))
        return KILN_OK;
    choose_quickest(tuning, false);
    TRY(time_graph(tuning, &late, err));
    choose_quickest(tuning, first <= late);
    /* Each candidate needs a new graph, which is slow for thousands of kernels. */
    qsort(tuning->contests.items, tuning->contests.count, sizeof(Contest *), costliest_first);
    const double deadline = clock_seconds() + seconds_a_round * tuning->rounds;
    for (int i = 0; i < tuning->contests.count && clock_seconds() < deadline; i++) {
        TRY(report_progress(reporter, "Timing the graph", i, tuning->contests.count, err));
        TRY(replay_contest(tuning, tuning->contests.items[i], &least, err));
    }
    report(reporter, KILN_LOG_DEBUG, "the graph took %.4f ms, %.4f with no early start, and %.4f in the end", first,
           late, least);
    return KILN_OK;
}

/* ---- The result ---- */

static Status declare_winner(const Tuning *tuning, Contest *contest, Error *err)
{
    Device *device = tuning->device;
    Text results = text_create(tuning->arena);
    for (int i = 0; i < contest->count; i++)
        text_format(&results, "; %s %.1f%s", contest->tactics[i], microseconds_of(contest, i),
                    i == contest->winner ? " (chosen)" : "");
    report(&device->options.reporter, KILN_LOG_DEBUG, "timed %d %s %s by %s, in microseconds%s", contest->members,
           kernel_precision(contest->kernel), shape_text(&contest->kernel->space).chars,
           shape_text(&contest->kernel->operands[1].shape).chars, results.chars);
    TRY(timing_cache_add(&device->timings, contest->key, contest->tactics[contest->winner],
                         microseconds_of(contest, contest->winner), err));
    compiler_keep_note(&device->compiler, contest->key, timing_cache_find(&device->timings, contest->key));
    return KILN_OK;
}

static Status tune(Tuning *tuning, Error *err)
{
    Table by_key = {0};
    TRY(timing_cache_read(&tuning->device->timings, err));
    for (int i = 0; i < tuning->plan->kernels.count; i++)
        if ((tuning->of_kernel[i] = enter(tuning, &by_key, &tuning->plan->kernels.items[i])))
            tuning->of_kernel[i]->members++;
    if (!tuning->contests.count)
        return KILN_OK;
    report(&tuning->device->options.reporter, KILN_LOG_INFO, "Timing the tactics of %d kernel(s)",
           tuning->contests.count);
    TRY(prepare_rounds(tuning, err));
    TRY(time_apart(tuning, err));
    /* This binds it, as adopt_variant needs. */
    TRY(cuda_run(tuning->queue, tuning->of_winners, &tuning->bindings, LAUNCH_EACH_KERNEL, err));
    choose_quickest(tuning, true);
    TRY(settle_by_graph(tuning, err));
    for (int i = 0; i < tuning->contests.count; i++)
        TRY(declare_winner(tuning, tuning->contests.items[i], err));
    return KILN_OK;
}

Status cuda_tune(Device *device, const Plan *plan, Error *err)
{
    if (!device->driver.context)
        return KILN_OK;
    Arena *scratch = arena_create(device->arena);
    const Status status =
        tune(&(Tuning){scratch, device, plan, NEW_ARRAY(scratch, Contest *, plan->kernels.count)}, err);
    arena_destroy(scratch);
    return status;
}
