/* How the kernels of attention get from the product of a query and a key to its score (primitives/attention.h). */
#pragma once

#include "cuda/emit/draft.h"
#include "primitives/attention.h"

/* Of attention or a survey. Null if it has no such part. */
const Operand *attention_part(const Kernel *kernel, AttentionPart part);

/* Includes scores.cuh, after all that it needs. With `tile_keys`, the keys of a step, biases are read more quickly,
 * since the text may then depend on the sizes. With 0 it suits any. */
void emit_scores(Draft *draft, int64_t tile_keys);
