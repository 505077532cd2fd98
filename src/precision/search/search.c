/* The fastest mix that meets the limits. Each single precision is tried first. Then each 8-bit type is given to the
 * layers that gain the most time for the least error, as far as the limits allow. */
#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "precision/search/mix.h"

static const double CLOSE = 0.05;     /* two times taken apart can be this far from their true ratio */
static const double CLEAR_WIN = 0.98; /* a share of the time that no luck in a race explains */

typedef enum Makeup { ONE_PRECISION, BLEND } Makeup;

typedef struct Tried {
    Mix mix;
    Makeup makeup;
    NodeTimes times;
    double error; /* squared, since the errors of separate layers add up that way */
    bool passes, has_margin;
} Tried;

typedef struct MixSearch {
    Lowerer *lowerer;
    json_t *table;
    double narrow_win; /* a single precision must take less than this share of another's time */
    Tried best;
    size_t best_row;
    bool has_tf32, has_tried_bf16;
} MixSearch;

static double squared_error(const Verdict *verdict)
{
    return pow(ranking_error(verdict), 2);
}

/* What a mix must take less than, to be the best. A blend is fitted to the data and to one timing, so a single
 * precision wins every near tie with it. */
static double time_to_beat(const MixSearch *search, Makeup makeup)
{
    const Tried *best = &search->best;
    if (makeup == BLEND)
        return best->times.total * CLEAR_WIN;
    return best->makeup == BLEND ? best->times.total / CLEAR_WIN : best->times.total * search->narrow_win;
}

/* Times taken apart cannot order two close mixes, so the new one's is set from a race with the best. */
static Status retime_if_close(const MixSearch *search, Tried *tried, Error *err)
{
    const Tried *best = &search->best;
    if (!can_race(&search->lowerer->options->destination) || !tried->passes || !best->passes ||
        fabs(tried->times.total / time_to_beat(search, tried->makeup) - 1) > CLOSE || is_out_of_time(search->lowerer))
        return KILN_OK;
    double ratio;
    TRY(race_mix(search->lowerer, &best->mix, &ratio, err));
    tried->times.total = ratio * best->times.total;
    return KILN_OK;
}

static Status time_mix(MixSearch *search, const char *name, Mix mix, Makeup makeup, Tried *tried, Error *err)
{
    Lowerer *lowerer = search->lowerer;
    const Verdict *verdict = &lowerer->result->verdict;
    *tried = (Tried){mix, makeup, {lowerer->arena}};
    TRY(try_mix(lowerer, &mix, &tried->times, err));
    tried->error = squared_error(verdict);
    tried->has_margin = passed_with_margin(lowerer);
    tried->passes = makeup == BLEND ? tried->has_margin : verdict->passed;
    TRY(retime_if_close(search, tried, err));
    int quantized = 0;
    for (int i = 0; i < lowerer->layers.count; i++)
        quantized += mix.layers[i] != KILN_NO_TYPE;
    if (tried->passes && (!search->best.passes || tried->times.total < time_to_beat(search, makeup))) {
        search->best = *tried;
        search->best_row = json_array_size(search->table);
    }
    json_array_append_new(search->table,
                          json_pack("{ss si so sb so so sb}", "mix", name, "quantized_layers", quantized,
                                    "milliseconds", json_measure(tried->times.total), "is_estimate",
                                    tried->times.is_estimate, "rel", json_measure(verdict->worst_rel), "share_of_limit",
                                    json_measure(verdict->excess), "passed", verdict->passed));
    return KILN_OK;
}

/* ---- Floats ---- */

static Status time_sixteen_bits(MixSearch *search, DType type, Tried *tried, Error *err)
{
    Mix mix = uniform_mix(search->lowerer, type, KILN_F32);
    mix.has_tf32 = search->has_tf32;
    search->has_tried_bf16 |= type == KILN_BF16;
    return time_mix(search, dtype_name(type), mix, ONE_PRECISION, tried, err);
}

