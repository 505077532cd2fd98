/* RNN, GRU and LSTM, unrolled over the sequence. The inputs of all steps are multiplied at once. */
#include "ops/families/activation.h"
#include "ops/indices.h"

enum { X, W, R, B, LENGTHS, INITIAL_HIDDEN, INITIAL_CELL, PEEPHOLES };
enum { RNN = 1, GRU = 3, LSTM = 4 }; /* their numbers of gates */

/* One direction of a layer. */
typedef struct Cell {
    Op *op;
    int64_t size;
    Activation activations[3];
    Prim *weights, *bias, *peepholes; /* the recurrent ones, as [size, gates * size], [gates * size] and [3 * size] */
    Prim *hidden, *memory;
} Cell;

static Prim *gate(const Cell *cell, Prim *all, int first, int count)
{
    return prim_slice(cell->op->p, all, (int)all->shape.rank - 1, first * cell->size, count * cell->size, 1);
}

static Prim *apply(const Cell *cell, int which, Prim *x)
{
    const Activation *activation = &cell->activations[which];
    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): read_activations has set every one that the cell uses
    return activation->apply(cell->op->p, x, activation->alpha, activation->beta);
}

static Prim *activate(const Cell *cell, int which, Prim *x)
{
    const double limit = node_float(cell->op->node, "clip", 0);
    return apply(cell, which, limit > 0 ? clamp(cell->op->p, x, -limit, limit) : x);
}

static Prim *recur(const Cell *cell, Prim *hidden, int first, int count)
{
    Program *p = cell->op->p;
    return add(p, matrix_product(p, hidden, gate(cell, cell->weights, first, count), hidden->type),
               gate(cell, cell->bias, first, count));
}

static void step_rnn(Cell *cell, Prim *input)
{
    cell->hidden = activate(cell, 0, add(cell->op->p, input, recur(cell, cell->hidden, 0, RNN)));
}

static void step_gru(Cell *cell, Prim *input)
{
    Program *p = cell->op->p;
    Prim *gates = activate(cell, 0, add(p, gate(cell, input, 0, 2), recur(cell, cell->hidden, 0, 2)));
    Prim *update = gate(cell, gates, 0, 1), *reset = gate(cell, gates, 1, 1);
    Prim *recalled = node_int(cell->op->node, "linear_before_reset", 0)
                         ? multiply(p, reset, recur(cell, cell->hidden, 2, 1))
                         : recur(cell, multiply(p, reset, cell->hidden), 2, 1);
    Prim *fresh = activate(cell, 1, add(p, gate(cell, input, 2, 1), recalled));
    cell->hidden = add(p, multiply(p, subtract_from(p, 1, update), fresh), multiply(p, update, cell->hidden));
}

static Prim *lstm_gate(const Cell *cell, Prim *sums, int which)
{
    Program *p = cell->op->p;
    Prim *sum = gate(cell, sums, which, 1);
    return activate(
        cell, 0, cell->peepholes ? add(p, sum, multiply(p, gate(cell, cell->peepholes, which, 1), cell->memory)) : sum);
}

static void step_lstm(Cell *cell, Prim *input)
{
    enum { INPUT, OUTPUT, FORGET, FRESH };
    Program *p = cell->op->p;
    Prim *sums = add(p, input, recur(cell, cell->hidden, 0, LSTM)), *admit = lstm_gate(cell, sums, INPUT);
    Prim *retain =
        node_int(cell->op->node, "input_forget", 0) ? subtract_from(p, 1, admit) : lstm_gate(cell, sums, FORGET);
    cell->memory =
        add(p, multiply(p, retain, cell->memory), multiply(p, admit, activate(cell, 1, gate(cell, sums, FRESH, 1))));
    cell->hidden = multiply(p, lstm_gate(cell, sums, OUTPUT), apply(cell, 2, cell->memory));
}

static float next_parameter(const Op *op, const char *name, int *used, float fallback)
{
    const Attribute *list = node_attribute(op->node, name, ATTRIBUTE_FLOATS);
    return list && *used < list->count ? list->floats[(*used)++] : fallback;
}

/* The lists of parameters are shared out among the activations that take them, through both directions. */
static void read_activations(Cell *cell, int direction)
{
    const Op *op = cell->op;
    const int each = op->variant == RNN ? 1 : op->variant == GRU ? 2 : 3;
    const Attribute *names = node_attribute(op->node, "activations", ATTRIBUTE_STRINGS);
    for (int i = 0, alphas = 0, betas = 0; i < (direction + 1) * each; i++) {
        const char *usual = i % each == 0 && op->variant != RNN ? "Sigmoid" : "Tanh";
        Activation named = activation_named(names && i < names->count ? names->strings[i] : usual);
        if (named.parameter_count > 0)
            named.alpha = next_parameter(op, "activation_alpha", &alphas, named.alpha);
        if (named.parameter_count > 1)
            named.beta = next_parameter(op, "activation_beta", &betas, named.beta);
        cell->activations[i % each] = named;
    }
}

/* With layout=1 the batch comes first. */
static Prim *batch_second(const Op *op, Prim *x)
{
    return x && node_int(op->node, "layout", 0) ? prim_move_axis(op->p, x, 0, 1) : x;
}

