/* Calibration for INT8. A first pass finds each channel's extremes and mean, which decide the smoothing. A second makes
 * a histogram of the smoothed tensor, which decides where it is clipped. A third measures how far that moves the means.
 */
#include <math.h>

#include "base/resources.h"
#include "precision/quantize/range_cache.h"
#include "precision/quantize/scaling.h"
#include "precision/quantize/smoothing.h"
#include "precision/quantize/weights.h"
#include "precision/reach.h"

typedef struct Study {
    Range *range;
    VEC(const Site *) weights; /* of the layers that read it */
    Channel *channels;
    int64_t samples;
    double count; /* of each channel's elements */
    double squares, squared_error;
    Histogram *histogram;
} Study;

typedef VEC(Study) Studies;

static Site *weight_after(const Sites *sites, Site *site)
{
    Site *next = site + 1;
    return next < sites->items + sites->count && next->node == site->node && next->channel_axis >= 0 && next->is_enabled
               ? next
               : NULL;
}

/* Smoothing changes every reader's weights, so they must all have some, and agree on what the channels are. */
static Studies plan_studies(Arena *arena, Sites *sites)
{
    Studies studies = {0};
    Table by_value = {0};
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (!site->is_enabled || site->channel_axis >= 0 || site->has_axis || site->is_probability)
            continue;
        Site *weight = weight_after(sites, site);
        const int64_t channels = weight ? max_i64(input_channels(weight), 1) : 1;
        const int64_t key[] = {site_value(site, site->node)->id, channels, node_has(site->node, OP_CONVOLVES),
                               (intptr_t)site->branch};
        const int *known = table_get(&by_value, key, sizeof key), index = known ? *known : studies.count;
        if (!known) {
            table_set(arena, &by_value, key, sizeof key, arena_copy(arena, &index, sizeof index));
            PUSH(arena, studies, (Study){arena_copy(arena, &(Range){site, channels}, sizeof(Range))});
        }
        site->range = studies.items[index].range;
        if (channels > 1) {
            weight->range = site->range;
            PUSH(arena, studies.items[index].weights, weight);
        }
    }
    return studies;
}

static bool is_image(const Range *range)
{
    return range->channels > 1 && node_has(range->site->node, OP_CONVOLVES);
}

/* In FP32, as [outer, channels, inner]. What is not finite there is padding, or a branch that was not taken. */
static Value *by_channel(Probe *probe, const Range *range)
{
    Value *x = probe_reach(probe, range->site->node->name, range->site->input, SHAPE(1, range->channels, 1));
    const Shape shape = is_image(range) ? SHAPE(0, range->channels, -1) : SHAPE(-1, range->channels, 1);
    return probe_add(probe, "Reshape", probe_cast(probe, x, KILN_F32), probe_list(probe, shape));
}

/* ---- Channels ---- */

/* The first two are by sample and channel, and the last two are one number each. The others are by channel. */
enum { LEAST, MOST, SUM, SQUARES, NONZEROS, FINITE, SIZE, STATISTIC_COUNT };

static void note_extremes(Channel *channel, float least, float most)
{
    const float largest = fmaxf(most, -least);
    channel->least = fminf(channel->least, least);
    channel->most = fmaxf(channel->most, most);
    channel->runner_up = fmaxf(channel->runner_up, fminf(channel->peak, largest));
    channel->peak = fmaxf(channel->peak, largest);
}

static Status observe_channels(void *state, const NamedTensors *outputs, Error *err)
{
    const Studies *studies = state;
    for (int which = 0; which < studies->count; which++) {
        Study *study = &studies->items[which];
        const NamedTensor *seen = outputs->items + (int64_t)which * STATISTIC_COUNT;
        const float *least = seen[LEAST].tensor.data, *most = seen[MOST].tensor.data, *sums = seen[SUM].tensor.data;
        const int64_t channels = study->range->channels, extremes = shape_count(&seen[MOST].tensor.shape);
        const double finite = tensor_get(&seen[FINITE].tensor, 0);
        if (finite == 0 && study->range->site->branch)
            continue;
        if (finite == 0 && tensor_get(&seen[SIZE].tensor, 0) > 0)
            return refuse_not_finite(study->range->site, err);
        study->count += finite / (double)channels;
        study->samples += extremes / channels;
        for (int64_t i = 0; i < extremes; i++)
            note_extremes(&study->channels[i % channels], least[i], most[i]);
        for (int64_t i = 0; i < channels; i++) {
            study->channels[i].sum += sums[i];
            study->channels[i].squares += tensor_get(&seen[SQUARES].tensor, i);
            study->channels[i].nonzeros += tensor_get(&seen[NONZEROS].tensor, i);
        }
    }
    return KILN_OK;
}

