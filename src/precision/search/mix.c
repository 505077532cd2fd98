#include "precision/search/mix.h"

#include <math.h>
#include <string.h>

#include "base/json.h"
#include "graph/rewrite.h"
#include "ops/ops.h"
#include "precision/floats/floats.h"
#include "precision/quantize/recover.h"
#include "precision/quantize/scales.h"
#include "precision/weights/blocks.h"

static const char WIDENED[] = "it was widened to meet the limit";

/* ---- Mixes ---- */

static bool may_quantize(const Lowerer *lowerer, int layer, DType type)
{
    for (int i = 0; i < lowerer->quantizers.count; i++)
        if (lowerer->quantizers.items[i].how.type == type)
            return table_get_name(&lowerer->quantizers.items[i].layers, lowerer->layers.items[layer]);
    return false;
}

Mix uniform_mix(const Lowerer *lowerer, DType floats, DType type)
{
    const Mix mix = {floats, .is_widened = NEW_ARRAY(lowerer->arena, bool, lowerer->nodes.count),
                     .layers = NEW_ARRAY(lowerer->arena, DType, lowerer->layers.count)};
    for (int i = 0; i < lowerer->layers.count; i++)
        mix.layers[i] = may_quantize(lowerer, i, type) ? type : KILN_NO_TYPE;
    return mix;
}

Mix copy_mix(const Lowerer *lowerer, const Mix *mix)
{
    return (Mix){mix->floats, mix->has_tf32, arena_copy(lowerer->arena, mix->is_widened, lowerer->nodes.count),
                 arena_copy(lowerer->arena, mix->layers, lowerer->layers.count * sizeof(DType))};
}

bool mix_is_quantized(const Lowerer *lowerer, const Mix *mix)
{
    for (int i = 0; i < lowerer->layers.count; i++)
        if (mix->layers[i])
            return true;
    return false;
}

typedef struct Gathering {
    Arena *arena;
    const Table *rules;
    Table wide;
} Gathering;

static Status gather_reason(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    Gathering *gathering = state;
    table_set_name(gathering->arena, &gathering->wide, node->name, table_get_name(gathering->rules, node->name));
    return KILN_OK;
}

Table wide_nodes(Arena *arena, const Lowerer *lowerer, const Mix *mix)
{
    Gathering gathering = {arena, &lowerer->rules[mix->floats == KILN_BF16]};
    if (mix->floats == KILN_F32)
        return gathering.wide;
    graph_visit(lowerer->base->graph, gather_reason, &gathering, &(Error){0});
    for (int i = 0; i < lowerer->nodes.count; i++)
        if (mix->is_widened[i] && !table_get_name(&gathering.wide, lowerer->nodes.items[i]))
            table_set_name(arena, &gathering.wide, lowerer->nodes.items[i], (void *)WIDENED);
    return gathering.wide;
}

/* ---- Candidates ---- */

typedef struct Marking {
    Model *model;
    const Table *wide;
} Marking;

static Status mark(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    const Marking *marking = state;
    mark_wide_node(marking->model, node, table_get_name(marking->wide, node->name));
    return KILN_OK;
}

static Status make_model(Arena *arena, const Lowerer *lowerer, const Mix *mix, bool recovers, Model **made, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    Model *model = *made = model_clone(arena, lowerer->base);
    const Table wide = wide_nodes(arena, lowerer, mix);
    TRY(graph_visit(model->graph, mark, &(Marking){model, &wide}, err));
    TRY(convert_floats(
        model,
        &(Floats){mix->floats, &wide, options->converts_ports, options->largest_weight, options->destination.is_engine},
        err));
    for (int which = 0; which < lowerer->quantizers.count; which++) {
        const Quantizers *quantizers = &lowerer->quantizers.items[which];
        Table chosen = {0};
        for (int i = 0; i < lowerer->layers.count; i++)
            if (mix->layers[i] == quantizers->how.type)
                table_set_name(arena, &chosen, lowerer->layers.items[i], arena);
        fold_norms_into_layers(model, &quantizers->norms, &chosen);
        if (options->weights)
            insert_codes(model, &quantizers->codes, &chosen);
        else
            insert_quantizers(model, &quantizers->sites, &chosen, &quantizers->how);
        TRY(ops_infer_types(model, err));
    }
    if (options->data->invented)
        mark_placeholder_scales(model, lowerer->base);
    if (recovers)
        TRY(recover(model, lowerer->base, &lowerer->split, options->engine, err));
    if (options->quantization.stores_codes)
        store_weights_as_codes(model);
    TRY(ops_infer_types(model, err));
    return model_verify(model, err);
}