static Status search_floats(MixSearch *search, Error *err)
{
    Lowerer *lowerer = search->lowerer;
    Tried tried, half = {0};
    Mix mix = uniform_mix(lowerer, KILN_F32, KILN_F32);
    TRY(time_mix(search, "fp32", mix, ONE_PRECISION, &tried, err));
    if (!search->best.passes)
        search->best = tried;
    mix.has_tf32 = true;
    if (lowerer->options->may_use_tf32)
        TRY(time_mix(search, "tf32", mix, ONE_PRECISION, &tried, err));
    /* TF32 rounds as FP16 does, so widening into it cannot win a margin that it lacks itself. */
    search->has_tf32 = search->best.mix.has_tf32 && search->best.has_margin;
    if (!is_out_of_time(lowerer))
        TRY(time_sixteen_bits(search, KILN_F16, &half, err));
    if (!half.passes && !is_out_of_time(lowerer)) {
        TRY(time_sixteen_bits(search, KILN_BF16, &tried, err));
        if (tried.passes)
            half = tried;
    }
    bool has_helped = false;
    if (!half.passes && half.times.total < time_to_beat(search, BLEND) && !is_out_of_time(lowerer))
        TRY(widen_mix(lowerer, &half.mix, &has_helped, err));
    return has_helped ? time_mix(search, "fp16, widened", half.mix, BLEND, &tried, err) : KILN_OK;
}

/* ---- 8 bits ---- */

typedef struct Group {
    int first, end; /* of the layers that gain */
    double gain, worth;
} Group;

typedef struct Narrowing {
    MixSearch *search;
    const Tried *start;
    DType type;
    VEC(int) layers;
    Group *groups;
    int count;
} Narrowing;

static Mix with_groups(const Narrowing *narrowing, int first, int end)
{
    const Mix mix = copy_mix(narrowing->search->lowerer, &narrowing->start->mix);
    for (const Group *group = narrowing->groups + first; group < narrowing->groups + end; group++)
        for (int i = group->first; i < group->end; i++)
            mix.layers[narrowing->layers.items[i]] = narrowing->type;
    return mix;
}

static int compare_groups(const void *a, const void *b)
{
    const Group *left = a, *right = b;
    return left->worth == right->worth ? left->first - right->first
                                       : (left->worth < right->worth) - (left->worth > right->worth);
}

static void form_groups(Narrowing *narrowing, const Tried *uniform)
{
    enum { MOST_GROUPS = 24 };
    const Lowerer *lowerer = narrowing->search->lowerer;
    VEC(double) gains = {0};
    for (int i = 0; i < lowerer->layers.count; i++) {
        const char *layer = lowerer->layers.items[i];
        const double gain = node_time(&narrowing->start->times, layer) - node_time(&uniform->times, layer);
        if (gain > 0 && uniform->mix.layers[i] && !narrowing->start->mix.layers[i]) {
            PUSH(lowerer->arena, narrowing->layers, i);
            PUSH(lowerer->arena, gains, gain);
        }
    }
    narrowing->count = (int)min_i64(gains.count, MOST_GROUPS);
    narrowing->groups = NEW_ARRAY(lowerer->arena, Group, narrowing->count);
    for (int i = 0; i < narrowing->count; i++) {
        Group *group = &narrowing->groups[i];
        *group = (Group){i * gains.count / narrowing->count, (i + 1) * gains.count / narrowing->count};
        for (int j = group->first; j < group->end; j++)
            group->gain += gains.items[j];
    }
}

/* Groups that the time limit leaves unmeasured come last. */
static Status rank_groups(const Narrowing *narrowing, Error *err)
{
    Lowerer *lowerer = narrowing->search->lowerer;
    for (int i = 0; i < narrowing->count; i++) {
        if (is_out_of_time(lowerer))
            break;
        const Mix alone = with_groups(narrowing, i, i + 1);
        TRY(try_mix(lowerer, &alone, NULL, err));
        const double added = squared_error(&lowerer->result->verdict) - narrowing->start->error;
        narrowing->groups[i].worth = narrowing->groups[i].gain / fmax(added, 1e-3 * narrowing->start->error + 1e-30);
    }
    qsort(narrowing->groups, narrowing->count, sizeof(Group), compare_groups);
    return KILN_OK;
}

