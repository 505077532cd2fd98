/* How the kernels of attention get from the product of a query and a key to its score (primitives/attention.h). */
#pragma once

#include "cuda/emit/draft.h"
#include "primitives/attention.h"

/* Of attention or a survey. Null if it has no such part. */
const Operand *attention_part(const Kernel *kernel, AttentionPart part);

/* For attention or a survey: mask_at(args, head, query, key), which gives a Mask. */
void emit_masks(Draft *draft);

/* That, and for attention:
 *   capped(args, dot)                          the scaled product, under its cap
 *   bias_at(args, head, query, key)            the sum of the biases
 *   masked_score(args, head, query, key, dot)  all of those together
 *   sight_of(args, head, query)                what the survey says, if HAS_SURVEY */
void emit_scores(Draft *draft);
