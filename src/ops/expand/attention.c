/* ONNX Runtime's attention operators, as two products around a softmax. Heads are [batch, heads, length, size]. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ops/expand/expansion.h"

/* ---- Heads ---- */

static Value *split_heads(Expansion *e, Value *x, int64_t heads)
{
    return TRANSPOSE(e, EMIT(e, "Reshape", x, INTS(e, 0, 0, heads, -1)), 0, 2, 1, 3);
}

static Value *join_heads(Expansion *e, Value *x)
{
    return EMIT(e, "Reshape", TRANSPOSE(e, x, 0, 2, 1, 3), INTS(e, 0, 0, -1));
}

/* [batch, 1, length, width] if x has rank 3, and x itself if it has rank 4. */
static Value *at_rank_four(Expansion *e, Value *x)
{
    return EMIT(e, "Reshape", x, CONCAT(e, 0, INTS(e, 0, -1), with_int(e, EMIT(e, "Shape", x), "start", -2)));
}

static Value *with_past(Expansion *e, Value *past, Value *x)
{
    return past ? CONCAT(e, 2, past, x) : x;
}

static Value *scaled_scores(Expansion *e, Value *q, Value *k)
{
    Value *scores = EMIT(e, "MatMul", q, TRANSPOSE(e, k, 0, 1, 3, 2));
    const float scale = node_float(e->node, "scale", 0);
    if (scale != 0)
        return emit_scaled(e, scores, scale);
    Value *root = EMIT(e, "Sqrt", emit_cast(e, emit_extent(e, q, 3), KILN_F32));
    return EMIT(e, "Mul", scores, emit_cast(e, EMIT(e, "Reciprocal", root), q->type));
}

/* What to add to the scores: zero where a key is visible. */
static Value *penalty(Expansion *e, Value *is_visible, DType type, double otherwise)
{
    return EMIT(e, "Where", is_visible, emit_number(e, type, 0), emit_number(e, type, otherwise));
}

/* [queries, 1]: each query's place among the keys, of which `earlier` come before the first query. */
static Value *query_places(Expansion *e, Value *q, Value *earlier)
{
    return emit_add(e, EMIT(e, "Unsqueeze", emit_range(e, emit_extent(e, q, 2)), INTS(e, 1)), earlier);
}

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

typedef struct Attention {
    Value *q, *k, *v;
    Value *past_k, *past_v, *mask, *bias; /* each may be null */
    Value *scores;
} Attention;

/* Gives the node's first output, and leaves the past joined to k and v. */
static void attend(Expansion *e, Attention *a)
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

/* Into Q, K and V, along the last axis. */
static void split_by_sizes(Expansion *e, Value *x, Value *sizes, Value **parts)
{
    parts[0] = with_int(e, EMIT(e, "Split", x, sizes), "axis", -1);
    parts[1] = further_output(e, parts[0]);
    parts[2] = further_output(e, parts[0]);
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
    Attention a = {parts[0], parts[1], parts[2], .mask = mask, .bias = bias};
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
    Attention a = {.past_k = operand(e, PAST_KEY), operand(e, PAST_VALUE), operand(e, MASK), operand(e, SCORE_BIAS)};
    a.q = split_heads(e, emit_add(e, q, biases[0]), heads);
    a.k = heads_of_either_rank(e, k, biases[1], heads);
    a.v = heads_of_either_rank(e, v, biases[2], heads);
    attend(e, &a);
    give(e, 1, a.k);
    give(e, 2, a.v);
    give(e, 3, a.scores);
}

/* ---- Rotary embeddings ---- */

typedef struct Rotation {
    Value *cosines, *sines; /* they broadcast against the pairs */
    bool is_interleaved;
} Rotation;