/* `uniform` has the type wherever it can be, which shows what each layer gains. */
static Status narrow(MixSearch *search, const Tried *start, const Tried *uniform, DType type, Tried *result, Error *err)
{
    Lowerer *lowerer = search->lowerer;
    Narrowing narrowing = {search, start, type};
    form_groups(&narrowing, uniform);
    *result = *start;
    double gain = 0;
    for (int i = 0; i < narrowing.count; i++)
        gain += narrowing.groups[i].gain;
    if (start->times.total - gain > time_to_beat(search, BLEND) || is_out_of_time(lowerer))
        return KILN_OK;
    if (!uniform->passes)
        TRY(rank_groups(&narrowing, err));
    int most = uniform->passes ? narrowing.count : 0;
    int beyond = narrowing.count + 1;
    while (most + 1 < beyond) {
        if (is_out_of_time(lowerer))
            break;
        const int middle = (most + beyond) / 2;
        const Mix mix = with_groups(&narrowing, 0, middle);
        TRY(try_mix(lowerer, &mix, NULL, err));
        if (passed_with_margin(lowerer))
            most = middle;
        else
            beyond = middle;
    }
    bool has_both = false;
    for (int i = 0; i < lowerer->layers.count; i++)
        has_both |= start->mix.layers[i] != KILN_NO_TYPE;
    const char *name = arena_format(lowerer->arena, "%s%s and %s", has_both ? "int8, " : "", dtype_name(type),
                                    dtype_name(start->mix.floats));
    return most ? time_mix(search, name, with_groups(&narrowing, 0, most), BLEND, result, err) : KILN_OK;
}

static Status search_eight_bits(MixSearch *search, Error *err)
{
    static const DType types[] = {KILN_I8, KILN_E4M3};
    Lowerer *lowerer = search->lowerer;
    const Tried floats = search->best;
    Tried uniform[2] = {0}, mixed[2] = {0}, both;
    for (int i = 0; i < 2; i++) {
        if (is_out_of_time(lowerer))
            break;
        Mix mix = copy_mix(lowerer, &floats.mix);
        mix.layers = uniform_mix(lowerer, mix.floats, types[i]).layers;
        TRY(time_mix(search, dtype_name(types[i]), mix, floats.makeup, &uniform[i], err));
    }
    for (int i = 0; i < 2; i++)
        if (uniform[i].mix.layers)
            TRY(narrow(search, &floats, &uniform[i], types[i], &mixed[i], err));
    if (!uniform[1].mix.layers || !mixed[0].passes || mixed[0].mix.layers == floats.mix.layers)
        return KILN_OK;
    uniform[1].passes = false; /* it may not, on top of INT8 */
    return narrow(search, &mixed[0], &uniform[1], KILN_E4M3, &both, err);
}

Status search_mixes(Lowerer *lowerer, Mix *best, json_t *tried, Error *err)
{
    MixSearch search = {lowerer, tried, can_race(&lowerer->options->destination) ? 0.999 : CLEAR_WIN};
    TRY(search_floats(&search, err));
    if (search.best.passes && lowerer->layers.count)
        TRY(search_eight_bits(&search, err));
    /* Last, since FP16 leaves more of the limit to the 8-bit layers. */
    if (!search.has_tried_bf16 && !is_out_of_time(lowerer))
        TRY(time_sixteen_bits(&search, KILN_BF16, &(Tried){0}, err));
    const Reporter *reporter = &lowerer->options->engine->device.reporter;
    if (is_out_of_time(lowerer))
        report(reporter, KILN_LOG_WARNING, "the time limit ended the search; this is the best mix so far");
    if (search.best.passes && !search.best.has_margin)
        report(reporter, KILN_LOG_WARNING,
               "the choice meets the limit narrowly, and other data may miss it; --validate will tell");
    json_object_set_new(json_array_get(tried, search.best_row), "chosen", json_true());
    *best = search.best.mix;
    return KILN_OK;
}
