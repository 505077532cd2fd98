#include "plan/selector.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "plan/sites.h"
#include "plan/twins.h"

Problem selector_problem(const Selector *selector, const Plan *plan, const Kernel *kernel)
{
    return (Problem){&selector->hardware, selector->route, plan, kernel, selector->known};
}

static const char *refusal_of(const Family *family, const Problem *problem)
{
    return family->refuses ? family->refuses(problem) : NULL;
}

static bool applies(const Family *family, const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    const bool has_mixed_parts =
        (kernel->kind == KERNEL_REDUCE && kernel->parts.count) || kernel_has_early_part(kernel);
    return (family->takes_prologue || !kernel_has_prologue(kernel)) && (family->takes_parts || !has_mixed_parts) &&
           (family->takes_pool || !kernel_pools(kernel)) && family->applies(problem) &&
           (family->takes_pairs || !kernel_has_pairs(kernel)) && (family->takes_moments || !kernel_has_moments(kernel));
}

static bool takes(const Family *family, const Problem *problem)
{
    return applies(family, problem) && !refusal_of(family, problem);
}

bool selector_takes(const Selector *selector, const Plan *plan, const Kernel *kernel)
{
    const Problem problem = selector_problem(selector, plan, kernel);
    for (const Family *const *family = selector->families; *family; family++)
        if (takes(*family, &problem))
            return true;
    return false;
}

bool selector_wants_layout(const Selector *selector, const Problem *problem, int operand, Access *layout)
{
    for (const Family *const *family = selector->families; *family; family++)
        if (takes(*family, problem))
            return (*family)->wants_layout && (*family)->wants_layout(problem, operand, layout);
    return false;
}

/* ---- Ranking ---- */

/* The operands lie as the first family asked, which may not suit a later one. */
static bool suits_layouts(const Family *family, const Problem *problem)
{
    if (!family->wants_layout)
        return true;
    for (int i = 0; i < problem->kernel->operand_count; i++)
        if (family->wants_layout(problem, i, &(Access){0}))
            return false;
    return true;
}

static Tactics gather_offers(Arena *arena, const Selector *selector, const Problem *problem)
{
    Tactics tactics = {arena};
    for (const Family *const *family = selector->families; *family; family++) {
        if (tactics.count && family_is_fallback(*family))
            continue;
        if (takes(*family, problem) && suits_layouts(*family, problem)) {
            tactics.offering = *family;
            (*family)->offer(problem, &tactics);
        }
    }
    if (!tactics.count)
        raise_error(KILN_INTERNAL, "no family takes a %s kernel", kernel_kind_name(problem->kernel->kind));
    return tactics;
}

/* A knob that names nothing on offer changes nothing. A tile alone pins the first family that has it. */
static void apply_pins(Tactics *tactics, const Route *route)
{
    int kept = 0;
    for (int i = 0; i < tactics->count; i++) {
        const char *schedule = tactics->items[i].family->schedule;
        if (schedule && route_is(route, KNOB_SCHEDULE, schedule))
            tactics->items[kept++] = tactics->items[i];
    }
    tactics->count = kept ? kept : tactics->count;
    for (int i = 0; i < tactics->count; i++) {
        if (route_is(route, KNOB_TILE, tactics->items[i].name)) {
            tactics->items[0] = tactics->items[i];
            tactics->count = 1;
        }
    }
}

/* The estimates of one family err together, so each that is ranked makes the next of its family look a little worse.
 * That brings other families into a timing. */
static void sort_by_promise(Tactics *tactics)
{
    const double handicap = 0.03;
    int *relatives = NEW_ARRAY(tactics->arena, int, tactics->count); /* that are ranked already */
    for (int place = 0; place < tactics->count; place++) {
        int best = place;
        double least = 0;
        for (int i = place; i < tactics->count; i++) {
            const double cost = tactics->items[i].microseconds * (1 + handicap * relatives[i]);
            if (i == place || cost < least) {
                best = i;
                least = cost;
            }
        }
        const Tactic chosen = tactics->items[best];
        memmove(tactics->items + place + 1, tactics->items + place, (best - place) * sizeof chosen);
        memmove(relatives + place + 1, relatives + place, (best - place) * sizeof *relatives);
        tactics->items[place] = chosen;
        for (int i = place + 1; i < tactics->count; i++)
            relatives[i] += tactics->items[i].family == chosen.family;
    }
}