Status make_candidate(Lowerer *lowerer, const Mix *mix, bool recovers, Error *err)
{
    arena_destroy(lowerer->candidate_arena);
    lowerer->candidate_arena = arena_create(lowerer->arena);
    return make_model(lowerer->candidate_arena, lowerer, mix, recovers, &lowerer->result->model, err);
}

Status create_judge_on(Lowerer *lowerer, const Samples *samples, const Limits *limits, Judge **judge, Error *err)
{
    const ReferenceModel *reference = &lowerer->options->reference;
    const Samples *lasting = arena_copy(lowerer->arena, samples, sizeof *samples); /* a judge outlives the lowerer */
    return judge_create(lowerer->arena, reference->model, &reference->options, reference->saved_outputs, lasting,
                        limits, judge, err);
}

/* Random inputs cannot show that a result is accurate, but an overflow on them is real. */
static void refuse_overflow(Arena *arena, Verdict *verdict)
{
    const json_t *outputs = json_object_get(verdict->report, "outputs");
    for (size_t i = 0; i < json_array_size(outputs); i++) {
        const json_t *output = json_array_get(outputs, i);
        if (!json_is_true(json_object_get(output, "is_not_finite")))
            continue;
        verdict->passed = false;
        verdict->excess = INFINITY;
        verdict->summary = arena_format(arena, "\"%s\" overflows on inputs of ordinary size",
                                        json_string_value(json_object_get(output, "name")));
        json_object_set_new(verdict->report, "summary", json_name(verdict->summary));
    }
}

static Status judge(Lowerer *lowerer, const Mix *mix, bool is_final, NodeTimes *timing, Error *err)
{
    const PrecisionOptions *options = lowerer->options;
    const Destination *destination = &options->destination;
    Arena *arena = lowerer->candidate_arena;
    LoweredModel *result = lowerer->result;
    TRY(candidate_engine(arena, destination, &(Candidate){result->model, mix->has_tf32}, &result->engine, err));
    if (is_final || timing)
        TRY(candidate_compile(arena, destination, result->engine, err));
    if (timing)
        TRY(time_candidate(arena, destination, result->model, result->engine, timing, err));
    result->judge =
        lowerer->judge_of_scales && mix_is_quantized(lowerer, mix) ? lowerer->judge_of_scales : lowerer->judge;
    TRY(judge_engine(arena, result->judge, result->engine, &result->verdict, err));
    if (options->data->invented && !options->limits->none)
        refuse_overflow(arena, &result->verdict);
    return KILN_OK;
}

Status try_mix(Lowerer *lowerer, const Mix *mix, NodeTimes *timing, Error *err)
{
    TRY(make_candidate(lowerer, mix, false, err));
    return judge(lowerer, mix, false, timing, err);
}

Status race_mix(const Lowerer *lowerer, const Mix *rival, double *ratio, Error *err)
{
    Arena *scratch = arena_create(lowerer->arena);
    Model *model;
    TRY(make_model(scratch, lowerer, rival, false, &model, err));
    TRY(race_candidate(scratch, &lowerer->options->destination, lowerer->result->engine,
                       &(Candidate){model, rival->has_tf32}, ratio, err));
    arena_destroy(scratch);
    return KILN_OK;
}

/* Recovery always looks good on the samples that it was fitted to, so only the trial's can tell. */
static Status try_recovery(Lowerer *lowerer, const Mix *mix, bool *has_helped, Error *err)
{
    const Reporter *reporter = &lowerer->options->engine->device.reporter;
    *has_helped = false;
    if (!lowerer->trial_judge) {
        report(reporter, KILN_LOG_WARNING, "--recover is left out: the data is too little to show that it helps");
        return KILN_OK;
    }
    LoweredModel *result = lowerer->result;
    Verdict verdicts[2];
    for (int is_recovered = 0; is_recovered < 2; is_recovered++) {
        TRY(make_candidate(lowerer, mix, is_recovered, err));
        TRY(candidate_engine(lowerer->candidate_arena, &lowerer->options->destination,
                             &(Candidate){result->model, mix->has_tf32}, &result->engine, err));
        TRY(judge_engine(lowerer->candidate_arena, lowerer->trial_judge, result->engine, &verdicts[is_recovered], err));
    }
    const Verdict *before = &verdicts[0], *after = &verdicts[1];
    *has_helped = after->passed == before->passed ? ranking_error(after) <= ranking_error(before) : after->passed;
    report(reporter, *has_helped ? KILN_LOG_INFO : KILN_LOG_WARNING,
           "Recovery took rel from %.3g to %.3g on samples that it had not seen%s", before->worst_rel, after->worst_rel,
           *has_helped ? "" : ", so it is left out");
    return KILN_OK;
}

