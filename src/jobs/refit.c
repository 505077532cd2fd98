/* The job that puts new weights in an engine. It builds the new model with the engine's options, and repeats each
 * choice that the engine's own data and weights had made, so that the engine's kernels and tactics serve again. */
#include <math.h>
#include <string.h>

#include "jobs/build.h"
#include "jobs/origin.h"
#include "jobs/state.h"

/* ---- The new model, as the engine's was ---- */

static bool is_for_refit(const kiln_option_info *option)
{
    return strstr(option->jobs, "refit");
}

/* The engine's options, and then the user's. */
static Status gather_settings(const Job *job, const json_t *origin, Settings *settings, Error *err)
{
    *settings = settings_or_defaults(NULL);
    settings->arena = job->arena;
    settings->reporter = job->settings.reporter;
    const bool keeps_limits = !was_given(&job->settings, "max-error") && !job->settings.limits.score;
    TRY(add_context(err, recall_options(origin, keeps_limits, settings, err), "%s", job->model));
    for (int i = 0; i < job->settings.given.count; i++) {
        const Assignment *given = &job->settings.given.items[i];
        if (is_for_refit(given->option))
            TRY(settings_assign(settings, given->option->name, given->value, err));
    }
    return KILN_OK;
}

/* An engine stays one for its own target, whatever this machine has. */
static Status keep_target(const Job *job, Settings *settings, Error *err)
{
    const char *target = json_string_value(json_object_get(job->source.record, "target"));
    if (!target || !strcmp(target, "cpu")) {
        settings->device = CPU_DEVICE;
        return KILN_OK;
    }
    Arena *scratch = arena_create(job->arena);
    Engine *engine;
    TRY(engine_create(scratch, job->source.model, &job->source.options, &engine, err));
    const bool is_here = !strcmp(engine_options(engine)->backend->target(engine_device(engine)), target);
    arena_destroy(scratch);
    return is_here ? KILN_OK : settings_assign(settings, "target", target, err);
}

static Status open_new_model(const Job *job, const json_t *origin, Job *renewal, Error *err)
{
    const Source *old = &job->source;
    Source *source = &renewal->source;
    *renewal = (Job){job->arena, .model = job->settings.new_weights, .output = job->output, .report = job->report,
                     .parent = job};
    TRY(gather_settings(job, origin, &renewal->settings, err));
    TRY(keep_target(job, &renewal->settings, err));
    TRY(source_open(job->arena, renewal->model, &renewal->settings, source, err));
    if (source->record)
        return fail(err, KILN_BAD_USAGE, "--from takes an ONNX file, and %s is an engine", renewal->model);
    TRY(add_context(err, check_structure(job->arena, origin, source->model, err),
                    "%s differs from the model of %s in more than its weights, and needs kiln build", renewal->model,
                    job->model));
    source->model->states.count = 0;
    TRY(choose_state(source->model, &(Names){0}, old->record, err));
    source->options.shapes = old->options.shapes;
    source->options.warns_outside_range = old->options.warns_outside_range;
    source->options.device.route = old->options.device.route;
    source->has_open_shapes = false;
    if (!source->photo.scaling && !source->photo_fault)
        source->photo = old->photo;
    return KILN_OK;
}

static bool has_calibrated_scales(const json_t *choices)
{
    return json_object_size(json_object_get(json_object_get(choices, "mix"), "layers"));
}

/* ---- Without data ---- */

/* The name of the first output that is not finite; null if all are. */
static Status find_overflow(Arena *arena, Engine *engine, const char **name, Error *err)
{
    const Samples random = samples_invent(arena, engine_model(engine), engine_options(engine)->shapes.min);
    Runner runner;
    Sample sample;
    NamedTensors outputs = {0};
    TRY(runner_create(arena, engine, &random, &runner, err));
    TRY(samples_read(arena, &random, 0, &sample, err));
    TRY(runner_run(arena, &runner, &sample, &outputs, err));
    *name = NULL;
    for (const NamedTensor *output = outputs.items; output < outputs.items + outputs.count; output++) {
        for (int64_t i = 0, count = shape_count(&output->tensor.shape); i < count; i++) {
            if (!isfinite(tensor_get(&output->tensor, i))) {
                *name = output->name;
                return KILN_OK;
            }
        }
    }
    return KILN_OK;
}

/* A reference would need kernels of its own. But new weights can overflow 16 bits, and the engine alone shows that. */
static Status look_for_overflow(const Job *job, Build *build, Error *err)
{
    Arena *arena = job->arena;
    LoweredModel *lowered = &build->lowered;
    const Destination destination = build_destination(build);
    TRY(candidate_engine(arena, &destination, &(Candidate){lowered->model}, &lowered->engine, err));
    TRY(candidate_compile(arena, &destination, lowered->engine, err));
    const char *overflow, *old_overflow = NULL;
    TRY(find_overflow(arena, lowered->engine, &overflow, err));
    if (overflow) {
        Engine *old;
        TRY(candidate_engine(arena, &destination, &(Candidate){job->source.model}, &old, err));
        TRY(find_overflow(arena, old, &old_overflow, err));
    }
    const bool passed = !overflow || old_overflow || build->job->settings.limits.none;
    const char *summary = "the new weights overflow no output that the old ones did not";
    if (overflow && !old_overflow)
        summary = arena_format(arena, "\"%s\" overflows with the new weights; give --data", overflow);
    json_t *report =
        json_pack("{sb si s[] so}", "verified", false, "batches", 1, "outputs", "summary", json_name(summary));
    lowered->verdict = (Verdict){.passed = passed, .summary = summary, .report = json_owned(arena, report)};
    return KILN_OK;
}

/* ---- The job ---- */

Status refit_job(Job *job, Error *err)
{
    const Source *old = &job->source;
    if (!job->settings.new_weights || !old->record)
        return fail(err, KILN_BAD_USAGE, "refit takes an engine, and --from with the ONNX file of the new weights");
    const json_t *origin = json_object_get(old->record, "origin");
    if (!origin)
        return fail(err, KILN_UNSUPPORTED,
                    "%s does not say what it was built from, since an earlier kiln built it, or from another engine; "
                    "use kiln build this once",
                    job->model);
    const Predecessor predecessor = {old->kernels, json_object_get(old->record, "tactics"),
                                     json_object_get(origin, "choices")};
    if (!job->settings.data && has_calibrated_scales(predecessor.choices))
        return fail(err, KILN_BAD_USAGE, "%s is quantized, and new weights need new scales; give --data", job->model);

    Job *renewal = NEW(job->arena, Job);
    TRY(open_new_model(job, origin, renewal, err));
    Build build = {renewal, .is_for_engine = true, .predecessor = &predecessor, .is_unjudged = !job->settings.data};
    TRY(build_lower(&build, err));
    job->source.photos_read = renewal->source.photos_read;
    if (build.is_unjudged)
        TRY(look_for_overflow(job, &build, err));
    const Status status = build_conclude(&build, err);
    if (status == KILN_CHECK_MISSED)
        return add_context(err, status, "a refit cannot widen layers, as kiln build would");
    TRY(status);
    TRY(build_write(&build, err));
    const bool has_new_kernels = build.kernels.size > old->kernels.size;
    json_object_set_new(job->report, "has_new_kernels", json_boolean(has_new_kernels));
    if (has_new_kernels)
        report(&job->settings.reporter, KILN_LOG_WARNING,
               "some kernels are new, and were not timed: another release or GPU built the engine, or the weights have "
               "changed in kind, as when all of a bias is no longer zero");
    return KILN_OK;
}
