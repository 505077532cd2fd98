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
    return fail(err, KILN_BAD_USAGE, "there is no metric \"%s\"; the metrics are: rel, l0, l1, l2, linf, cos, top1",
                name);
}

/* From the right, since the name of an output may hold any character. */
static Status parse_limit(Arena *arena, const char *text, Limit *limit, Error *err)
{
    char *subject = arena_string(arena, text), *equals = strrchr(subject, '='), *end = NULL;
    if (!equals)
        return fail(err, KILN_BAD_USAGE, "\"%s\" is not of the form [OUTPUT:]METRIC=X, nor \"none\"", text);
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
    if (is_none ? limits->chosen.count > 0 : limits->none)
        return fail(err, KILN_BAD_USAGE, "\"none\" cannot go with another limit");
    if (is_none) {
        limits->none = true;
        return KILN_OK;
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
        bool is_known = !name;
        for (int j = 0; j < outputs->count && !is_known; j++)
            is_known = !strcmp(name, outputs->items[j]->name);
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

double default_rel_limit(DType narrowest)
{
    if (narrowest == KILN_F16)
        return 0.005;
    if (narrowest == KILN_BF16)
        return 0.04;
    return dtype_size(narrowest) == 1 ? 0.25 : 0.001;
}
