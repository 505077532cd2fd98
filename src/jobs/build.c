#include "jobs/build.h"

#include <string.h>

#include "cuda/cuda.h"
#include "jobs/origin.h"
#include "jobs/preparation.h"
#include "jobs/slow_paths.h"
#include "jobs/state.h"
#include "onnx/onnx.h"
#include "precision/quantize/scales.h"

static bool is_eight_bit(DType type)
{
    return type == KILN_E4M3 || type == KILN_I8;
}

Destination build_destination(const Build *build)
{
    return (Destination){build->job->source.options, build->is_for_engine, build->job->settings.target,
                         build->predecessor};
}

Status build_check(Build *build, Error *err)
{
    Job *job = build->job;
    LoweredModel *lowered = &build->lowered;
    const Destination destination = build_destination(build);
    if (!lowered->judge)
        TRY(create_judge(job, &build->reference, &build->samples, &build->limits_on_data, &lowered->judge, err));
    TRY(candidate_engine(job->arena, &destination, &(Candidate){lowered->model}, &lowered->engine, err));
    TRY(candidate_compile(job->arena, &destination, lowered->engine, err));
    return judge_engine(job->arena, lowered->judge, lowered->engine, &lowered->verdict, err);
}

/* ---- Lowering ---- */

/* A recipe with blocks implies --weights. From here on that is the precision, and a given one is the rest. */
static Status settle_weights(Job *job, Error *err)
{
    PrecisionOptions *lowering = &job->settings.lowering;
    const bool has_other_codes = is_eight_bit(lowering->precision) || job->settings.mixes;
    if (lowering->recipe && !lowering->weights && !has_other_codes) {
        const Recipe *recipe;
        TRY(recipe_load(job->arena, lowering->recipe, KILN_NO_TYPE, &recipe, err));
        if (recipe_has_blocks(recipe) && recipe_type(recipe) != KILN_E4M3)
            lowering->weights = recipe_type(recipe);
    }
    if (!lowering->weights)
        return KILN_OK;
    if (has_other_codes || (lowering->precision && lowering->rest && lowering->precision != lowering->rest))
        return fail(err, KILN_BAD_USAGE, "--weights goes with one float type to compute in: fp32, tf32, fp16 or bf16");
    if (lowering->recovers || was_given(&job->settings, "weight-scales") || given_in_group(&job->settings, "INT8"))
        return fail(err, KILN_BAD_USAGE, "--weights goes without --recover, --weight-scales and the options of INT8");
    if (lowering->precision)
        lowering->rest = lowering->precision;
    lowering->precision = lowering->weights;
    return KILN_OK;
}

static Status check_usage(const Build *build, Error *err)
{
    const Settings *settings = &build->job->settings;
    const DType precision = settings->lowering.precision;
    const bool quantizes = is_eight_bit(precision) || settings->mixes || settings->lowering.weights;
    const char *for_codes = given_in_group(settings, "8 bits"), *for_int8 = given_in_group(settings, "INT8"),
               *for_floats = given_in_group(settings, "Autocast");
    if (for_codes && !quantizes)
        return fail(err, KILN_BAD_USAGE, "--%s goes with --precision fp8 or int8", for_codes);
    if (for_int8 && precision != KILN_I8 && !settings->mixes)
        return fail(err, KILN_BAD_USAGE, "--%s goes with --precision int8", for_int8);
    if (for_floats && !quantizes && precision != KILN_F16 && precision != KILN_BF16)
        return fail(err, KILN_BAD_USAGE, "--%s goes with a --precision of 16 bits or fewer", for_floats);
    if (settings->mixes && (!build->is_for_engine || settings->lowering.rest || settings->lowering.converts_ports))
        return fail(err, KILN_BAD_USAGE,
                    "--precision auto goes with build and tune, and without --rest or --convert-io");
    if (!settings->data && ((settings->mixes && !settings->lowering.recipe) || settings->lowering.recovers))
        return fail(err, KILN_BAD_USAGE, "%s needs --data", settings->mixes ? "--precision auto" : "--recover");
    return KILN_OK;
}

/* What the reference shares with the result excuses no error. An engine or another model shares nothing for sure. */
static DType type_of_limit(const Build *build)
{
    const Settings *settings = &build->job->settings;
    const Source *source = &build->job->source;
    DType precision = settings->lowering.precision;
    if (settings->mixes)
        precision = settings->lowering.recipe ? KILN_I8 : KILN_F16;
    if (settings->lowering.weights == KILN_I8) /* with a scale for each block, they are as fine as BF16 */
        precision = KILN_BF16;
    const DType lowered = narrowest_lowered_type(source->model, &source->options.device.route, precision);
    if (!settings->reference && !source->record)
        return lowered;
    if (settings->reference && has_four_bit_codes(source->model) &&
        (build->reference.saved_outputs || !has_four_bit_codes(build->reference.model)))
        return KILN_I4;
    return narrower_type(lowered, narrowest_type(source->model, &source->options.device.route));
}

