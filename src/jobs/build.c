#include "jobs/build.h"

#include <math.h>
#include <string.h>

#include "cuda/cuda.h"
#include "jobs/preparation.h"
#include "jobs/slow_paths.h"
#include "onnx/onnx.h"
#include "tune/tactics.h"

/* ---- Candidates ---- */

static bool is_eight_bit(DType type)
{
    return type == KILN_E4M3 || type == KILN_I8;
}

static Status create_for_target(Arena *arena, const Build *build, const Model *model, EngineOptions options,
                                Engine **engine, Error *err)
{
    options.backend = &cuda_backend;
    options.device.target = build->job->settings.target;
    return engine_create(arena, model, &options, engine, err);
}

static Status time_candidate(Arena *arena, const Build *build, const Candidate *candidate, Error *err)
{
    const EngineOptions *options = engine_options(build->engine);
    Arena *scratch = arena_create(arena);
    Engine *engine = build->engine;
    if (build->job->settings.target)
        TRY(create_for_target(scratch, build, candidate->model, *options, &engine, err));
    const Samples random = samples_invent(scratch, engine_model(engine), options->shapes.opt);
    TRY(time_nodes(scratch, engine, random.invented, candidate->timing, err));
    arena_destroy(scratch);
    return KILN_OK;
}

/* An engine is measured as it ships. ONNX is measured with every node's result rounded, as another runtime may run it.
 */
static Status create_for_candidate(Arena *arena, const Build *build, const Candidate *candidate, Engine **engine,
                                   Error *err)
{
    EngineOptions options = build->job->source.options;
    if (!build->is_for_engine)
        options.device.route = route_reference();
    TRY(route_parse(&options.device.route, candidate->has_tf32 ? "-tf32=on" : "", err));
    return engine_create(arena, candidate->model, &options, engine, err);
}

/* A load of a small engine can be 2% slower than the next, so each side has several, and its best counts. */
static Status race_candidate(void *state, Arena *arena, const Candidate *rival, double *ratio, Error *err)
{
    enum { MOST_ENGINES = 6, SMALL_BYTES = 256 << 20 };
    const double seconds = 0.8;
    const Build *build = state;
    const Shape *shapes = build->job->source.options.shapes.opt;
    Outline outline;
    TRY(engine_outline(arena, build->engine, shapes, &outline, err));
    const Memory memory = outline_memory(&outline);
    const int count = memory.weights + memory.ports + memory.workspace <= SMALL_BYTES ? MOST_ENGINES : 2;
    Engine *engines[MOST_ENGINES] = {build->engine};
    for (int i = 1; i < count; i++) {
        TRY(i % 2 ? create_for_candidate(arena, build, rival, &engines[i], err)
                  : engine_create(arena, engine_model(build->engine), engine_options(build->engine), &engines[i], err));
        TRY(tune_and_compile(arena, engines[i], err));
    }
    double milliseconds[MOST_ENGINES], least[] = {INFINITY, INFINITY};
    TRY(time_in_turn(arena, engines, count, samples_invent(arena, rival->model, shapes).invented, seconds / count,
                     milliseconds, err));
    for (int i = 0; i < count; i++)
        least[i % 2] = fmin(least[i % 2], milliseconds[i]);
    *ratio = least[0] / least[1];
    return KILN_OK;
}

static Status check_candidate(void *state, Arena *arena, const Candidate *candidate, Verdict *verdict, Error *err)
{
    Build *build = state;
    TRY(create_for_candidate(arena, build, candidate, &build->engine, err));
    if (!build->device)
        build->device = arena_string(build->job->arena, announce_device(build->engine));
    if (build->is_for_engine && !build->job->settings.target && (candidate->is_final || candidate->timing))
        TRY(tune_and_compile(arena, build->engine, err));
    if (candidate->timing)
        TRY(time_candidate(arena, build, candidate, err));
    const bool holds_out = build->judge_of_scales && is_eight_bit(narrowest_type(candidate->model, &(Route){0}));
    return judge_engine(arena, holds_out ? build->judge_of_scales : build->judge, build->engine, verdict, err);
}

