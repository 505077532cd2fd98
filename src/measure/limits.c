#include "measure/limits.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static Status parse_metric(const char *name, Metric *metric, Error *err)
{
    for (*metric = 0; *metric < METRIC_COUNT; ++*metric)
        if (!strcasecmp(name, metric_name(*metric)))
            return KILN_OK;
    return fail(err, KILN_BAD_USAGE,
                "there is no metric \"%s\"; the metrics are: rel, l0, l1, l2, linf, cos, top1, nrmse, kl, mismatch, "
                "rowcos, ripple",
                name);
}

/* From the right, since the name of an output may hold any character. */
static Status parse_limit(Arena *arena, const char *text, Limit *limit, Error *err)
{
    char *subject = arena_string(arena, text), *equals = strrchr(subject, '='), *end = NULL;
    if (!equals)
        return fail(err, KILN_BAD_USAGE, "\"%s\" is not of the form [OUTPUT:]METRIC=X, nor a precision, nor \"none\"",
                    text);
    *equals = '\0';
    limit->most = strtod(equals + 1, &end);
    if (end == equals + 1 || *end || !isfinite(limit->most) || limit->most < 0)
        return fail(err, KILN_BAD_USAGE, "the limit in \"%s\" must be a number, zero or more", text);
    char *colon = strrchr(subject, ':');
    if (colon)
        *colon = '\0';
    limit->output = colon ? subject : NULL;
    return parse_metric(colon ? colon + 1 : subject, &limit->metric, err);
}

Status limits_parse(Arena *arena, Limits *limits, const char *text, Error *err)
{
    const bool is_none = !strcmp(text, "none");
    if (is_none ? limits->chosen.count || limits->named_type : limits->none)
        return fail(err, KILN_BAD_USAGE, "\"none\" cannot go with another limit");
    if (is_none) {
        limits->none = true;
        return KILN_OK;
    }
    static const DType types[] = {KILN_F32, KILN_F16, KILN_BF16, KILN_E4M3, KILN_I8, KILN_I4};
    for (int i = 0; i < COUNT_OF(types); i++) {
        if (!strcasecmp(text, dtype_name(types[i]))) {
            limits->named_type = types[i];
            return KILN_OK;
        }
    }
    Limit limit;
    TRY(parse_limit(arena, text, &limit, err));
    PUSH(arena, limits->chosen, limit);
    return KILN_OK;
}

Status limits_match(const Limits *limits, const Model *model, Error *err)
{
    const Values *outputs = &model->graph->outputs;
    for (int i = 0; i < limits->chosen.count; i++) {
        const char *name = limits->chosen.items[i].output;
        if (!name)
            continue;
        bool is_known = false;
        for (int j = 0; j < outputs->count; j++)
            is_known |= !strcmp(name, outputs->items[j]->name);
        if (!is_known)
            return fail(err, KILN_BAD_USAGE,
                        "--max-error names the output \"%s\", which %s does not have; \"kiln inspect\" lists them",
                        name, model->path);
    }
    return KILN_OK;
}

const Limit *limits_find(const Limits *limits, const char *output, Metric metric)
{
    const Limit *general = NULL, *particular = NULL;
    for (int i = 0; i < limits->chosen.count; i++) {
        const Limit *limit = &limits->chosen.items[i];
        if (limit->metric == metric && !limit->output)
            general = limit;
        else if (limit->metric == metric && !strcmp(limit->output, output))
            particular = limit;
    }
    return particular ? particular : general;
}

const char *limits_origin(const Limits *limits)
{
    if (limits->score)
        return "score";
    if (limits->none)
        return "none";
    return limits->chosen.count || limits->named_type ? "own" : "default";
}

DType limits_type(const Limits *limits)
{
    return limits->named_type ? limits->named_type : limits->narrowest;
}

/* These lie between the sound builds and the ruined ones of benchmarks/verdicts.py, and for 4 bits of
 * benchmarks/weights.py. */
double default_limit(DType narrowest, Metric metric)
{
    enum { FP32, FP16, BF16, EIGHT_BITS, FOUR_BITS, COLUMNS };
    static const double limits[METRIC_COUNT][COLUMNS] = {
        [METRIC_NRMSE] = {0.001, 0.01, 0.08, 0.3, 0.4},    [METRIC_KL] = {1e-5, 0.001, 0.02, 0.08, 0.25},
        [METRIC_MISMATCH] = {0.001, 0.01, 0.02, 0.1, 0.1}, [METRIC_ROWCOS] = {1e-6, 1e-4, 0.005, 0.02, 0.03},
        [METRIC_RIPPLE] = {0.5, 0.5, 0.5, 0.5, 0.5},
    };
    if (narrowest == KILN_F16)
        return limits[metric][FP16];
    if (narrowest == KILN_BF16)
        return limits[metric][BF16];
    if (narrowest == KILN_I4)
        return limits[metric][FOUR_BITS];
    return limits[metric][dtype_size(narrowest) == 1 ? EIGHT_BITS : FP32];
}