static Status note_device(Build *build, Error *err)
{
    Arena *scratch = arena_create(build->job->arena);
    Engine *engine;
    TRY(engine_create(scratch, build->job->source.model, &build->job->source.options, &engine, err));
    build->device = arena_string(build->job->arena, announce_device(engine));
    arena_destroy(scratch);
    return KILN_OK;
}

Status build_open(Build *build, Error *err)
{
    Job *job = build->job;
    const Settings *settings = &job->settings;
    TRY(protect_inputs(job, err));
    /* Failing to write should not wait until the work is done. */
    Arena *probe = arena_create(job->arena);
    const char *const paths[] = {job->output, settings->page, settings->saved_recipe};
    for (int i = 0; i < COUNT_OF(paths); i++)
        if (paths[i])
            TRY(new_file_open(probe, paths[i], &(NewFile *){NULL}, err));
    arena_destroy(probe);

    TRY(open_samples(job, &build->samples, err));
    build->reference = job->source;
    if (settings->reference)
        TRY(open_reference(job, settings->reference, &build->reference, err));
    build->limits = settings->limits;
    build->limits.narrowest = type_of_limit(build);
    TRY(limits_match(&build->limits, build->reference.model, err));
    build->limits_on_data = build->limits;
    if (settings->validate) /* since calibration data seldom has labels */
        build->limits_on_data.score = NULL;
    build->lowered = (LoweredModel){job->source.model};
    return note_device(build, err);
}

/* One token can decide a transformer's answer, where an image's pixels are averaged. So by default linear layers are
 * not clipped, and are smoothed less, which leaves room in the channels that the data hardly lit. */
static Fitting linear_fitting(const Settings *settings)
{
    const Fitting *given = &settings->lowering.quantization.fitting;
    return (Fitting){was_given(settings, "calibrator") || was_given(settings, "percentile") ? given->calibrator
                                                                                            : BY_MAX,
                     was_given(settings, "smoothing") ? given->smoothing : 0.5};
}

/* Validation data is a check of its own, so by default all of the other data may then calibrate. */
double held_out_share(const Settings *settings)
{
    const double usual = 0.25;
    if (was_given(settings, "hold-out"))
        return settings->lowering.held_out_share;
    return settings->validate ? 0 : usual;
}

/* A file whose weights alone are quantized should not grow in all that is left. */
static DType default_rest(const Build *build)
{
    if (build->is_for_engine)
        return KILN_F16;
    if (!build->job->settings.lowering.weights)
        return KILN_F32;
    const DType own = narrowest_type(build->job->source.model, &(Route){0});
    return own == KILN_F16 || own == KILN_BF16 ? own : KILN_F32;
}

Status build_lower(Build *build, Error *err)
{
    Job *job = build->job;
    const Settings *settings = &job->settings;
    TRY(settle_weights(job, err));
    if (!build->predecessor)
        TRY(check_usage(build, err));
    if (settings->lowering.quantization.is_asymmetric)
        report(&settings->reporter, KILN_LOG_WARNING, "TensorRT will refuse asymmetric UINT8");
    TRY(build_open(build, err));
    if (!settings->lowering.precision && !settings->mixes)
        return build->is_unjudged ? KILN_OK : advise_on_shapes(&job->source, build_check(build, err), err);

    EngineOptions calibrating = job->source.options;
    calibrating.device = (DeviceOptions){settings->ordinal, settings->threads, .reporter = settings->reporter};
    calibrating.warns_outside_range = false;
    PrecisionOptions options = settings->lowering;
    options.rest = options.rest ? options.rest : default_rest(build);
    options.quantization.stores_codes |= build->is_for_engine;
    options.quantization.linear_fitting = linear_fitting(settings);
    options.quantization.validates_smoothing = !was_given(settings, "smoothing");
    options.has_int8_options = given_in_group(settings, "INT8");
    options.has_one_weight_scale = settings->weight_scales == PER_TENSOR;
    options.may_use_tf32 = calibrating.backend == &cuda_backend; /* whose rounding the CPU cannot check */
    TRY(spare_device_memory(job, job->source.model, &calibrating, err));
    options.time_limit = settings->time_limit;
    options.held_out_share = held_out_share(settings);
    options.has_own_limit = settings->limits.none || settings->limits.chosen.count || settings->limits.score;
    options.has_declared_shapes = settings->shapes.count || settings->opt_shapes.count || settings->max_shapes.count ||
                                  job->source.options.warns_outside_range;
    TRY(take_inventory(job->arena, &build->samples, &settings->reporter, &build->inventory, err));
    Version exact;
    TRY(as_reference(job, &build->reference, &exact, err));
    options.data = &build->samples;
    options.inventory = &build->inventory;
    options.limits = &build->limits_on_data;
    options.reference = (ReferenceModel){exact.model, exact.options, build->reference.saved_outputs};
    options.destination = build_destination(build);
    options.is_unjudged = build->is_unjudged;
    options.engine = &calibrating;
    TRY(advise_on_shapes(&job->source, precision_lower(job->arena, job->source.model, &options, &build->lowered, err),
                         err));
    if (build->is_for_engine && !build->predecessor)
        job->source.options.device.route = engine_options(build->lowered.engine)->device.route;
    return KILN_OK;
}

