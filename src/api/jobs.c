/* The entry points of kiln/jobs.h, and the smaller jobs. */
#include <stdlib.h>
#include <string.h>

#include "api/job.h"
#include "cpu/cpu.h"
#include "graph/rewrite.h"
#include "kiln/jobs.h"
#include "precision/recipe.h"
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

Status spare_device_memory(const Job *job, const Model *model, EngineOptions *options, Error *err)
{
    options->device.most_workspace = 0;
    if (!job->settings.most_workspace || options->backend == &cpu_backend)
        return KILN_OK;
    Arena *scratch = arena_create(job->arena);
    EngineOptions lavish = *options;
    Engine *engine;
    Outline outline;
    TRY(route_parse(&lavish.device.route, "-attention=decomposed -fuse=off -reuse-memory=off", err));
    TRY(engine_create(scratch, model, &lavish, &engine, err));
    TRY(engine_outline(scratch, engine, options->shapes.max, &outline, err));
    if (outline_memory(&outline).workspace > job->settings.most_workspace)
        options->backend = &cpu_backend;
    arena_destroy(scratch);
    return KILN_OK;
}

Status note_bad_scales(Job *job, const Samples *samples, Error *err)
{
    if (narrowest_type(job->source.model, &(Route){0}) != KILN_I8)
        return KILN_OK;
    json_t *found;
    EngineOptions options = job->source.options;
    options.device.debug_dir = NULL;
    options.warns_outside_range = false;
    TRY(spare_device_memory(job, job->source.model, &options, err));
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
    const Samples *samples;
    bool has_warned;
    Runner runner;
    Table stems;
    Names written;
} Saving;

