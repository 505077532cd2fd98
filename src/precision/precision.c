#include "precision/precision.h"

#include "base/json.h"
#include "graph/defaults.h"
#include "graph/rewrite.h"
#include "onnx/onnx.h"
#include "onnx/qoperators.h"
#include "ops/ops.h"
#include "precision/floats/floats.h"
#include "precision/growth.h"
#include "precision/padding.h"
#include "precision/quantize/scales.h"
#include "precision/search/choices.h"
#include "precision/summary.h"
#include "precision/weights/blocks.h"

/* The types that the job may use. */
typedef struct Wanted {
    DType floats[2], codes[2];
    const Recipe *recipes[2]; /* one for each type of codes */
    const json_t *saved_mix;
} Wanted;

static const Reporter *reporter_of(const Lowerer *lowerer)
{
    return &lowerer->options->engine->device.reporter;
}

/* Null unless this is a refit. */
static const json_t *earlier_choices(const PrecisionOptions *options)
{
    return options->destination.predecessor ? options->destination.predecessor->choices : NULL;
}

/* ---- Preparing ---- */

static void leave_in_float(Sites *sites, const Table *layers, const char *reason)
{
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (table_get_name(layers, site->layer)) {
            site->is_enabled = false;
            site->drawback = reason;
        }
    }
}

/* Most inputs lose 1% or 2% to INT8. One that loses several times that has outliers which smoothing cannot even out.
 * The layers that a saved mix names are quantized on any data. */
static void spare_uneven_inputs(Arena *arena, Sites *sites, const json_t *named)
{
    const float most_noise = 0.06F;
    Table uneven = {0};
    bool is_any_left = false;
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (site->is_shortcut && site->range && site->range->noise > most_noise / 2)
            site->is_enabled = false;
        if (site->is_enabled && site->range && site->range->noise > most_noise && !json_object_get(named, site->layer))
            table_set_name(arena, &uneven, site->layer, arena);
        is_any_left |= site->is_enabled && !table_get_name(&uneven, site->layer);
    }
    if (is_any_left)
        leave_in_float(sites, &uneven, "its input is too uneven for one scale");
}

/* Only kiln's own kernels for Hopper gain by it. A recipe says where its quantizers go, and recovery fits those. */
static Status prepare_norms(Lowerer *lowerer, const Recipe *recipe, Quantizers *quantizers, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    if (quantizers->how.type != KILN_E4M3 || !options->destination.is_engine || !recipe_is_default(recipe) ||
        options->recovers)
        return KILN_OK;
    const json_t *earlier = json_object_get(earlier_choices(options), "folded_norms");
    bool gains = earlier;
    if (!earlier_choices(options))
        TRY(folds_norms(lowerer->arena, &options->destination, lowerer->base, &gains, err));
    return gains ? find_norms_to_fold(lowerer->base, &quantizers->sites, &lowerer->split.calibration, options->engine,
                                      earlier, &quantizers->norms, err)
                 : KILN_OK;
}

static Status prepare_quantizers(Lowerer *lowerer, DType type, const Recipe *recipe, const json_t *mix,
                                 const Pins *pins, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    const Samples *samples = &lowerer->split.calibration;
    Quantizers quantizers = {options->quantization};
    TRY(find_sites(lowerer->base, type, options->engine, &quantizers.sites, err));
    /* A ModelOpt config means what it does there: the largest magnitude, and nothing else. */
    if (!recipe_is_default(recipe) && !options->has_int8_options)
        quantizers.how = (Quantization){
            .fitting = {BY_MAX}, .linear_fitting = {BY_MAX, recipe_smoothing(recipe)}, .keeps_biases = true};
    quantizers.how.type = type;
    /* Zero points give each layer's sums a correction of their own, and recovery would move the scales apart. */
    quantizers.how.ties_shortcuts = recipe_is_default(recipe) && !quantizers.how.is_asymmetric && !options->recovers;
    quantizers.how.validates_smoothing &= lowerer->split.calibration_count >= FEWEST_TO_VALIDATE_SMOOTHING;
    Sites *sites = &quantizers.sites;
    TRY(recipe_apply(recipe, sites, err));
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        site->has_axis &= !options->has_one_weight_scale || site->channel_axis < 0;
        if (site->is_enabled && table_get_name(&pins->excluded, site->layer)) {
            site->is_enabled = false;
            site->drawback = PINNED;
        }
    }
    const json_t *choices = earlier_choices(options);
    if (choices)
        repeat_smoothing(lowerer->arena, choices, &quantizers);
    if (type == KILN_I8)
        TRY(find_ranges(lowerer->base, sites, &quantizers.how, samples, options->engine, err));
    if (choices)
        repeat_sites(lowerer->arena, choices, &quantizers);
    else if (recipe_is_default(recipe))
        spare_uneven_inputs(lowerer->arena, sites, json_object_get(mix, "layers"));
    TRY(calibrate(lowerer->base, sites, samples, options->engine, err));
    TRY(prepare_norms(lowerer, recipe, &quantizers, err));
    PUSH(lowerer->arena, lowerer->quantizers, quantizers);
    return KILN_OK;
}

