/* The kernels that have no steps: scans, scatters, sorts and suppression. Their operands and result are dense. */
#pragma once

#include "cuda/emit/draft.h"

/* Defines THREADS and T, the type of the last operand, and adds args.first, .second, .result and .length. */
void add_dense_operands(Draft *draft, int threads, int64_t length);
/* The same, where a block takes each row of the result. */
void add_dense_rows(Draft *draft, int threads);
/* Of such a kernel, whose blocks take that many clocks each. */
double rows_microseconds(const Problem *problem, int threads, double clocks);
