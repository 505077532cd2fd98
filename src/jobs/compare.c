/* The job that compares two versions of a model. */
#include "jobs/job.h"
#include "jobs/page.h"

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
        TRY(write_page(job, job->report, &(PageSubject){job->source.model, engine, &reference, &samples, judge}, err));
    return status;
}
