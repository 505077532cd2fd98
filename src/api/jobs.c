/* The entry points of kiln/jobs.h, and the smaller jobs. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "api/job.h"
#include "graph/rewrite.h"
#include "kiln/jobs.h"
#include "precision/scales.h"
#include "precision/tensorrt.h"

/* ---- Shared steps ---- */

static Status note_narrowest(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    DType *narrowest = state;
    const bool is_quantized =
        node_is_any(node, " ConvInteger DequantizeLinear MatMulInteger QLinearConv QLinearMatMul ");
    const DType type = is_quantized ? KILN_I8 : node_output(node, 0) ? node_output(node, 0)->type : KILN_NO_TYPE;
    if ((is_quantized || dtype_is_float(type)) && default_rel_limit(type) > default_rel_limit(*narrowest))
        *narrowest = type;
    return KILN_OK;
}

DType narrowest_type(const Model *model, const Route *route)
{
    DType narrowest = route_is(route, KNOB_TF32, "on") ? KILN_F16 : KILN_F32; /* which have the same mantissa */
    graph_visit(model->graph, note_narrowest, &narrowest, &(Error){0});
    return narrowest;
}

Status open_samples(Job *job, Samples *samples, Error *err)
{
    if (!job->settings.data)
        report(&job->settings.reporter, KILN_LOG_WARNING,
               "there is no --data, so random inputs stand in and the result is unverified");
    return source_samples(&job->source, job->settings.data, samples, err);
}

Status conclude(Job *job, const Verdict *verdict, Error *err)
{
    json_object_set(job->report, "check", verdict->report);
    return verdict->passed ? KILN_OK
                           : fail(err, KILN_CHECK_MISSED, "the accuracy check was missed: %s", verdict->summary);
}

Status note_bad_scales(Job *job, const Samples *samples, Error *err)
{
    if (narrowest_type(job->source.model, &(Route){0}) != KILN_I8)
        return KILN_OK;
    json_t *found;
    EngineOptions options = job->source.options;
    options.device.debug_dir = NULL;
    options.warns_outside_range = false;
    TRY(find_bad_scales(job->arena, job->source.model, samples, &options, &found, err));
    json_object_set(job->report, "bad_scales", found);
    return KILN_OK;
}

Status conclude_on_tensorrt(Job *job, const Model *model, const char *remedy, Error *err)
{
    json_t *refusals = tensorrt_refusals(job->arena, model);
    json_object_set(job->report, "tensorrt", refusals);
    if (!json_array_size(refusals))
        return KILN_OK;
    return fail(err, KILN_CHECK_MISSED, "TensorRT's rules are broken %zu time(s); %s", json_array_size(refusals),
                remedy);
}

Status open_engine(Job *job, Engine **engine, Error *err)
{
    TRY(source_engine(job->arena, &job->source, engine, err));
    json_object_set_new(job->report, "device", json_name(announce_device(*engine)));
    return KILN_OK;
}

/* ---- run ---- */

typedef struct Saving {
    Job *job;
    Runner runner;
    Table stems;
    Names written;
} Saving;

