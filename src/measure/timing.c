#include "measure/timing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/statistics.h"
#include "measure/roofline.h"

typedef VEC(double) Times; /* in milliseconds */

typedef enum Manner { WITH_GRAPH, WITHOUT_GRAPH, WITH_TRANSFERS } Manner;

typedef struct Bench {
    Arena *arena;
    const Backend *backend;
    const Reporter *reporter;
    Context *context;
    Tensor *inputs; /* these two in staging memory */
    void **outputs;
    int output_count;
} Bench;

/* ---- Statistics ---- */

static double total_of(const Times *times)
{
    double total = 0;
    for (int i = 0; i < times->count; i++)
        total += times->items[i];
    return total;
}

static void report_times(json_t *report, const Times *times, const Tensor *first_input)
{
    const double mean = total_of(times) / times->count,
                 batch = first_input && first_input->shape.rank ? (double)first_input->shape.dims[0] : 1;
    json_object_set_new(
        report, "latency_ms",
        json_pack("{sf sf sf sf sf sf sf}", "mean", mean, "median", percentile(times->items, times->count, 50), "min",
                  percentile(times->items, times->count, 0), "max", percentile(times->items, times->count, 100), "p90",
                  percentile(times->items, times->count, 90), "p95", percentile(times->items, times->count, 95), "p99",
                  percentile(times->items, times->count, 99)));
    json_object_set_new(report, "throughput",
                        json_pack("{so so}", "batches_per_second", json_measure(1e3 / mean), "samples_per_second",
                                  json_measure(1e3 * batch / mean)));
    json_object_set_new(report, "runs", json_integer(times->count));
}

/* ---- Whole runs ---- */

static Status launch(const Bench *bench, Manner manner, Error *err)
{
    if (manner == WITH_TRANSFERS)
        TRY(context_set_inputs(bench->context, bench->inputs, err));
    TRY(context_launch(bench->context, manner == WITHOUT_GRAPH ? LAUNCH_EACH_KERNEL : LAUNCH_GRAPH, err));
    for (int i = 0; manner == WITH_TRANSFERS && i < bench->output_count; i++) {
        const Tensor output = context_output(bench->context, i);
        if (tensor_bytes(&output))
            TRY(bench->backend->download(context_queue(bench->context), bench->outputs[i], output.data,
                                         tensor_bytes(&output), err));
    }
    return bench->backend->mark(context_queue(bench->context), err);
}

/* Launches are queued in bursts, so that the device does not wait for the host between them. */
static Status measure(const Bench *bench, Manner manner, double seconds, const char *task, Times *times, Error *err)
{
    enum { LONGEST_BURST = 256 };
    Queue *queue = context_queue(bench->context);
    const double start = clock_seconds();
    *times = (Times){0};
    for (int burst = 1; !times->count || clock_seconds() - start < seconds;) {
        TRY(report_progress(bench->reporter, task, (int64_t)((clock_seconds() - start) * 1e3), (int64_t)(seconds * 1e3),
                            err));
        TRY(bench->backend->mark(queue, err));
        for (int i = 0; i < burst; i++)
            TRY(launch(bench, manner, err));
        double marks[LONGEST_BURST + 1];
        TRY(bench->backend->take_marks(queue, marks, err));
        for (int i = 0; i < burst; i++)
            PUSH(bench->arena, *times, marks[i + 1] - marks[i]);
        burst = (int)fmax(1, fmin(LONGEST_BURST, fmin(200, seconds * 1e3) * burst / marks[burst]));
    }
    return KILN_OK;
}

static Status stage(Bench *bench, Engine *engine, const Tensor *inputs, Error *err)
{
    const int count = engine_model(engine)->graph->inputs.count;
    bench->inputs = arena_copy(bench->arena, inputs, count * sizeof *inputs);
    for (int i = 0; i < count; i++) {
        TRY(bench->backend->allocate_staging(bench->arena, engine_device(engine), tensor_bytes(&inputs[i]) + 1,
                                             &bench->inputs[i].data, err));
        memcpy(bench->inputs[i].data, inputs[i].data, tensor_bytes(&inputs[i]));
    }
    TRY(context_create(bench->arena, engine, &bench->context, err));
    TRY(context_set_inputs(bench->context, bench->inputs, err));
    TRY(context_launch(bench->context, LAUNCH_GRAPH, err));
    bench->outputs = NEW_ARRAY(bench->arena, void *, bench->output_count);
    for (int i = 0; i < bench->output_count; i++) {
        const Tensor output = context_output(bench->context, i);
        TRY(bench->backend->allocate_staging(bench->arena, engine_device(engine), tensor_bytes(&output) + 1,
                                             &bench->outputs[i], err));
    }
    return KILN_OK;
}

