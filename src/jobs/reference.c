/* The reference that a job judges a model by. */
#include "graph/defaults.h"
#include "jobs/job.h"
#include "jobs/state.h"
#include "precision/floats/floats.h"
#include "precision/quantize/scales.h"

Status open_reference(Job *job, const char *path, Source *reference, Error *err)
{
    if (is_saved_outputs(path)) {
        *reference = job->source;
        reference->saved_outputs = path;
        return KILN_OK;
    }
    TRY(source_open(job->arena, path, &job->settings, reference, err));
    if (reference->model->states.count)
        return KILN_OK;
    return choose_state(reference->model, &(Names){0}, job->source.record, err);
}

Status as_reference(Job *job, const Source *source, Version *version, Error *err)
{
    *version = (Version){source->model, source->options};
    version->options.device.debug_dir = NULL;
    version->options.warns_outside_range = false;
    TRY(spare_device_memory(job, source->model, &version->options, err));
    if (source->record)
        return KILN_OK;
    version->options.device.route = route_reference();
    if (narrowest_type(source->model, &version->options.device.route) == KILN_F32)
        return KILN_OK;
    Model *wide = model_clone(job->arena, source->model);
    version->model = wide;
    model_hide_defaults(wide);
    return convert_floats(wide, &(Floats){KILN_F32}, err);
}

Status create_judge(Job *job, const Source *reference, const Samples *samples, const Limits *limits, Judge **judge,
                    Error *err)
{
    Version version;
    TRY(as_reference(job, reference, &version, err));
    return judge_create(job->arena, version.model, &version.options, reference->saved_outputs, samples, limits, judge,
                        err);
}

Status explain_miss(Job *job, const Source *reference, Judge *judge, Verdict *verdict, Error *err)
{
    if (verdict->passed || reference->saved_outputs)
        return KILN_OK;
    const DType type = narrowest_type(reference->model, &(Route){0});
    const bool runs_in_fp32 = reference->record ? type == KILN_F32 : type != KILN_I8;
    return runs_in_fp32 ? judge_conditioning(job->arena, judge, verdict, err) : KILN_OK;
}

Status add_layers(Job *job, const Version *lowered, const Version *reference, const Samples *samples, json_t *report,
                  Error *err)
{
    json_t *bad_scales, *layers;
    TRY(find_bad_scales(job->arena, lowered->model, samples, &lowered->options, &bad_scales, err));
    TRY(compare_layers(job->arena, lowered, reference, samples, bad_scales, &layers, err));
    json_object_update(report, layers);
    return KILN_OK;
}

Version version_of(const Model *model, const Engine *engine)
{
    Version version = {model, *engine_options(engine)};
    version.options.device.debug_dir = NULL;
    version.options.warns_outside_range = false;
    return version;
}
