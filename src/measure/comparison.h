/* The errors of one model's tensors from another's, gathered over batches, and what the limits make of them. */
#pragma once

#include <jansson.h>

#include "data/arrays.h"
#include "measure/limits.h"

typedef struct Verdict {
    /* No limit that counts was missed. On invented inputs only the user's own limits count. */
    bool passed;
    /* The largest error as a multiple of its limit, over the limits that count, the one on collapsed channels
     * included: above 1 is a miss. Infinite for non-finite values and wrong shapes; zero if no limit counts. */
    double excess;
    double smooth_excess; /* the same, over the limits on distances alone */
    /* The largest `rel` of any part of any judged tensor, limited or not: a smooth measure for ranking candidates. */
    double worst_rel;
    double spread;       /* of that part, as part_sums_spread gives it */
    const char *summary; /* one line: the worst miss, or the nearest thing to one */
    json_t *report;      /* belongs to the arena */
} Verdict;

/* Outputs that follow a choice, such as TopK, reorder under any rounding. What enters the choice is judged instead. */
typedef struct Choices {
    bool *follows; /* by Value.id */
    Values entering;
} Choices;

Choices find_choices(Arena *arena, const Model *model);

typedef struct Comparison Comparison;

/* The model's outputs are compared, and whatever enters its choices if both sides have that. */
Comparison *comparison_create(Arena *arena, const Model *model, const Limits *limits);
/* `shapes` is the model's outline for this batch, by which outputs are split into parts. */
Status comparison_add(Comparison *comparison, const NamedTensors *actual, const NamedTensors *expected,
                      const Shape *const *shapes, Error *err);
Verdict comparison_verdict(Arena *arena, const Comparison *comparison, const Limits *limits, bool is_invented);