static Prim *for_direction(const Op *op, Prim *all, const char *name, Shape shape, int direction)
{
    const DType type = wide_type(op->in[X]->type);
    return pick(op->p, all ? widen(op->p, expect_shape(all, name, shape)) : prim_fill(op->p, type, &shape, 0), 0,
                direction);
}

/* Gives the outputs, [steps, batch, size], and leaves the last states in the cell. */
static Prim *run_direction(Cell *cell, Prim *x, int64_t directions, int direction, bool is_backward)
{
    Op *op = cell->op;
    Program *p = op->p;
    const int64_t steps = x->shape.dims[0], batch = x->shape.dims[1], width = checked_mul(op->variant, cell->size);
    const Shape state = checked_shape(SHAPE(directions, batch, cell->size));
    Prim *w = for_direction(op, op->in[W], "W", SHAPE(directions, width, x->shape.dims[2]), direction);
    Prim *biases = for_direction(op, op_input(op, B), "B", SHAPE(directions, 2 * width), direction);
    Prim *inputs = add(p, matrix_product(p, x, swap_last_axes(p, w), x->type), gate(cell, biases, 0, op->variant));
    Prim *lengths =
        op_input(op, LENGTHS) ? unsqueeze(p, expect_shape(op->in[LENGTHS], "sequence_lens", SHAPE(batch)), 1) : NULL;
    if (lengths)
        lengths = op_checked_range(op, lengths, steps + 1);
    read_activations(cell, direction);
    cell->weights =
        swap_last_axes(p, for_direction(op, op->in[R], "R", SHAPE(directions, width, cell->size), direction));
    cell->bias = gate(cell, biases, op->variant, op->variant);
    cell->hidden = for_direction(op, batch_second(op, op_input(op, INITIAL_HIDDEN)), "initial_h", state, direction);
    cell->memory = for_direction(op, batch_second(op, op_input(op, INITIAL_CELL)), "initial_c", state, direction);
    if (op_input(op, PEEPHOLES))
        cell->peepholes = for_direction(op, op->in[PEEPHOLES], "P", SHAPE(directions, 3 * cell->size), direction);

    void (*const step)(Cell *, Prim *) = op->variant == RNN ? step_rnn : op->variant == GRU ? step_gru : step_lstm;
    Prim **outputs = NEW_ARRAY(op->arena, Prim *, steps);
    for (int64_t i = 0; i < steps; i++) {
        const int64_t t = is_backward ? steps - 1 - i : i;
        const Cell before = *cell;
        step(cell, pick(p, inputs, 0, t));
        outputs[t] = cell->hidden;
        if (lengths) {
            Prim *is_active = prim_binary(p, SCALAR_LESS, prim_integer(p, lengths->type, t), lengths);
            outputs[t] = keep_where(p, is_active, cell->hidden, 0);
            cell->hidden = prim_select(p, is_active, cell->hidden, before.hidden);
            cell->memory = prim_select(p, is_active, cell->memory, before.memory);
        }
    }
    return steps ? stack(p, outputs, (int)steps, 0) : prim_fill(p, x->type, &SHAPE(0, batch, cell->size), 0);
}

static void lower_recurrent(Op *op)
{
    static const char *const choices[] = {"forward", "reverse", "bidirectional", NULL};
    enum { FORWARD, REVERSE, BOTH };
    Program *p = op->p;
    const int chosen = op_choice(op, "direction", choices), directions = chosen == BOTH ? 2 : 1;
    Prim *x = batch_second(op, widen(p, expect_float(op_input_of_rank(op, X, 3, 3), "X")));
    Prim *outputs[2], *hidden[2], *memory[2];
    for (int i = 0; i < directions; i++) {
        Cell cell = {op, op_input_of_rank(op, R, 3, 3)->shape.dims[2]};
        outputs[i] = run_direction(&cell, x, directions, i, chosen == REVERSE || i == 1);
        hidden[i] = cell.hidden;
        memory[i] = cell.memory;
    }
    const DType type = op->in[X]->type;
    Prim *y = prim_cast(p, stack(p, outputs, directions, 1), type);
    op_output(op, 0, node_int(op->node, "layout", 0) ? prim_move_axis(p, y, 2, 0) : y);
    op_output(op, 1, batch_second(op, prim_cast(p, stack(p, hidden, directions, 0), type)));
    op_output(op, 2, batch_second(op, prim_cast(p, stack(p, memory, directions, 0), type)));
}

static const Operator operators[] = {
    {"GRU", 3, 6, 2, lower_recurrent, .variant = GRU, .traits = OP_RECURS, .bf16_since = 22,
     .note = "Unrolled over the sequence."},
    {"LSTM", 3, 8, 3, lower_recurrent, .variant = LSTM, .traits = OP_RECURS, .bf16_since = 22,
     .note = "Unrolled over the sequence."},
    {"RNN", 3, 6, 2, lower_recurrent, .variant = RNN, .traits = OP_RECURS, .bf16_since = 22,
     .note = "Unrolled over the sequence."},
};

const OperatorFamily recurrent_family = {"Recurrent layers", operators, COUNT_OF(operators)};
