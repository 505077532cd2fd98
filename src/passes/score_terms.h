/* Sorts what is added to the scores of attention into biases, which are small and stay as they lie, and one mask. */
#pragma once

#include "passes/rewriter.h"

typedef struct Term {
    Prim *value; /* it has an element for each score, in any shape */
    double factor;
} Term;

typedef VEC(Term) Terms;

typedef struct SortedTerms {
    Prim *biases[2];
    Prim *mask; /* FP32, of the scores' shape */
} SortedTerms;

/* Any of the results may be null. */
SortedTerms sort_terms(Rewriter *r, const Terms *terms, const Shape *scores);
/* The two as one bias. */
Prim *sum_of_biases(Program *p, Prim *a, Prim *b, const Shape *scores);
