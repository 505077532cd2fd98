/* ONNX Runtime's operators for decoders: rotary embeddings, and attention over a cache. */
#include <math.h>
#include <string.h>

#include "graph/state.h"
#include "ops/expand/heads.h"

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
    PUSH(e->model->arena, cache->producer->metadata, (Property){CLEARS_UNSEEN_KEY, "true"});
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

static const Vendor operators[] = {
    {"GroupQueryAttention", 1, GQA_INPUTS,
     " causal do_rotary k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads qk_norm_epsilon "
     "qk_output rotary_interleaved scale sliding_window_cache smooth_softmax softcap v_quant_type ",
     expand_group_query_attention,
     .note =
         "Not with a quantized or a sliding cache, norm weights, query_seqlens or qk_output. The rows of a prompt's "
         "padding have no defined result."},
    {"RotaryEmbedding", 4, 4, " interleaved is_packed_batching num_heads rotary_embedding_dim scale ",
     expand_rotary_embedding, .note = "Not with is_packed_batching or a scale."},
};

const VendorFamily vendor_decoders = {"ONNX Runtime's decoders", operators, COUNT_OF(operators)};
