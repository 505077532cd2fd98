#include "tune/moves.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "plan/sites.h"

static Pin pin_of(Knob knob, uint32_t site, const char *value)
{
    Pin pin = {site, knob};
    while (strcmp(knob_info(knob)->values[pin.value], value) != 0)
        pin.value++;
    return pin;
}

static void charge(Arena *arena, Moves *moves, Pin pin, const char *node, double share)
{
    int at = 0;
    while (at < moves->count && memcmp(&moves->items[at].pin, &pin, sizeof pin) != 0)
        at++;
    if (at == moves->count)
        PUSH(arena, *moves, (Move){pin, node ? arena_string(arena, node) : ""});
    moves->items[at].share += share;
}

static bool covers(const Kernel *kernel, const char *node)
{
    for (int i = 0; i < kernel->nodes.count; i++)
        if (kernel->nodes.items[i] == node)
            return true;
    return false;
}

/* A kernel is charged once to each rewrite that it came from. */
static void charge_rewrites(Arena *arena, Moves *moves, const Plan *plan, const Kernel *kernel, double share)
{
    Moves own = {0};
    for (const SiteNote *note = plan->sites.items; note < plan->sites.items + plan->sites.count; note++)
        if (covers(kernel, note->node))
            charge(arena, &own, pin_of(note->knob, note->site, "off"), note->node, 0);
    for (int i = 0; i < own.count; i++)
        charge(arena, moves, own.items[i].pin, own.items[i].node, share);
}

static bool has_more_to_time(Arena *arena, Engine *engine, const Plan *plan, const Kernel *kernel)
{
    const EngineOptions *options = engine_options(engine);
    const Selector *selector = engine_selector(engine);
    if (!options->backend->adopt || options->device.target || selector_effort(selector->route, kernel) == EVERY_TACTIC)
        return false;
    const Problem problem = selector_problem(selector, plan, kernel);
    return selector_rank(arena, selector, &problem).count > 1;
}

static double estimated_microseconds(const Outline *outline)
{
    double total = 0;
    for (int i = 0; i < outline->plans.count; i++)
        for (int k = 0; k < outline->plans.items[i]->kernels.count; k++)
            total += outline->plans.items[i]->kernels.items[k].tactic->microseconds;
    return total;
}

/* At one place a rewrite comes before the tactics, since it may replace the kernel. Ties always fall the same way, so
 * that a sweep can be resumed. */
static int costliest_first(const void *a, const void *b)
{
    const Move *left = a, *right = b;
    if (left->share != right->share)
        return left->share < right->share ? 1 : -1;
    const int later = (left->pin.knob == KNOB_EFFORT) - (right->pin.knob == KNOB_EFFORT);
    return later ? later : memcmp(&left->pin, &right->pin, sizeof left->pin);
}

static Moves list_sites(Arena *arena, Engine *engine, const Outline *outline)
{
    const double least_share = 0.02, total = estimated_microseconds(outline);
    Moves moves = {0};
    for (int i = 0; i < outline->plans.count; i++) {
        const Plan *plan = outline->plans.items[i];
        for (const Kernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
            const double share = kernel->tactic->microseconds / total;
            charge_rewrites(arena, &moves, plan, kernel, share);
            if (has_more_to_time(arena, engine, plan, kernel))
                charge(arena, &moves, pin_of(KNOB_EFFORT, kernel_site(kernel), "5"),
                       kernel->nodes.count ? kernel->nodes.items[0] : NULL, share);
        }
    }
    if (moves.count)
        qsort(moves.items, moves.count, sizeof(Move), costliest_first);
    while (moves.count > MOST_PINS || (moves.count && moves.items[moves.count - 1].share < least_share))
        moves.count--;
    return moves;
}

Moves list_moves(Arena *arena, Engine *engine, const Outline *outline, const Expression *expression)
{
    Moves moves = list_sites(arena, engine, outline);
    for (const Term *term = expression->items; term < expression->items + expression->count; term++) {
        for (int i = 0; i < term->count; i++)
            if (term->varies && term->values[i])
                PUSH(arena, moves, (Move){{0, term->knob, term->values[i]}});
    }
    return moves;
}

json_t *describe_sites(Arena *arena, const Moves *moves)
{
    json_t *sites = json_array();
    for (const Move *move = moves->items; move < moves->items + moves->count; move++)
        if (move->pin.site)
            json_array_append_new(sites, json_pack("{ss so sf}", "setting",
                                                   pins_text(arena, &(Route){.pins = {move->pin}}) + 1, "node",
                                                   json_name(move->node), "share", move->share));
    return sites;
}
