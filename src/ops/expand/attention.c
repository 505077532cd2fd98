/* ONNX Runtime's attention operators, as two products around a softmax. */
#include <math.h>
#include <stdlib.h>

#include "ops/expand/heads.h"

/* ---- Padding masks. Each form gives bool [batch, 1, queries or 1, keys or 1]. ---- */

/* The end of each sequence, and then its start if there are exactly two numbers for each. */
static Value *visible_by_ends(Expansion *e, Value *mask, Value *k)
{
    Value *batch = emit_extent(e, k, 0), *keys = emit_range(e, emit_extent(e, k, 2)), *column = INTS(e, -1, 1, 1, 1);
    Value *numbers = EMIT(e, "Reshape", emit_cast(e, mask, KILN_I64), column), *count = emit_extent(e, numbers, 0);
    Value *ends = emit_slice(e, numbers, 0, INTS(e, 0), batch);
    Value *last = emit_slice(e, numbers, 0, EMIT(e, "Neg", batch), count);
    Value *has_starts = emit_cast(e, EMIT(e, "Equal", count, emit_scaled(e, batch, 2)), KILN_I64);
    return EMIT(e, "And", EMIT(e, "Less", keys, ends), EMIT(e, "LessOrEqual", EMIT(e, "Mul", last, has_starts), keys));
}

static Value *visible_by_flags(Expansion *e, Value *mask)
{
    Value *flags = EMIT(e, "Reshape", mask, CONCAT(e, 0, INTS(e, 0, 1, -1), emit_extent(e, mask, -1)));
    return emit_with_number(e, "Greater", flags, 0);
}

static Expansion branch(const Expansion *e, Value *choice, const char *name)
{
    Expansion inner = *e;
    inner.graph = NEW(e->model->arena, Graph);
    inner.graph->name = name;
    inner.before = NULL;
    node_set_attribute(e->model, choice->producer, (Attribute){name, ATTRIBUTE_GRAPH, 1, .graph = inner.graph});
    return inner;
}

/* Where the rank is not known yet, an If asks for it, and vanishes once there are shapes. */
static Value *visible_keys(Expansion *e, Value *mask, Value *k)
{
    const int rank = known_rank(mask);
    if (rank > 3)
        raise_error(KILN_UNSUPPORTED, "a mask of rank %d is not supported", rank);
    if (rank >= 0)
        return rank == 1 ? visible_by_ends(e, mask, k) : visible_by_flags(e, mask);
    Value *choice = EMIT(e, "If", emit_with_number(e, "Equal", emit_rank(e, mask), 1));
    Expansion by_ends = branch(e, choice, "then_branch"), by_flags = branch(e, choice, "else_branch");
    Value *results[] = {visible_by_ends(&by_ends, mask, k), visible_by_flags(&by_flags, mask)};
    PUSH(e->model->arena, by_ends.graph->outputs, results[0]);
    PUSH(e->model->arena, by_flags.graph->outputs, results[1]);
    choice->type = KILN_BOOL;
    return choice;
}

/* ---- Attention and MultiHeadAttention ---- */

typedef struct AttentionParts {
    Value *q, *k, *v;
    Value *past_k, *past_v, *mask, *bias; /* each may be null */
    Value *scores;
} AttentionParts;

static Value *with_past(Expansion *e, Value *past, Value *x)
{
    return past ? CONCAT(e, 2, past, x) : x;
}

/* Gives the node's first output, and leaves the past joined to k and v. */
static void attend(Expansion *e, AttentionParts *a)
{
    a->k = with_past(e, a->past_k, a->k);
    a->v = with_past(e, a->past_v, a->v);
    const DType type = a->q->type;
    Value *bias = a->bias;
    if (a->mask) {
        const double filter = node_float(e->node, "mask_filter_value", -10000);
        bias = emit_add(e, penalty(e, visible_keys(e, a->mask, a->k), type, filter), bias);
    }
    a->scores = emit_add(e, scaled_scores(e, a->q, a->k), bias);
    if (node_int(e->node, "unidirectional", 0)) {
        Value *keys = emit_extent(e, a->k, 2), *earlier = a->past_k ? emit_extent(e, a->past_k, 2) : INTS(e, 0);
        Value *is_alone = emit_with_number(e, "Equal", emit_extent(e, a->q, 2), 1); /* and so sees every key */
        Value *places = query_places(e, a->q, EMIT(e, "Where", is_alone, keys, earlier));
        a->scores =
            emit_add(e, a->scores, penalty(e, EMIT(e, "LessOrEqual", emit_range(e, keys), places), type, -INFINITY));
    }
    give(e, 0, join_heads(e, EMIT(e, "MatMul", EMIT(e, "Softmax", a->scores), a->v)));
}

