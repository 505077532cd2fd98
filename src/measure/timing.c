#include "base/json.h"
#include "base/statistics.h"
#include "measure/bench.h"
#include "measure/roofline.h"

/* ---- Whole runs ---- */

static json_t *describe_trace(const Measurement *measurement)
{
    json_t *runs = json_array();
    const double origin = measurement->phases.items->enqueue_start;
    for (const Phases *run = measurement->phases.items; run < measurement->phases.items + measurement->phases.count;
         run++)
        json_array_append_new(runs, json_pack("{sf sf sf sf sf sf}", "enqueue_start_ms", run->enqueue_start - origin,
                                              "enqueue_ms", run->enqueue, "start_ms", run->start - origin, "upload_ms",
                                              run->upload, "compute_ms", run->compute, "download_ms", run->download));
    return runs;
}

/* One stream's throughput is by the device's clock. Several overlap, so theirs is by the wall's. */
static Status time_manner(const Bench *benches, int streams, Measurement *measurement, double batch, json_t *report,
                          Error *err)
{
    double seconds;
    TRY(bench_measure_together(benches, streams, measurement, &seconds, err));
    const Times *times = &measurement->times;
    const double mean = total_of(times) / times->count, rate = streams > 1 ? times->count / seconds : 1e3 / mean;
    json_object_set_new(
        report, "latency_ms",
        json_pack("{sf sf sf sf sf sf sf}", "mean", mean, "median", percentile(times->items, times->count, 50), "min",
                  percentile(times->items, times->count, 0), "max", percentile(times->items, times->count, 100), "p90",
                  percentile(times->items, times->count, 90), "p95", percentile(times->items, times->count, 95), "p99",
                  percentile(times->items, times->count, 99)));
    json_object_update_new(report, json_pack("{s{so so} si sf}", "throughput", "batches_per_second", json_measure(rate),
                                             "samples_per_second", json_measure(rate * batch), "runs", times->count,
                                             "seconds", seconds));
    return KILN_OK;
}

Status time_engine(Arena *arena, Engine *engine, const Tensor *inputs, const TimingOptions *options, json_t *report,
                   Error *err)
{
    const int streams = (int)max_i64(1, options->streams);
    const double batch =
        engine_model(engine)->graph->inputs.count && inputs->shape.rank ? (double)inputs->shape.dims[0] : 1;
    const Manner manner = options->manner;
    Bench *benches = NEW_ARRAY(arena, Bench, streams);
    for (int i = 0; i < streams; i++)
        TRY(bench_open(arena, engine, inputs, &benches[i], err));
    TRY(bench_measure_together(benches, streams, &(Measurement){manner, options->warm_up, "Warming up"}, &(double){0},
                               err));
    Measurement timed = {manner, options->duration, "Timing", options->least_runs};
    TRY(time_manner(benches, streams, &timed, batch, report, err));
    json_object_update_new(report, json_pack("{si sb sb so*}", "streams", streams, "has_graph", !manner.has_no_graph,
                                             "has_transfers", manner.has_transfers, "trace",
                                             options->traces ? describe_trace(&timed) : NULL));
    if (options->profiles)
        TRY(profile_kernels(benches, engine, options->duration / 2, report, err));
    if (options->is_brief || manner.has_no_graph || manner.has_transfers)
        return KILN_OK;
    for (int i = 0; i < 2; i++) {
        json_t *variant = json_owned(arena, json_object());
        json_object_set(report, i ? "with_transfers" : "without_graph", variant);
        TRY(time_manner(benches, streams, &(Measurement){{!i, i}, options->duration / 4, "Timing"}, batch, variant,
                        err));
    }
    return KILN_OK;
}

Status estimate_engine(Arena *arena, Engine *engine, json_t *report, Error *err)
{
    Outline outline;
    TRY(engine_outline(arena, engine, engine_options(engine)->shapes.opt, &outline, err));
    json_t *kernels = json_owned(arena, json_array());
    for (int i = 0; i < outline.plans.count; i++)
        json_array_extend(kernels, json_object_get(plan_describe(arena, outline.plans.items[i], false), "kernels"));
    double total = 0;
    for (size_t i = 0; i < json_array_size(kernels); i++)
        total += json_number_value(json_object_get(json_array_get(kernels, i), "estimate_ms"));
    for (size_t i = 0; i < json_array_size(kernels); i++) {
        json_t *kernel = json_array_get(kernels, i), *estimate = json_object_get(kernel, "estimate_ms");
        json_object_set(kernel, "median_ms", estimate);
        json_object_set_new(kernel, "share", json_measure(json_number_value(estimate) / total));
    }
    json_object_update_new(
        report, json_pack("{s{sf} sO sb}", "latency_ms", "median", total, "profile", kernels, "is_estimate", true));
    return KILN_OK;
}

static Status median_over(const Bench *bench, double seconds, const char *task, double *median, Error *err)
{
    Measurement measurement = {.seconds = seconds, task};
    TRY(bench_measure(bench, &measurement, err));
    *median = percentile(measurement.times.items, measurement.times.count, 50);
    return KILN_OK;
}

Status time_in_turn(Arena *arena, Engine *const *engines, int count, const Tensor *inputs, double seconds,
                    double *milliseconds, Error *err)
{
    enum { TURNS = 10 };
    Bench *benches = NEW_ARRAY(arena, Bench, count);
    double *medians = NEW_ARRAY(arena, double, (size_t)count *TURNS);
    for (int i = 0; i < count; i++)
        TRY(bench_open(arena, engines[i], inputs, &benches[i], err));
    for (int turn = -1; turn < TURNS; turn++) /* the first warms up */
        for (int i = 0; i < count; i++)
            TRY(median_over(&benches[i], seconds / TURNS, "Timing the finalists",
                            &medians[i * TURNS + (turn + TURNS) % TURNS], err));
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
        if (kernel_flops(kernel) == 0)
            continue;
        for (int j = 0; j < kernel->nodes.count; j++) {
            const double sum = node_time(times, kernel->nodes.items[j]) + owed;
            table_set_name(times->arena, &times->by_node, kernel->nodes.items[j],
                           arena_copy(times->arena, &sum, sizeof sum));
        }
        owed = 0;
    }
}

static Status estimate_nodes(Arena *arena, Engine *engine, NodeTimes *times, Error *err)
{
    const double launch_milliseconds = 0.002, share_of_peak = 0.65;
    const EngineOptions *options = engine_options(engine);
    const Rates rates = engine_selector(engine)->hardware.rates;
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
    Bench bench;
    TRY(bench_open(arena, engine, inputs, &bench, err));
    TRY(median_over(&bench, warm_up, "Warming up", &times->total, err));
    TRY(median_over(&bench, duration, "Timing", &times->total, err));
    /* The first profile shows the second how far ahead to queue. */
    TRY(context_profile(bench.context, share_out, &(NodeTimes){arena}, err));
    return context_profile(bench.context, share_out, times, err);
}
