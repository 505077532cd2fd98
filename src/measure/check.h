/* The accuracy check, which docs/accuracy.md specifies: a candidate's outputs beside a reference's, on the same data. */
#pragma once

#include <jansson.h>

#include "engine/engine.h"
#include "measure/limits.h"
#include "measure/samples.h"

typedef struct Verdict {
    /* No limit that counts was missed. On invented inputs only the user's own limits count. */
    bool passed;
    /* The largest error as a multiple of its limit, over the limits that count, the one on collapsed channels
     * included: above 1 is a miss. Infinite for non-finite values and wrong shapes; zero if no limit counts. */
    double excess;
    /* The largest `rel` of any part of any judged tensor, limited or not: a smooth measure for ranking candidates. */
    double worst_rel;
    const char *summary; /* one line: the worst miss, or the nearest thing to one */
    json_t *report;      /* belongs to the arena */
} Verdict;

/* A reference and the data to judge on. It remembers the reference's outputs, as far as a fixed budget of memory
 * goes, so that judging many candidates costs little more than running them. */
typedef struct Judge Judge;

/* The reference is `original` run unfused in true FP32, on the device that `options` names; their route and shapes are
 * ignored. Every argument but `options` must outlive the judge. */
Status judge_create(Arena *arena, const Model *original, const EngineOptions *options, const Samples *samples,
                    const Limits *limits, Judge **judge, Error *err);

/* A missed limit is a verdict, not a failure. The candidate has the reference's inputs and outputs, by name. */
Status judge_engine(Arena *arena, Judge *judge, Engine *candidate, Verdict *verdict, Error *err);
/* The same for a model, which is run along `route` on the judge's device. */
Status judge_model(Arena *arena, Judge *judge, const Model *candidate, const Route *route, Verdict *verdict,
                   Error *err);