/* `past` and the second output stack the keys on the values. */
static void attend_to_projection(Expansion *e, Value *projected, Value *mask, Value *past, Value *bias)
{
    refuse_attribute(e, "do_rotary");
    refuse_attribute(e, "past_present_share_buffer");
    const int64_t heads = count_attribute(e, "num_heads");
    const Attribute *sizes = node_attribute(e->node, "qkv_hidden_sizes", ATTRIBUTE_INTS);
    Value *parts[3];
    if (sizes && sizes->count)
        split_by_sizes(e, projected, emit_ints(e, sizes->ints, sizes->count), parts);
    else
        emit_split(e, projected, -1, 3, parts);
    for (int i = 0; i < 3; i++)
        parts[i] = split_heads(e, parts[i], heads);
    AttentionParts a = {parts[0], parts[1], parts[2], .mask = mask, .bias = bias};
    if (past) {
        a.past_k = emit_pick(e, past, 0, 0);
        a.past_v = emit_pick(e, past, 0, 1);
    }
    attend(e, &a);
    Value *first = INTS(e, 0), *keys = EMIT(e, "Unsqueeze", a.k, first);
    give(e, 1, CONCAT(e, 0, keys, EMIT(e, "Unsqueeze", a.v, first)));
}

static void expand_attention(Expansion *e)
{
    enum { X, WEIGHTS, BIAS, MASK, PAST, SCORE_BIAS };
    Value *projected = emit_add(e, EMIT(e, "MatMul", operand(e, X), operand(e, WEIGHTS)), operand(e, BIAS));
    attend_to_projection(e, projected, operand(e, MASK), operand(e, PAST), operand(e, SCORE_BIAS));
}

static void expand_quantized_attention(Expansion *e)
{
    enum { X, WEIGHTS, BIAS, X_SCALE, WEIGHT_SCALE, MASK, X_ZERO, WEIGHT_ZERO, PAST };
    Value *sums =
        EMIT(e, "MatMulInteger", operand(e, X), operand(e, WEIGHTS), operand(e, X_ZERO), operand(e, WEIGHT_ZERO));
    Value *x_scale = emit_cast(e, operand(e, X_SCALE), KILN_F32);
    Value *scale = EMIT(e, "Mul", x_scale, emit_cast(e, operand(e, WEIGHT_SCALE), KILN_F32));
    Value *projected = emit_cast(e, EMIT(e, "Mul", emit_cast(e, sums, KILN_F32), scale), operand(e, BIAS)->type);
    attend_to_projection(e, emit_add(e, projected, operand(e, BIAS)), operand(e, MASK), operand(e, PAST), NULL);
}

/* A key or a value of rank 4 has its heads, and its bias, already. */
static Value *heads_of_either_rank(Expansion *e, Value *x, Value *bias, int64_t heads)
{
    if (known_rank(x) == 4)
        return x;
    if (known_rank(x) == 3)
        return split_heads(e, emit_add(e, x, bias), heads);
    Value *y = split_heads(e, TRANSPOSE(e, at_rank_four(e, x), 0, 2, 1, 3), heads);
    if (!bias)
        return y;
    Value *lacks_bias = emit_with_number(e, "Equal", emit_rank(e, x), 3);
    bias = EMIT(e, "Where", lacks_bias, bias, emit_number(e, bias->type, 0));
    return emit_add(e, y, EMIT(e, "Reshape", bias, INTS(e, heads, 1, -1)));
}

/* From [batch, length, heads, 2 or 3, size] to [batch, length, heads * size]. */
static Value *unpacked(Expansion *e, Value *packed, int index)
{
    Value *x = EMIT(e, "Reshape", emit_pick(e, packed, 3, index), INTS(e, 0, 0, -1));
    x->declared = (DeclaredShape){true, SHAPE(-1, -1, -1)};
    return x;
}

