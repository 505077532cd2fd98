/* The default metric: each sample's error over that sample's own spread. docs/accuracy.md defines it. */
#pragma once

#include "base/containers.h"
#include "base/tensor.h"

enum { PROBES = 32 };

/* A few evenly spaced elements of a sample, which show how much the samples differ from one another. */
typedef struct Probes {
    int64_t count; /* of the sample's elements */
    float values[PROBES];
} Probes;

typedef VEC(Probes) ProbeList;

/* The samples of a batch: the first `own` of its `all` rows. */
typedef struct BatchRows {
    int batch;
    int64_t own, all;
} BatchRows;

void probes_add(Arena *arena, ProbeList *list, const Tensor *tensor, BatchRows rows);
/* How far a typical sample is from the others, as a share of its size: 0 for copies, and at most 1. */
double probes_variety(Arena *scratch, const ProbeList *list);

/* Its numbers are mean squares. */
typedef struct SampleError {
    int batch;
    int64_t row;         /* -1 where the tensor has no batch axis */
    double error, shift; /* the second is the part of the first that moves a whole channel */
    double spread, magnitude;
} SampleError;

typedef struct SampleErrors {
    VEC(SampleError) samples;
    ProbeList probes;
    /* Sums of squares over images: of the spread, and of the steps between neighbours in the reference and the error.
     */
    double image_spread, steps, error_steps;
} SampleErrors;

/* With `has_scores`, each row of the last axis has an offset of its own, and may have masked elements. */
void sample_errors_add(Arena *arena, SampleErrors *errors, const Tensor *actual, const Tensor *reference,
                       BatchRows rows, bool has_scores);

typedef struct Yardstick {
    double least_spread;
    double input_variety; /* outputs need not differ where inputs do not */
    bool ignores_shifts;  /* as softmax does. A shift then counts only as a share of the magnitude. */
    bool is_magnitude;    /* for kept scores, whose spread the choice has narrowed */
} Yardstick;

typedef struct Nrmse {
    double value;
    double spread;         /* its standard error, as a share of it */
    const double *samples; /* each one's, by SampleErrors.samples */
} Nrmse;

Nrmse sample_errors_nrmse(Arena *arena, const SampleErrors *errors, Yardstick yardstick);
/* NaN unless the reference is a smooth image. */
double sample_errors_ripple(const SampleErrors *errors);

/* Whether a score is one that a mask has ruled out, in a row whose best is `highest`. */
static inline bool is_masked_score(double score, double highest)
{
    return score <= -9000 && highest > -1000 && highest < 1000;
}
