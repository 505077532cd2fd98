#include "ops/cells.h"

#include "ops/families/activation.h"

/* Directions that take their steps together. They are the first axis of everything here. */
typedef struct Cell {
    Program *p;
    const Recurrence *recurrence;
    int first, count; /* of the directions */
    int64_t size;
    Prim *weights, *terms; /* [count, size, gates * size], and null or [count, 1, terms * size] */
    Prim *hidden, *memory; /* [count, batch, size], widened */
} Cell;

static Prim *gates(const Cell *cell, Prim *all, int first, int count)
{
    return prim_slice(cell->p, all, 2, first * cell->size, count * cell->size, 1);
}

static Prim *activate(const Cell *cell, int which, Prim *x)
{
    const CellActivation *activation = &cell->recurrence->activations[cell->first][which];
    const double clip = cell->recurrence->clip;
    if (clip > 0 && which != ACTIVATES_OUTPUT)
        x = clamp(cell->p, x, -clip, clip);
    const Activation named = activation_named(cell_function_name(activation->function));
    return named.apply(cell->p, x, activation->alpha, activation->beta);
}

static Prim *recall(const Cell *cell, Prim *hidden, int first, int count)
{
    Prim *factor = prim_cast(cell->p, hidden, cell->weights->type);
    return matrix_product(cell->p, factor, gates(cell, cell->weights, first, count), hidden->type);
}

static void step_gru(Cell *cell, Prim *input)
{
    Program *p = cell->p;
    const bool is_twice = multiplies_twice(cell->recurrence);
    Prim *sums = recall(cell, cell->hidden, 0, is_twice ? GATE_NEW : CELL_GRU), *opened[2];
    for (int gate = GATE_UPDATE; gate <= GATE_RESET; gate++)
        opened[gate] = activate(cell, ACTIVATES_GATES, add(p, gates(cell, input, gate, 1), gates(cell, sums, gate, 1)));
    Prim *recalled = is_twice ? recall(cell, multiply(p, opened[GATE_RESET], cell->hidden), GATE_NEW, 1)
                              : gates(cell, sums, GATE_NEW, 1);
    if (cell->terms)
        recalled = add(p, recalled, cell->terms);
    if (!is_twice)
        recalled = multiply(p, opened[GATE_RESET], recalled);
    Prim *fresh = activate(cell, ACTIVATES_CANDIDATE, add(p, gates(cell, input, GATE_NEW, 1), recalled));
    Prim *kept = multiply(p, opened[GATE_UPDATE], cell->hidden);
    cell->hidden = add(p, multiply(p, subtract_from(p, 1, opened[GATE_UPDATE]), fresh), kept);
}

static Prim *open_lstm_gate(const Cell *cell, Prim *sums, int gate)
{
    Prim *sum = gates(cell, sums, gate, 1);
    if (cell->terms)
        sum = add(cell->p, sum, multiply(cell->p, gates(cell, cell->terms, gate, 1), cell->memory));
    return activate(cell, ACTIVATES_GATES, sum);
}

static void step_lstm(Cell *cell, Prim *input)
{
    Program *p = cell->p;
    Prim *sums = add(p, input, recall(cell, cell->hidden, 0, CELL_LSTM));
    Prim *admit = open_lstm_gate(cell, sums, GATE_INPUT);
    Prim *retain =
        cell->recurrence->forgets_by_input ? subtract_from(p, 1, admit) : open_lstm_gate(cell, sums, GATE_FORGET);
    Prim *admitted = multiply(p, admit, activate(cell, ACTIVATES_CANDIDATE, gates(cell, sums, GATE_CELL, 1)));
    cell->memory = add(p, multiply(p, retain, cell->memory), admitted);
    Prim *shown = open_lstm_gate(cell, sums, GATE_OUTPUT);
    cell->hidden = multiply(p, shown, activate(cell, ACTIVATES_OUTPUT, cell->memory));
}

static void take_step(Cell *cell, Prim *input)
{
    if (cell->recurrence->cell == CELL_LSTM)
        step_lstm(cell, input);
    else if (cell->recurrence->cell == CELL_GRU)
        step_gru(cell, input);
    else
        cell->hidden = activate(cell, ACTIVATES_GATES, add(cell->p, input, recall(cell, cell->hidden, 0, CELL_RNN)));
}

static int64_t time_of(const Cell *cell, int direction, int64_t step, int64_t steps)
{
    return cell->recurrence->is_backward[cell->first + direction] ? steps - 1 - step : step;
}

