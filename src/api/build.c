/* The jobs that rewrite a model and check it: build, quantize and repair. */
#include <math.h>
#include <string.h>

#include "api/job.h"
#include "cuda/cuda.h"
#include "onnx/onnx.h"
#include "precision/precision.h"
#include "precision/repair.h"

typedef struct Build {
    Job *job;
    bool is_for_engine;
    Source reference;
    Samples samples;
    Limits limits;
    Judge *judge;
    Engine *engine; /* of the last candidate */
    const char *device;
} Build;

/* An engine is measured as it ships. ONNX is measured with every node's result rounded, as another runtime may run it.
 */
static Status check_candidate(void *state, Arena *arena, const Model *candidate, Verdict *verdict, Error *err)
{
    Build *build = state;
    EngineOptions options = build->job->source.options;
    if (!build->is_for_engine)
        options.device.route = route_reference();
    TRY(engine_create(arena, candidate, &options, &build->engine, err));
    if (!build->device)
        build->device = arena_string(build->job->arena, announce_device(build->engine));
    if (build->is_for_engine && !build->job->settings.target)
        TRY(engine_compile(build->engine, err));
    return judge_engine(arena, build->judge, build->engine, verdict, err);
}

static Status open_judge(Build *build, Error *err)
{
    Job *job = build->job;
    const Settings *settings = &job->settings;
    TRY(open_samples(job, &build->samples, err));
    build->reference = job->source;
    if (settings->reference)
        TRY(source_open(job->arena, settings->reference, settings, &build->reference, err));
    build->limits = settings->limits;
    build->limits.default_rel =
        fmax(default_rel_limit(narrowest_type(job->source.model, &job->source.options.device.route)),
             default_rel_limit(settings->precision ? settings->precision : KILN_F32));
    return create_judge(job, &build->reference, &build->samples, &build->limits, &build->judge, err);
}

static Status validate(Build *build, Verdict *verdict, Error *err)
{
    Job *job = build->job;
    Samples *samples = NEW(job->arena, Samples);
    TRY(source_samples(&job->source, job->settings.validate, samples, err));
    TRY(create_judge(job, &build->reference, samples, &build->limits, &build->judge, err));
    return judge_engine(job->arena, build->judge, build->engine, verdict, err);
}

static bool is_eight_bit(DType type)
{
    return type == KILN_E4M3 || type == KILN_I8;
}

static Status lower_and_check(Build *build, LoweredModel *lowered, Error *err)
{
    Job *job = build->job;
    const Settings *settings = &job->settings;
    if ((settings->recipe || settings->rest) && !is_eight_bit(settings->precision))
        return fail(err, KILN_BAD_USAGE, "--recipe and --rest go with --precision fp8 or int8");
    if (settings->int8_option && settings->precision != KILN_I8)
        return fail(err, KILN_BAD_USAGE, "--%s goes with --precision int8", settings->int8_option);
    if (settings->quantization.is_asymmetric)
        report(&settings->reporter, KILN_LOG_WARNING, "TensorRT will refuse asymmetric UINT8");
    /* Failing to write should not wait until the work is done. */
    Arena *probe = arena_create(job->arena);
    TRY(new_file_open(probe, job->other, &(NewFile *){NULL}, err));
    arena_destroy(probe);

    EngineOptions calibrating = job->source.options;
    calibrating.device = (DeviceOptions){settings->ordinal, settings->threads, .reporter = settings->reporter};
    calibrating.warns_outside_range = false;
    const DType usual_rest = build->is_for_engine ? KILN_F16 : KILN_F32;
    PrecisionOptions options = {settings->precision,
                                settings->rest ? settings->rest : usual_rest,
                                .quantization = settings->quantization,
                                .has_one_weight_scale = settings->weight_scales == PER_TENSOR,
                                .calibration = &build->samples,
                                .engine = &calibrating,
                                .check = check_candidate,
                                .check_state = build};
    /* A ModelOpt config means what it does there: the largest magnitude, and nothing else. */
    if (settings->recipe && strcmp(settings->recipe, "default") != 0 && !settings->int8_option)
        options.quantization =
            (Quantization){.stores_codes = settings->quantization.stores_codes, BY_MAX, .keeps_biases = true};
    options.quantization.type = settings->precision;
    options.quantization.stores_codes |= build->is_for_engine;
    if (is_eight_bit(settings->precision))
        TRY(recipe_load(job->arena, settings->recipe, settings->precision, &options.recipe, err));
    TRY(open_judge(build, err));
    *lowered = (LoweredModel){job->source.model};
    TRY(settings->precision ? precision_lower(job->arena, job->source.model, &options, lowered, err)
                            : check_candidate(build, job->arena, lowered->model, &lowered->verdict, err));
    if (settings->validate && lowered->verdict.passed)
        TRY(validate(build, &lowered->verdict, err));
    TRY(note_bad_scales(job, &build->samples, err));
    json_object_update(job->report, lowered->report);
    json_object_set_new(job->report, "device", json_name(build->device));
    return conclude(job, &lowered->verdict, err);
}

