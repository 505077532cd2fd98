/* The forms of PRIM_ATTENTION and PRIM_SURVEY.
 *
 * q is [batch..., queries, D], k is [batch..., keys, D] and v is [batch..., keys, E], all of one float type. Heads that
 * share keys and values read them through a broadcast. The result is softmax(scores) v, in FP32, where
 *
 *   product = scale q.k, or cap tanh(scale q.k); plus the biases
 *   score   = (keep ? product : 0) + mask                                                  inside the band
 *             (keep && !drops_product ? product : 0) + (drops_mask ? 0 : mask) + outside   elsewhere
 *
 * The sums are in FP32, where a mask of the lowest float swallows the product. */
#pragma once

#include "primitives/program.h"

/* The optional operands, which follow q, k and v in this order. */
typedef enum AttentionPart {
    PART_MASK, /* floats up to FP32, [batch..., queries, keys] */
    PART_KEEP, /* bool, the same shape */
    PART_BAND, /* INT32 [batch..., queries, 2]: the first key inside, and the one after the last; from 0 to keys */
    /* Floats up to FP32, too small to hide a key. Each has an element for each score, in the same order, but may divide
     * the batch, the queries and the keys into other axes. */
    PART_BIAS,
    PART_SECOND_BIAS,
    PART_SURVEY, /* INT32 [batch..., queries, 4]: a Sight for each query. It only saves work, so it may be ignored. */
    PART_COUNT,
} AttentionPart;

/* What one query sees. Its keys are divided into at most 32 chunks, of 1 << chunk_shift(keys), with a bit for each.
 *
 * PRIM_SURVEY finds these from a mask, a keep and a band, in that order and as `parts` says. They have its rank, and
 * are broadcast along their axes of extent 1. */
typedef struct Sight {
    int32_t first, end; /* keys outside these weigh nothing, */
    uint32_t seen;      /* and so do those of any other chunk */
    uint32_t marked;    /* in any other chunk, a score from `first` to `end` is just the product */
} Sight;

enum { SIGHT_WORDS = 4 };

/* A key weighs nothing if its mask is that far below the highest of its row. Products would have to differ by as much
 * to make up for it, and FP16 ends at 65,504. A mask of -10,000 is therefore added like any other. */
#define HIDING_GAP 60000.0F

int chunk_shift(int64_t keys);

/* Which operand of a PRIM_ATTENTION a part is, or -1 if it has none. */
int attention_operand(const AttentionForm *form, AttentionPart part);
/* The same for a PRIM_SURVEY. */
int survey_operand(const AttentionForm *form, AttentionPart part);

/* The first of the last axes of `shape` that span `count` elements together, or -1 if none do. */
int axis_spanning(const Shape *shape, int64_t count);
/* Whether a bias may have this shape. */
bool divides_like_scores(const Shape *shape, const Shape *scores);
