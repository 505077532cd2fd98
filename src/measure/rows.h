/* Metrics that are taken for each row along an axis: of scores over classes or tokens, and of embeddings. */
#pragma once

#include "measure/kinds.h"

typedef struct RowSums {
    int64_t rows, length;
    int64_t changed; /* rows whose best class has changed, and not to one that nearly tied with it */
    double kl;
    double spread; /* of the reference's logits */
    double cosine_distance;
} RowSums;

/* These do nothing for rows of fewer than two elements. All but KIND_PROBABILITIES count as logits. */
void row_sums_add_scores(Arena *scratch, RowSums *sums, const Tensor *actual, const Tensor *reference, Meaning meaning);
void row_sums_add_cosines(Arena *scratch, RowSums *sums, const Tensor *actual, const Tensor *reference);
