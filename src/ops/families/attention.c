/* The attention operators, spelled out. A pass fuses Attention again, as it does any other spelling. */
#include <math.h>

#include "ops/algebra.h"
#include "ops/indices.h"

/* From [batch, length, heads * size] to [batch, heads, length, size], and back. */
static Prim *split_heads(Program *p, Prim *x, int64_t heads)
{
    const int64_t size = divide_evenly(x->shape.dims[2], "the last axis", heads, "the number of heads");
    return prim_move_axis(p, reshape_to(p, x, SHAPE(x->shape.dims[0], x->shape.dims[1], heads, size)), 2, 1);
}

static Prim *join_heads(Program *p, Prim *x)
{
    const int64_t *dims = x->shape.dims;
    return reshape_to(p, prim_move_axis(p, x, 1, 2), SHAPE(dims[0], dims[2], dims[1] * dims[3]));
}

static Prim *input_with_heads(Op *op, int index, const char *heads)
{
    Prim *x = op_input_of_rank(op, index, 3, 4);
    return x->shape.rank == 4 ? x : split_heads(op->p, x, op_count(op, heads, 0));
}

/* Each head is repeated next to itself. */
static Prim *repeat_heads(Program *p, Prim *x, int64_t heads)
{
    const Shape apart =
        shape_insert(x->shape, 2, divide_evenly(heads, "the query heads", x->shape.dims[1], "the key heads"));
    return reshape_to(p, prim_broadcast(p, unsqueeze(p, x, 2), &apart), shape_with(x->shape, 1, heads));
}

/* ---- Attention ---- */

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, VALID_LENGTHS };

static Prim *restrict_to(Program *p, Prim *bias, Prim *allowed, DType type)
{
    return keep_where(p, allowed, bias ? bias : prim_number(p, type, 0), -INFINITY);
}

/* Null if there is nothing to add to the scores. */
static Prim *attention_bias(Op *op, DType type, int64_t queries, int64_t keys)
{
    Program *p = op->p;
    Prim *bias = op_input(op, MASK) ? op_input_of_rank(op, MASK, 1, 4) : NULL;
    if (bias) {
        const int last = (int)bias->shape.rank - 1;
        bias = bias->type == KILN_BOOL ? restrict_to(p, NULL, bias, type) : prim_cast(p, bias, type);
        bias = pad_axis(p, bias, last, 0, max_i64(0, keys - bias->shape.dims[last]), prim_number(p, type, -INFINITY));
    }
    Prim *key = index_along(p, keys, 3, 4), *query = index_along(p, queries, 2, 4);
    if (op_input(op, PAST_KEY))
        query = shift_by(p, query, (double)op->in[PAST_KEY]->shape.dims[2]);
    if (op_input(op, VALID_LENGTHS)) {
        Prim *lengths = along_axis(p, op->in[VALID_LENGTHS], 0, 4);
        query = add(p, query, shift_by(p, lengths, (double)-queries));
        bias = restrict_to(p, bias, prim_binary(p, SCALAR_LESS, key, lengths), type);
    }
    const int64_t left = node_int(op->node, "left_window_size", -1);
    const int64_t right = node_int(op->node, "is_causal", 0) ? 0 : node_int(op->node, "right_window_size", -1);
    if (left >= 0)
        bias = restrict_to(p, bias, with_integer(p, SCALAR_LESS_EQUAL, subtract(p, query, key), left), type);
    if (right >= 0)
        bias = restrict_to(p, bias, with_integer(p, SCALAR_LESS_EQUAL, subtract(p, key, query), right), type);
    return bias;
}

static Prim *with_past(Op *op, int index, int past, int present)
{
    Prim *x = input_with_heads(op, index, "kv_num_heads");
    if (op_input(op, past))
        x = prim_concat(op->p, (Prim *[]){op_input_of_rank(op, past, 4, 4), x}, 2, 2);
    op_output(op, present, x);
    return x;
}

static DType attention_type(const Node *node, int output)
{
    return input_type(node, output == 2 ? VALUE : QUERY);
}

