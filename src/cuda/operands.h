/* The operands of products and convolutions on Hopper's tensor cores: how they must lie, and how weights are packed. */
#pragma once

#include "cuda/draft.h"

/* Whether the copy engine can walk a convolution's windows. */
bool has_copyable_windows(const Kernel *convolution);
WantsCopy contraction_wants_copy;
/* Rows of the depth, padded and ordered for contraction.cu. */
Tensor pack_weights(Arena *arena, const Plan *plan, const Kernel *kernel);
/* What the loader of contraction.cu needs, for stages `depth` bytes deep. */
void add_operands(Draft *draft, int depth, int rows, int columns);