static Status run_and_hold(void *state, Arena *arena, const Sample *sample, Error *err)
{
    Saving *saving = state;
    Job *job = saving->job;
    const char *path = arena_format(job->arena, "%s/%s.npz", job->other, sample->stem);
    if (table_get_name(&saving->stems, sample->stem) || is_same_file(path, sample->path))
        return fail(err, KILN_BAD_DATA, "its outputs would overwrite %s; rename it, or choose another folder", path);
    table_set_name(job->arena, &saving->stems, sample->stem, saving);
    const char *faulty = saving->has_warned ? NULL : input_with_nan(arena, saving->samples, sample);
    if (faulty)
        report(&job->settings.reporter, KILN_LOG_WARNING,
               "%s: input \"%s\" holds NaN, and so may the outputs; replace it unless it is meant", sample->path,
               faulty);
    saving->has_warned |= faulty != NULL;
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
    Saving saving = {job, &samples};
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

static Status show_outputs(Job *job, Engine *engine, const Samples *samples, const Sample *sample, Error *err)
{
    Arena *scratch = arena_create(job->arena);
    Runner runner;
    NamedTensors outputs = {0};
    TRY(runner_create(scratch, engine, samples, &runner, err));
    TRY(runner_run(scratch, &runner, sample, &outputs, err));
    json_t *list = json_array();
    for (const NamedTensor *output = outputs.items; output < outputs.items + outputs.count; output++) {
        const Tensor *tensor = &output->tensor;
        json_t *values = json_array();
        for (int64_t i = 0; i < shape_count(&tensor->shape); i++)
            json_array_append_new(values, dtype_is_float(tensor->type) ? json_measure(tensor_get(tensor, i))
                                                                       : json_integer(tensor_get_integer(tensor, i)));
        json_array_append_new(list, json_pack("{so so so}", "name", json_name(output->name), "shape",
                                              json_shape(&tensor->shape), "values", values));
    }
    json_object_set_new(job->report, "outputs", list);
    arena_destroy(scratch);
    return KILN_OK;
}

static Status bench_job(Job *job, Error *err)
{
    Samples samples;
    Engine *engine;
    Sample first;
    TRY(source_samples(&job->source, job->settings.data, &samples, err));
    TRY(samples_read(job->arena, &samples, 0, &first, err));
    TRY(open_engine(job, &engine, err));
    json_object_set_new(job->report, "shapes",
                        describe_shapes(job->source.model, sample_shapes(job->arena, &samples, &first)));
    TRY(job->settings.shows_outputs ? show_outputs(job, engine, &samples, &first, err) : KILN_OK);
    return advise_on_shapes(
        &job->source, time_engine(job->arena, engine, first.inputs, &job->settings.timing, job->report, err), err);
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

/* ---- recipe ---- */

static Status recipe_job(Job *job, Error *err)
{
    const PrecisionOptions *lowering = &job->settings.lowering;
    const Recipe *recipe = NULL;
    const json_t *mix = NULL;
    TRY(job->settings.mixes && lowering->recipe
            ? mix_recipe_load(job->arena, lowering->recipe, &mix, err)
            : recipe_load(job->arena, lowering->recipe, lowering->precision == KILN_I8 ? KILN_I8 : KILN_E4M3, &recipe,
                          err));
    json_object_update(job->report, recipe ? recipe_config(recipe) : (json_t *)mix);
    return KILN_OK;
}

/* ---- Entry points ---- */

Status protect_inputs(const Job *job, const char *output, Error *err)
{
    const Settings *settings = &job->settings;
    const Names *weights = &job->source.model->data_files;
    const char *const outputs[] = {output, settings->page, settings->saved_recipe, settings->tuning.cache};
    const char *const inputs[] = {
        job->model,         output ? NULL : job->other, settings->reference,          settings->data,
        settings->validate, settings->lowering.recipe,  settings->tuning.routes_file, settings->timing_cache};
    for (int i = 0; i < COUNT_OF(outputs); i++) {
        for (int j = 0; outputs[i] && j < COUNT_OF(inputs) + weights->count; j++) {
            const char *input = j < COUNT_OF(inputs) ? inputs[j] : weights->items[j - COUNT_OF(inputs)];
            if (input && is_same_file(outputs[i], input))
                return fail(err, KILN_BAD_USAGE, "writing %s would overwrite the input %s; choose another name",
                            outputs[i], input);
        }
        for (int j = 0; outputs[i] && j < i; j++)
            if (outputs[j] && !strcmp(outputs[i], outputs[j]))
                return fail(err, KILN_BAD_USAGE, "%s is named for two outputs; choose another name", outputs[i]);
    }
    return KILN_OK;
}

typedef struct JobCall {
    JobWork *work;
    Job job;
} JobCall;

static Status start_job(void *state, Error *err)
{
    Job *job = &((JobCall *)state)->job;
    job->arena = arena_create(NULL);
    job->report = json_owned(job->arena, json_object());
    if (!job->settings.limits.score != !was_given(&job->settings, "max-drop"))
        return fail(err, KILN_BAD_USAGE, "--score and --max-drop go together");
    if (job->model && ((JobCall *)state)->work != tune_job) /* which may first have to find its settings */
        TRY(source_open(job->arena, job->model, &job->settings, &job->source, err));
    return ((JobCall *)state)->work(job, err);
}

static Status perform(JobWork *work, const char *model, const char *other, const kiln_options *options, char **report,
                      Error *err)
{
    JobCall call = {work, {.settings = settings_or_defaults(options), .model = model, .other = other}};
    const Status status = public_call(start_job, &call, err);
    if (report)
        *report = status == KILN_OK || status == KILN_CHECK_MISSED ? json_dumps(call.job.report, JSON_COMPACT) : NULL;
    json_take_starvation();
    public_destroy(call.job.arena);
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

kiln_status kiln_doctor(char **report, kiln_error *err)
{
    return perform(doctor_job, NULL, NULL, NULL, report, err);
}

kiln_status kiln_knobs(char **report, kiln_error *err)
{
    return perform(knobs_job, NULL, NULL, NULL, report, err);
}

kiln_status kiln_recipe(const kiln_options *options, char **report, kiln_error *err)
{
    return perform(recipe_job, NULL, NULL, options, report, err);
}

void kiln_report_free(char *report)
{
    free(report);
}