/* Random inputs say nothing of real ones, so without data the weights are rounded plainly. */
static Status prepare_weights(Lowerer *lowerer, const Recipe *recipe, const Pins *pins, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    const WeightOptions how = {options->weights, options->rest, recipe, &pins->excluded};
    const bool fits = recipe_fits_weights(recipe) && !options->data->invented;
    Quantizers quantizers = {.how.type = options->weights};
    TRY(find_weight_sites(lowerer->arena, lowerer->base, &how, options->engine, &quantizers.sites, err));
    TRY(choose_codes(lowerer->arena, lowerer->base, &quantizers.sites, &how, fits ? &lowerer->split.calibration : NULL,
                     options->engine, &quantizers.codes, err));
    PUSH(lowerer->arena, lowerer->quantizers, quantizers);
    return KILN_OK;
}

/* The data gives no scale to a branch that it never takes, and one that would clip to a sum that grows with a shape. */
static void spare_what_data_misses(Arena *arena, Sites *sites, const double *growth)
{
    const double most_growth = 1.1;
    Table unreached = {0}, growing = {0};
    for (const Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (site->is_enabled && site_is_unreached(site))
            table_set_name(arena, &unreached, site->layer, arena);
        if (site->is_enabled && growth && growth[site_value(site, site->node)->id] > most_growth)
            table_set_name(arena, &growing, site->layer, arena);
    }
    leave_in_float(sites, &unreached, "no calibration sample takes its branch");
    leave_in_float(sites, &growing, "its values outgrow the data's at the largest shapes");
}

static void settle_quantizers(Lowerer *lowerer, Quantizers *quantizers, const Recipe *recipe, const double *growth)
{
    Sites *sites = &quantizers->sites;
    spare_what_data_misses(lowerer->arena, sites, earlier_choices(lowerer->options) ? NULL : growth);
    recipe_warn_of_idle_rules(lowerer->arena, recipe, sites, reporter_of(lowerer));
    for (const Site *site = sites->items; site < sites->items + sites->count; site++)
        if (site->is_enabled)
            table_set_name(lowerer->arena, &quantizers->layers, site->layer, lowerer);
    if (!quantizers->layers.count && lowerer->options->precision)
        report(reporter_of(lowerer), KILN_LOG_WARNING, "the recipe finds nothing to quantize in %s",
               lowerer->base->path);
}

/* These rules keep values within a type's range, and fit nothing to the error, so they see all of the data. */
static Status prepare_rules(Lowerer *lowerer, const Wanted *wanted, const Pins *pins, const double *growth, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    const Controls *controls = &options->controls;
    const Model *base = lowerer->base;
    if (wanted->floats[0] == KILN_F32)
        return KILN_OK;
    const bool is_invented = options->data->invented;
    Magnitude *magnitudes = NULL;
    const bool needs_magnitudes =
        !is_invented || wanted->floats[0] == KILN_F16 || controls->data_max > 0 || controls->most_depth;
    if (needs_magnitudes && !options->is_unjudged)
        TRY(find_magnitudes(lowerer->arena, base, options->data, options->engine, &magnitudes, err));
    if (magnitudes && controls->most_depth)
        TRY(add_shapes_to_magnitudes(lowerer->arena, base, options->engine, magnitudes, err));
    if (magnitudes && growth)
        for (int id = 0; id < base->value_count; id++)
            magnitudes[id].largest *= growth[id];
    for (int i = 0; i < COUNT_OF(wanted->floats); i++)
        if (wanted->floats[i])
            lowerer->rules[wanted->floats[i] == KILN_BF16] = find_wide_nodes(
                lowerer->arena, base, wanted->floats[i], &(Evidence){controls, pins, magnitudes, is_invented});
    if (earlier_choices(options))
        repeat_wide_nodes(lowerer, earlier_choices(options));
    return KILN_OK;
}