/* ---- Kernels ---- */

typedef struct Profiled {
    const Plan *plan;
    json_t *kernels;
    Times *times;
} Profiled;

typedef struct Profile {
    Arena *arena;
    Engine *engine;
    VEC(Profiled) plans;
    double total;
} Profile;

static json_t *describe_kernels(const Profile *profile, const Plan *plan)
{
    const EngineOptions *options = engine_options(profile->engine);
    json_t *kernels = json_object_get(json_owned(profile->arena, plan_describe(plan, false)), "kernels");
    for (int i = 0; options->backend->rates && i < plan->kernels.count; i++) {
        const Rates rates = options->backend->rates(engine_device(profile->engine));
        const Floor least = kernel_floor(&plan->kernels.items[i], &options->device.route, &rates);
        json_object_update_new(json_array_get(kernels, i),
                               json_pack("{sf ss}", "floor_ms", least.milliseconds, "bound_by",
                                         least.is_memory ? "memory" : "arithmetic"));
    }
    return kernels;
}

static void note_times(void *state, const Plan *plan, const double *milliseconds)
{
    Profile *profile = state;
    int at = 0;
    while (at < profile->plans.count && (profile->plans.items[at].plan != plan ||
                                         (int)json_array_size(profile->plans.items[at].kernels) != plan->kernels.count))
        at++;
    if (at == profile->plans.count)
        PUSH(profile->arena, profile->plans,
             (Profiled){plan, describe_kernels(profile, plan), NEW_ARRAY(profile->arena, Times, plan->kernels.count)});
    for (int i = 0; i < plan->kernels.count; i++) {
        PUSH(profile->arena, profile->plans.items[at].times[i], milliseconds[i]);
        profile->total += milliseconds[i];
    }
}

static Status profile_kernels(const Bench *bench, Engine *engine, double seconds, json_t *report, Error *err)
{
    enum { MOST_RUNS = 200 };
    Profile profile = {bench->arena, engine};
    const double start = clock_seconds();
    int runs = 0;
    double busy = 0, floor_sum = 0;
    for (; !runs || (runs < MOST_RUNS && clock_seconds() - start < seconds); runs++)
        TRY(context_profile(bench->context, note_times, &profile, err));
    json_t *rows = json_array();
    for (const Profiled *plan = profile.plans.items; plan < profile.plans.items + profile.plans.count; plan++) {
        for (size_t i = 0; i < json_array_size(plan->kernels); i++) {
            json_t *row = json_array_get(plan->kernels, i);
            const Times *times = &plan->times[i];
            const double total = total_of(times), median = percentile(times->items, times->count, 50);
            json_object_update_new(
                row, json_pack("{si sf sf sf so so}", "calls", times->count, "total_ms", total, "mean_ms",
                               total / times->count, "median_ms", median, "share", json_measure(total / profile.total),
                               "tflops", json_measure(json_real_value(json_object_get(row, "flops")) / median * 1e-9)));
            const double least = json_real_value(json_object_get(row, "floor_ms")), calls = (double)times->count / runs;
            if (least > 0)
                json_object_set_new(row, "share_of_limit", json_measure(least / median));
            busy += median * calls;
            floor_sum += least * calls;
            json_array_append(rows, row);
        }
    }
    /* Kernels that overlap through dependent launch make the gaps negative. */
    const double latency = json_real_value(json_object_get(json_object_get(report, "latency_ms"), "median"));
    json_object_update_new(report,
                           json_pack("{so s{sf sf so*}}", "profile", rows, "roofline", "kernels_ms", busy, "gaps_ms",
                                     latency - busy, "floor_ms", floor_sum > 0 ? json_real(floor_sum) : NULL));
    return KILN_OK;
}

Status time_engine(Arena *arena, Engine *engine, const Tensor *inputs, const TimingOptions *options, json_t *report,
                   Error *err)
{
    const Graph *graph = engine_model(engine)->graph;
    Bench bench = {arena, engine_options(engine)->backend, &engine_options(engine)->device.reporter,
                   .output_count = graph->outputs.count};
    Times times;
    TRY(stage(&bench, engine, inputs, err));
    TRY(measure(&bench, WITH_GRAPH, options->warm_up, "Warming up", &times, err));
    TRY(measure(&bench, WITH_GRAPH, options->duration, "Timing", &times, err));
    report_times(report, &times, graph->inputs.count ? inputs : NULL);
    if (options->profiles)
        TRY(profile_kernels(&bench, engine, options->duration / 2, report, err));
    for (Manner manner = WITHOUT_GRAPH; !options->is_brief && manner <= WITH_TRANSFERS; manner++) {
        TRY(measure(&bench, manner, options->duration / 4, "Timing", &times, err));
        json_t *variant = json_object();
        json_object_set_new(report, manner == WITHOUT_GRAPH ? "without_graph" : "with_transfers", variant);
        report_times(variant, &times, graph->inputs.count ? inputs : NULL);
    }
    return KILN_OK;
}

