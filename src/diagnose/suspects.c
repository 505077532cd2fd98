/* What a group of nodes costs is measured, by returning it to FP32: a large error inside a model may never reach its
 * outputs, and a small one in a coordinate may ruin them. */
#include "diagnose/suspects.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "graph/rewrite.h"
#include "measure/check.h"
#include "ops/ops.h"
#include "precision/floats/floats.h"
#include "precision/floats/fp32_rules.h"

enum { MOST_LAYERS = 8 };

typedef struct Suspect {
    const char *rule, *cause; /* the first is null for a single layer */
    Names nodes;
    double rel;
} Suspect;

typedef VEC(Suspect) Suspects;

const char *cause_of(const LayerError *layer)
{
    if (layer->non_finite || (layer->value->type == KILN_F16 && layer->largest > dtype_highest(KILN_F16)))
        return "overflow";
    if (layer->reads_clipped)
        return "clipping";
    return layer->vanished > layer->squared_error / 2 ? "underflow" : "rounding";
}

/* ---- Choosing ---- */

static Suspect *suspect_for(Arena *arena, Suspects *suspects, const char *rule)
{
    for (int i = 0; i < suspects->count; i++)
        if (!strcmp(suspects->items[i].rule, rule))
            return &suspects->items[i];
    PUSH(arena, *suspects, (Suspect){rule, "rounding"});
    return &suspects->items[suspects->count - 1];
}

/* One for each of autocast's rules that the model breaks. */
static void add_broken_rules(Arena *arena, const Model *model, const LayerErrors *layers, Suspects *suspects)
{
    const Table wide =
        find_wide_nodes(arena, model, KILN_F16, &(Evidence){&(Controls){.data_max = 0}, &(Pins){.excluded.count = 0}});
    for (const Node *node = model->graph->first; node; node = node->next) {
        const char *rule = table_get_name(&wide, node->name);
        const Value *result = node_output(node, 0);
        if (rule && rule != KEEPS_ITS_TYPE && result && (result->type == KILN_F16 || result->type == KILN_BF16)) {
            Names *nodes = &suspect_for(arena, suspects, rule)->nodes;
            PUSH(arena, *nodes, node->name);
        }
    }
    for (const LayerError *layer = layers->items + layers->count - 1; layer >= layers->items; layer--) {
        const char *rule = layer->node ? table_get_name(&wide, layer->node->name) : NULL;
        if (!rule || !(layer->growth > 1) || !strcmp(cause_of(layer), "rounding"))
            continue;
        for (int i = 0; i < suspects->count; i++)
            if (suspects->items[i].rule == rule)
                suspects->items[i].cause = cause_of(layer);
    }
}

static double added_error(const LayerError *layer)
{
    return layer->node && layer->growth > 1 ? layer->rel * (1 - 1 / layer->growth) : 0;
}

static int compare_layers_by_error(const void *a, const void *b)
{
    const double left = added_error(a), right = added_error(b);
    return left == right ? ((const LayerError *)a)->value->id - ((const LayerError *)b)->value->id
                         : (left < right) - (left > right);
}

static void add_worst_layers(Arena *arena, const LayerErrors *layers, Suspects *suspects)
{
    LayerError *sorted = arena_copy(arena, layers->items, layers->count * sizeof *sorted);
    qsort(sorted, layers->count, sizeof *sorted, compare_layers_by_error);
    for (int i = 0; i < min_i64(layers->count, MOST_LAYERS); i++) {
        if (!(added_error(&sorted[i]) > 0))
            break;
        Suspect suspect = {.cause = cause_of(&sorted[i])};
        PUSH(arena, suspect.nodes, sorted[i].node->name);
        PUSH(arena, *suspects, suspect);
    }
}

/* ---- Measuring ---- */

static Status widened_copy(Arena *arena, const Model *original, const Names *names, Model **copy, Error *err)
{
    Model *model = *copy = model_clone(arena, original);
    const Table nodes = graph_nodes_by_name(arena, model->graph);
    Table wide = {0};
    for (int i = 0; i < names->count; i++) {
        Node *node = table_get_name(&nodes, names->items[i]);
        table_set_name(arena, &wide, names->items[i], (void *)PINNED);
        if (!node)
            continue;
        for (int j = 0; j < node->inputs.count; j++) {
            const Node *dequantize = node->inputs.items[j] ? node->inputs.items[j]->producer : NULL;
            const Node *quantize = node_has(dequantize, OP_DEQUANTIZES) ? node_input(dequantize, 0)->producer : NULL;
            if (node_has(quantize, OP_QUANTIZES))
                node->inputs.items[j] = node_input(quantize, 0);
        }
    }
    return convert_floats(model, &(Floats){.wide = &wide}, err);
}

static Status measure(Arena *arena, Judge *judge, const Version *lowered, Suspect *suspect, Error *err)
{
    Arena *scratch = arena_create(arena);
    Model *model;
    Engine *engine;
    Verdict verdict;
    TRY(widened_copy(scratch, lowered->model, &suspect->nodes, &model, err));
    TRY(engine_create(scratch, model, &lowered->options, &engine, err));
    TRY(judge_engine(scratch, judge, engine, &verdict, err));
    suspect->rel = verdict.worst_rel;
    arena_destroy(scratch);
    return KILN_OK;
}

static int compare_suspects(const void *a, const void *b)
{
    const Suspect *left = a, *right = b;
    return left->rel == right->rel ? strcmp(left->nodes.items[0], right->nodes.items[0])
                                   : (left->rel > right->rel) - (left->rel < right->rel);
}

Status rank_suspects(Arena *arena, const Version *lowered, const Version *reference, const Samples *samples,
                     const LayerErrors *layers, json_t *suspects, Error *err)
{
    enum { MOST_BATCHES = 4 };
    Arena *scratch = arena_create(arena);
    const Samples few = samples_first(samples, MOST_BATCHES);
    const Limits none = {.none = true};
    Suspects all = {0};
    Suspect nobody = {0};
    Judge *judge;
    add_broken_rules(scratch, lowered->model, layers, &all);
    add_worst_layers(scratch, layers, &all);
    TRY(judge_create(scratch, reference->model, &reference->options, NULL, &few, &none, &judge, err));
    TRY(measure(scratch, judge, lowered, &nobody, err));
    for (int i = 0; i < all.count; i++)
        TRY(measure(scratch, judge, lowered, &all.items[i], err));
    if (all.count)
        qsort(all.items, all.count, sizeof *all.items, compare_suspects);
    for (const Suspect *suspect = all.items; suspect < all.items + all.count; suspect++)
        json_array_append_new(
            suspects, json_pack("{so ss? ss so sf}", "nodes", json_names(&suspect->nodes), "rule", suspect->rule,
                                "cause", suspect->cause, "rel_if_widened", json_measure(suspect->rel), "cost",
                                suspect->rel < nobody.rel ? 1 - pow(suspect->rel / nobody.rel, 2) : 0.0));
    arena_destroy(scratch);
    return KILN_OK;
}
