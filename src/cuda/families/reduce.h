#pragma once

#include "cuda/emit/draft.h"

/* For a family that runs a kernel with reductions as a part of its own, in teams of that many lanes, or with 0 in code
 * that suits any length. Writes at_row, and sets the blocks that it would take. Its rows must not lie side by side
 * (kernel_reduces_across). */
void write_rows(Draft *draft, int lanes, int threads);