static void lower_attention(Op *op)
{
    Program *p = op->p;
    Prim *q = expect_float(input_with_heads(op, QUERY, "q_num_heads"), "Q");
    Prim *k = repeat_heads(p, with_past(op, KEY, PAST_KEY, 1), q->shape.dims[1]);
    Prim *v = repeat_heads(p, with_past(op, VALUE, PAST_VALUE, 2), q->shape.dims[1]);
    const double scale = node_float(op->node, "scale", (float)(1 / sqrt((double)q->shape.dims[3])));
    const double cap = node_float(op->node, "softcap", 0);
    const DType wide = wide_type(q->type);
    Prim *bias = attention_bias(op, wide, q->shape.dims[2], k->shape.dims[2]), *stages[4];

    stages[0] = scale_by(p, matrix_product(p, q, swap_last_axes(p, k), wide), scale);
    stages[1] = cap > 0 ? scale_by(p, prim_unary(p, SCALAR_TANH, scale_by(p, stages[0], 1 / cap)), cap) : stages[0];
    stages[2] = bias ? add(p, stages[1], prim_broadcast(p, bias, &stages[1]->shape)) : stages[1];
    stages[3] = softmax(p, stages[2], 3);
    if (bias) {
        Prim *sees_none = prim_with_number(p, SCALAR_EQUAL, prim_reduce(p, SCALAR_MAX, stages[2], 1U << 3), -INFINITY);
        stages[3] = prim_select(p, sees_none, prim_number(p, wide, 0), stages[3]);
    }
    Prim *y = matrix_product(p, prim_cast(p, stages[3], v->type), v, wide_type(v->type));
    y = prim_cast(p, y, q->type);
    op_output(op, 0, op->in[QUERY]->shape.rank == 3 ? join_heads(p, y) : y);
    op_output(op, 3, prim_cast(p, stages[normal_axis(node_int(op->node, "qk_matmul_output_mode", 0), 4)], q->type));
}

/* ---- The others ---- */

static Prim *angles_of(Op *op, int index, int64_t half)
{
    const int rank = op_input(op, 3) ? 2 : 3;
    Prim *table = op_input_of_rank(op, index, rank, rank);
    if (op_input(op, 3))
        table = take(op->p, table, op_checked_range(op, op_input_of_rank(op, 3, 2, 2), table->shape.dims[0]), 0);
    return unsqueeze(op->p, prim_slice(op->p, widen(op->p, table), 2, 0, half, 1), 1);
}

static void lower_rotary_embedding(Op *op)
{
    Program *p = op->p;
    Prim *x = widen(p, input_with_heads(op, 0, "num_heads"));
    const int64_t size = x->shape.dims[3], asked = node_int(op->node, "rotary_embedding_dim", 0);
    const int64_t half = divide_evenly(asked ? asked : size, "the rotated size", 2, "a pair");
    const bool is_interleaved = node_int(op->node, "interleaved", 0);
    Prim *cosines = angles_of(op, 1, half), *sines = angles_of(op, 2, half);
    Prim *real = prim_slice(p, x, 3, 0, half, 1 + is_interleaved);
    Prim *imaginary = prim_slice(p, x, 3, is_interleaved ? 1 : half, half, 1 + is_interleaved);
    Prim *turned[] = {subtract(p, multiply(p, cosines, real), multiply(p, sines, imaginary)),
                      add(p, multiply(p, sines, real), multiply(p, cosines, imaginary))};
    Prim *pieces[] = {reshape_to(p, stack(p, turned, 2, 3 + is_interleaved), shape_with(x->shape, 3, 2 * half)),
                      prim_slice(p, x, 3, 2 * half, size - 2 * half, 1)};
    Prim *y = prim_cast(p, prim_concat(p, pieces, 2, 3), op->in[0]->type);
    op_output(op, 0, op->in[0]->shape.rank == 3 ? join_heads(p, y) : y);
}

enum { PAST_STATE = 3, DECAY, BETA };