static void expand_multi_head_attention(Expansion *e)
{
    enum { QUERY, KEY, VALUE, BIAS, MASK, SCORE_BIAS, PAST_KEY, PAST_VALUE };
    const int64_t heads = count_attribute(e, "num_heads");
    Value *q = operand(e, QUERY), *k = operand(e, KEY), *v = operand(e, VALUE), *biases[3] = {0};
    if (!k) {
        k = unpacked(e, q, 1);
        v = unpacked(e, q, 2);
        q = unpacked(e, q, 0);
    } else if (!v) {
        v = unpacked(e, k, 1);
        k = unpacked(e, k, 0);
    }
    if (operand(e, BIAS)) {
        Value *width = emit_extent(e, q, 2), *both = emit_scaled(e, width, 2);
        Value *rest = EMIT(e, "Sub", emit_extent(e, operand(e, BIAS), 0), both);
        split_by_sizes(e, operand(e, BIAS), CONCAT(e, 0, width, width, rest), biases);
    }
    AttentionParts a = {
        .past_k = operand(e, PAST_KEY), operand(e, PAST_VALUE), operand(e, MASK), operand(e, SCORE_BIAS)};
    a.q = split_heads(e, emit_add(e, q, biases[0]), heads);
    a.k = heads_of_either_rank(e, k, biases[1], heads);
    a.v = heads_of_either_rank(e, v, biases[2], heads);
    attend(e, &a);
    give(e, 1, a.k);
    give(e, 2, a.v);
    give(e, 3, a.scores);
}

/* ---- T5's position bias ---- */

/* Half of the buckets count single tokens, and the others grow geometrically up to `farthest`. */
static int64_t bucket_of(int64_t ahead, int64_t buckets, int64_t farthest, bool looks_both_ways)
{
    buckets /= 1 + looks_both_ways;
    const int64_t first = looks_both_ways && ahead > 0 ? buckets : 0, exact = buckets / 2;
    const int64_t distance = looks_both_ways ? llabs(ahead) : max_i64(0, -ahead);
    if (distance < exact)
        return first + distance;
    const float share = logf((float)distance / (float)exact) / logf((float)farthest / (float)exact);
    return first + min_i64(exact + (int64_t)(share * (float)(buckets - exact)), buckets - 1);
}

/* The table says that it is [buckets, heads], but is stored the other way round. */
static void expand_relative_position_bias(Expansion *e)
{
    enum { MOST_DISTANCE = 1 << 20 };
    const Tensor *table = operand(e, 0)->constant;
    const int64_t farthest = count_attribute(e, "max_distance");
    if (!table || table->shape.rank != 2 || table->shape.dims[0] < 4 || farthest <= table->shape.dims[0] / 2 ||
        farthest > MOST_DISTANCE)
        raise_error(KILN_UNSUPPORTED,
                    "it needs a constant table of 4 buckets or more, and a max_distance beyond half of them");
    const Tensor buckets = tensor_create(e->model->arena, KILN_I64, &SHAPE(2 * farthest + 1));
    for (int64_t i = 0; i <= 2 * farthest; i++)
        ((int64_t *)buckets.data)[i] =
            bucket_of(i - farthest, table->shape.dims[0], farthest, node_int(e->node, "is_bidirectional", 0));
    Value *queries = EMIT(e, "Unsqueeze", emit_range(e, operand(e, 1)), INTS(e, 1));
    Value *ahead = emit_with_number(e, "Add", EMIT(e, "Sub", emit_range(e, operand(e, 2)), queries), (double)farthest);
    ahead = emit_with_number(e, "Max", emit_with_number(e, "Min", ahead, 2.0 * (double)farthest), 0);
    Value *by_head = EMIT(e, "Reshape", operand(e, 0), INTS(e, 1, table->shape.dims[1], -1));
    give(e, 0, with_int(e, EMIT(e, "Gather", by_head, EMIT(e, "Gather", emit_tensor(e, &buckets), ahead)), "axis", 2));
}

#define COMMON_ATTRIBUTES " mask_filter_value num_heads scale unidirectional "

static const Vendor operators[] = {
    {"Attention", 2, 6, COMMON_ATTRIBUTES "do_rotary past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim ",
     expand_attention, .note = "Not with do_rotary, past_present_share_buffer or a mask of rank 4."},
    {"MultiHeadAttention", 1, 8, COMMON_ATTRIBUTES, expand_multi_head_attention,
     .note = "Not with past_sequence_length or cache_indirection."},
    {"QAttention", 5, 9, COMMON_ATTRIBUTES "do_rotary past_present_share_buffer ", expand_quantized_attention},
    {"RelativePositionBias", 3, 3, " is_bidirectional max_distance ", expand_relative_position_bias},
};

const VendorFamily vendor_attention = {"ONNX Runtime's attention", operators, COUNT_OF(operators)};