Status time_in_turn(Arena *arena, Engine *const *engines, int count, const Tensor *inputs, double seconds,
                    double *milliseconds, Error *err)
{
    enum { TURNS = 10 };
    Bench *benches = NEW_ARRAY(arena, Bench, count);
    double *medians = NEW_ARRAY(arena, double, (size_t)count *TURNS);
    for (int i = 0; i < count; i++) {
        benches[i] = (Bench){arena, engine_options(engines[i])->backend, &engine_options(engines[i])->device.reporter};
        TRY(stage(&benches[i], engines[i], inputs, err));
    }
    for (int turn = -1; turn < TURNS; turn++) { /* the first warms up */
        for (int i = 0; i < count; i++) {
            Times times;
            TRY(measure(&benches[i], WITH_GRAPH, seconds / TURNS, "Timing the finalists", &times, err));
            medians[i * TURNS + (turn + TURNS) % TURNS] = percentile(times.items, times.count, 50);
        }
    }
    for (int64_t i = 0; i < count; i++)
        milliseconds[i] = percentile(medians + i * TURNS, TURNS, 50);
    return KILN_OK;
}

/* ---- Nodes ---- */

double node_time(const NodeTimes *times, const char *node)
{
    const double *time = table_get_name(&times->by_node, node);
    return time ? *time : 0;
}

/* Every node of a product's kernel is charged in full, and the callers ask only about products. */
static void share_out(void *state, const Plan *plan, const double *milliseconds)
{
    NodeTimes *times = state;
    double owed = 0;
    for (int i = 0; i < plan->kernels.count; i++) {
        const Kernel *kernel = &plan->kernels.items[i];
        owed += milliseconds[i];
        for (int j = 0; kernel_flops(kernel) > 0 && j < kernel->nodes.count; j++) {
            const double sum = node_time(times, kernel->nodes.items[j]) + owed;
            table_set_name(times->arena, &times->by_node, kernel->nodes.items[j],
                           arena_copy(times->arena, &sum, sizeof sum));
        }
        owed = kernel_flops(kernel) > 0 ? 0 : owed;
    }
}

static Status estimate_nodes(Arena *arena, Engine *engine, NodeTimes *times, Error *err)
{
    const double launch_milliseconds = 0.002, share_of_peak = 0.65;
    const EngineOptions *options = engine_options(engine);
    const Rates rates = options->backend->rates(engine_device(engine));
    Outline outline;
    TRY(engine_outline(arena, engine, options->shapes.opt, &outline, err));
    for (const Plan **plan = outline.plans.items; plan < outline.plans.items + outline.plans.count; plan++) {
        double *milliseconds = NEW_ARRAY(arena, double, (*plan)->kernels.count);
        for (int i = 0; i < (*plan)->kernels.count; i++)
            times->total += milliseconds[i] =
                launch_milliseconds +
                kernel_floor(&(*plan)->kernels.items[i], &options->device.route, &rates).milliseconds / share_of_peak;
        share_out(times, *plan, milliseconds);
    }
    times->is_estimate = true;
    return KILN_OK;
}

Status time_nodes(Arena *arena, Engine *engine, const Tensor *inputs, NodeTimes *times, Error *err)
{
    const double warm_up = 0.1, duration = 0.3;
    const EngineOptions *options = engine_options(engine);
    if (options->device.target)
        return estimate_nodes(arena, engine, times, err);
    Bench bench = {arena, options->backend, &options->device.reporter};
    Times runs;
    TRY(stage(&bench, engine, inputs, err));
    TRY(measure(&bench, WITH_GRAPH, warm_up, "Warming up", &runs, err));
    TRY(measure(&bench, WITH_GRAPH, duration, "Timing", &runs, err));
    times->total = percentile(runs.items, runs.count, 50);
    /* The first profile shows the second how far ahead to queue. */
    TRY(context_profile(bench.context, share_out, &(NodeTimes){arena}, err));
    return context_profile(bench.context, share_out, times, err);
}