/* Turns the leading pairs of the last axis, one for each cosine. */
static Value *rotated(Expansion *e, Value *x, const Rotation *rotation)
{
    Value *half = emit_extent(e, rotation->cosines, -1), *whole = emit_scaled(e, half, 2), *last = INTS(e, -1);
    Value *real, *imaginary, *zero = INTS(e, 0);
    if (rotation->is_interleaved) {
        Value *step = INTS(e, 2);
        real = EMIT(e, "Slice", x, zero, whole, last, step);
        imaginary = EMIT(e, "Slice", x, INTS(e, 1), whole, last, step);
    } else {
        real = emit_slice(e, x, -1, zero, half);
        imaginary = emit_slice(e, x, -1, half, whole);
    }
    Value *real_cosine = EMIT(e, "Mul", real, rotation->cosines), *real_sine = EMIT(e, "Mul", real, rotation->sines);
    real = EMIT(e, "Sub", real_cosine, EMIT(e, "Mul", imaginary, rotation->sines));
    imaginary = EMIT(e, "Add", real_sine, EMIT(e, "Mul", imaginary, rotation->cosines));
    Value *rest = emit_slice(e, x, -1, whole, INTS(e, INT64_MAX));
    if (!rotation->is_interleaved)
        return CONCAT(e, -1, real, imaginary, rest);
    real = EMIT(e, "Unsqueeze", real, last);
    Value *pairs = CONCAT(e, -1, real, EMIT(e, "Unsqueeze", imaginary, last));
    Value *shape = CONCAT(e, 0, with_int(e, EMIT(e, "Shape", x), "end", -1), whole);
    return CONCAT(e, -1, emit_reshape(e, pairs, shape), rest);
}

static Rotation rotation_at(Expansion *e, Value *positions, Value *cosines, Value *sines, bool is_interleaved)
{
    cosines = EMIT(e, "Gather", cosines, positions);
    return (Rotation){cosines, EMIT(e, "Gather", sines, positions), is_interleaved};
}

/* [batch or 1, length]. A single position is that of the first token. */
static Value *token_positions(Expansion *e, Value *given, Value *length)
{
    Value *is_first = emit_cast(e, emit_with_number(e, "Equal", EMIT(e, "Size", given), 1), KILN_I64);
    Value *rows = with_int(e, EMIT(e, "Flatten", EMIT(e, "Unsqueeze", given, INTS(e, 0))), "axis", -1);
    return emit_add(e, rows, EMIT(e, "Mul", emit_range(e, length), is_first));
}

/* x is seen as [batch, heads or 1, length, 1 or heads, size], which serves both of its ranks. */
static void expand_rotary_embedding(Expansion *e)
{
    enum { X, POSITIONS, COSINES, SINES };
    refuse_attribute(e, "is_packed_batching");
    if (node_float(e->node, "scale", 1) != 1)
        raise_error(KILN_UNSUPPORTED, "its attribute scale is not supported");
    Value *x = at_rank_four(e, operand(e, X)), *tables[] = {operand(e, COSINES), operand(e, SINES)};
    const int64_t turned = node_int(e->node, "rotary_embedding_dim", 0);
    Value *size = emit_scaled(e, emit_extent(e, tables[0], 1), 2);
    if (turned > 0) {
        Value *width = EMIT(e, "Mul", emit_extent(e, x, 1), emit_extent(e, x, 3));
        size = emit_with_number(e, "Div", width, (double)count_attribute(e, "num_heads"));
        for (int i = 0; i < 2; i++)
            tables[i] = emit_slice(e, tables[i], 1, INTS(e, 0), INTS(e, turned / 2));
    }
    Value *positions = token_positions(e, emit_cast(e, operand(e, POSITIONS), KILN_I64), emit_extent(e, x, 2));
    const Rotation rotation = rotation_at(e, EMIT(e, "Unsqueeze", positions, INTS(e, 1, 3)), tables[0], tables[1],
                                          node_int(e->node, "interleaved", 0));
    Value *y = rotated(e, EMIT(e, "Reshape", x, CONCAT(e, 0, INTS(e, 0, 0, 0, -1), size)), &rotation);
    give(e, 0, emit_reshape(e, y, EMIT(e, "Shape", operand(e, X))));
}

/* ---- GroupQueryAttention ---- */

enum {
    GQA_QUERY,
    GQA_KEY,
    GQA_VALUE,
    GQA_PAST_KEY,
    GQA_PAST_VALUE,
    GQA_LAST_PLACES,
    GQA_TOTAL_LENGTH,
    GQA_COSINES,
    GQA_SINES,
    GQA_POSITIONS,
    GQA_SCORE_BIAS,
    GQA_SINKS,
    GQA_INPUTS
};

