/* How far a tensor is from its reference, gathered over any number of batches in constant memory. */
#pragma once

#include "base/containers.h"
#include "base/tensor.h"

/* Lower is better. docs/accuracy.md defines them. */
typedef enum Metric {
    METRIC_REL,
    METRIC_L0,
    METRIC_L1,
    METRIC_L2,
    METRIC_LINF,
    METRIC_COS,
    METRIC_TOP1,
    /* ErrorSums does not give the rest. */
    METRIC_NRMSE,
    METRIC_KL,
    METRIC_MISMATCH,
    METRIC_ROWCOS,
    METRIC_RIPPLE,
    METRIC_COUNT
} Metric;

const char *metric_name(Metric metric);

void load_doubles(double *to, const Tensor *tensor, int64_t first, int64_t count);

/* Elements whose reference is not finite add to no sum. */
typedef struct ErrorSums {
    double atol, rtol; /* of l0 */
    int64_t count, unequal, beyond_tolerance;
    int64_t non_finite; /* where the reference is finite */
    int64_t rows, moved_rows;
    double absolute_error, squared_error, largest_error;
    double actual_squares, reference_squares, products;
} ErrorSums;

/* The tensors have one shape, and any types. */
void error_sums_add(ErrorSums *sums, const Tensor *actual, const Tensor *reference);
/* Non-finite elements make every distance infinite. */
double error_sums_metric(const ErrorSums *sums, Metric metric);

typedef struct ChannelSums {
    int64_t count;
    double squared_error, actual_squares, reference_squares;
    int batches, collapsed_batches; /* of those in which it is not zero */
} ChannelSums;

/* Sums for each index of axis 1. A tensor of rank 2 or less has one channel, which cannot collapse. */
typedef struct PartSums {
    VEC(ChannelSums) channels;
    bool has_channels;
    int batches;
    double error_moment, reference_moment; /* sums over the batches, of the square of each one's sum of squares */
} PartSums;

#define COLLAPSED_REL 0.7

void part_sums_add(Arena *arena, PartSums *sums, const Tensor *actual, const Tensor *reference);
double part_sums_rel(const PartSums *sums);
/* The standard error of `rel`, as a share of it: zero if the batches are alike, and near 0.7 if one holds all. */
double part_sums_spread(const PartSums *sums);
/* The largest `rel` of a channel, leaving out those under a tenth of the part's root mean square. A `least_spread`
 * marks probabilities, whose faint errors are left out too. */
double part_sums_worst_channel(const PartSums *sums, double least_spread, int *channel);
