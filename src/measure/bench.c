#include "measure/bench.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

double total_of(const Times *times)
{
    double total = 0;
    for (int i = 0; i < times->count; i++)
        total += times->items[i];
    return total;
}

Status bench_open(Arena *arena, Engine *engine, const Tensor *inputs, Bench *bench, Error *err)
{
    const EngineOptions *options = engine_options(engine);
    *bench = (Bench){arena_create(arena), options->backend, &options->device.reporter,
                     .output_count = engine_model(engine)->graph->outputs.count};
    const int count = engine_model(engine)->graph->inputs.count;
    bench->inputs = arena_copy(bench->arena, inputs, count * sizeof *inputs);
    for (int i = 0; i < count; i++) {
        TRY(bench->backend->allocate_staging(bench->arena, engine_device(engine), tensor_bytes(&inputs[i]) + 1,
                                             &bench->inputs[i].data, err));
        memcpy(bench->inputs[i].data, inputs[i].data, tensor_bytes(&inputs[i]));
    }
    TRY(context_create(bench->arena, engine, &bench->context, err));
    context_ignore_bad_indices(bench->context, true);
    TRY(context_set_inputs(bench->context, bench->inputs, err));
    TRY(context_launch(bench->context, LAUNCH_GRAPH, err));
    const Model *model = engine_model(engine);
    for (int i = 0; i < model->states.count; i++) /* the context has it now */
        bench->inputs[values_find(&model->graph->inputs, model->states.items[i].input)].type = KILN_NO_TYPE;
    bench->outputs = NEW_ARRAY(bench->arena, void *, bench->output_count);
    for (int i = 0; i < bench->output_count; i++) {
        const Tensor output = context_output(bench->context, i);
        TRY(bench->backend->allocate_staging(bench->arena, engine_device(engine), tensor_bytes(&output) + 1,
                                             &bench->outputs[i], err));
    }
    return KILN_OK;
}

/* With transfers there is a mark after each of the three phases, and otherwise one at the end. */
static Status launch(const Bench *bench, Manner manner, Error *err)
{
    Queue *queue = context_queue(bench->context);
    if (manner.has_transfers) {
        TRY(context_set_inputs(bench->context, bench->inputs, err));
        TRY(bench->backend->mark(queue, err));
    }
    TRY(context_launch(bench->context, manner.has_no_graph ? LAUNCH_EACH_KERNEL : LAUNCH_GRAPH, err));
    TRY(bench->backend->mark(queue, err));
    if (!manner.has_transfers)
        return KILN_OK;
    for (int i = 0; i < bench->output_count; i++) {
        const Tensor output = context_output(bench->context, i);
        if (tensor_bytes(&output))
            TRY(bench->backend->download(queue, bench->outputs[i], output.data, tensor_bytes(&output), err));
    }
    return bench->backend->mark(queue, err);
}

/* Launches are queued in bursts, so that the device does not wait for the host between them. */
Status bench_measure(const Bench *bench, Measurement *measurement, Error *err)
{
    enum { LONGEST_BURST = 256 };
    Queue *queue = context_queue(bench->context);
    const int each = measurement->manner.has_transfers ? 3 : 1;
    const double start = clock_seconds(), seconds = measurement->seconds;
    for (int burst = 1;
         measurement->times.count < max_i64(1, measurement->least_runs) || clock_seconds() - start < seconds;) {
        double marks[3 * LONGEST_BURST + 1], queued[LONGEST_BURST + 1];
        TRY(report_progress(bench->reporter, measurement->task, (int64_t)((clock_seconds() - start) * 1e3),
                            (int64_t)(seconds * 1e3), err));
        TRY(bench->backend->mark(queue, err));
        queued[0] = clock_seconds() * 1e3;
        for (int i = 0; i < burst; i++) {
            TRY(launch(bench, measurement->manner, err));
            queued[i + 1] = clock_seconds() * 1e3;
        }
        TRY(bench->backend->take_marks(queue, marks, err));
        const double *at = marks;
        for (int i = 0; i < burst; i++, at += each) {
            PUSH(bench->arena, measurement->times, at[each] - at[0]);
            const double *begun = at + (each > 1);
            PUSH(bench->arena, measurement->phases,
                 (Phases){queued[i], queued[i + 1] - queued[i], queued[0] + at[0], begun[0] - at[0],
                          begun[1] - begun[0], at[each] - begun[1]});
        }
        burst = (int)fmax(1, fmin(LONGEST_BURST, fmin(200, seconds * 1e3) * burst / *at));
    }
    return KILN_OK;
}

typedef struct Lane {
    Bench bench;
    Measurement measurement;
    pthread_t thread;
    Status status;
    Error err;
} Lane;

static Status measure_lane(void *lane, Error *err)
{
    return bench_measure(&((Lane *)lane)->bench, &((Lane *)lane)->measurement, err);
}

static void *serve_lane(void *state)
{
    Lane *lane = state;
    lane->status = guarded(measure_lane, lane, &lane->err);
    return NULL;
}

/* The first runs on the caller's thread, and alone reports progress. */
Status bench_measure_together(const Bench *benches, int count, Measurement *measurement, double *seconds, Error *err)
{
    Lane *lanes = NEW_ARRAY(benches->arena, Lane, count);
    for (int i = 0; i < count; i++) {
        lanes[i] = (Lane){benches[i], *measurement};
        lanes[i].bench.reporter = i ? NULL : benches->reporter;
    }
    const double start = clock_seconds();
    int started = 1;
    while (started < count && !pthread_create(&lanes[started].thread, NULL, serve_lane, &lanes[started]))
        started++;
    serve_lane(lanes);
    for (int i = 1; i < started; i++)
        pthread_join(lanes[i].thread, NULL);
    *seconds = clock_seconds() - start;
    for (const Lane *lane = lanes; lane < lanes + started; lane++) {
        if (lane->status != KILN_OK)
            return fail(err, lane->status, "%s", lane->err.message);
        for (int i = 0; i < lane->measurement.times.count; i++) {
            PUSH(benches->arena, measurement->times, lane->measurement.times.items[i]);
            PUSH(benches->arena, measurement->phases, lane->measurement.phases.items[i]);
        }
    }
    return started == count ? KILN_OK
                            : fail(err, KILN_NO_MEMORY, "could not start %d threads; use fewer --streams", count);
}
