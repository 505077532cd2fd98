/* RNN, GRU and LSTM. The inputs of all steps and both directions are one product, and the loop is one primitive. */
#include <strings.h>

#include "ops/cells.h"
#include "ops/families/activation.h"
#include "ops/indices.h"

enum { X, W, R, B, LENGTHS, INITIAL_HIDDEN, INITIAL_CELL, PEEPHOLES };

static CellFunction function_named(const char *name)
{
    for (CellFunction function = 0; function < CELL_FUNCTION_COUNT; function++)
        if (!strcasecmp(cell_function_name(function), name))
            return function;
    raise_error(KILN_UNSUPPORTED, "a recurrent layer has no activation \"%s\"", name);
}

static float next_parameter(const Op *op, const char *name, int *used, float fallback)
{
    const Attribute *list = node_attribute(op->node, name, ATTRIBUTE_FLOATS);
    return list && *used < list->count ? list->floats[(*used)++] : fallback;
}

/* The lists of parameters are shared out among the activations that take them, through both directions. */
static void read_activations(const Op *op, int directions, Recurrence *recurrence)
{
    const int each = cell_activation_count(recurrence->cell);
    const Attribute *names = node_attribute(op->node, "activations", ATTRIBUTE_STRINGS);
    for (int i = 0, alphas = 0, betas = 0; i < directions * each; i++) {
        const char *usual = i % each == ACTIVATES_GATES && recurrence->cell != CELL_RNN ? "Sigmoid" : "Tanh";
        const char *name = names && i < names->count ? names->strings[i] : usual;
        CellActivation *activation = &recurrence->activations[i / each][i % each];
        activation->function = function_named(name);
        const Activation named = activation_named(name);
        if (named.parameter_count > 0)
            activation->alpha = next_parameter(op, "activation_alpha", &alphas, named.alpha);
        if (named.parameter_count > 1)
            activation->beta = next_parameter(op, "activation_beta", &betas, named.beta);
    }
}

/* With layout=1 the batch comes first. */
static Prim *batch_second(const Op *op, Prim *x)
{
    return x && node_int(op->node, "layout", 0) ? prim_move_axis(op->p, x, 0, 1) : x;
}

/* Checked, and in the layer's type. Null if it is left out, or is known to be zero. */
static Prim *unless_zero(const Op *op, Prim *x, const char *name, Shape shape)
{
    if (is_known_zero(op->p, expect_shape(x, name, checked_shape(shape))))
        return NULL;
    return prim_cast(op->p, x, op->in[X]->type);
}

/* Both biases are added to the inputs' products, but for the one that a GRU resets, which becomes `*terms`. */
static Prim *summed_biases(Program *p, const Recurrence *recurrence, Prim *biases, Prim **terms)
{
    const int64_t width = biases->shape.dims[1] / 2, size = width / recurrence->cell;
    Prim *recurrent = prim_slice(p, biases, 1, width, width, 1);
    if (recurrence->resets_product) {
        *terms = prim_slice(p, recurrent, 1, GATE_NEW * size, size, 1);
        recurrent = pad_axis(p, prim_slice(p, recurrent, 1, 0, GATE_NEW * size, 1), 1, 0, size,
                             prim_number(p, biases->type, 0));
    }
    Prim *first = widen(p, prim_slice(p, biases, 1, 0, width, 1));
    return add(p, first, widen(p, recurrent));
}