Status settle_on_mix(Lowerer *lowerer, const Mix *mix, Error *err)
{
    if (lowerer->options->recovers && mix_is_quantized(lowerer, mix)) {
        bool has_helped;
        TRY(try_recovery(lowerer, mix, &has_helped, err));
        if (has_helped)
            return judge(lowerer, mix, true, NULL, err);
    }
    TRY(make_candidate(lowerer, mix, false, err));
    return judge(lowerer, mix, true, NULL, err);
}

/* A search tries many mixes and keeps the one that came nearest the limit, so it leaves more room. The error of 8 bits
 * varies by a quarter from one dozen photos to the next, and by far more where a few photos hold most of it. */
bool passed_with_margin(const Lowerer *lowerer)
{
    const Verdict *verdict = &lowerer->result->verdict;
    const double room = lowerer->options->precision ? MOST_SHARE_OF_LIMIT : fmin(0.75, 1 / (1 + 3 * verdict->spread));
    return verdict->passed && verdict->excess <= room;
}

bool is_out_of_time(const Lowerer *lowerer)
{
    return lowerer->deadline > 0 && clock_seconds() > lowerer->deadline;
}

/* ---- Recipes ---- */

json_t *mix_to_json(const Lowerer *lowerer, const Mix *mix)
{
    json_t *layers = json_object(), *widened = json_array();
    for (int i = 0; i < lowerer->layers.count; i++)
        if (mix->layers[i])
            json_object_set_new_nocheck(layers, lowerer->layers.items[i], json_string(dtype_name(mix->layers[i])));
    for (int i = 0; i < lowerer->nodes.count; i++)
        if (mix->is_widened[i])
            json_array_append_new(widened, json_name(lowerer->nodes.items[i]));
    return json_owned(lowerer->arena,
                      json_pack("{si ss sb so so}", MIX_KEY, MIX_VERSION, "floats", dtype_name(mix->floats), "tf32",
                                mix->has_tf32, "layers", layers, "widened", widened));
}

static int place_among(const Names *names, const char *name)
{
    if (!name)
        return -1;
    for (int i = 0; i < names->count; i++)
        if (!strcmp(names->items[i], name))
            return i;
    return -1;
}

/* Which layers and attention blocks gain from 8 bits is the compiler's call, so it may differ from when the mix was
 * saved. Leaving one in float can only make the result more accurate. */
static Status read_layer(const Lowerer *lowerer, const Table *nodes, const char *name, DType type, Mix *mix, Error *err)
{
    const int layer = place_among(&lowerer->layers, name);
    if (layer >= 0 && may_quantize(lowerer, layer, type)) {
        mix->layers[layer] = type;
        return KILN_OK;
    }
    const Node *node = table_get_name(nodes, name);
    const bool is_layer = node_has(node, OP_LAYER) || node_is_any(node, " Attention Softmax ");
    if (!is_layer || (type != KILN_I8 && type != KILN_E4M3))
        return fail(err, KILN_BAD_USAGE, "%s has no layer \"%s\" that can take its type", lowerer->base->path, name);
    report(&lowerer->options->engine->device.reporter, KILN_LOG_WARNING,
           "the recipe has \"%s\" in %s, which it cannot take in this build, so it stays in float", name,
           dtype_name(type));
    return KILN_OK;
}

Status mix_from_json(const Lowerer *lowerer, const json_t *recipe, Mix *mix, Error *err)
{
    const DType floats = type_named(json_string_value(json_object_get(recipe, "floats")));
    if (!is_convertible(floats))
        return fail(err, KILN_BAD_USAGE, "its \"floats\" must be fp32, fp16 or bf16");
    *mix = uniform_mix(lowerer, floats, floats);
    mix->has_tf32 = json_is_true(json_object_get(recipe, "tf32"));
    const char *name;
    json_t *value, *layers = json_object_get(recipe, "layers"), *widened = json_object_get(recipe, "widened");
    const Table nodes = graph_nodes_by_name(lowerer->arena, lowerer->base->graph);
    json_object_foreach(layers, name, value)
        TRY(read_layer(lowerer, &nodes, name, type_named(json_string_value(value)), mix, err));
    for (size_t i = 0; i < json_array_size(widened); i++) {
        const int node = place_among(&lowerer->nodes, name = json_string_value(json_array_get(widened, i)));
        if (node < 0)
            return fail(err, KILN_BAD_USAGE, "%s has no node \"%s\" to widen", lowerer->base->path, name ? name : "");
        mix->is_widened[node] = true;
    }
    return KILN_OK;
}