static bool is_same_file(const char *a, const char *b)
{
    struct stat first, second;
    return !stat(a, &first) && !stat(b, &second) && first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

static Status run_and_hold(void *state, Arena *arena, const Sample *sample, Error *err)
{
    Saving *saving = state;
    Job *job = saving->job;
    const char *path = arena_format(job->arena, "%s/%s.npz", job->other, sample->stem);
    if (table_get_name(&saving->stems, sample->stem) || is_same_file(path, sample->path))
        return fail(err, KILN_BAD_DATA, "its outputs would overwrite %s; rename it, or choose another folder", path);
    table_set_name(job->arena, &saving->stems, sample->stem, saving);
    NamedTensors outputs = {0};
    TRY(runner_run(arena, &saving->runner, sample, &outputs, err));
    TRY(folder_create(arena, job->other, err));
    PUSH(job->arena, saving->written, path);
    return npz_write(arena, pending_file(job->arena, path), outputs.items, outputs.count, err);
}

/* No file takes its name until every batch has run. */
static Status run_job(Job *job, Error *err)
{
    if (!job->settings.data && job->source.model->graph->inputs.count)
        return fail(err, KILN_BAD_USAGE, "run needs --data");
    Samples samples;
    Engine *engine;
    Saving saving = {job};
    TRY(source_samples(&job->source, job->settings.data, &samples, err));
    TRY(open_engine(job, &engine, err));
    TRY(runner_create(job->arena, engine, &samples, &saving.runner, err));
    TRY(samples_visit(job->arena, &samples, &job->settings.reporter, "Running", run_and_hold, &saving, err));
    for (int i = 0; i < saving.written.count; i++)
        TRY(pending_file_commit(job->arena, saving.written.items[i], err));
    json_object_set_new(job->report, "files", json_names(&saving.written));
    return KILN_OK;
}

/* ---- bench ---- */

static Status bench_job(Job *job, Error *err)
{
    Samples samples;
    Engine *engine;
    TRY(source_samples(&job->source, NULL, &samples, err));
    TRY(open_engine(job, &engine, err));
    json_object_set_new(job->report, "shapes", describe_shapes(job->source.model, job->source.options.shapes.opt));
    return advise_on_shapes(
        &job->source, time_engine(job->arena, engine, samples.invented, &job->settings.timing, job->report, err), err);
}

/* ---- knobs ---- */

static Status knobs_job(Job *job, Error *err)
{
    (void)err;
    json_t *list = json_array();
    for (Knob knob = 0; knob < KNOB_COUNT; knob++) {
        const KnobInfo *info = knob_info(knob);
        Text allowed = text_create(job->arena);
        for (int i = 0; info->values[i]; i++)
            text_format(&allowed, "%s%s", i ? "|" : "", info->values[i]);
        json_array_append_new(list, json_pack("{ss+ ss++++ ss ss}", "option", "-", info->name, "allowed_values", "-",
                                              info->name, "=[", allowed.chars, "]", "default_value", info->values[0],
                                              "help", info->help));
    }
    json_object_update_new(job->report, json_pack("{ss so}", "tuner_version", KILN_VERSION, "tuner_options", list));
    return KILN_OK;
}

/* ---- Entry points ---- */

typedef struct Call {
    JobWork *work;
    Job job;
} Call;

static Status start_job(void *state, Error *err)
{
    Job *job = &((Call *)state)->job;
    job->arena = arena_create(NULL);
    job->report = json_owned(job->arena, json_object());
    if (!job->settings.limits.score != !was_given(&job->settings, "max-drop"))
        return fail(err, KILN_BAD_USAGE, "--score and --max-drop go together");
    if (job->model && ((Call *)state)->work != tune_job) /* which may first have to find its settings */
        TRY(source_open(job->arena, job->model, &job->settings, &job->source, err));
    return ((Call *)state)->work(job, err);
}

static Status perform(JobWork *work, const char *model, const char *other, const kiln_options *options, char **report,
                      Error *err)
{
    Call call = {work, {.settings = settings_or_defaults(options), .model = model, .other = other}};
    const Status status = public_call(start_job, &call, err);
    if (report)
        *report = status == KILN_OK || status == KILN_CHECK_MISSED ? json_dumps(call.job.report, JSON_COMPACT) : NULL;
    arena_destroy(call.job.arena);
    return status;
}

kiln_status kiln_build(const char *model, const char *output, const kiln_options *options, char **report,
                       kiln_error *err)
{
    return perform(build_job, model, output, options, report, err);
}

kiln_status kiln_autocast(const char *model, const char *output, const kiln_options *options, char **report,
                          kiln_error *err)
{
    return perform(autocast_job, model, output, options, report, err);
}

kiln_status kiln_tune(const char *model, const char *output, const kiln_options *options, char **report,
                      kiln_error *err)
{
    return perform(tune_job, model, output, options, report, err);
}

kiln_status kiln_quantize(const char *model, const char *output, const kiln_options *options, char **report,
                          kiln_error *err)
{
    return perform(quantize_job, model, output, options, report, err);
}

kiln_status kiln_repair(const char *model, const char *output, const kiln_options *options, char **report,
                        kiln_error *err)
{
    return perform(repair_job, model, output, options, report, err);
}

kiln_status kiln_run(const char *model, const char *folder, const kiln_options *options, char **report, kiln_error *err)
{
    return perform(run_job, model, folder, options, report, err);
}

kiln_status kiln_compare(const char *model, const char *reference, const kiln_options *options, char **report,
                         kiln_error *err)
{
    return perform(compare_job, model, reference, options, report, err);
}

kiln_status kiln_bench(const char *model, const kiln_options *options, char **report, kiln_error *err)
{
    return perform(bench_job, model, NULL, options, report, err);
}

kiln_status kiln_inspect(const char *model, const kiln_options *options, char **report, kiln_error *err)
{
    return perform(inspect_job, model, NULL, options, report, err);
}

kiln_status kiln_knobs(char **report, kiln_error *err)
{
    return perform(knobs_job, NULL, NULL, NULL, report, err);
}

void kiln_report_free(char *report)
{
    free(report);
}