/* As prim_recur takes them, but that the inputs' products are not yet rounded. */
static void read_operands(Op *op, Recurrence *recurrence, int64_t directions, Prim **in)
{
    Program *p = op->p;
    Prim *x = batch_second(op, expect_float(op_input_of_rank(op, X, 3, 3), "X"));
    const int64_t steps = x->shape.dims[0], batch = x->shape.dims[1], depth = x->shape.dims[2];
    const int64_t size = op_input_of_rank(op, R, 3, 3)->shape.dims[2], width = checked_mul(recurrence->cell, size);
    const int64_t columns = checked_mul(directions, width);
    const Shape state = SHAPE(directions, batch, size);
    in[RECUR_WEIGHTS] = prim_cast(p, expect_shape(op->in[R], "R", SHAPE(directions, width, size)), x->type);
    in[RECUR_HIDDEN] = unless_zero(op, batch_second(op, op_input(op, INITIAL_HIDDEN)), "initial_h", state);
    in[RECUR_MEMORY] = unless_zero(op, batch_second(op, op_input(op, INITIAL_CELL)), "initial_c", state);
    in[RECUR_TERMS] = unless_zero(op, op_input(op, PEEPHOLES), "P", SHAPE(directions, checked_mul(3, size)));
    if (op_input(op, LENGTHS)) {
        Prim *lengths = op_checked_range(op, expect_shape(op->in[LENGTHS], "sequence_lens", SHAPE(batch)), steps + 1);
        in[RECUR_LENGTHS] = prim_cast(p, lengths, KILN_I64);
    }
    Prim *w = prim_cast(p, expect_shape(op->in[W], "W", SHAPE(directions, width, depth)), x->type);
    /* Exporters transpose a batch-first input, and then the output. Working in that order saves both copies. */
    recurrence->is_batch_major = x->kind == PRIM_VIEW && steps > 1 && x->attr.view.strides[1] > x->attr.view.strides[0];
    if (recurrence->is_batch_major)
        x = prim_move_axis(p, x, 1, 0);
    Prim *sums = matrix_product(p, x, swap_last_axes(p, reshape_to(p, w, SHAPE(columns, depth))), wide_type(x->type));
    Prim *biases = unless_zero(op, op_input(op, B), "B", SHAPE(directions, checked_mul(2, width)));
    if (biases)
        sums = add(p, sums, reshape_to(p, summed_biases(p, recurrence, biases, &in[RECUR_TERMS]), SHAPE(columns)));
    in[RECUR_INPUTS] = sums;
}

static Recurred recur(Program *p, const Recurrence *recurrence, int64_t directions, Prim **in)
{
    const Shape *sums = &in[RECUR_INPUTS]->shape;
    const Shape by_direction = SHAPE(sums->dims[0], sums->dims[1], directions, in[RECUR_WEIGHTS]->shape.dims[1]);
    const int64_t steps = recurrence_sizes(recurrence, &by_direction).steps;
    /* A streaming model's one step is quicker as an ordinary product, which the whole device shares. */
    if (steps <= 1) {
        in[RECUR_INPUTS] = reshape_to(p, in[RECUR_INPUTS], by_direction);
        return unroll_recurrence(p, recurrence, in);
    }
    in[RECUR_INPUTS] = reshape_to(p, prim_cast(p, in[RECUR_INPUTS], in[RECUR_WEIGHTS]->type), by_direction);
    Prim *all = prim_recur(p, recurrence, in);
    Recurred result = {prim_slice(p, all, 0, 0, steps, 1)};
    if (recurrence->is_batch_major) {
        const Shape swapped = shape_with(by_direction, 3, all->shape.dims[3]);
        result.outputs = prim_move_axis(p, prim_reshape(p, result.outputs, &swapped), 0, 1);
    }
    result.hidden = pick(p, all, 0, steps);
    result.memory = pick(p, all, 0, all->shape.dims[0] - 1);
    return result;
}

static void lower_recurrent(Op *op)
{
    static const char *const choices[] = {"forward", "reverse", "bidirectional", NULL};
    enum { FORWARD, REVERSE, BOTH };
    Program *p = op->p;
    const Node *node = op->node;
    const int chosen = op_choice(op, "direction", choices), directions = chosen == BOTH ? 2 : 1;
    Recurrence recurrence = {op->variant, .clip = node_float(node, "clip", 0),
                             .is_backward = {chosen == REVERSE, chosen == BOTH},
                             .resets_product = op->variant == CELL_GRU && node_int(node, "linear_before_reset", 0),
                             .forgets_by_input = op->variant == CELL_LSTM && node_int(node, "input_forget", 0)};
    read_activations(op, directions, &recurrence);
    Prim *in[RECUR_OPERAND_COUNT] = {0};
    read_operands(op, &recurrence, directions, in);
    const Recurred result = recur(p, &recurrence, directions, in);
    const bool is_batch_first = node_int(node, "layout", 0);
    op_output(op, 0, prim_move_axis(p, result.outputs, 1, is_batch_first ? 0 : 2));
    op_output(op, 1, prim_move_axis(p, result.hidden, 0, !is_batch_first));
    op_output(op, 2, prim_move_axis(p, result.memory, 0, !is_batch_first));
}

static const Operator operators[] = {
    {"GRU", 3, 6, 2, lower_recurrent, .variant = CELL_GRU, .traits = OP_RECURS, .bf16_since = 22},
    {"LSTM", 3, 8, 3, lower_recurrent, .variant = CELL_LSTM, .traits = OP_RECURS, .bf16_since = 22,
     .note = "In 16 bits, the cell state stays in FP32 from step to step."},
    {"RNN", 3, 6, 2, lower_recurrent, .variant = CELL_RNN, .traits = OP_RECURS, .bf16_since = 22},
};

const OperatorFamily recurrent_family = {"Recurrent layers", operators, COUNT_OF(operators)};
