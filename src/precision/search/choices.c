#include "precision/search/choices.h"

#include <string.h>

#include "base/json.h"
#include "graph/rewrite.h"
#include "precision/floats/floats.h"

static const char *site_key(Arena *arena, const Site *site)
{
    return arena_format(arena, "%s:%d", site->node->name, site->input);
}

/* Null if it was left in float. Otherwise whether it was smoothed. */
static const json_t *earlier_site(Arena *arena, const json_t *choices, const Quantizers *quantizers, const Site *site)
{
    const json_t *sites = json_object_get(json_object_get(choices, "sites"), dtype_name(quantizers->how.type));
    return json_object_get(sites, site_key(arena, site));
}

/* All the sites that read a value share its smoothing, whether or not they end up quantized. */
void repeat_smoothing(Arena *arena, const json_t *choices, Quantizers *quantizers)
{
    const Sites *sites = &quantizers->sites;
    Table by_value = {0};
    for (const Site *site = sites->items; site < sites->items + sites->count; site++) {
        const json_t *was_smoothed = earlier_site(arena, choices, quantizers, site);
        if (was_smoothed)
            table_set_name(arena, &by_value, site_value(site, site->node)->name, (void *)was_smoothed);
    }
    for (Site *site = sites->items; site < sites->items + sites->count; site++) {
        const json_t *was_smoothed = table_get_name(&by_value, site_value(site, site->node)->name);
        if (was_smoothed)
            site->smoothing = json_is_true(was_smoothed) ? ALWAYS_SMOOTHED : NEVER_SMOOTHED;
    }
}

void repeat_sites(Arena *arena, const json_t *choices, Quantizers *quantizers)
{
    for (Site *site = quantizers->sites.items; site < quantizers->sites.items + quantizers->sites.count; site++) {
        if (site->is_enabled && !earlier_site(arena, choices, quantizers, site)) {
            site->is_enabled = false;
            site->drawback = "the engine that is refitted has it in float";
        }
    }
}

static bool is_wide(const Table *rules, const char *node)
{
    const char *reason = table_get_name(rules, node);
    return reason && reason != KEEPS_ITS_TYPE;
}

void repeat_wide_nodes(Lowerer *lowerer, const json_t *choices)
{
    const char *node;
    json_t *reason;
    json_object_foreach(json_object_get(choices, "wide"), node, reason) {
        for (Table *rules = lowerer->rules; rules < lowerer->rules + COUNT_OF(lowerer->rules); rules++)
            if (json_is_string(reason) && !is_wide(rules, node))
                table_set_name(lowerer->arena, rules, node, (void *)json_string_value(reason));
    }
}

typedef struct Listing {
    const Table *rules;
    json_t *wide;
} Listing;

static Status list_if_wide(void *state, Graph *graph, Node *node, Error *err)
{
    (void)graph, (void)err;
    const Listing *listing = state;
    if (is_wide(listing->rules, node->name))
        json_object_set_new_nocheck(listing->wide, node->name, json_name(table_get_name(listing->rules, node->name)));
    return KILN_OK;
}

static json_t *describe_sites(Arena *arena, const json_t *layers, const Quantizers *quantizers)
{
    json_t *quantized = json_owned(arena, json_object());
    for (const Site *site = quantizers->sites.items; site < quantizers->sites.items + quantizers->sites.count; site++) {
        const char *type = json_string_value(json_object_get(layers, site->layer));
        if (site->is_enabled && type && !strcmp(type, dtype_name(quantizers->how.type)))
            json_object_set_new_nocheck(quantized, site_key(arena, site),
                                        json_boolean(site->range && site->range->factors));
    }
    return quantized;
}

static json_t *describe_norms(const FoldedNorms *norms)
{
    json_t *names = json_object();
    for (int i = 0; i < norms->count; i++)
        json_object_set_new_nocheck(names, norms->items[i].name, json_true());
    return names;
}

json_t *describe_choices(const Lowerer *lowerer, const Mix *mix)
{
    json_t *saved = mix_to_json(lowerer, mix);
    json_t *choices = json_owned(lowerer->arena, json_pack("{sO s{} s{}}", "mix", saved, "wide", "sites"));
    Listing listing = {&lowerer->rules[mix->floats == KILN_BF16], json_object_get(choices, "wide")};
    if (mix->floats != KILN_F32)
        graph_visit(lowerer->base->graph, list_if_wide, &listing, &(Error){0});
    for (int i = 0; i < lowerer->quantizers.count; i++) {
        const Quantizers *quantizers = &lowerer->quantizers.items[i];
        json_t *sites = describe_sites(lowerer->arena, json_object_get(saved, "layers"), quantizers);
        if (json_object_size(sites))
            json_object_set(json_object_get(choices, "sites"), dtype_name(quantizers->how.type), sites);
        if (quantizers->norms.count)
            json_object_set_new(choices, "folded_norms", describe_norms(&quantizers->norms));
    }
    return choices;
}
