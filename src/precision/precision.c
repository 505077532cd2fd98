#include "precision/precision.h"

#include <stdlib.h>

#include "base/json.h"
#include "onnx/onnx.h"
#include "onnx/qoperators.h"
#include "ops/ops.h"
#include "precision/floats.h"
#include "precision/scales.h"

/* The two ways of lowering, each with the nodes that it applies to, and those of them that have been taken back. */
typedef enum Stage { FLOATS, QUANTIZERS, STAGE_COUNT } Stage;

typedef struct Lowerer {
    Arena *arena;
    const PrecisionOptions *options;
    Model *base;
    Sites sites;
    Names nodes[STAGE_COUNT];
    bool *is_wide[STAGE_COUNT];
    Arena *candidate_arena;
    LoweredModel *result;
} Lowerer;

static bool is_quantizing(const PrecisionOptions *options)
{
    return dtype_size(options->precision) == 1;
}

static Table pinned_nodes(Arena *arena, const Lowerer *lowerer, Stage stage)
{
    Table pinned = {0};
    for (int i = 0; i < lowerer->nodes[stage].count; i++)
        if (lowerer->is_wide[stage][i])
            table_set_name(arena, &pinned, lowerer->nodes[stage].items[i], arena);
    return pinned;
}

static Status try_candidate(Lowerer *lowerer, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    arena_destroy(lowerer->candidate_arena);
    Arena *arena = lowerer->candidate_arena = arena_create(lowerer->arena);
    Model *model = lowerer->result->model = model_clone(arena, lowerer->base);
    const Table wide = pinned_nodes(arena, lowerer, FLOATS), unquantized = pinned_nodes(arena, lowerer, QUANTIZERS);
    TRY(convert_floats(model, is_quantizing(options) ? options->rest : options->precision, &wide, err));
    insert_quantizers(model, &lowerer->sites, &unquantized, &options->quantization);
    TRY(ops_infer_types(model, err));
    TRY(model_verify(model, err));
    return options->check(options->check_state, arena, model, &lowerer->result->verdict, err);
}

/* ---- Widening ---- */

/* Neighbouring nodes, which are measured and taken back together. */
typedef struct Stretch {
    int first, end;
    double error;
} Stretch;

static void set_wide(const Lowerer *lowerer, Stage stage, Stretch stretch, bool is_wide)
{
    for (int i = stretch.first; i < stretch.end; i++)
        lowerer->is_wide[stage][i] = is_wide;
}

static int compare_stretches(const void *a, const void *b)
{
    const Stretch *left = a, *right = b;
    return left->error == right->error ? left->first - right->first
                                       : (left->error < right->error) - (left->error > right->error);
}

/* Measures each stretch lowered alone, then takes back the worst until the limit is met with a margin. The last is
 * never taken back: a model with nothing lowered is not what was asked for. */
static Status widen_stage(Lowerer *lowerer, Stage stage, Error *err)
{
    enum { MOST_STRETCHES = 16 };
    const double margin = 0.9;
    const Verdict *verdict = &lowerer->result->verdict;
    const Stretch all = {0, lowerer->nodes[stage].count};
    const int count = (int)min_i64(all.end, MOST_STRETCHES);
    Stretch stretches[MOST_STRETCHES];
    for (int i = 0; i < count; i++) {
        stretches[i] = (Stretch){i * all.end / count, (i + 1) * all.end / count};
        set_wide(lowerer, stage, all, true);
        set_wide(lowerer, stage, stretches[i], false);
        TRY(try_candidate(lowerer, err));
        stretches[i].error = verdict->excess > 1 ? verdict->excess * 1e6 : verdict->worst_rel;
    }
    qsort(stretches, count, sizeof *stretches, compare_stretches);
    set_wide(lowerer, stage, all, false);
    TRY(try_candidate(lowerer, err));
    for (int i = 0; i < count - 1 && (!verdict->passed || verdict->excess > margin); i++) {
        set_wide(lowerer, stage, stretches[i], true);
        TRY(try_candidate(lowerer, err));
    }
    return KILN_OK;
}

static Status widen_until_passed(Lowerer *lowerer, Error *err)
{
    const Verdict *verdict = &lowerer->result->verdict;
    report(&lowerer->options->engine->device.reporter, KILN_LOG_INFO, "%s; looking for the layers that cost the most",
           verdict->summary);
    set_wide(lowerer, QUANTIZERS, (Stretch){0, lowerer->nodes[QUANTIZERS].count}, true);
    if (lowerer->nodes[QUANTIZERS].count)
        TRY(try_candidate(lowerer, err));
    if (!verdict->passed && lowerer->nodes[FLOATS].count)
        TRY(widen_stage(lowerer, FLOATS, err));
    if (verdict->passed && lowerer->nodes[QUANTIZERS].count)
        TRY(widen_stage(lowerer, QUANTIZERS, err));
    if (verdict->passed)
        return KILN_OK;
    for (Stage stage = 0; stage < STAGE_COUNT; stage++)
        set_wide(lowerer, stage, (Stretch){0, lowerer->nodes[stage].count}, false);
    return try_candidate(lowerer, err);
}

