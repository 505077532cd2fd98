/* Choosing a mix on some of the data, and judging it on the rest. */
#include <math.h>

#include "base/file.h"
#include "precision/search/mix.h"

/* ---- The data ---- */

/* A search goes right up to the limit, and recovery fits every weight, so the samples that calibrated would flatter
 * both. A search calibrates on half of the data. */
static Shares shares_for(const PrecisionOptions *options)
{
    const double least_trial = 0.125;
    Shares shares = shares_with(options->held_out_share, options->reference.saved_outputs, options->data->model,
                                &options->destination.options);
    if (options->recovers)
        shares.trial = least_trial;
    if (!options->precision && !options->limits->score)
        shares.trial = fmax(least_trial, 0.5 - shares.held_out);
    return shares;
}

Status deal_data(Lowerer *lowerer, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    const char *saved = options->reference.saved_outputs;
    Shares shares = shares_for(options);
    if (options->limits->score)
        shares.held_out = 0;
    DataSplit *split = &lowerer->split;
    *split = whole_split(options->inventory, NULL);
    if (options->data->invented)
        split->obstacle = "there is no data";
    else if (saved && !is_folder(saved))
        split->obstacle = "the reference's outputs go with the whole of the data";
    else if (shares.held_out > 0 || shares.trial > 0)
        TRY(split_data(lowerer->arena, options->inventory, &shares, options->engine, split, err));
    if (options->limits->score)
        split->obstacle = "--score needs the whole of the data";
    else if (!split->obstacle && !split->held_out_count)
        split->obstacle = "no data was held out";

    lowerer->is_dealt = true;
    if (split->trial_count) {
        Limits *limits = arena_copy(lowerer->arena, options->limits, sizeof(Limits));
        limits->score = NULL;
        TRY(create_judge_on(lowerer, &split->trial, limits, &lowerer->trial_judge, err));
        if (!options->precision && !options->limits->score)
            lowerer->judge_of_scales = lowerer->trial_judge;
    }
    if (lowerer->judge && !split->held_out_count)
        return KILN_OK;
    return create_judge_on(lowerer, &split->choosing, options->limits, &lowerer->judge, err);
}

/* ---- The mix ---- */

static bool can_widen(const Lowerer *lowerer, const Mix *mix)
{
    return mix->floats != KILN_F32 || mix_is_quantized(lowerer, mix);
}

static Status widen_and_settle(Lowerer *lowerer, Mix *mix, Error *err)
{
    if (!lowerer->first_miss)
        lowerer->first_miss = arena_string(lowerer->arena, lowerer->result->verdict.summary);
    TRY(widen_mix(lowerer, mix, &(bool){false}, err));
    return settle_on_mix(lowerer, mix, err);
}

/* Recovery can hide a fragile layer on data like its own, where widening it would hold on any. So a mix that may be
 * widened has to pass without it first. */
static Status settle_unless_fragile(Lowerer *lowerer, const Mix *mix, bool is_fixed, Error *err)
{
    if (lowerer->options->recovers && !is_fixed && mix_is_quantized(lowerer, mix)) {
        TRY(try_mix(lowerer, mix, NULL, err));
        if (!lowerer->result->verdict.passed)
            return KILN_OK;
    }
    return settle_on_mix(lowerer, mix, err);
}

/* The held-out samples have found a fault, so now they choose. A search may end in FP32. */
static Status mend(Lowerer *lowerer, Mix *mix, Error *err)
{
    if (can_widen(lowerer, mix))
        TRY(widen_and_settle(lowerer, mix, err));
    if (lowerer->result->verdict.passed || lowerer->options->precision)
        return KILN_OK;
    *mix = uniform_mix(lowerer, mix->floats, mix->floats);
    TRY(settle_on_mix(lowerer, mix, err));
    if (lowerer->result->verdict.passed)
        return KILN_OK;
    *mix = uniform_mix(lowerer, KILN_F32, KILN_F32);
    return settle_on_mix(lowerer, mix, err);
}

static Status judge_on_held_out(Lowerer *lowerer, Mix *mix, bool is_fixed, Error *err)
{
    LoweredModel *result = lowerer->result;
    TRY(create_judge_on(lowerer, &lowerer->split.held_out, lowerer->options->limits, &lowerer->judge, err));
    lowerer->judge_of_scales = NULL;
    result->judge = lowerer->judge;
    result->held_out_count = lowerer->split.held_out_count;
    result->dependence = NULL;
    TRY(judge_engine(lowerer->candidate_arena, lowerer->judge, result->engine, &result->verdict, err));
    if (result->verdict.passed || is_fixed)
        return KILN_OK;
    TRY(mend(lowerer, mix, err));
    if (result->verdict.passed)
        result->dependence = "the held-out samples missed the limit at first, and so chose what to widen";
    return KILN_OK;
}

Status choose_mix(Lowerer *lowerer, Mix *mix, bool is_fixed, Error *err)
{
    LoweredModel *result = lowerer->result;
    /* Plain floats are fitted to nothing, so all of the data may judge them until there is something to widen. */
    const bool starts_unfitted = !lowerer->is_dealt;
    if (starts_unfitted)
        TRY(create_judge_on(lowerer, lowerer->options->data, lowerer->options->limits, &lowerer->judge, err));
    TRY(settle_unless_fragile(lowerer, mix, is_fixed, err));
    if (starts_unfitted) {
        if (result->verdict.passed || !can_widen(lowerer, mix))
            return KILN_OK;
        TRY(deal_data(lowerer, err));
        if (lowerer->split.held_out_count)
            TRY(settle_on_mix(lowerer, mix, err));
    }
    if (!result->verdict.passed && !is_fixed && can_widen(lowerer, mix))
        TRY(widen_and_settle(lowerer, mix, err));

    result->dependence = lowerer->split.obstacle ? lowerer->split.obstacle : "it missed before the held-out samples";
    if (mix_is_quantized(lowerer, mix))
        result->calibration_count = lowerer->split.calibration_count;
    if (!result->verdict.passed || !lowerer->split.held_out_count)
        return KILN_OK;
    return judge_on_held_out(lowerer, mix, is_fixed, err);
}