/* From [steps, batch, directions, n] to [count, batch, n], where each direction is at a time of its own. */
static Prim *at_step(const Cell *cell, Prim *x, int64_t step)
{
    const int64_t *dims = x->shape.dims, row = dims[2] * dims[3], slab = dims[1] * row;
    const int64_t time = time_of(cell, 0, step, dims[0]), last = time_of(cell, cell->count - 1, step, dims[0]);
    const Access access = {time * slab + cell->first * dims[3], {(last - time) * slab + dims[3], row, 1}};
    return prim_view(cell->p, x, &SHAPE(cell->count, dims[1], dims[3]), &access);
}

static Prim *own_part(const Cell *cell, Prim *x)
{
    return prim_slice(cell->p, x, 0, cell->first, cell->count, 1);
}

/* Appends [steps, batch, size] for each of its directions, and leaves the last states in the cell. */
static void run_cell(Cell *cell, Prim *const *in, Prims *outputs)
{
    Program *p = cell->p;
    const DType type = in[RECUR_WEIGHTS]->type;
    const int64_t steps = in[RECUR_INPUTS]->shape.dims[0], batch = in[RECUR_INPUTS]->shape.dims[1];
    Prim *zeros = prim_fill(p, wide_type(type), &SHAPE(cell->count, batch, cell->size), 0);
    cell->weights = swap_last_axes(p, own_part(cell, in[RECUR_WEIGHTS]));
    cell->terms = in[RECUR_TERMS] ? unsqueeze(p, widen(p, own_part(cell, in[RECUR_TERMS])), 1) : NULL;
    cell->hidden = in[RECUR_HIDDEN] ? widen(p, own_part(cell, in[RECUR_HIDDEN])) : zeros;
    cell->memory = in[RECUR_MEMORY] ? widen(p, own_part(cell, in[RECUR_MEMORY])) : zeros;
    Prim **results = NEW_ARRAY(p->arena, Prim *, steps);
    for (int64_t step = 0; step < steps; step++) {
        const Cell before = *cell;
        take_step(cell, widen(p, at_step(cell, in[RECUR_INPUTS], step)));
        Prim *result = cell->hidden;
        if (in[RECUR_LENGTHS]) {
            const int64_t times[] = {time_of(cell, 0, step, steps), time_of(cell, cell->count - 1, step, steps)};
            Prim *now = along_axis(p, constant_ints(p, times, cell->count), 0, 3);
            Prim *is_active = prim_binary(p, SCALAR_LESS, now, unsqueeze(p, in[RECUR_LENGTHS], 1));
            result = keep_where(p, is_active, result, 0);
            cell->hidden = prim_select(p, is_active, cell->hidden, before.hidden);
            cell->memory = prim_select(p, is_active, cell->memory, before.memory);
        }
        results[step] = prim_cast(p, result, type);
    }
    Prim *all =
        steps ? stack(p, results, (int)steps, 1) : prim_fill(p, type, &SHAPE(cell->count, 0, batch, cell->size), 0);
    for (int i = 0; i < cell->count; i++) {
        Prim *own = pick(p, all, 0, i);
        PUSH(p->arena, *outputs, cell->recurrence->is_backward[cell->first + i] ? reverse_axis(p, own, 0) : own);
    }
}

static bool have_same_activations(const Recurrence *recurrence)
{
    bool are_same = true;
    for (int i = 0; i < MOST_ACTIVATIONS; i++) {
        const CellActivation *a = &recurrence->activations[0][i], *b = &recurrence->activations[1][i];
        are_same &= a->function == b->function && a->alpha == b->alpha && a->beta == b->beta;
    }
    return are_same;
}

Recurred unroll_recurrence(Program *p, const Recurrence *recurrence, Prim *const *in)
{
    const RecurrenceSizes n = recurrence_sizes(recurrence, &in[RECUR_INPUTS]->shape);
    const DType type = in[RECUR_WEIGHTS]->type;
    const int together = have_same_activations(recurrence) ? (int)n.directions : 1;
    Prims outputs = {0}, hidden = {0}, memory = {0};
    for (int first = 0; first < n.directions; first += together) {
        Cell cell = {p, recurrence, first, together, n.size};
        run_cell(&cell, in, &outputs);
        PUSH(p->arena, hidden, prim_cast(p, cell.hidden, type));
        PUSH(p->arena, memory, prim_cast(p, cell.memory, type));
    }
    Recurred result = {stack(p, outputs.items, outputs.count, 2)};
    result.hidden = prim_move_axis(p, prim_concat(p, hidden.items, hidden.count, 0), 0, 1);
    result.memory = prim_move_axis(p, prim_concat(p, memory.items, memory.count, 0), 0, 1);
    return result;
}
