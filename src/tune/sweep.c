#include "tune/sweep.h"

#include <math.h>
#include <string.h>

static bool has_tried(const Sweep *sweep, const Route *route)
{
    for (int i = 0; i < sweep->trials.count; i++)
        if (route_equal(&sweep->trials.items[i].route, route))
            return true;
    return false;
}

static Status try_route(Sweep *sweep, const Route *route, Error *err)
{
    const int number = sweep->trials.count;
    Trial trial = {*route, expression_route_text(sweep->arena, &sweep->expression, route),
                   .row = json_array_get(sweep->finished, number)};
    const char *recorded = json_string_value(json_object_get(trial.row, "build_route"));
    if (recorded && strcmp(recorded, trial.text) != 0)
        return fail(err, KILN_BAD_DATA,
                    "%s has \"%s\" as trial %d, where this search has \"%s\"; start afresh, without --continue",
                    sweep->cache, recorded, number, trial.text);
    if (!recorded && number && sweep->deadline > 0 && clock_seconds() > sweep->deadline) {
        sweep->was_cut_short = true;
        return KILN_OK;
    }
    TRY(recorded ? KILN_OK : run_trial(sweep, &trial, number, err));
    const json_t *time = json_object_get(trial.row, "gpu_time");
    trial.milliseconds = json_is_number(time) ? json_number_value(time) : INFINITY;
    if (recorded && isfinite(trial.milliseconds))
        TRY(identify_plan(sweep, &trial, err));
    if (!recorded && sweep->cache)
        TRY(json_lines_append(sweep->arena, sweep->cache, sweep->header, trial.row, err));
    PUSH(sweep->arena, sweep->trials, trial);
    return KILN_OK;
}

static Status try_routes(Sweep *sweep, const Routes *routes, Error *err)
{
    for (int i = 0; i < routes->count; i++)
        sweep->planned += !has_tried(sweep, &routes->items[i]);
    for (int i = 0; i < routes->count; i++)
        if (!sweep->was_cut_short && !has_tried(sweep, &routes->items[i]))
            TRY(try_route(sweep, &routes->items[i], err));
    return KILN_OK;
}

/* A trial that crashed or was inaccurate has no time, so it makes no knob look helpful. */
static int find_helpful(const Sweep *sweep, bool *is_helpful)
{
    const Trial *baseline = sweep->trials.items;
    int count = 0;
    if (!isfinite(baseline->milliseconds))
        return 0;
    for (int at = 0; at < sweep->expression.count; at++) {
        const Knob knob = sweep->expression.items[at].knob;
        for (const Trial *trial = baseline; trial < baseline + sweep->trials.count; trial++)
            is_helpful[at] |= trial->route.choice[knob] != baseline->route.choice[knob] &&
                              trial->milliseconds < NOISE_MARGIN * baseline->milliseconds;
        count += is_helpful[at];
    }
    return count;
}

/* Each move is tried on top of those that have helped. They are small, so less than NOISE_MARGIN counts here, and the
 * final then holds them all together to that. */
static Status search_sites(Sweep *sweep, Error *err)
{
    const double helps = 0.995;
    Route best = default_route(&sweep->expression, sweep->base);
    sweep->planned = 1 + sweep->moves.count;
    TRY(try_route(sweep, &best, err));
    double least = sweep->trials.items[0].milliseconds;
    for (int i = 0; i < sweep->moves.count; i++) {
        Route route = best;
        if (!route_pin(&route, sweep->moves.items[i].pin))
            continue;
        TRY(try_route(sweep, &route, err));
        if (sweep->was_cut_short)
            break;
        const double milliseconds = sweep->trials.items[sweep->trials.count - 1].milliseconds;
        if (milliseconds < helps * least) {
            best = route;
            least = milliseconds;
        }
    }
    return KILN_OK;
}

Status sweep_run(Sweep *sweep, Error *err)
{
    if (sweep->kind == SITE_SEARCH)
        return search_sites(sweep, err);
    Routes routes = one_at_a_time(sweep->arena, &sweep->expression, sweep->base);
    if (sweep->kind == FULL_SEARCH)
        TRY(all_combinations(sweep->arena, &sweep->expression, NULL, sweep->base, &routes, err));
    TRY(try_routes(sweep, &routes, err));
    bool is_helpful[KNOB_COUNT] = {0};
    if (sweep->kind != MIXED_SEARCH || sweep->was_cut_short || find_helpful(sweep, is_helpful) < 2)
        return KILN_OK;
    TRY(all_combinations(sweep->arena, &sweep->expression, is_helpful, sweep->base, &routes, err));
    return try_routes(sweep, &routes, err);
}
