/* Comparing two versions of a model: as a job, layer by layer, and as a page. */
#include <string.h>

#include "diagnose/page.h"
#include "graph/defaults.h"
#include "jobs/job.h"
#include "jobs/state.h"
#include "precision/floats/floats.h"
#include "precision/quantize/scales.h"
#include "tune/tactics.h"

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

static Status add_layers(Job *job, const Version *lowered, const Version *reference, const Samples *samples,
                         json_t *report, Error *err)
{
    json_t *bad_scales, *layers;
    TRY(find_bad_scales(job->arena, lowered->model, samples, &lowered->options, &bad_scales, err));
    TRY(compare_layers(job->arena, lowered, reference, samples, bad_scales, &layers, err));
    json_object_update(report, layers);
    return KILN_OK;
}

static Version version_of(const Model *model, const Engine *engine)
{
    Version version = {model, *engine_options(engine)};
    version.options.device.debug_dir = NULL;
    version.options.warns_outside_range = false;
    return version;
}

Status write_page(Job *job, const Model *model, Engine *engine, const Source *reference, const Samples *samples,
                  Error *err)
{
    enum { MOST_BATCHES = 8 };
    json_t *report = json_owned(job->arena, json_copy(job->report)), *maps;
    const Samples few = samples_first(samples, MOST_BATCHES);
    const Version lowered = version_of(model, engine);
    Version exact;
    TRY(as_reference(job, reference, &exact, err));
    if (!reference->saved_outputs) {
        TRY(json_object_get(report, "layers") ? KILN_OK : add_layers(job, &lowered, &exact, &few, report, err));
        TRY(map_errors(job->arena, &lowered, &exact, &few, &maps, err));
        json_object_set(report, "error_maps", maps);
    }
    /* An ONNX file was judged unfused, which is not how it would run. */
    TRY(engine_create(job->arena, model, &job->source.options, &engine, err));
    TRY(tune_and_compile(job->arena, engine, err));
    const Samples random = samples_invent(job->arena, model, job->source.options.shapes.opt);
    TRY(time_engine(job->arena, engine, random.invented, &(TimingOptions){0.2, 0.5, true, true}, report, err));
    json_object_set_new(report, "model", json_name(basename(job->model)));
    const char *page = report_page(job->arena, report);
    return file_write(job->arena, job->settings.page, page, strlen(page), err);
}

static int count_dequantizers(const Model *model)
{
    int count = 0;
    for (const Node *node = model->graph->first; node; node = node->next)
        count += node_is(node, "DequantizeLinear");
    return count;
}

/* The type whose rounding can set two models apart. Weights that both store in 8 bits excuse nothing. */
static DType type_between(const Source *a, const Source *b)
{
    const Route *a_route = &a->options.device.route, *b_route = &b->options.device.route;
    const bool a_has_four_bits = has_four_bit_codes(a->model);
    if (b->saved_outputs ? a_has_four_bits : a_has_four_bits != has_four_bit_codes(b->model))
        return KILN_I4;
    if (b->saved_outputs || count_dequantizers(a->model) != count_dequantizers(b->model))
        return narrower_type(narrowest_type(a->model, a_route), narrowest_type(b->model, b_route));
    return narrower_type(narrowest_lowered_type(a->model, a_route, KILN_NO_TYPE),
                         narrowest_lowered_type(b->model, b_route, KILN_NO_TYPE));
}

Status compare_job(Job *job, Error *err)
{
    Samples samples;
    Engine *engine;
    Judge *judge;
    Source reference;
    Limits limits = job->settings.limits;
    TRY(protect_inputs(job, err));
    TRY(open_samples(job, &samples, err));
    TRY(open_reference(job, job->reference, &reference, err));
    if (job->settings.compares_layers && reference.saved_outputs)
        return fail(err, KILN_BAD_USAGE, "--layers needs two models, and %s is saved outputs", job->reference);
    const Route usual = job->source.options.device.route;
    if (job->settings.compares_layers && !job->source.record) /* fusion would hide another runtime's rounding */
        job->source.options.device.route = route_reference();
    TRY(open_engine(job, &engine, err));
    job->source.options.device.route = usual;
    limits.narrowest = type_between(&job->source, &reference);
    TRY(create_judge(job, &reference, &samples, &limits, &judge, err));
    Verdict verdict;
    TRY(advise_on_shapes(&job->source, judge_engine(job->arena, judge, engine, &verdict, err), err));
    TRY(explain_miss(job, &reference, judge, &verdict, err));
    if (!job->source.record || !verdict.passed) /* an engine that is right should need no compiler */
        TRY(note_bad_scales(job, &samples, err));
    if (job->settings.compares_layers) {
        const Version lowered = version_of(job->source.model, engine);
        Version exact;
        TRY(as_reference(job, &reference, &exact, err));
        TRY(add_layers(job, &lowered, &exact, &samples, job->report, err));
    }
    const Status status = conclude(job, &verdict, err);
    if (job->settings.page)
        TRY(write_page(job, job->source.model, engine, &reference, &samples, err));
    return status;
}
