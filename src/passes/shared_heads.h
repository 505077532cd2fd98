/* Lets attention read its operands where they lie, above all the keys and values that several query heads share. */
#pragma once

#include "passes/patterns.h"
#include "primitives/attention.h"

typedef struct AttentionOperands {
    Prim *q, *k, *v, *parts[PART_COUNT];
} AttentionOperands;

Shape scores_shape(const AttentionOperands *operands);
/* A few queries against a longer cache, as in decoding. */
bool is_decoding_step(const Shape *scores);

/* Splits the batch into the axes that the operands' views have, so that a repeated head is a broadcast. With `stacks`,
 * in a decoding step the heads of a group then become more queries of one head. The result keeps the order of its
 * elements. */
void share_key_heads(Program *p, AttentionOperands *operands, bool stacks);