static Status note_output(Job *job, Status written)
{
    json_object_set_new(job->report, "output", json_name(job->other));
    return written;
}

Status quantize_job(Job *job, Error *err)
{
    if (!is_eight_bit(job->settings.precision))
        return fail(err, KILN_BAD_USAGE, "quantize needs --precision fp8 or int8");
    LoweredModel lowered = {0};
    TRY(advise_on_shapes(&job->source, lower_and_check(&(Build){job}, &lowered, err), err));
    return note_output(job, onnx_write(lowered.model, job->other, err));
}

/* The stripped model takes the place of the one given, as what is quantized and as the reference. */
static Status quantize_afresh(Job *job, Model *mended, LoweredModel *lowered, Error *err)
{
    Samples samples;
    TRY(open_samples(job, &samples, err));
    TRY(note_bad_scales(job, &samples, err));
    json_t *bad_scales = json_owned(job->arena, json_incref(json_object_get(job->report, "bad_scales")));
    TRY(strip_quantization(mended, &job->source.options, err));
    job->source.model = mended;
    job->settings.precision = job->settings.precision ? job->settings.precision : KILN_I8;
    const Status status = lower_and_check(&(Build){job}, lowered, err);
    json_object_del(job->report, "bad_scales");
    json_object_set(job->report, "replaced_bad_scales", bad_scales);
    return status;
}

static Status check_mended(Job *job, LoweredModel *lowered, Error *err)
{
    Build build = {job};
    TRY(open_judge(&build, err));
    TRY(check_candidate(&build, job->arena, lowered->model, &lowered->verdict, err));
    return conclude(job, &lowered->verdict, err);
}

/* What the exact rewrites achieve is written even if rules are still broken. */
Status repair_job(Job *job, Error *err)
{
    const Settings *settings = &job->settings;
    if (settings->precision ? !is_eight_bit(settings->precision) || !settings->data
                            : settings->int8_option && !settings->data)
        return fail(err, KILN_BAD_USAGE, "to quantize afresh, repair needs --data, and a precision of int8 or fp8");
    LoweredModel lowered = {model_clone(job->arena, job->source.model)};
    TRY(repair_exactly(lowered.model, &job->source.options, err));
    const Status status =
        settings->data ? quantize_afresh(job, lowered.model, &lowered, err) : check_mended(job, &lowered, err);
    TRY(advise_on_shapes(&job->source, status, err));
    TRY(onnx_write(lowered.model, job->other, err));
    note_output(job, KILN_OK);
    return conclude_on_tensorrt(job, lowered.model,
                                settings->data ? "those nodes could not be stripped" : "give --data to quantize afresh",
                                err);
}

static json_t *make_record(const Job *job, const Engine *engine, const LoweredModel *lowered)
{
    const EngineOptions *options = engine_options(engine);
    const Model *model = lowered->model;
    json_t *record = json_pack(
        "{ss ss sb s{so so so} sO}", "target", options->backend->target(engine_device(engine)), "route",
        route_text(job->arena, &options->device.route), "has_range", options->warns_outside_range, "shapes", "min",
        describe_shapes(model, options->shapes.min), "opt", describe_shapes(model, options->shapes.opt), "max",
        describe_shapes(model, options->shapes.max), "check", lowered->verdict.report);
    json_object_update(record, lowered->report);
    return json_owned(job->arena, record);
}

Status build_job(Job *job, Error *err)
{
    Build build = {job, .is_for_engine = true};
    LoweredModel lowered = {0};
    TRY(advise_on_shapes(&job->source, lower_and_check(&build, &lowered, err), err));
    warn_of_slow_layers(job->arena, build.engine);
    if (job->settings.target) {
        EngineOptions options = job->source.options;
        options.backend = &cuda_backend;
        options.device.target = job->settings.target;
        TRY(engine_create(job->arena, lowered.model, &options, &build.engine, err));
        TRY(engine_compile(build.engine, err));
    }
    const EngineFile file = {lowered.model, make_record(job, build.engine, &lowered),
                             engine_export_cache(job->arena, build.engine)};
    json_object_set(job->report, "target", json_object_get(file.record, "target"));
    return note_output(job, engine_file_write(job->arena, &file, job->other, err));
}
