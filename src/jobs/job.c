#include "jobs/job.h"

#include <string.h>

#include "cpu/cpu.h"
#include "diagnose/tensorrt.h"
#include "precision/quantize/scales.h"

Status open_samples(Job *job, Samples *samples, Error *err)
{
    if (!job->settings.data)
        report(&job->settings.reporter, KILN_LOG_WARNING,
               "there is no --data, so accuracy is not checked, and the result is unverified");
    return source_samples(&job->source, job->settings.data, samples, err);
}

Status conclude(Job *job, const Verdict *verdict, Error *err)
{
    const bool is_verified = json_is_true(json_object_get(verdict->report, "verified"));
    const char *outcome = is_verified ? "passed" : "not checked";
    json_object_set_new(verdict->report, "passed", json_boolean(verdict->passed && is_verified));
    json_object_set_new(verdict->report, "outcome", json_string(verdict->passed ? outcome : "missed"));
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
