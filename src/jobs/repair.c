/* The job that mends another tool's quantized model. */
#include "diagnose/repair.h"

#include "diagnose/tensorrt.h"
#include "graph/defaults.h"
#include "jobs/build.h"
#include "precision/narrowest.h"

static bool asks_for_eight_bits(const Settings *settings)
{
    return settings->lowering.precision || given_in_group(settings, "INT8") || settings->lowering.recovers;
}

/* The stripped model is no witness to what its own weights have lost. If rounding them once more would ruin it, then
 * rounding them the first time did. `disturbed` is the model before stripping. */
static Status check_stored_weights(Job *job, Model *disturbed, const Samples *samples, Error *err)
{
    enum { MOST_BATCHES = 16 };
    const double most_excess = 2; /* since it is an estimate, and too high for weights near zero */
    const Settings *settings = &job->settings;
    Limits limits = settings->limits;
    if (settings->reference || limits.none || limits.chosen.count || limits.score || !disturb_stored_weights(disturbed))
        return KILN_OK;
    limits.narrowest = KILN_I8;
    limits.named_type = KILN_NO_TYPE;
    const Samples few = samples_first(samples, MOST_BATCHES);
    Judge *judge;
    Engine *engine;
    Verdict verdict;
    Version exact;
    TRY(strip_quantization(disturbed, &job->source.options, err));
    TRY(as_reference(job, &job->source, &exact, err));
    Arena *scratch = arena_create(job->arena);
    TRY(judge_create(scratch, exact.model, &exact.options, NULL, &few, &limits, &judge, err));
    TRY(engine_create(scratch, disturbed, &exact.options, &engine, err));
    TRY(judge_engine(job->arena, judge, engine, &verdict, err));
    arena_destroy(scratch);
    if (verdict.excess > 1 && verdict.excess <= most_excess)
        report(&settings->reporter, KILN_LOG_WARNING,
               "the rounding of the stored weights may alone exceed the limit, and this check cannot see it: with as "
               "much again, %s. If you have the float model, quantize that, or give it as --reference",
               verdict.summary);
    if (verdict.excess <= most_excess)
        return KILN_OK;
    verdict.summary = arena_format(job->arena,
                                   "the stored weights are too coarse to mend, so quantize the float model instead. "
                                   "With as much error again as their rounding left, %s",
                                   verdict.summary);
    json_object_set_new(verdict.report, "summary", json_name(verdict.summary));
    return conclude(job, &verdict, err);
}

/* Weights that came in 4 bits go back to 4, unless options ask for 8. */
static void choose_format(Settings *settings, bool had_four_bits)
{
    PrecisionOptions *lowering = &settings->lowering;
    if (had_four_bits && !asks_for_eight_bits(settings) && !lowering->recipe) {
        lowering->weights = KILN_I4;
        return;
    }
    lowering->quantization.stores_codes |= had_four_bits;
    if (!lowering->precision)
        lowering->precision = KILN_I8;
}

/* The stripped model takes the place of the one given, as what is quantized and as the reference. */
static Status quantize_afresh(Build *build, Model *mended, Error *err)
{
    Job *job = build->job;
    Samples samples;
    TRY(open_samples(job, &samples, err));
    TRY(note_bad_scales(job, &samples, err));
    json_object_set(job->report, "replaced_bad_scales", json_object_get(job->report, "bad_scales"));
    json_object_del(job->report, "bad_scales");
    Model *unstripped = model_clone(job->arena, mended);
    const bool had_four_bits = has_four_bit_codes(mended);
    TRY(strip_quantization(mended, &job->source.options, err));
    job->source.model = mended;
    job->source.record = NULL;
    TRY(advise_on_shapes(&job->source, check_stored_weights(job, unstripped, &samples, err), err));
    choose_format(&job->settings, had_four_bits);
    return build_lower(build, err);
}

static Status check_mended(Build *build, Model *mended, Error *err)
{
    TRY(build_open(build, err));
    build->lowered.model = mended;
    return advise_on_shapes(&build->job->source, build_check(build, err), err);
}

/* What the exact rewrites achieve is written even if rules are still broken. */
Status repair_job(Job *job, Error *err)
{
    const Settings *settings = &job->settings;
    const DType precision = settings->lowering.precision;
    const bool has_choices = asks_for_eight_bits(settings);
    if (settings->mixes || (precision && dtype_size(precision) > 1) || (has_choices && !settings->data))
        return fail(err, KILN_BAD_USAGE, "to quantize afresh, repair needs --data, and a precision of int8 or fp8");
    Build build = {job};
    Model *mended = model_clone(job->arena, job->source.model);
    model_settle_defaults(mended);
    TRY(repair_exactly(mended, &job->source.options, err));
    /* Rounding to 4 bits a second time is a loss, so it needs a reason. */
    const bool is_best_kept = has_four_bit_codes(mended) && !has_choices && !settings->lowering.recipe &&
                              !json_array_size(tensorrt_refusals(job->arena, mended));
    if (settings->data && !is_best_kept)
        TRY(quantize_afresh(&build, mended, err));
    else
        TRY(check_mended(&build, mended, err));
    TRY(build_conclude(&build, err));
    TRY(build_write(&build, err));
    return conclude_on_tensorrt(job, build.lowered.model,
                                settings->data ? "those nodes could not be stripped" : "give --data to quantize afresh",
                                err);
}
