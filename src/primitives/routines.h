/* Plain routines for primitives on dense tensors of any type, with sums in 64 bits. The evaluator is made of them, and
 * the CPU back end uses them where speed matters little. */
#pragma once

#include "primitives/program.h"

/* Fills `out` from the primitive's operands. Temporaries go in `scratch`. */
typedef void Routine(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out);

Routine routine_reduce, routine_scan, routine_gather, routine_matmul, routine_conv, routine_suppress;
Routine routine_argsort; /* in sorting.c */
Routine routine_sample;  /* in planes.c */
Routine routine_recur;   /* in recurrence.c */

/* `in` is (offsets, updates), and `out` already holds the data. */
Routine routine_scatter;

Routine routine_attention, routine_survey;

/* The pixel of x that one tap reads for one pixel of the result, or -1 if it reads padding. Pixels are counted through
 * the whole batch. */
int64_t convolution_source(const Convolution *conv, const Shape *x, const Shape *w, const Shape *out, int64_t pixel,
                           int64_t tap);