static void grouped_heads(Expansion *e, int64_t heads, int64_t key_heads, Value **qkv)
{
    if (operand(e, GQA_KEY)) {
        required_operand(e, GQA_VALUE, "value");
        for (int i = 0; i < 3; i++)
            qkv[i] = split_heads(e, operand(e, i), i ? key_heads : heads);
        return;
    }
    Value *packed = split_heads(e, operand(e, GQA_QUERY), heads + 2 * key_heads);
    split_by_sizes(e, packed, INTS(e, heads, key_heads, key_heads), qkv);
    with_int(e, qkv[0], "axis", 1);
}

/* The cache has room for `total` tokens at least. Each sequence keeps its `earlier` ones, and has zeros after the new.
 */
static Value *updated_cache(Expansion *e, Value *past, Value *x, Value *total, Value *earlier, Value *places)
{
    if (!past)
        return x;
    Value *held = emit_extent(e, past, 2), *room = EMIT(e, "Max", held, total);
    Value *cache =
        EMIT(e, "Pad", past, CONCAT(e, 0, INTS(e, 0, 0, 0, 0, 0, 0), EMIT(e, "Sub", room, held), INTS(e, 0)));
    Value *is_kept = EMIT(e, "Less", EMIT(e, "Unsqueeze", emit_range(e, room), INTS(e, 1)), earlier);
    cache = EMIT(e, "Where", is_kept, cache, emit_number(e, x->type, 0));
    return with_int(e, EMIT(e, "ScatterElements", cache, EMIT(e, "Expand", places, EMIT(e, "Shape", x)), x), "axis", 2);
}

/* Each head is repeated next to itself. */
static Value *repeated_heads(Expansion *e, Value *x, int64_t heads, int64_t key_heads)
{
    if (heads == key_heads)
        return x;
    Value *apart = EMIT(e, "Unsqueeze", x, INTS(e, 2));
    apart = EMIT(e, "Expand", apart, INTS(e, 1, 1, heads / key_heads, 1, 1));
    return EMIT(e, "Reshape", apart, CONCAT(e, 0, INTS(e, 0, heads), with_int(e, EMIT(e, "Shape", x), "start", 2)));
}

static Value *visible_in_cache(Expansion *e, Value *keys, Value *places, Value *lengths)
{
    if (!node_int(e->node, "causal", 1))
        return EMIT(e, "Less", keys, lengths);
    Value *is_visible = EMIT(e, "LessOrEqual", keys, places);
    const int64_t window = node_int(e->node, "local_window_size", -1);
    if (window < 1)
        return is_visible;
    return EMIT(e, "And", is_visible, emit_with_number(e, "Less", EMIT(e, "Sub", places, keys), (double)window));
}

/* A sink is one more score, which takes its share of the softmax and has no value. */
static Value *softmax_with_sinks(Expansion *e, Value *scores)
{
    Value *sinks = operand(e, GQA_SINKS);
    if (!sinks && node_int(e->node, "smooth_softmax", 0) != 1)
        return EMIT(e, "Softmax", scores);
    sinks = sinks ? EMIT(e, "Reshape", sinks, INTS(e, -1, 1, 1)) : emit_number(e, scores->type, 0);
    Value *column = CONCAT(e, 0, with_int(e, EMIT(e, "Shape", scores), "end", 3), INTS(e, 1));
    Value *shares = EMIT(e, "Softmax", CONCAT(e, 3, scores, EMIT(e, "Expand", sinks, column)));
    return emit_slice(e, shares, 3, INTS(e, 0), INTS(e, -1));
}

static void check_grouped_form(const Expansion *e, int64_t heads, int64_t key_heads)
{
    refuse_attribute(e, "kv_cache_bit_width");
    refuse_attribute(e, "qk_output");
    refuse_attribute(e, "sliding_window_cache");
    if (strcmp(node_string(e->node, "k_quant_type", "NONE"), "NONE") != 0 ||
        strcmp(node_string(e->node, "v_quant_type", "NONE"), "NONE") != 0)
        raise_error(KILN_UNSUPPORTED, "a quantized cache is not supported");
    if (heads % key_heads)
        raise_error(KILN_BAD_MODEL, "num_heads must be a multiple of kv_num_heads");
}