static Status study_channels(Arena *arena, const Model *model, Studies *studies, const Samples *samples,
                             const EngineOptions *options, Error *err)
{
    Probe probe;
    TRY(probe_create(arena, model, &probe, err));
    for (Study *study = studies->items; study < studies->items + studies->count; study++) {
        study->channels = NEW_ARRAY(arena, Channel, study->range->channels);
        Value *padded = by_channel(&probe, study->range), *x = probe_finite_or(&probe, padded, 0);
        Value *all = probe_list(&probe, SHAPE(0, 2));
        Value *one_sample = is_image(study->range) ? probe_list(&probe, SHAPE(2)) : all;
        probe_output(&probe, probe_add(&probe, "ReduceMin", x, one_sample));
        probe_output(&probe, probe_add(&probe, "ReduceMax", x, one_sample));
        probe_output(&probe, probe_add(&probe, "ReduceSum", x, all));
        probe_output(&probe, probe_add(&probe, "ReduceSumSquare", x, all));
        probe_output(&probe, probe_add(&probe, "ReduceL1", probe_add(&probe, "Sign", x, NULL), all));
        Value *are_finite = probe_cast(&probe, probe_is_finite(&probe, padded), KILN_F32);
        probe_output(&probe, probe_add(&probe, "ReduceSum", probe_add(&probe, "ReduceSum", are_finite, all), NULL));
        probe_output(&probe, probe_add(&probe, "Size", x, NULL));
    }
    return probe_run(&probe, samples, options, "Calibrating", observe_channels, studies, err);
}

/* ---- Smoothing ---- */

/* Null for none. */
static float *choose_factors(Arena *arena, const Study *study, const Quantization *how)
{
    const int64_t count = study->range->channels;
    const Site *site = study->range->site;
    const float full = (float)fitting_for(how, site)->smoothing;
    if (!study->weights.count || full == 0 || site->smoothing == NEVER_SMOOTHED)
        return NULL;
    float *weights = NEW_ARRAY(arena, float, count);
    for (int i = 0; i < study->weights.count; i++)
        note_channel_weights(arena, study->weights.items[i], weights);
    for (int64_t i = 0; i < count; i++)
        study->channels[i].weight = weights[i];
    float strength = full;
    if (how->validates_smoothing && study->samples >= FEWEST_TO_VALIDATE_SMOOTHING)
        strength = safe_strength(study->channels, count, full);
    if (strength == 0 && site->smoothing == ALWAYS_SMOOTHED)
        strength = full / 8; /* next to none, since factors of 1 would drop out of the kernel */
    return strength > 0 ? smoothing_factors(arena, study->channels, count, strength) : NULL;
}

static void smooth(Arena *arena, Study *study, const Quantization *how)
{
    Range *range = study->range;
    range->factors = choose_factors(arena, study, how);
    range->means = NEW_ARRAY(arena, float, range->channels);
    range->drifts = NEW_ARRAY(arena, float, range->channels);
    for (int64_t i = 0; i < range->channels; i++) {
        const Channel *channel = &study->channels[i];
        const float factor = range->factors ? range->factors[i] : 1;
        range->means[i] = (float)(channel->sum / fmax(study->count, 1)) * factor;
        range->lowest = fminf(range->lowest, channel->least * factor);
        range->highest = fmaxf(range->highest, channel->most * factor);
    }
}

static Value *smoothed(Probe *probe, const Range *range)
{
    Value *x = probe_finite_or(probe, by_channel(probe, range), 0);
    const Tensor factors = {KILN_F32, SHAPE(range->channels, 1), range->factors};
    return range->factors ? probe_add(probe, "Mul", x, probe_constant(probe, &factors)) : x;
}

/* ---- Clipping ---- */

static Status observe_values(void *state, const NamedTensors *outputs, Error *err)
{
    (void)err;
    const Studies *studies = state;
#pragma omp parallel for schedule(dynamic) if (with_threads(true))
    for (int i = 0; i < studies->count; i++) {
        const Tensor *values = &outputs->items[i].tensor;
        histogram_add(studies->items[i].histogram, values->data, shape_count(&values->shape));
    }
    return KILN_OK;
}

