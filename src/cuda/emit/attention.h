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
/* Whether a score is only its product, times a positive scale. */
bool has_plain_scores(const Kernel *kernel);
/* What every template needs: the sizes, the scale, the operands' rows, and masked_score(args, head, query, key, dot),
 * which gives a score of any form. Call it last. */
void add_attention(Draft *draft);

/* ---- On tensor cores ---- */

/* Why no tensor cores can take it; null if some can. */
const char *attention_refusal(const Problem *problem);
bool attention_wants_layout(const Problem *problem, int operand, Access *layout);
/* Whether each row is dense, and starts and ends at a multiple of that many elements. */
bool has_aligned_rows(const Operand *operand, int64_t elements);
/* The keys of a step: as few steps as `most` keys in each allow, as even as they can be. */
int64_t even_keys(const Attention *attention, int64_t most);

/* A block's tile, and how many blocks share a multiprocessor. */
typedef struct AttentionTile {
    int64_t queries, keys;
    int together;
} AttentionTile;

/* `speed` is the share of the tensor cores' FP16 rate that the template reaches. */
double attention_microseconds(const Problem *problem, const AttentionTile *tile, double speed);
/* Shares the tiles out among persistent blocks, and writes the epilogue. */
void add_attention_tiles(Draft *draft, const AttentionTile *tile);
