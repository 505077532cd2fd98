/* The errors of one model's tensors from another's, gathered over batches, and what the limits make of them. */
#pragma once

#include <jansson.h>

#include "data/arrays.h"
#include "measure/choices.h"
#include "measure/limits.h"
#include "measure/samples.h"

typedef struct Verdict {
    /* No limit that counts was missed. On invented inputs only the user's own limits count. */
    bool passed;
    /* The largest error as a multiple of its limit, over the limits that count, the one on collapsed channels
     * included: above 1 is a miss. Infinite for non-finite values and wrong shapes; zero if no limit counts. */
    double excess;
    /* The same, over the limits on distances alone, and in proportion to the error: for ranking candidates. */
    double smooth_excess;
    double worst_rel, worst_nrmse; /* of any part of any judged tensor, limited or not */
    double spread;                 /* the standard error of the worst part's error, as a share of it */
    const char *summary;           /* one line: the worst miss, or the nearest thing to one */
    json_t *report;                /* belongs to the arena */
} Verdict;

/* Of candidates under the same limits, the one with less of this is the better. */
static inline double ranking_error(const Verdict *verdict)
{
    return verdict->smooth_excess > 0 ? verdict->smooth_excess : verdict->worst_rel;
}

typedef struct Comparison Comparison;

/* The model's outputs are compared, and whatever enters its choices if those are replayed. */
Comparison *comparison_create(Arena *arena, const Model *model, const Choices *choices, const Limits *limits);

/* The tensors that the reference must give beside its outputs. */
Names comparison_taps(Arena *arena, const Model *model, const Choices *choices);

/* One batch. Tensors have the reference's names. */
typedef struct Observation {
    const Samples *samples;
    const Sample *sample;
    const Shape *const *shapes; /* the model's outline, by which outputs are split into parts */
    NamedTensors expected;      /* with the taps */
    NamedTensors shipped;
    /* With the reference's picks in place of the candidate's: its outputs, and what enters its choices. */
    NamedTensors replayed;
    const Tensor *own_picks; /* by choice, from that run; null if there was none */
} Observation;

Status comparison_add(Comparison *comparison, const Observation *observation, Error *err);
Verdict comparison_verdict(Arena *arena, const Comparison *comparison, const Limits *limits, bool is_invented);