static Status clip_ranges(Arena *arena, const Model *model, const Studies *all, const Quantization *how,
                          const Samples *samples, const EngineOptions *options, Error *err)
{
    Studies studies = {0};
    for (int i = 0; i < all->count; i++)
        if (fitting_for(how, all->items[i].range->site)->calibrator != BY_MAX)
            PUSH(arena, studies, all->items[i]);
    Probe probe;
    TRY(probe_create(arena, model, &probe, err));
    for (Study *study = studies.items; study < studies.items + studies.count; study++) {
        const Range *range = study->range;
        study->histogram = NEW(arena, Histogram);
        study->histogram->top = range_top(range);
        probe_output(&probe, probe_thinned(&probe, smoothed(&probe, range), ENOUGH_FOR_A_HISTOGRAM));
    }
    TRY(probe_run(&probe, samples, options, "Choosing scales", observe_values, &studies, err));
    for (const Study *study = studies.items; study < studies.items + studies.count; study++) {
        Range *range = study->range;
        const double spread = fmax(1, (range->highest - range->lowest) / study->histogram->top);
        const int levels = how->is_asymmetric ? (int)(UINT8_MAX / spread) : INT8_MAX;
        const Calibrator calibrator = fitting_for(how, range->site)->calibrator;
        const float limit = (float)histogram_threshold(study->histogram, calibrator, how->percentile, levels);
        range->lowest = fmaxf(range->lowest, -limit);
        range->highest = fminf(range->highest, limit);
    }
    return KILN_OK;
}

/* ---- Drift ---- */

static Status observe_drifts(void *state, const NamedTensors *outputs, Error *err)
{
    (void)err;
    const Studies *studies = state;
    for (int i = 0; i < studies->count; i++) {
        Study *study = &studies->items[i];
        const NamedTensor *seen = outputs->items + 3L * i;
        for (int64_t j = 0; j < study->range->channels; j++) {
            const double factor = study->range->factors ? study->range->factors[j] : 1;
            study->range->drifts[j] += (float)(tensor_get(&seen[0].tensor, j) / fmax(study->count, 1));
            study->squared_error += tensor_get(&seen[1].tensor, j) / (factor * factor);
            study->squares += tensor_get(&seen[2].tensor, j) / (factor * factor);
        }
        study->range->noise = study->squares > 0 ? (float)sqrt(study->squared_error / study->squares) : 0;
    }
    return KILN_OK;
}

static Status measure_drifts(Arena *arena, const Model *model, Studies *studies, const Quantization *how,
                             const Samples *samples, const EngineOptions *options, Error *err)
{
    Probe probe;
    TRY(probe_create(arena, model, &probe, err));
    for (const Study *study = studies->items; study < studies->items + studies->count; study++) {
        const Scaling scaling = range_scaling(arena, study->range, KILN_F32, how->is_asymmetric);
        Value *x = smoothed(&probe, study->range), *rounded = x, *scale = probe_constant(&probe, &scaling.scales),
              *zero_point = probe_constant(&probe, &scaling.zero_points);
        for (int i = 0; i < 2; i++) {
            rounded = probe_add(&probe, i ? "DequantizeLinear" : "QuantizeLinear", rounded, scale);
            node_set_input(probe.model, rounded->producer, 2, zero_point);
        }
        Value *error = probe_add(&probe, "Sub", rounded, x), *axes = probe_list(&probe, SHAPE(0, 2));
        probe_output(&probe, probe_add(&probe, "ReduceSum", error, axes));
        probe_output(&probe, probe_add(&probe, "ReduceSumSquare", error, axes));
        probe_output(&probe, probe_add(&probe, "ReduceSumSquare", x, axes));
    }
    return probe_run(&probe, samples, options, "Correcting biases", observe_drifts, studies, err);
}

Status find_ranges(Model *model, Sites *sites, const Quantization *how, const Samples *samples,
                   const EngineOptions *options, Error *err)
{
    Arena *scratch = arena_create(model->arena);
    Studies studies = plan_studies(model->arena, sites);
    Ranges ranges = {0};
    for (int i = 0; i < studies.count; i++)
        PUSH(scratch, ranges, studies.items[i].range);
    const char *cache;
    TRY(range_cache_path(scratch, model, sites, how, samples, &cache, err));
    if (range_cache_read(model->arena, cache, &ranges)) {
        report(&options->device.reporter, KILN_LOG_INFO, "The calibration comes from %s", cache);
    } else {
        TRY(study_channels(scratch, model, &studies, samples, options, err));
        for (int i = 0; i < studies.count; i++)
            smooth(model->arena, &studies.items[i], how);
        TRY(clip_ranges(scratch, model, &studies, how, samples, options, err));
        TRY(measure_drifts(scratch, model, &studies, how, samples, options, err));
        range_cache_write(scratch, cache, &ranges);
    }
    arena_destroy(scratch);
    return KILN_OK;
}
