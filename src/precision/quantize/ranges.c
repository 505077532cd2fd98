/* Calibration for INT8. A first pass finds each channel's extremes and mean, which decide the smoothing. A second makes
 * a histogram of the smoothed tensor, which decides where it is clipped. A third measures how far that moves the means.
 */
#include <math.h>
#include <string.h>

#include "base/resources.h"
#include "precision/probe.h"
#include "precision/quantize/range_cache.h"
#include "precision/quantize/weights.h"

typedef struct Study {
    Range *range;
    VEC(const Site *) weights; /* of the layers that read it */
    float *least, *most;       /* by channel */
    double *sums, count;
    double squares, squared_error;
    Histogram *histogram;
} Study;

typedef VEC(Study) Studies;

const Fitting *fitting_for(const Quantization *how, const Site *site)
{
    return site->input == 0 && !strcmp(site->module_class, "nn.Linear") ? &how->linear_fitting : &how->fitting;
}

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
        const int64_t key[] = {site_value(site, site->node)->id, channels, node_is(site->node, "Conv")};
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

/* In FP32, as [outer, channels, inner]. */
static Value *by_channel(Probe *probe, const Range *range)
{
    Value *x = site_value(range->site, table_get_name(&probe->nodes, range->site->node->name));
    const bool is_image = range->channels > 1 && node_is(range->site->node, "Conv");
    const Shape shape = is_image ? SHAPE(0, range->channels, -1) : SHAPE(-1, range->channels, 1);
    return probe_add(probe, "Reshape", probe_cast(probe, x, KILN_F32), probe_list(probe, shape));
}

/* ---- Channels ---- */

static Status observe_channels(void *state, const NamedTensors *outputs, Error *err)
{
    const Studies *studies = state;
    const NamedTensor *seen = outputs->items;
    for (Study *study = studies->items; study < studies->items + studies->count; study++, seen += 4) {
        const float *least = seen[0].tensor.data, *most = seen[1].tensor.data, *sums = seen[2].tensor.data;
        study->count += tensor_get(&seen[3].tensor, 0) / (double)study->range->channels;
        for (int64_t i = 0; i < study->range->channels; i++) {
            if (!isfinite(sums[i]))
                return refuse_not_finite(study->range->site, err);
            study->least[i] = fminf(study->least[i], least[i]);
            study->most[i] = fmaxf(study->most[i], most[i]);
            study->sums[i] += sums[i];
        }
    }
    return KILN_OK;
}

static Status study_channels(Arena *arena, const Model *model, Studies *studies, const Samples *samples,
                             const EngineOptions *options, Error *err)
{
    static const char *const reductions[] = {"ReduceMin", "ReduceMax", "ReduceSum"};
    Probe probe;
    TRY(probe_create(arena, model, &probe, err));
    for (Study *study = studies->items; study < studies->items + studies->count; study++) {
        study->least = NEW_ARRAY(arena, float, study->range->channels);
        study->most = NEW_ARRAY(arena, float, study->range->channels);
        study->sums = NEW_ARRAY(arena, double, study->range->channels);
        Value *x = by_channel(&probe, study->range);
        for (int i = 0; i < COUNT_OF(reductions); i++)
            probe_output(&probe, probe_add(&probe, reductions[i], x, probe_list(&probe, SHAPE(0, 2))));
        probe_output(&probe, probe_add(&probe, "Size", x, NULL));
    }
    return probe_run(&probe, samples, options, "Calibrating", observe_channels, studies, err);
}

/* ---- Smoothing ---- */

static float with_eight_bits(float x)
{
    const int shift = 7 - ilogbf(x);
    return ldexpf(rintf(ldexpf(x, shift)), -shift);
}

/* SmoothQuant's balance (Xiao et al., 2022). The factors are exact in every float type, and the least is 1. */
static float *smoothing_factors(Arena *arena, const Study *study, float strength)
{
    const float most = 1024, faintest_weight = 1.0F / 64;
    const int64_t channels = study->range->channels;
    float *factors = NEW_ARRAY(arena, float, channels), least = INFINITY;
    for (int i = 0; i < study->weights.count; i++)
        note_channel_weights(arena, study->weights.items[i], factors);
    for (int64_t i = 0; i < channels; i++) {
        const float largest = fmaxf(study->most[i], -study->least[i]);
        factors[i] = powf(fmaxf(factors[i], faintest_weight / most), 1 - strength) / powf(largest, strength);
        least = fminf(least, factors[i]);
    }
    /* A channel that the data never lit may be as large as any. */
    for (int64_t i = 0; i < channels; i++)
        factors[i] = isfinite(factors[i]) ? with_eight_bits(fminf(factors[i] / least, most)) : 1;
    return factors;
}

static void smooth(Arena *arena, Study *study, const Quantization *how)
{
    Range *range = study->range;
    const float strength = (float)fitting_for(how, range->site)->smoothing;
    range->factors = study->weights.count && strength > 0 ? smoothing_factors(arena, study, strength) : NULL;
    range->means = NEW_ARRAY(arena, float, range->channels);
    range->drifts = NEW_ARRAY(arena, float, range->channels);
    for (int64_t i = 0; i < range->channels; i++) {
        const float factor = range->factors ? range->factors[i] : 1;
        range->means[i] = (float)(study->sums[i] / fmax(study->count, 1)) * factor;
        range->lowest = fminf(range->lowest, study->least[i] * factor);
        range->highest = fmaxf(range->highest, study->most[i] * factor);
    }
}

static Value *smoothed(Probe *probe, const Range *range)
{
    Value *x = by_channel(probe, range);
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
        study->histogram->top = fmaxf(range->highest, -range->lowest);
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
