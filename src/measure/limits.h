/* The error that the user accepts. */
#pragma once

#include "graph/graph.h"
#include "measure/metrics.h"

typedef struct Limit {
    const char *output; /* null for every output */
    Metric metric;
    double most;
} Limit;

typedef struct Limits {
    bool none;         /* nothing fails */
    VEC(Limit) chosen; /* by the user */
    DType narrowest;   /* whose default limits hold for outputs that have no chosen one */
    DType named_type;  /* by the user, in place of that; may be KILN_NO_TYPE */
    const char *score; /* the user's command, or null */
    double most_drop;
    double atol, rtol; /* of l0 */
} Limits;

/* Adds "[OUTPUT:]METRIC=X", a type, or "none". Fails with KILN_BAD_USAGE. */
Status limits_parse(Arena *arena, Limits *limits, const char *text, Error *err);
/* Fails with KILN_BAD_USAGE if a limit names an output that the model lacks. */
Status limits_match(const Limits *limits, const Model *model, Error *err);
/* The last limit for this very output, or else the last for all of them, or else null. */
const Limit *limits_find(const Limits *limits, const char *output, Metric metric);

/* For reports: "none", "score", "own" or "default". */
const char *limits_origin(const Limits *limits);
/* The type whose default limits hold. */
DType limits_type(const Limits *limits);
/* The default limit where the narrowest arithmetic is of this type; zero if the metric has none. */
double default_limit(DType narrowest, Metric metric);