/* One that only reads floats, such as an ArgMax, counts too: left narrow, it would round what it reads. */
static void list_nodes(Lowerer *lowerer, const Graph *graph, const Pins *pins)
{
    for (const Node *node = graph->first; node; node = node->next) {
        for (int i = 0; i < node->attributes.count; i++)
            if (node->attributes.items[i].graph)
                list_nodes(lowerer, node->attributes.items[i].graph, pins);
        const Value *input = node_has(node, OP_READS_SHAPE) ? NULL : node_input(node, 0),
                    *output = node_output(node, 0);
        const bool has_floats = (output && dtype_is_float(output->type)) ||
                                (input && dtype_is_float(input->type) && !node_has(node, OP_QUANTIZES));
        if (has_floats && !table_get_name(&pins->included, node->name))
            PUSH(lowerer->arena, lowerer->nodes, node->name);
    }
}

static Status list_layer(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    Lowerer *lowerer = state;
    bool is_layer = false;
    for (int i = 0; i < lowerer->quantizers.count; i++)
        is_layer |= table_get_name(&lowerer->quantizers.items[i].layers, node->name) != NULL;
    if (is_layer)
        PUSH(lowerer->arena, lowerer->layers, node->name);
    return KILN_OK;
}

static Status prepare(Lowerer *lowerer, const Wanted *wanted, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    Model *base = lowerer->base;
    Pins pins;
    TRY(find_pins(lowerer->arena, base, &options->controls, &pins, err));
    const bool is_classic = options->precision == KILN_I8 && options->rest == KILN_F32;
    const int for_codes = options->precision && !wanted->codes[0] ? 0 : is_classic ? PER_AXIS_OPSET : FP8_OPSET;
    const int for_floats = floats_opset(base, options->precision ? wanted->floats[0] : KILN_F16);
    TRY(onnx_upgrade(base, (int)max_i64(max_i64(for_codes, for_floats), options->opset), err));
    if (options->weights)
        TRY(onnx_upgrade(base, FOUR_BIT_OPSET, err));
    TRY(ops_infer_types(base, err));
    if (wanted->codes[0] || !options->precision)
        TRY(deal_data(lowerer, err));
    if (wanted->codes[0])
        TRY(warn_of_noise(lowerer->arena, options->data, reporter_of(lowerer), err));
    if (options->weights)
        TRY(prepare_weights(lowerer, wanted->recipes[0], &pins, err));
    for (int i = 0; i < COUNT_OF(wanted->codes); i++)
        if (wanted->codes[i] && !options->weights)
            TRY(prepare_quantizers(lowerer, wanted->codes[i], wanted->recipes[i], wanted->saved_mix, &pins, err));
    const double *growth = NULL;
    if (options->has_declared_shapes && !options->is_unjudged && (wanted->codes[0] || wanted->floats[0] == KILN_F16))
        TRY(find_growth(lowerer->arena, base, options->data, options->engine, &growth, err));
    for (int i = 0; i < lowerer->quantizers.count; i++)
        settle_quantizers(lowerer, &lowerer->quantizers.items[i], wanted->recipes[i], options->weights ? NULL : growth);
    list_nodes(lowerer, base->graph, &pins);
    TRY(graph_visit(base->graph, list_layer, lowerer, err));
    return prepare_rules(lowerer, wanted, &pins, growth, err);
}