static void expand_group_query_attention(Expansion *e)
{
    const int64_t heads = count_attribute(e, "num_heads"), key_heads = count_attribute(e, "kv_num_heads");
    check_grouped_form(e, heads, key_heads);
    Value *qkv[3];
    grouped_heads(e, heads, key_heads, qkv);

    /* A first prompt is padded at its end, so it starts at zero however long each sequence is. */
    Value *total = emit_cast(e, required_operand(e, GQA_TOTAL_LENGTH, "total_sequence_length"), KILN_I64);
    total = EMIT(e, "Reshape", total, INTS(e, 1));
    Value *lengths = emit_cast(e, required_operand(e, GQA_LAST_PLACES, "seqlens_k"), KILN_I64);
    lengths = emit_with_number(e, "Add", EMIT(e, "Reshape", lengths, INTS(e, -1, 1, 1, 1)), 1);
    Value *queries = emit_extent(e, qkv[0], 2), *is_prompt = EMIT(e, "Equal", total, queries);
    Value *earlier = EMIT(e, "Where", is_prompt, INTS(e, 0), EMIT(e, "Sub", lengths, queries));
    Value *places = query_places(e, qkv[0], earlier);

    if (node_int(e->node, "do_rotary", 0)) {
        Value *positions = EMIT(e, "Squeeze", places, INTS(e, 3));
        if (operand(e, GQA_POSITIONS)) {
            /* A first prompt counts on from the very first of them. */
            Value *given = EMIT(e, "Unsqueeze", operand(e, GQA_POSITIONS), INTS(e, 1));
            Value *first = emit_pick(e, EMIT(e, "Reshape", given, INTS(e, -1)), 0, 0);
            positions = EMIT(e, "Where", is_prompt, emit_add(e, positions, first), given);
        }
        const Rotation rotation =
            rotation_at(e, positions, required_operand(e, GQA_COSINES, "cos_cache"),
                        required_operand(e, GQA_SINES, "sin_cache"), node_int(e->node, "rotary_interleaved", 0));
        qkv[0] = rotated(e, qkv[0], &rotation);
        qkv[1] = rotated(e, qkv[1], &rotation);
    }
    for (int i = 1; i < 3; i++) {
        qkv[i] = updated_cache(e, operand(e, GQA_PAST_KEY + i - 1), qkv[i], total, earlier, places);
        give(e, i, qkv[i]);
        qkv[i] = repeated_heads(e, emit_slice(e, qkv[i], 2, INTS(e, 0), total), heads, key_heads);
    }

    Value *scores = scaled_scores(e, qkv[0], qkv[1]);
    const double cap = node_float(e->node, "softcap", 0);
    if (cap > 0)
        scores = emit_scaled(e, EMIT(e, "Tanh", emit_scaled(e, scores, 1 / cap)), cap);
    if (operand(e, GQA_SCORE_BIAS))
        scores = emit_add(e, scores, emit_slice(e, operand(e, GQA_SCORE_BIAS), 3, INTS(e, 0), total));
    Value *is_visible = visible_in_cache(e, emit_range(e, total), places, lengths);
    scores = emit_add(e, scores, penalty(e, is_visible, scores->type, -INFINITY));
    give(e, 0, join_heads(e, EMIT(e, "MatMul", softmax_with_sinks(e, scores), qkv[2])));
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
    {"GroupQueryAttention", 1, GQA_INPUTS,
     " causal do_rotary k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads qk_norm_epsilon "
     "qk_output rotary_interleaved scale sliding_window_cache smooth_softmax softcap v_quant_type ",
     expand_group_query_attention,
     .note =
         "Not with a quantized or a sliding cache, norm weights, query_seqlens or qk_output. The rows of a prompt's "
         "padding have no defined result."},
    {"MultiHeadAttention", 1, 8, COMMON_ATTRIBUTES, expand_multi_head_attention,
     .note = "Not with past_sequence_length or cache_indirection."},
    {"QAttention", 5, 9, COMMON_ATTRIBUTES "do_rotary past_present_share_buffer ", expand_quantized_attention},
    {"RelativePositionBias", 3, 3, " is_bidirectional max_distance ", expand_relative_position_bias},
    {"RotaryEmbedding", 4, 4, " interleaved is_packed_batching num_heads rotary_embedding_dim scale ",
     expand_rotary_embedding, .note = "Not with is_packed_batching or a scale."},
};

const VendorFamily vendor_attention = {"ONNX Runtime's attention", operators, COUNT_OF(operators)};