/* ---- Concluding ---- */

static Status validate(Build *build, Error *err)
{
    Job *job = build->job;
    LoweredModel *lowered = &build->lowered;
    Samples *samples = NEW(job->arena, Samples);
    TRY(source_samples(&job->source, job->settings.validate, samples, err));
    TRY(create_judge(job, &build->reference, samples, &build->limits, &lowered->judge, err));
    TRY(judge_engine(job->arena, lowered->judge, lowered->engine, &lowered->verdict, err));
    Inventory inventory;
    TRY(take_inventory(job->arena, samples, &job->settings.reporter, &inventory, err));
    const bool was_fitted = lowered->dependence || lowered->held_out_count;
    lowered->held_out_count = inventory.sample_count;
    lowered->dependence = NULL;
    if (was_fitted && inventory_repeats(&build->inventory, &inventory))
        lowered->dependence = "--validate repeats the batches of --data";
    return KILN_OK;
}

static void note_independence(const Build *build)
{
    const LoweredModel *lowered = &build->lowered;
    json_t *check = lowered->verdict.report;
    const bool is_verified = json_is_true(json_object_get(check, "verified"));
    json_object_set_new(check, "independent", json_boolean(is_verified && !lowered->dependence));
    if (is_verified && lowered->dependence)
        json_object_set_new(check, "why_not_independent", json_string(lowered->dependence));
    if (lowered->held_out_count)
        json_object_set_new(check, "held_out_samples", json_integer(lowered->held_out_count));
    if (lowered->calibration_count)
        json_object_set_new(check, "calibration_samples", json_integer(lowered->calibration_count));
    if (is_verified && lowered->dependence && lowered->verdict.passed)
        report(&build->job->settings.reporter, KILN_LOG_WARNING,
               "the check was not independent, since %s; other data may fare worse, and --validate will tell",
               lowered->dependence);
}

PageSubject build_page_subject(const Build *build)
{
    const LoweredModel *lowered = &build->lowered;
    return (PageSubject){lowered->model, lowered->engine, &build->reference, &build->samples, lowered->judge};
}

Status build_conclude(Build *build, Error *err)
{
    Job *job = build->job;
    const Verdict *verdict = &build->lowered.verdict;
    /* In a score's place on the other data, the default limit only guided the choices. */
    const bool is_up_to_score = build->limits.score && !build->limits.chosen.count;
    if (job->settings.validate && (verdict->passed || is_up_to_score))
        TRY(validate(build, err));
    note_independence(build);
    if (!build->is_unjudged)
        TRY(explain_miss(job, &build->reference, build->lowered.judge, &build->lowered.verdict, err));
    if (has_placeholder_scales(build->lowered.model)) {
        json_object_set_new(job->report, "placeholder_scales", json_true());
        report(&job->settings.reporter, KILN_LOG_WARNING,
               "the scales come from random inputs, so the result serves only for timing");
    }
    TRY(note_bad_scales(job, &build->samples, err));
    json_object_update(job->report, build->lowered.report);
    json_object_set(job->report, "mixes", build->lowered.mixes);
    json_object_set_new(job->report, "device", json_name(build->device));
    const Status status = conclude(job, verdict, err);
    const PageSubject subject = build_page_subject(build);
    if (job->settings.page)
        TRY(write_page(job, job->report, &subject, err));
    return status;
}

/* An engine is passed around, so it must not tell the names of the data's files. */
static void forget_samples(json_t *report)
{
    const char *key;
    json_t *value;
    json_object_del(report, "worst_samples");
    json_object_foreach(report, key, value) {
        forget_samples(value);
    }
    for (size_t i = 0; i < json_array_size(report); i++)
        forget_samples(json_array_get(report, i));
}