Status build_check(Build *build, Error *err)
{
    return check_candidate(build, build->job->arena, &(Candidate){build->lowered.model, .is_final = true},
                           &build->lowered.verdict, err);
}

/* ---- Lowering ---- */

static Status check_usage(const Build *build, Error *err)
{
    const Settings *settings = &build->job->settings;
    const DType precision = settings->lowering.precision;
    const bool quantizes = is_eight_bit(precision) || settings->mixes;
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

Status build_open(Build *build, Error *err)
{
    Job *job = build->job;
    const Settings *settings = &job->settings;
    TRY(protect_inputs(job, job->other, err));
    /* Failing to write should not wait until the work is done. */
    Arena *probe = arena_create(job->arena);
    const char *const paths[] = {job->other, settings->page, settings->saved_recipe};
    for (int i = 0; i < COUNT_OF(paths); i++)
        TRY(paths[i] ? new_file_open(probe, paths[i], &(NewFile *){NULL}, err) : KILN_OK);
    arena_destroy(probe);

    TRY(open_samples(job, &build->samples, err));
    build->samples.refuses_nan = settings->lowering.precision || settings->mixes;
    build->reference = job->source;
    if (settings->reference)
        TRY(open_reference(job, settings->reference, &build->reference, err));
    const DType precision =
        settings->mixes ? (settings->lowering.recipe ? KILN_I8 : KILN_F16) : settings->lowering.precision;
    build->limits = settings->limits;
    build->limits.default_rel =
        fmax(default_rel_limit(narrowest_type(job->source.model, &job->source.options.device.route)),
             default_rel_limit(precision ? precision : KILN_F32));
    build->lowered = (LoweredModel){job->source.model};
    build->judged = build->samples;
    /* A search goes right up to the limit, and the batches that set the scales flatter them. A user's score and saved
     * outputs expect every batch. */
    if (settings->mixes && !settings->limits.score && !settings->reference && samples_count(&build->samples) >= 4) {
        build->samples.share = EVEN_BATCHES;
        build->held_out = build->judged;
        build->held_out.share = ODD_BATCHES;
        TRY(create_judge(job, &build->reference, &build->held_out, &build->limits, &build->judge_of_scales, err));
    }
    return create_judge(job, &build->reference, &build->judged, &build->limits, &build->judge, err);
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

Status build_lower(Build *build, Error *err)
{
    Job *job = build->job;
    const Settings *settings = &job->settings;
    TRY(check_usage(build, err));
    if (settings->lowering.quantization.is_asymmetric)
        report(&settings->reporter, KILN_LOG_WARNING, "TensorRT will refuse asymmetric UINT8");
    TRY(build_open(build, err));
    if (!settings->lowering.precision && !settings->mixes)
        return advise_on_shapes(&job->source, build_check(build, err), err);

    EngineOptions calibrating = job->source.options;
    calibrating.device = (DeviceOptions){settings->ordinal, settings->threads, .reporter = settings->reporter};
    calibrating.warns_outside_range = false;
    PrecisionOptions options = settings->lowering;
    options.rest = options.rest ? options.rest : build->is_for_engine ? KILN_F16 : KILN_F32;
    options.quantization.stores_codes |= build->is_for_engine;
    options.is_for_engine = build->is_for_engine;
    options.quantization.linear_fitting = linear_fitting(settings);
    options.has_int8_options = given_in_group(settings, "INT8");
    options.has_one_weight_scale = settings->weight_scales == PER_TENSOR;
    options.may_use_tf32 = calibrating.backend == &cuda_backend; /* whose rounding the CPU cannot check */
    TRY(spare_device_memory(job, job->source.model, &calibrating, err));
    options.time_limit = settings->time_limit;
    options.calibration = &build->samples;
    options.engine = &calibrating;
    options.check = check_candidate;
    options.race = calibrating.backend == &cuda_backend && !settings->target ? race_candidate : NULL;
    options.check_state = build;
    TRY(advise_on_shapes(&job->source, precision_lower(job->arena, job->source.model, &options, &build->lowered, err),
                         err));
    if (build->is_for_engine)
        job->source.options.device.route = engine_options(build->engine)->device.route;
    return KILN_OK;
}

/* ---- Concluding ---- */

Status build_conclude(Build *build, Error *err)
{
    Job *job = build->job;
    Verdict *verdict = &build->lowered.verdict;
    if (job->settings.validate && verdict->passed) {
        Samples *samples = NEW(job->arena, Samples);
        TRY(source_samples(&job->source, job->settings.validate, samples, err));
        TRY(create_judge(job, &build->reference, samples, &build->limits, &build->judge, err));
        TRY(judge_engine(job->arena, build->judge, build->engine, verdict, err));
    }
    TRY(note_bad_scales(job, &build->samples, err));
    json_object_update(job->report, build->lowered.report);
    json_object_set(job->report, "mixes", build->lowered.mixes);
    json_object_set_new(job->report, "device", json_name(build->device));
    const Status status = conclude(job, verdict, err);
    if (job->settings.page)
        TRY(write_page(job, build->lowered.model, build->engine, &build->reference, &build->samples, err));
    return status;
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
    if (engine_selector(engine))
        json_object_set_new(record, "tactics", selector_export_winners(engine_selector(engine)));
    return json_owned(job->arena, record);
}

Status build_write_engine(Build *build, const char *path, Error *err)
{
    Job *job = build->job;
    Engine *engine = build->engine;
    if (job->settings.target) {
        TRY(create_for_target(job->arena, build, build->lowered.model, *engine_options(engine), &engine, err));
        TRY(engine_compile(engine, err));
    }
    const EngineFile file = {build->lowered.model, make_record(job, engine, &build->lowered),
                             engine_export_cache(job->arena, engine)};
    const bool is_lowered = job->settings.mixes || job->settings.lowering.precision;
    TRY(remember_inputs(job->arena, &job->source, is_lowered ? &build->samples : NULL, file.record, err));
    json_object_set(job->report, "target", json_object_get(file.record, "target"));
    if (path == job->other) /* and not a sweep's own copy */
        json_object_set_new(job->report, "plain_share", json_real(warn_of_fallbacks(job->arena, engine)));
    return engine_file_write(job->arena, &file, path, err);
}

Status build_write(Build *build, Error *err)
{
    Job *job = build->job;
    if (build->lowered.recipe && (job->settings.saved_recipe || !is_stream(job->arena, job->other))) {
        const char *path = job->settings.saved_recipe ? job->settings.saved_recipe
                                                      : arena_format(job->arena, "%s.recipe.json", job->other);
        const char *text =
            arena_format(job->arena, "%s\n", json_text(job->arena, build->lowered.recipe, JSON_INDENT(2)));
        TRY(file_write(job->arena, path, text, strlen(text), err));
        json_object_set_new(job->report, "recipe", json_name(path));
    }
    json_object_set_new(job->report, "output", json_name(job->other));
    if (!build->is_for_engine)
        return onnx_write(build->lowered.model, job->other, err);
    warn_of_slow_layers(job->arena, build->engine);
    return build_write_engine(build, job->other, err);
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
        TRY(time_engine(job->arena, build->engine, random.invented, &timing, job->report, err));
    }
    return build_write(build, err);
}

Status build_job(Job *job, Error *err)
{
    return lower_and_write(&(Build){job, .is_for_engine = true}, err);
}

Status quantize_job(Job *job, Error *err)
{
    if (!is_eight_bit(job->settings.lowering.precision))
        return fail(err, KILN_BAD_USAGE, "quantize needs --precision fp8 or int8");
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
