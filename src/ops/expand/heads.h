/* What the attention operators share. Heads are [batch, heads, length, size]. */
#pragma once

#include "ops/expand/expansion.h"

Value *split_heads(Expansion *e, Value *x, int64_t heads);
Value *join_heads(Expansion *e, Value *x);
/* [batch, 1, length, width] if x has rank 3, and x itself if it has rank 4. */
Value *at_rank_four(Expansion *e, Value *x);
Value *scaled_scores(Expansion *e, Value *q, Value *k);
/* What to add to the scores: zero where a key is visible. */
Value *penalty(Expansion *e, Value *is_visible, DType type, double otherwise);
/* [queries, 1]: each query's place among the keys, of which `earlier` come before the first query. */
Value *query_places(Expansion *e, Value *q, Value *earlier);
/* Into Q, K and V, along the last axis. */
void split_by_sizes(Expansion *e, Value *x, Value *sizes, Value **parts);
