/* The time of each kernel, beside its floor. */
#include "base/json.h"
#include "base/statistics.h"
#include "measure/bench.h"
#include "measure/roofline.h"

typedef struct Profiled {
    const Plan *plan;
    json_t *kernels;
    Times *times;
} Profiled;

typedef struct Profile {
    Arena *arena;
    Engine *engine;
    VEC(Profiled) plans;
    double total;
} Profile;

static json_t *describe_kernels(const Profile *profile, const Plan *plan)
{
    const EngineOptions *options = engine_options(profile->engine);
    json_t *kernels = json_object_get(plan_describe(profile->arena, plan, false), "kernels");
    const Selector *selector = engine_selector(profile->engine);
    if (!selector->hardware.rates.bytes)
        return kernels;
    for (int i = 0; i < plan->kernels.count; i++) {
        const Floor least = kernel_floor(&plan->kernels.items[i], &options->device.route, &selector->hardware.rates);
        json_object_update_new(json_array_get(kernels, i),
                               json_pack("{sf ss}", "floor_ms", least.milliseconds, "bound_by",
                                         least.is_memory ? "memory" : "arithmetic"));
    }
    return kernels;
}

static void note_times(void *state, const Plan *plan, const double *milliseconds)
{
    Profile *profile = state;
    int at = 0;
    while (at < profile->plans.count && (profile->plans.items[at].plan != plan ||
                                         (int)json_array_size(profile->plans.items[at].kernels) != plan->kernels.count))
        at++;
    if (at == profile->plans.count)
        PUSH(profile->arena, profile->plans,
             (Profiled){plan, describe_kernels(profile, plan), NEW_ARRAY(profile->arena, Times, plan->kernels.count)});
    for (int i = 0; i < plan->kernels.count; i++) {
        PUSH(profile->arena, profile->plans.items[at].times[i], milliseconds[i]);
        profile->total += milliseconds[i];
    }
}

Status profile_kernels(const Bench *bench, Engine *engine, double seconds, json_t *report, Error *err)
{
    enum { MOST_RUNS = 200 };
    Profile profile = {bench->arena, engine};
    const double start = clock_seconds();
    int runs = 0;
    double busy = 0, floor_sum = 0;
    do {
        TRY(context_profile(bench->context, note_times, &profile, err));
        runs++;
    } while (runs < MOST_RUNS && clock_seconds() - start < seconds);
    json_t *rows = json_array();
    for (const Profiled *plan = profile.plans.items; plan < profile.plans.items + profile.plans.count; plan++) {
        for (size_t i = 0; i < json_array_size(plan->kernels); i++) {
            json_t *row = json_array_get(plan->kernels, i);
            const Times *times = &plan->times[i];
            const double total = total_of(times), median = percentile(times->items, times->count, 50);
            json_object_update_new(
                row, json_pack("{si sf sf sf so so}", "calls", times->count, "total_ms", total, "mean_ms",
                               total / times->count, "median_ms", median, "share", json_measure(total / profile.total),
                               "tflops", json_measure(json_real_value(json_object_get(row, "flops")) / median * 1e-9)));
            const double least = json_real_value(json_object_get(row, "floor_ms")), calls = (double)times->count / runs;
            if (least > 0)
                json_object_set_new(row, "share_of_limit", json_measure(least / median));
            busy += median * calls;
            floor_sum += least * calls;
            json_array_append(rows, row);
        }
    }
    /* Kernels that overlap through dependent launch make the gaps negative. */
    const double latency = json_real_value(json_object_get(json_object_get(report, "latency_ms"), "median"));
    json_object_update_new(report,
                           json_pack("{so s{sf sf so*}}", "profile", rows, "roofline", "kernels_ms", busy, "gaps_ms",
                                     latency - busy, "floor_ms", floor_sum > 0 ? json_real(floor_sum) : NULL));
    return KILN_OK;
}