/* ---- The whole job ---- */

static Status prepare_quantizers(Lowerer *lowerer, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    const bool is_classic = options->precision == KILN_I8 && options->rest == KILN_F32;
    TRY(onnx_upgrade(lowerer->base, is_classic ? PER_AXIS_OPSET : FP8_OPSET, err));
    TRY(ops_infer_types(lowerer->base, err));
    lowerer->sites = find_sites(lowerer->base, options->precision);
    TRY(warn_of_noise(lowerer->arena, options->calibration, &options->engine->device.reporter, err));
    TRY(recipe_apply(options->recipe, &lowerer->sites, &options->engine->device.reporter, err));
    for (int i = 0; options->has_one_weight_scale && i < lowerer->sites.count; i++)
        lowerer->sites.items[i].has_axis &= lowerer->sites.items[i].channel_axis < 0;
    Names *layers = &lowerer->nodes[QUANTIZERS];
    for (const Site *site = lowerer->sites.items; site < lowerer->sites.items + lowerer->sites.count; site++)
        if (site->is_enabled && (!layers->count || layers->items[layers->count - 1] != site->layer))
            PUSH(lowerer->arena, *layers, site->layer);
    if (!layers->count)
        report(&options->engine->device.reporter, KILN_LOG_WARNING, "the recipe finds nothing to quantize in %s",
               lowerer->base->path);
    if (options->precision == KILN_I8)
        TRY(find_ranges(lowerer->base, &lowerer->sites, &options->quantization, options->calibration, options->engine,
                        err));
    return calibrate(lowerer->base, &lowerer->sites, options->calibration, options->engine, err);
}

/* The layers that the default recipe passes over, by the reason. */
static json_t *describe_drawbacks(const Sites *sites)
{
    json_t *reasons = json_object();
    for (const Site *site = sites->items; site < sites->items + sites->count; site++) {
        if (site->channel_axis < 0 || !site->drawback)
            continue;
        if (!json_object_get(reasons, site->drawback))
            json_object_set_new(reasons, site->drawback, json_array());
        json_array_append_new(json_object_get(reasons, site->drawback), json_name(site->layer));
    }
    return reasons;
}

static json_t *describe(const Lowerer *lowerer)
{
    int products = 0, quantized = 0;
    for (const Node *node = lowerer->result->model->graph->first; node; node = node->next) {
        products += is_product(node);
        quantized += is_product(node) && node->inputs.count > 1 &&
                     node_is(node->inputs.items[0]->producer, "DequantizeLinear") &&
                     node_is(node->inputs.items[1]->producer, "DequantizeLinear");
    }
    Names widened = {0};
    for (Stage stage = 0; stage < STAGE_COUNT; stage++)
        for (int i = 0; i < lowerer->nodes[stage].count; i++)
            if (lowerer->is_wide[stage][i])
                PUSH(lowerer->arena, widened, lowerer->nodes[stage].items[i]);
    return json_pack("{ss ss* si si so so}", "precision", dtype_name(lowerer->options->precision), "rest",
                     is_quantizing(lowerer->options) ? dtype_name(lowerer->options->rest) : NULL, "products", products,
                     "quantized_products", quantized, "widened", json_names(&widened), "left_in_float",
                     describe_drawbacks(&lowerer->sites));
}

Status precision_lower(Arena *arena, const Model *original, const PrecisionOptions *options, LoweredModel *lowered,
                       Error *err)
{
    Lowerer lowerer = {arena, options, model_clone(arena, original), .result = lowered};
    if (is_quantizing(options))
        TRY(prepare_quantizers(&lowerer, err));
    if ((is_quantizing(options) ? options->rest : options->precision) != KILN_F32)
        for (const Node *node = lowerer.base->graph->first; node; node = node->next)
            if (node_output(node, 0) && dtype_is_float(node_output(node, 0)->type))
                PUSH(arena, lowerer.nodes[FLOATS], node->name);
    for (Stage stage = 0; stage < STAGE_COUNT; stage++)
        lowerer.is_wide[stage] = NEW_ARRAY(arena, bool, lowerer.nodes[stage].count);
    TRY(try_candidate(&lowerer, err));
    if (!lowered->verdict.passed && lowerer.nodes[FLOATS].count + lowerer.nodes[QUANTIZERS].count)
        TRY(widen_until_passed(&lowerer, err));
    lowered->report = json_owned(arena, describe(&lowerer));
    return KILN_OK;
}
