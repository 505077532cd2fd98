/* What the families of fused attention share. */
#pragma once

#include "cuda/emit/draft.h"
#include "primitives/attention.h"

enum { QUERIES, KEYS, VALUES }; /* the first operands */

typedef struct Attention {
    int64_t heads; /* of the whole batch */
    int64_t queries, keys;
    int64_t depth, width; /* the head sizes of Q and K, and of V */
    DType type;
} Attention;

Attention attention_of(const Kernel *kernel);
bool is_attention(const Problem *problem);
/* What every template needs: the sizes, the scale, the operands' rows, and masked_score(args, head, query, key, dot),
 * which gives a score of any form. Call it last. */
void add_attention(Draft *draft);

/* ---- On tensor cores ---- */

/* Why a family that needs 16 bits or fewer, and heads of a multiple of 8 up to 256, cannot take it; null if it can. */
const char *attention_refusal(const Problem *problem);
/* Rows must be dense, and start at multiples of 16 bytes. */
bool attention_wants_layout(const Problem *problem, int operand, Access *layout);
/* The keys of a step, a multiple of `unit`: as few steps as `most` keys in each allow, as even as they can be. */
int64_t even_keys(const Attention *attention, int64_t most, int64_t unit);
/* Of the probabilities. */
DType weight_type(DType operands);
int64_t common_divisor(int64_t a, int64_t b);

/* A block's tile, and how many blocks share a multiprocessor. */
typedef struct AttentionTile {
    int64_t queries, keys;
    int together;
    int64_t slices, columns; /* of the values' width, and in each slice */
} AttentionTile;

/* Fills in the slices, of at most `most` columns and a multiple of `unit`. */
void slice_width(const Attention *attention, int64_t most, int64_t unit, AttentionTile *tile);
/* For estimates: the steps of an item, and how many items a block takes. */
double steps_of_item(const Kernel *kernel, const AttentionTile *tile);
double rounds_of_items(const Problem *problem, const AttentionTile *tile);
/* Whether every score goes through a cap or a bias, or has a scale that the exponential cannot take. */
bool scales_first(const Kernel *kernel);
/* In place of add_attention: all that softmax.cuh needs, for persistent blocks. The text of a general tactic suits
 * windows of any size. */
void add_attention_tiles(Draft *draft, const AttentionTile *tile, bool is_general);
