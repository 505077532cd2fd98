/* Random numbers. Each is a hash of its index and a key, so it needs no state on the device and fuses like any map.
 * The key comes from the run, the node, and the turn of each loop around the node. */
#include <math.h>
#include <string.h>

#include "graph/rewrite.h"
#include "ops/algebra.h"
#include "ops/ops.h"

/* ---- SplitMix64 ---- */

static const uint64_t GOLDEN_RATIO = 0x9e3779b97f4a7c15;

static Prim *with_bits(Program *p, ScalarOp op, Prim *x, uint64_t bits)
{
    return prim_binary(p, op, x, prim_constant(p, &(Tensor){KILN_U64, .data = &bits}));
}

static Prim *folded(Program *p, Prim *x, int shift)
{
    return prim_binary(p, SCALAR_XOR, x, with_bits(p, SCALAR_SHIFT_RIGHT, x, shift));
}

/* Number `index` of the stream that starts at `key`. */
static Prim *stream_at(Program *p, Prim *key, Prim *index)
{
    Prim *x = add(p, key, with_bits(p, SCALAR_MUL, prim_cast(p, index, KILN_U64), GOLDEN_RATIO));
    x = with_bits(p, SCALAR_MUL, folded(p, x, 30), 0xbf58476d1ce4e5b9);
    x = with_bits(p, SCALAR_MUL, folded(p, x, 27), 0x94d049bb133111eb);
    return folded(p, x, 31);
}

/* ---- Keys. A private operator makes each, and is the last input of the node that draws. ---- */

enum { KEY_OF_DROPOUT = 3, KEY = 1 };

static void lower_key(Op *op)
{
    Program *p = op->p;
    Prim *key = stream_at(p, op_random_state(op), prim_integer(p, KILN_I64, node_int(op->node, "stream", 0)));
    for (int i = 0; i < op->in_count; i++)
        key = stream_at(p, key, op->in[i]);
    op_output(op, 0, key);
}

static DType type_of_key(const Node *node, int output)
{
    (void)node, (void)output;
    return KILN_U64;
}

bool is_random_key(const Node *node)
{
    return node && !strcmp(node->op_type, "RandomKey") && !strcmp(node->domain, "kiln");
}

static bool draws(const Node *node)
{
    if (!node_is(node, "Dropout"))
        return node_is_any(node,
                           " Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike ");
    const Tensor *trains = node_constant(node, 2);
    return node_input(node, 2) && !(trains && shape_count(&trains->shape) == 1 && tensor_get(trains, 0) == 0);
}

/* A node's name, unlike its place, is the same at every precision. */
static void add_key(Model *model, Graph *graph, Node *node, const Values *turns)
{
    const int index = node_is(node, "Dropout") ? KEY_OF_DROPOUT : KEY;
    if (node_input(node, index) && is_random_key(node_input(node, index)->producer))
        return;
    const Attribute *real = node_attribute(node, "seed", ATTRIBUTE_FLOAT);
    const Attribute *whole = node_attribute(node, "seed", ATTRIBUTE_INT);
    uint64_t stream = hash_bytes(node->name, strlen(node->name), 0);
    if (real)
        stream = hash_bytes(real->floats, sizeof *real->floats, 0);
    if (whole)
        stream = hash_number(whole->ints[0], 0);
    Value *key = graph_add_operation(model, graph, node, "RandomKey", node->name, turns->items, turns->count);
    key->producer->domain = "kiln";
    node_set_int(model, key->producer, "stream", (int64_t)stream);
    node_set_input(model, node, index, key);
}

static void add_keys(Model *model, Graph *graph, Values *turns)
{
    for (Node *node = graph->first; node; node = node->next) {
        if (draws(node))
            add_key(model, graph, node, turns);
        const int outer_turns = turns->count;
        if (node_is(node, "Loop"))
            PUSH(model->arena, *turns, node_body(node, "body")->inputs.items[0]);
        for (int i = 0; i < node->attributes.count; i++)
            if (node->attributes.items[i].graph)
                add_keys(model, node->attributes.items[i].graph, turns);
        turns->count = outer_turns;
    }
}

void ops_add_random_keys(Model *model)
{
    add_keys(model, model->graph, &(Values){0});
}

/* ---- Distributions. All but FP64 draw in FP32, so a narrower model gets the same numbers, rounded. ---- */

static Prim *random_bits(Program *p, Prim *key, const Shape *shape)
{
    return reshape_to(p, stream_at(p, key, index_along(p, shape_count(shape), 0, 1)), *shape);
}

/* The highest `count` bits, as a float in [0, 1). */
static Prim *fraction(Program *p, Prim *bits, int count, DType type)
{
    return scale_by(p, prim_cast(p, with_bits(p, SCALAR_SHIFT_RIGHT, bits, 64 - count), type), ldexp(1, -count));
}

static Prim *uniform(Program *p, Prim *key, const Shape *shape, DType type)
{
    return fraction(p, random_bits(p, key, shape), type == KILN_F64 ? 53 : 24, wide_type(type));
}

static DType type_of_draw(const Node *node, int output)
{
    (void)output;
    const DType like = node_is(node, "Multinomial") ? KILN_I32 : input_type(node, 0);
    return type_attribute(node, "dtype", like ? like : KILN_F32);
}

static Shape shape_of_draw(const Op *op)
{
    if (!dtype_is_float(type_of_draw(op->node, 0)))
        raise_error(KILN_BAD_MODEL, "it can only draw floats");
    return op->in[0] ? op->in[0]->shape : checked_shape(shape_from_ints(op_attribute_ints(op, "shape")));
}