static json_t *make_record(const Job *job, const Engine *engine, const LoweredModel *lowered)
{
    const EngineOptions *options = engine_options(engine);
    const Model *model = lowered->model;
    json_t *record = json_pack(
        "{ss ss sb s{so so so} so}", "target", options->backend->target(engine_device(engine)), "route",
        route_text(job->arena, &options->device.route), "has_range", options->warns_outside_range, "shapes", "min",
        describe_shapes(model, options->shapes.min), "opt", describe_shapes(model, options->shapes.opt), "max",
        describe_shapes(model, options->shapes.max), "check", json_deep_copy(lowered->verdict.report));
    forget_samples(json_object_get(record, "check"));
    json_object_update(record, lowered->report);
    json_object_set_new(record, "state", describe_state(model));
    json_object_set_new(record, "tactics", selector_export_winners(engine_selector(engine)));
    if (has_placeholder_scales(model))
        json_object_set_new(record, "placeholder_scales", json_true());
    return json_owned(job->arena, record);
}

Status build_write_engine(Build *build, const char *path, Error *err)
{
    Job *job = build->job;
    Engine *engine = build->lowered.engine;
    if (job->settings.target) {
        const Destination destination = build_destination(build);
        TRY(engine_for_target(job->arena, &destination, build->lowered.model, build->lowered.engine, &engine, err));
        TRY(engine_compile(engine, err));
    }
    if (path == job->output)
        TRY(engine_cover_range(engine, err));
    build->kernels = engine_export_cache(job->arena, engine);
    const EngineFile file = {build->lowered.model, make_record(job, engine, &build->lowered), build->kernels};
    TRY(remember_origin(job, build->lowered.choices, file.record, err));
    const bool is_lowered = job->settings.mixes || job->settings.lowering.precision;
    TRY(remember_inputs(job->arena, &job->source, is_lowered ? &build->samples : NULL, file.record, err));
    json_object_set(job->report, "target", json_object_get(file.record, "target"));
    if (path == job->output) /* and not a sweep's own copy */
        json_object_set_new(job->report, "plain_share", json_real(warn_of_fallbacks(job->arena, engine)));
    return engine_file_write(job->arena, &file, path, err);
}

Status build_write(Build *build, Error *err)
{
    Job *job = build->job;
    if (build->lowered.recipe && (job->settings.saved_recipe || !is_stream(job->arena, job->output))) {
        const char *path = job->settings.saved_recipe ? job->settings.saved_recipe
                                                      : arena_format(job->arena, "%s.recipe.json", job->output);
        const char *text =
            arena_format(job->arena, "%s\n", json_text(job->arena, build->lowered.recipe, JSON_INDENT(2)));
        TRY(file_write(job->arena, path, text, strlen(text), err));
        json_object_set_new(job->report, "recipe", json_name(path));
    }
    json_object_set_new(job->report, "output", json_name(job->output));
    if (!build->is_for_engine)
        return onnx_write(build->lowered.model, job->output, err);
    warn_of_slow_layers(job->arena, build->lowered.engine);
    return build_write_engine(build, job->output, err);
}

/* ---- The jobs ---- */

static Status lower_and_write(Build *build, Error *err)
{
    Job *job = build->job;
    TRY(build_lower(build, err));
    TRY(build_conclude(build, err));
    if (job->settings.build_seconds > 0) {
        const Samples random = samples_invent(job->arena, build->lowered.model, job->source.options.shapes.opt);
        const TimingOptions timing = {job->settings.build_seconds / 2, job->settings.build_seconds, .is_brief = true};
        TRY(time_engine(job->arena, build->lowered.engine, random.invented, &timing, job->report, err));
    }
    return build_write(build, err);
}

Status build_job(Job *job, Error *err)
{
    return lower_and_write(&(Build){job, .is_for_engine = true}, err);
}

Status quantize_job(Job *job, Error *err)
{
    const PrecisionOptions *lowering = &job->settings.lowering;
    if (!is_eight_bit(lowering->precision) && !lowering->weights && !lowering->recipe)
        return fail(err, KILN_BAD_USAGE, "quantize needs --precision fp8 or int8, or --weights int4 or int8");
    return lower_and_write(&(Build){job}, err);
}

Status autocast_job(Job *job, Error *err)
{
    DType *precision = &job->settings.lowering.precision;
    *precision = *precision || job->settings.mixes ? *precision : KILN_F16;
    if (*precision != KILN_F16 && *precision != KILN_BF16)
        return fail(err, KILN_BAD_USAGE, "autocast takes --precision fp16 or bf16");
    return lower_and_write(&(Build){job}, err);
}
