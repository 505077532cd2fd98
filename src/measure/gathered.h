/* What comparison.c gathers, and verdict.c weighs. */
#pragma once

#include "measure/columns.h"
#include "measure/comparison.h"
#include "measure/nrmse.h"
#include "measure/rows.h"

/* A piece of a tensor's last concatenations, or the whole. */
typedef struct Part {
    const Value *value;
    PartSums sums;
    SampleErrors errors;
} Part;

typedef struct Measures {
    bool is_seen, has_wrong_shape;
    ErrorSums sums;
    VEC(Part) parts;
    RowSums scores, directions;
    Columns columns; /* of a linear head */
} Measures;

typedef enum Role { PLAIN_OUTPUT, FOLLOWS_CHOICE, ENTERS_CHOICE } Role;

typedef struct Judged {
    const Value *value;
    Role role;
    Meaning meaning;
    bool has_scores, has_directions; /* which sums over rows are gathered */
    bool are_boxes;
    Measures shipped, replayed;
    int64_t integers, agreeing; /* in any order */
} Judged;

typedef struct SeenBatch {
    const char *path;
    int step; /* which batch of the files it is */
    int64_t row_count;
    const int64_t *rows; /* as in Sample */
} SeenBatch;

struct Comparison {
    Arena *arena;
    const Choices *choices;
    Regret *regrets; /* by choice */
    bool has_replayed;
    VEC(Judged) tensors;
    VEC(SeenBatch) batches;
    VEC(ProbeList) inputs;
};