static void lower_uniform(Op *op)
{
    Program *p = op->p;
    const Shape shape = shape_of_draw(op);
    const DType type = type_of_draw(op->node, 0);
    const double low = node_float(op->node, "low", 0), high = node_float(op->node, "high", 1);
    Prim *y = shift_by(p, scale_by(p, uniform(p, op->in[KEY], &shape, type), high - low), low);
    /* Rounding must not reach the upper end, whose logarithm models take. */
    const int digits = type == KILN_F64 ? 53 : type == KILN_F32 ? 24 : type == KILN_F16 ? 11 : 8;
    if (low < high)
        y = prim_with_number(p, SCALAR_MIN, y, fmax(low, high - ldexp(fabs(high), -digits)));
    op_output(op, 0, prim_cast(p, y, type));
}

/* Box and Muller's transform, of the two halves of the bits. */
static void lower_normal(Op *op)
{
    Program *p = op->p;
    const Shape shape = shape_of_draw(op);
    const DType type = type_of_draw(op->node, 0), wide = wide_type(type);
    Prim *bits = random_bits(p, op->in[KEY], &shape);
    Prim *nonzero = shift_by(p, fraction(p, bits, 32, wide), 0x1p-33);
    Prim *square = scale_by(p, prim_unary(p, SCALAR_LOG, nonzero), -2);
    Prim *radius = prim_unary(p, SCALAR_SQRT, prim_unary(p, SCALAR_ABS, square));
    Prim *angle = scale_by(p, fraction(p, with_bits(p, SCALAR_SHIFT_LEFT, bits, 32), 32, wide), M_PI);
    Prim *y = scale_by(p, multiply(p, radius, prim_unary(p, SCALAR_COS, angle)), node_float(op->node, "scale", 1));
    op_output(op, 0, prim_cast(p, shift_by(p, y, node_float(op->node, "mean", 0)), type));
}

static void lower_bernoulli(Op *op)
{
    Program *p = op->p;
    Prim *chance = widen(p, expect_float(op->in[0], "input"));
    Prim *is_drawn = prim_binary(p, SCALAR_LESS, uniform(p, op->in[KEY], &chance->shape, chance->type), chance);
    op_output(op, 0, prim_cast(p, is_drawn, type_of_draw(op->node, 0)));
}

/* The class whose share of the running total holds a uniform number. One of no weight is never drawn, even if rounding
 * leaves the totals out of order. */
static void lower_multinomial(Op *op)
{
    Program *p = op->p;
    Prim *logits = unsqueeze(p, widen(p, expect_float(op_input_of_rank(op, 0, 2, 2), "input")), 1);
    Prim *weights = prim_unary(p, SCALAR_EXP, subtract(p, logits, prim_reduce(p, SCALAR_MAX, logits, 1U << 2)));
    Prim *earlier = pad_axis(p, prim_scan(p, SCALAR_ADD, weights), 2, 1, -1, prim_number(p, weights->type, 0));
    const Shape shape = checked_shape(SHAPE(logits->shape.dims[0], op_count(op, "sample_size", 1), 1));
    Prim *point = multiply(p, uniform(p, op->in[KEY], &shape, logits->type), sum_over(p, weights, 1U << 2));
    Prim *is_possible = prim_binary(p, SCALAR_LESS, prim_number(p, weights->type, 0), weights);
    Prim *is_reached = prim_binary(p, SCALAR_AND, prim_binary(p, SCALAR_LESS_EQUAL, earlier, point), is_possible);
    Prim *classes = keep_where(p, is_reached, counting(p, KILN_I32, logits->shape.dims[2], 2, 3), 0);
    op_output(op, 0,
              prim_cast(p, squeeze(p, prim_reduce(p, SCALAR_MAX, classes, 1U << 2), 2), type_of_draw(op->node, 0)));
}

static DType type_then_mask(const Node *node, int output)
{
    return output ? KILN_BOOL : input_type(node, 0);
}

static void lower_dropout(Op *op)
{
    Program *p = op->p;
    Prim *x = op->in[0];
    if (!op_int(op, 2, false)) {
        op_output(op, 0, x);
        op_output(op, 1, prim_fill(p, KILN_BOOL, &x->shape, true));
        return;
    }
    const DType wide = wide_type(expect_float(x, "data")->type);
    Prim *ratio = op_input(op, 1) ? prim_cast(p, op_scalar(op, 1), wide) : prim_number(p, wide, 0.5);
    Prim *is_kept = prim_binary(p, SCALAR_LESS_EQUAL, ratio, uniform(p, op->in[KEY_OF_DROPOUT], &x->shape, wide));
    Prim *y = keep_where(p, is_kept, divide(p, widen(p, x), subtract_from(p, 1, ratio)), 0);
    op_output(op, 0, prim_cast(p, y, x->type));
    op_output(op, 1, is_kept);
}

/* The counts of inputs leave room for the key. */
static const Operator operators[] = {
    {"Bernoulli", 1, 2, 1, lower_bernoulli, type_of_draw},
    {"Dropout", 1, 4, 2, lower_dropout, type_then_mask, .own_types = INPUT_BIT(1), .bf16_since = 22,
     .note = "It draws only in training mode."},
    {"Multinomial", 1, 2, 1, lower_multinomial, type_of_draw},
    {"RandomKey", 0, MANY, 1, lower_key, type_of_key, .domain = "kiln"},
    {"RandomNormal", 0, 2, 1, lower_normal, type_of_draw},
    {"RandomNormalLike", 1, 2, 1, lower_normal, type_of_draw},
    {"RandomUniform", 0, 2, 1, lower_uniform, type_of_draw},
    {"RandomUniformLike", 1, 2, 1, lower_uniform, type_of_draw},
};

const OperatorFamily random_family = {"Random numbers", operators, COUNT_OF(operators)};
