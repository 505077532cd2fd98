/* How a layer's inputs vary together, which says what an error in each weight costs. */
#pragma once

#include "base/tensor.h"

/* The sum of x x^T over examples x. */
typedef struct Covariance {
    int64_t depth, count;
    float *sums; /* [depth, depth], of which the lower triangle is kept up */
} Covariance;

Covariance covariance_create(Arena *arena, int64_t depth);
/* Leaves out the rows that are not finite, such as padding. */
void covariance_add(Arena *arena, Covariance *covariance, const float *rows, int64_t count);

/* Neighbouring inputs that share a scale, as places in a Feedback's order. */
typedef struct InputBlock {
    int64_t index; /* of its scales */
    int64_t first, count;
} InputBlock;

/* The order in which weights are rounded, from the last place to the first, and how the error of each is passed on to
 * those that are left. Strong inputs come last, so that the weak ones can make up for them. */
typedef struct Feedback {
    int64_t depth, block_count;
    InputBlock *blocks;
    int64_t *inputs; /* by place */
    float *shares;   /* [depth, depth]: row j has the share of place j's error that each earlier place takes on */
    float *costs;    /* by place: of the square of what is left after that */
} Feedback;

/* False if the examples say nothing: there are none, they are all zero, or their squares overflow. */
bool feedback_create(Arena *arena, const Covariance *covariance, int64_t block_size, Feedback *feedback);