static Status find_wanted(Arena *arena, const PrecisionOptions *options, Wanted *wanted, Error *err)
{
    const bool quantizes = options->precision && dtype_size(options->precision) == 1;
    if (options->precision)
        *wanted = (Wanted){{quantizes ? options->rest : options->precision}, {quantizes ? options->precision : 0}};
    else
        *wanted = (Wanted){{KILN_F16, KILN_BF16}, {KILN_I8, KILN_E4M3}};
    if (earlier_choices(options))
        wanted->saved_mix = json_object_get(earlier_choices(options), "mix");
    else if (!options->precision && options->recipe)
        TRY(mix_recipe_load(arena, options->recipe, &wanted->saved_mix, err));
    if (options->weights)
        return recipe_load_for_weights(arena, options->recipe, options->weights, &wanted->recipes[0], err);
    if (wanted->saved_mix && !json_object_size(json_object_get(wanted->saved_mix, "layers")))
        wanted->codes[0] = wanted->codes[1] = KILN_NO_TYPE;
    for (int i = 0; i < COUNT_OF(wanted->codes); i++)
        if (wanted->codes[i])
            TRY(recipe_load(arena, options->precision ? options->recipe : NULL, wanted->codes[i], &wanted->recipes[i],
                            err));
    return KILN_OK;
}

/* A few samples cannot both make scales and vouch for them. A search goes on without 8 bits. */
static Status require_enough_data(const PrecisionOptions *options, Wanted *wanted, Error *err)
{
    const long long count = options->inventory->different_count;
    if (!wanted->codes[0] || count >= FEWEST_SAMPLES || options->has_own_limit)
        return KILN_OK;
    if (options->weights)
        return fail(err, KILN_BAD_USAGE,
                    "--weights needs --data with at least %d real samples, to choose the codes and to check them; "
                    "or take the risk by stating your own --max-error",
                    FEWEST_SAMPLES);
    if (options->data->invented)
        return fail(err, KILN_BAD_USAGE,
                    "8 bits need --data, with at least %d real samples to take their scales from; "
                    "for a model that is only to be timed, give --max-error none",
                    FEWEST_SAMPLES);
    const char *repeats = count < options->inventory->sample_count ? ", not counting repeats" : "";
    if (options->precision || wanted->saved_mix)
        return fail(err, KILN_BAD_USAGE,
                    "8 bits need at least %d samples, and the data has %lld%s; give more, "
                    "or take the risk by stating your own --max-error",
                    FEWEST_SAMPLES, count, repeats);
    report(&options->engine->device.reporter, KILN_LOG_WARNING,
           "8 bits are not tried: they need at least %d samples or your own --max-error, and the data has %lld%s",
           FEWEST_SAMPLES, count, repeats);
    wanted->codes[0] = wanted->codes[1] = KILN_NO_TYPE;
    return KILN_OK;
}

/* ---- The whole job ---- */

Status precision_lower(Arena *arena, const Model *original, const PrecisionOptions *options, LoweredModel *lowered,
                       Error *err)
{
    Lowerer lowerer = {arena, options, model_clone(arena, original), .result = lowered,
                       .deadline = options->time_limit > 0 ? clock_seconds() + options->time_limit : 0};
    if (options->precision == KILN_F32)
        model_hide_defaults(lowerer.base);
    else
        model_settle_defaults(lowerer.base);
    Wanted wanted;
    TRY(find_wanted(arena, options, &wanted, err));
    if (options->inventory->has_nan)
        TRY(refuse_unmasked_nan(arena, options->data, options->engine, err));
    TRY(require_enough_data(options, &wanted, err));
    TRY(prepare(&lowerer, &wanted, err));
    Mix mix = uniform_mix(&lowerer, wanted.floats[0], options->precision);
    json_t *tried = NULL;
    if (wanted.saved_mix)
        TRY(add_context(err, mix_from_json(&lowerer, wanted.saved_mix, &mix, err), "the recipe %s",
                        earlier_choices(options) ? "in the engine" : options->recipe));
    else if (!options->precision)
        TRY(search_mixes(&lowerer, &mix, tried = json_owned(arena, json_array()), err));
    const Mix first = mix;
    if (options->is_unjudged)
        TRY(make_candidate(&lowerer, &mix, false, err));
    else
        TRY(choose_mix(&lowerer, &mix, wanted.saved_mix != NULL, err));
    lowered->choices = describe_choices(&lowerer, &mix);
    lowered->report = json_owned(arena, describe_lowering(&lowerer, &first, &mix));
    lowered->recipe = tried ? mix_to_json(&lowerer, &mix) : NULL;
    lowered->mixes = tried;
    return KILN_OK;
}