Tactics selector_rank(Arena *arena, const Selector *selector, const Problem *problem)
{
    Tactics tactics = gather_offers(arena, selector, problem);
    apply_pins(&tactics, problem->route);
    sort_by_promise(&tactics);
    return tactics;
}

/* Below these, a launch costs more than any tactic. */
static bool is_worth_timing(const Kernel *kernel)
{
    const double least_flops = 4e6, least_bytes = 256 << 10;
    return kernel_flops(kernel) >= least_flops || kernel_bytes(kernel) >= least_bytes;
}

int selector_effort(const Route *route, const Kernel *kernel)
{
    return *knob_info(KNOB_EFFORT)->values[route_choice_at(route, KNOB_EFFORT, kernel_site(kernel))] - '0';
}

Tactics selector_candidates(Arena *arena, const Selector *selector, const Problem *problem)
{
    static const int most[EVERY_TACTIC] = {1, 2, 4, 6, 10};
    const double hopeless = 2; /* times the best estimate */
    const int effort = selector_effort(problem->route, problem->kernel);
    Tactics tactics = selector_rank(arena, selector, problem);
    if (!is_worth_timing(problem->kernel))
        tactics.count = 1;
    if (effort == EVERY_TACTIC)
        return tactics;
    tactics.count = (int)min_i64(tactics.count, most[effort]);
    while (tactics.items[tactics.count - 1].microseconds > hopeless * tactics.items[0].microseconds)
        tactics.count--;
    return tactics;
}

/* ---- Choosing ---- */

const char *tactic_label(Arena *arena, const Tactic *tactic)
{
    return arena_format(arena, "%s %s", tactic->family->name, tactic->name);
}

static void put_winner_first(Tactics *ranked, const char *winner)
{
    for (int i = 0; i < ranked->count; i++) {
        const Tactic tactic = ranked->items[i];
        if (!strcmp(winner, tactic_label(ranked->arena, &tactic))) {
            memmove(ranked->items + 1, ranked->items, i * sizeof tactic);
            ranked->items[0] = tactic;
            return;
        }
    }
}

/* Of the last family to refuse before any took the kernel, which is the one that asks least. */
static Refusal nearest_refusal(const Selector *selector, const Problem *problem)
{
    Refusal refusal = {0};
    for (const Family *const *family = selector->families; *family; family++) {
        if (!applies(*family, problem))
            continue;
        const char *reason = refusal_of(*family, problem);
        if (!reason)
            break;
        refusal = (Refusal){(*family)->name, reason};
    }
    return refusal;
}

static bool has_family(const Tactics *tactics, const Family *family)
{
    for (int i = 0; i < tactics->count; i++)
        if (tactics->items[i].family == family)
            return true;
    return false;
}

/* The best of those tactics that is on offer and has code, or null. It spares the estimates of all others. */
static const Tactic *choose_among(Arena *arena, const Selector *selector, const Problem *problem, const Tactics *likely)
{
    Tactics offers = {arena, .wanted = likely};
    for (const Family *const *family = selector->families; *family; family++) {
        if (family_is_fallback(*family) || !has_family(likely, *family))
            continue;
        if (takes(*family, problem) && suits_layouts(*family, problem)) {
            offers.offering = *family;
            (*family)->offer(problem, &offers);
        }
    }
    int kept = 0;
    for (int i = 0; i < offers.count; i++)
        if (find_tactic(likely, &offers.items[i]))
            offers.items[kept++] = offers.items[i];
    offers.count = kept;
    apply_pins(&offers, problem->route);
    sort_by_promise(&offers);
    return selector->settle(selector->device, problem, &offers);
}

