#include "ops/expand/heads.h"

Value *split_heads(Expansion *e, Value *x, int64_t heads)
{
    return TRANSPOSE(e, EMIT(e, "Reshape", x, INTS(e, 0, 0, heads, -1)), 0, 2, 1, 3);
}

Value *join_heads(Expansion *e, Value *x)
{
    return EMIT(e, "Reshape", TRANSPOSE(e, x, 0, 2, 1, 3), INTS(e, 0, 0, -1));
}

Value *at_rank_four(Expansion *e, Value *x)
{
    return EMIT(e, "Reshape", x, CONCAT(e, 0, INTS(e, 0, -1), with_int(e, EMIT(e, "Shape", x), "start", -2)));
}

Value *scaled_scores(Expansion *e, Value *q, Value *k)
{
    Value *scores = EMIT(e, "MatMul", q, TRANSPOSE(e, k, 0, 1, 3, 2));
    const float scale = node_float(e->node, "scale", 0);
    if (scale != 0)
        return emit_scaled(e, scores, scale);
    Value *root = EMIT(e, "Sqrt", emit_cast(e, emit_extent(e, q, 3), KILN_F32));
    return EMIT(e, "Mul", scores, emit_cast(e, EMIT(e, "Reciprocal", root), q->type));
}

Value *penalty(Expansion *e, Value *is_visible, DType type, double otherwise)
{
    return EMIT(e, "Where", is_visible, emit_number(e, type, 0), emit_number(e, type, otherwise));
}

Value *query_places(Expansion *e, Value *q, Value *earlier)
{
    return emit_add(e, EMIT(e, "Unsqueeze", emit_range(e, emit_extent(e, q, 2)), INTS(e, 1)), earlier);
}

void split_by_sizes(Expansion *e, Value *x, Value *sizes, Value **parts)
{
    parts[0] = with_int(e, EMIT(e, "Split", x, sizes), "axis", -1);
    parts[1] = further_output(e, parts[0]);
    parts[2] = further_output(e, parts[0]);
}