static DType linear_attention_type(const Node *node, int output)
{
    return input_type(node, output > 0 && node_input(node, PAST_STATE) ? PAST_STATE : QUERY);
}

static Prim *packed_heads(Op *op, int index, int64_t heads)
{
    return op_input(op, index) ? split_heads(op->p, widen(op->p, op_input_of_rank(op, index, 3, 3)), heads) : NULL;
}

static void lower_linear_attention(Op *op)
{
    Program *p = op->p;
    const int64_t query_heads = op_count(op, "q_num_heads", 0), key_heads = op_count(op, "kv_num_heads", 0);
    const int64_t heads = node_int(op->node, "v_num_heads", 0) ? op_count(op, "v_num_heads", 0) : key_heads;
    Prim *q = repeat_heads(p, packed_heads(op, QUERY, query_heads), max_i64(heads, query_heads));
    Prim *k = repeat_heads(p, packed_heads(op, KEY, key_heads), heads), *v = packed_heads(op, VALUE, heads);
    Prim *decay = packed_heads(op, DECAY, heads);
    Prim *rate = op_input(op, BETA) ? packed_heads(op, BETA, op_input_of_rank(op, BETA, 3, 3)->shape.dims[2]) : NULL;
    const int64_t length = q->shape.dims[2];
    const double scale = node_float(op->node, "scale", 0);
    const Shape shape = checked_shape(SHAPE(q->shape.dims[0], heads, k->shape.dims[3], v->shape.dims[3]));
    Prim *state = op_input(op, PAST_STATE) ? widen(p, expect_shape(op->in[PAST_STATE], "past_state", shape))
                                           : prim_fill(p, v->type, &shape, 0);
    const Shape no_outputs = SHAPE(shape.dims[0], q->shape.dims[1], 0, shape.dims[3]),
                no_states = shape_insert(shape, 1, 0);
    Prims outputs = {0}, states = {0};
    PUSH(op->arena, outputs, prim_fill(p, v->type, &no_outputs, 0));
    PUSH(op->arena, states, prim_fill(p, v->type, &no_states, 0));
    for (int64_t t = 0; t < length; t++) {
        Prim *key = prim_slice(p, k, 2, t, 1, 1), *update = prim_slice(p, v, 2, t, 1, 1);
        if (decay)
            state = multiply(p, state, prim_unary(p, SCALAR_EXP, swap_last_axes(p, prim_slice(p, decay, 2, t, 1, 1))));
        if (rate)
            update = multiply(p, prim_slice(p, rate, 2, t, 1, 1),
                              subtract(p, update, matrix_product(p, key, state, v->type)));
        state = add(p, state, multiply(p, swap_last_axes(p, key), update));
        Prim *output =
            matrix_product(p, prim_slice(p, q, 2, t, 1, 1), repeat_heads(p, state, q->shape.dims[1]), v->type);
        PUSH(op->arena, outputs, output);
        PUSH(op->arena, states, unsqueeze(p, state, 1));
    }
    Prim *y = scale_by(p, prim_concat(p, outputs.items, outputs.count, 2),
                       scale != 0 ? scale : 1 / sqrt((double)k->shape.dims[3]));
    op_output(op, 0, join_heads(p, prim_cast(p, y, op->in[QUERY]->type)));
    op_output(op, 1, prim_cast(p, state, linear_attention_type(op->node, 1)));
    op_output(op, 2, prim_cast(p, prim_concat(p, states.items, states.count, 1), linear_attention_type(op->node, 2)));
}

static const Operator operators[] = {
    {"Attention", 3, 7, 4, lower_attention, attention_type, .traits = OP_PRODUCT,
     .note = "The softmax is in FP32, or FP64 for FP64 inputs."},
    {"LinearAttention", 3, 6, 3, lower_linear_attention, linear_attention_type, .note = "Unrolled over the tokens."},
    {"RotaryEmbedding", 3, 4, 1, lower_rotary_embedding},
};

const OperatorFamily attention_family = {"Attention", operators, COUNT_OF(operators)};