static const Tactic *choose(Arena *arena, const Selector *selector, const Problem *problem, const Tactics *likely)
{
    const Kernel *kernel = problem->kernel;
    const char *winner = selector->winners.count ? selector_winner(selector, selector_key(selector, kernel)) : NULL;
    const Tactic *chosen = NULL;
    if (likely && !winner && selector->settle)
        chosen = choose_among(arena, selector, problem, likely);
    if (chosen)
        return chosen;
    Tactics ranked = selector_rank(arena, selector, problem);
    if (winner)
        put_winner_first(&ranked, winner);
    if (selector->settle && ranked.count > 1)
        chosen = selector->settle(selector->device, problem, &ranked);
    return chosen ? chosen : ranked.items;
}

void selector_choose_for(Arena *arena, const Selector *selector, const Plan *plan, Kernel *kernel,
                         const Tactics *likely, Tactic *room)
{
    const Kernel *twin = first_twin(kernel);
    if (twin) {
        kernel->tactic = twin->tactic;
        kernel->refusal = twin->refusal;
        return;
    }
    const Problem problem = selector_problem(selector, plan, kernel);
    *room = *choose(arena, selector, &problem, likely);
    kernel->tactic = room;
    kernel->refusal = nearest_refusal(selector, &problem);
}

void selector_choose(Arena *arena, const Selector *selector, Plan *plan)
{
    Arena *scratch = arena_create(arena);
    Tactic *tactics = NEW_ARRAY(arena, Tactic, plan->kernels.count);
    for (int i = 0; i < plan->kernels.count; i++) {
        selector_choose_for(scratch, selector, plan, &plan->kernels.items[i], NULL, &tactics[i]);
        tactics[i].draft = NULL;
    }
    arena_destroy(scratch);
}

/* ---- Winners ---- */

uint64_t selector_key(const Selector *selector, const Kernel *kernel)
{
    static const Knob knobs[] = {KNOB_APPROXIMATE, KNOB_FP8_SUMS,  KNOB_TENSOR_CORES, KNOB_TF32,  KNOB_TILE,
                                 KNOB_SCHEDULE,    KNOB_DEPTHWISE, KNOB_EFFORT,       KNOB_AS_GPU};
    const uint32_t site = kernel_site(kernel);
    uint64_t key = hash_number(selector->seed, kernel_work_hash(kernel));
    for (int i = 0; i < COUNT_OF(knobs); i++)
        key = hash_number(route_choice_at(selector->route, knobs[i], site), key);
    return key;
}

const char *selector_winner(const Selector *selector, uint64_t kernel)
{
    return table_get(&selector->winners_by_kernel, &kernel, sizeof kernel);
}

void selector_add_winner(Selector *selector, uint64_t kernel, const char *tactic)
{
    if (selector_winner(selector, kernel))
        return;
    char *label = arena_string(selector->arena, tactic);
    table_set(selector->arena, &selector->winners_by_kernel, &kernel, sizeof kernel, label);
    PUSH(selector->arena, selector->winners, (Winner){kernel, label});
}

static int compare_winners(const void *a, const void *b)
{
    const Winner *left = a, *right = b;
    return (left->kernel > right->kernel) - (left->kernel < right->kernel);
}

json_t *selector_export_winners(const Selector *selector)
{
    json_t *object = json_object();
    if (selector->winners.count)
        qsort(selector->winners.items, selector->winners.count, sizeof(Winner), compare_winners);
    for (int i = 0; i < selector->winners.count; i++) {
        char key[17];
        snprintf(key, sizeof key, "%016" PRIx64, selector->winners.items[i].kernel);
        json_object_set_new(object, key, json_name(selector->winners.items[i].tactic));
    }
    return object;
}

void selector_import_winners(Selector *selector, const json_t *winners)
{
    const char *key;
    const json_t *tactic;
    json_object_foreach((json_t *)winners, key, tactic) {
        if (json_is_string(tactic))
            selector_add_winner(selector, strtoull(key, NULL, 16), json_string_value(tactic));
    }
}
