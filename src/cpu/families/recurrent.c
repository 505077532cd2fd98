/* Recurrences in FP32. A thread takes a few rows of the batch through all the steps of one direction. Where that would
 * leave threads idle, they share each step's product instead. Either way, every sum has the same order. */
#include <string.h>

#include "base/resources.h"
#include "base/vector.h"
#include "cpu/costs.h"
#include "cpu/operands.h"
#include "cpu/vectors.h"

enum { MOST_ROWS = 8, LANES = 8, TILE_ROWS = 2, TILE_COLUMNS = 4, SHARED_COLUMNS = 64, WORTH_THREADS = 1 << 17 };

/* ---- Products ---- */

typedef float Floats __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

/* sums[row, column] is the dot product of factors[row] and weights[column]. */
typedef struct Product {
    float *sums;
    const float *factors, *weights;
    int64_t rows, width, depth;
} Product;

INLINED void multiply_tile(const Product *product, int64_t row, int rows, int64_t column, int columns)
{
    const int64_t depth = product->depth, whole = depth / LANES * LANES;
    const float *factors = product->factors + row * depth, *weights = product->weights + column * depth;
    Floats totals[TILE_ROWS][TILE_COLUMNS] = {0};
    for (int64_t k = 0; k < whole; k += LANES)
        for (int r = 0; r < rows; r++)
            for (int c = 0; c < columns; c++)
                totals[r][c] += *(const Floats *)(factors + r * depth + k) * *(const Floats *)(weights + c * depth + k);
    for (int r = 0; r < rows; r++) {
        for (int c = 0; c < columns; c++) {
            const Floats t = totals[r][c];
            float sum = ((t[0] + t[4]) + (t[2] + t[6])) + ((t[1] + t[5]) + (t[3] + t[7]));
            for (int64_t k = whole; k < depth; k++)
                sum += factors[r * depth + k] * weights[c * depth + k];
            product->sums[(row + r) * product->width + column + c] = sum;
        }
    }
}

INLINED void multiply_rows(const Product *product, int64_t column, int columns)
{
    int64_t row = 0;
    for (; row + TILE_ROWS <= product->rows; row += TILE_ROWS)
        multiply_tile(product, row, TILE_ROWS, column, columns);
    for (; row < product->rows; row++)
        multiply_tile(product, row, 1, column, columns);
}

VECTORISED static void multiply_columns(const Product *product, int64_t column, int64_t end)
{
    for (; column + TILE_COLUMNS <= end; column += TILE_COLUMNS)
        multiply_rows(product, column, TILE_COLUMNS);
    for (; column < end; column++)
        multiply_rows(product, column, 1);
}

/* ---- Cells ---- */

typedef struct Layer {
    const Recurrence *recurrence;
    RecurrenceSizes n;
    DType type;
    const char *operands[RECUR_OPERAND_COUNT]; /* null if absent */
    const float *weights, *terms;
    char *result;
    int64_t rows; /* of a group */
    bool shares_products;
} Layer;

/* Some rows of the batch, in one direction. */
typedef struct Group {
    const Layer *layer;
    int64_t direction, first_row, rows, size, width;
    const float *terms;
    float *hidden, *memory, *factors; /* [rows, size] */
    float *inputs, *sums;             /* [rows, width] */
    void *rounded;                    /* room for [rows, size] */
} Group;

static size_t group_bytes(const Recurrence *recurrence, int64_t size)
{
    return MOST_ROWS * size * (4 + 2 * recurrence->cell) * sizeof(float);
}

static void multiply_gates(const Group *group, const float *factors, int first_gate, int end_gate)
{
    const Layer *layer = group->layer;
    if (layer->type != KILN_F32) {
        dtype_convert(group->rounded, layer->type, factors, KILN_F32, group->rows * group->size, false);
        dtype_convert(group->factors, KILN_F32, group->rounded, layer->type, group->rows * group->size, false);
        factors = group->factors;
    }
    const float *weights = layer->weights + group->direction * group->width * group->size;
    const Product product = {group->sums, factors, weights, group->rows, group->width, group->size};
    const int64_t first = first_gate * group->size, end = end_gate * group->size;
    if (!layer->shares_products) {
        multiply_columns(&product, first, end);
        return;
    }
#pragma omp parallel for if (with_threads(true))
    for (int64_t column = first; column < end; column += SHARED_COLUMNS)
        multiply_columns(&product, column, min_i64(column + SHARED_COLUMNS, end));
}

static void activate(const Group *group, int which, float *values, int64_t count)
{
    const CellActivation *activation = &group->layer->recurrence->activations[group->direction][which];
    const float clip = group->layer->recurrence->clip;
    if (clip > 0 && which != ACTIVATES_OUTPUT)
        for (int64_t i = 0; i < count; i++)
            values[i] = values[i] < -clip ? -clip : values[i] > clip ? clip : values[i];
    if (activation->function == FUNCTION_SIGMOID || activation->function == FUNCTION_TANH) {
        const ScalarOp op = activation->function == FUNCTION_TANH ? SCALAR_TANH : SCALAR_SIGMOID;
        vector_apply(op, values, (const void *[]){values, NULL, NULL}, count);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)cell_activate(activation, values[i]);
}

/* Turns the inputs of one of a row's gates into its values. */
static const float *open_gate(const Group *group, int64_t row, int gate, int activation)
{
    const int64_t size = group->size;
    float *values = group->inputs + row * group->width + gate * size;
    const float *sums = group->sums + row * group->width + gate * size, *memory = group->memory + row * size;
    for (int64_t i = 0; i < size; i++)
        values[i] += sums[i];
    if (group->terms && group->layer->recurrence->cell == CELL_LSTM && gate != GATE_CELL)
        for (int64_t i = 0; i < size; i++)
            values[i] += group->terms[gate * size + i] * memory[i];
    activate(group, activation, values, size);
    return values;
}

static void update_gru(const Group *group, int64_t row)
{
    const int64_t size = group->size;
    float *hidden = group->hidden + row * size, *recalled = group->sums + row * group->width + GATE_NEW * size;
    if (group->terms)
        for (int64_t i = 0; i < size; i++)
            recalled[i] += group->terms[i];
    if (group->layer->recurrence->resets_product) {
        const float *reset = open_gate(group, row, GATE_RESET, ACTIVATES_GATES);
        for (int64_t i = 0; i < size; i++)
            recalled[i] *= reset[i];
    }
    const float *update = open_gate(group, row, GATE_UPDATE, ACTIVATES_GATES);
    const float *fresh = open_gate(group, row, GATE_NEW, ACTIVATES_CANDIDATE);
    for (int64_t i = 0; i < size; i++)
        hidden[i] = (1 - update[i]) * fresh[i] + update[i] * hidden[i];
}

static void update_lstm(const Group *group, int64_t row)
{
    const int64_t size = group->size;
    const bool forgets_by_input = group->layer->recurrence->forgets_by_input;
    float *hidden = group->hidden + row * size, *memory = group->memory + row * size;
    const float *admit = open_gate(group, row, GATE_INPUT, ACTIVATES_GATES);
    const float *retain = open_gate(group, row, GATE_FORGET, ACTIVATES_GATES);
    const float *fresh = open_gate(group, row, GATE_CELL, ACTIVATES_CANDIDATE);
    for (int64_t i = 0; i < size; i++)
        hidden[i] = memory[i] = (forgets_by_input ? 1 - admit[i] : retain[i]) * memory[i] + admit[i] * fresh[i];
    activate(group, ACTIVATES_OUTPUT, hidden, size);
    const float *shown = open_gate(group, row, GATE_OUTPUT, ACTIVATES_GATES);
    for (int64_t i = 0; i < size; i++)
        hidden[i] *= shown[i];
}

static void update_row(const Group *group, int64_t row)
{
    if (group->layer->recurrence->cell == CELL_LSTM)
        update_lstm(group, row);
    else if (group->layer->recurrence->cell == CELL_GRU)
        update_gru(group, row);
    else
        memcpy(group->hidden + row * group->size, open_gate(group, row, 0, ACTIVATES_GATES),
               group->size * sizeof(float));
}

static void multiply_states(const Group *group)
{
    const Recurrence *recurrence = group->layer->recurrence;
    if (!multiplies_twice(recurrence)) {
        multiply_gates(group, group->hidden, 0, (int)recurrence->cell);
        return;
    }
    multiply_gates(group, group->hidden, 0, GATE_NEW);
    for (int64_t row = 0; row < group->rows; row++) {
        const float *reset = open_gate(group, row, GATE_RESET, ACTIVATES_GATES);
        for (int64_t i = 0; i < group->size; i++)
            group->factors[row * group->size + i] = reset[i] * group->hidden[row * group->size + i];
    }
    multiply_gates(group, group->factors, GATE_NEW, CELL_GRU);
}

/* ---- The loop ---- */

static void read_floats(const Layer *layer, RecurrenceOperand which, int64_t at, float *to, int64_t count)
{
    if (layer->operands[which])
        dtype_convert(to, KILN_F32, layer->operands[which] + at * dtype_size(layer->type), layer->type, count, false);
    else
        memset(to, 0, count * sizeof *to);
}

/* Its number, among those of the inputs or of the result. */
static int64_t place_of(const Group *group, int64_t time, int64_t row)
{
    return recurrence_row(group->layer->recurrence, &group->layer->n, time, group->first_row + row) + group->direction;
}

/* Null states give zeros. */
static void write_state(const Group *group, int64_t time, int64_t row, const float *states)
{
    const DType type = group->layer->type;
    char *to = group->layer->result + place_of(group, time, row) * group->size * dtype_size(type);
    if (states)
        dtype_convert(to, type, states + row * group->size, KILN_F32, group->size, false);
    else
        memset(to, 0, group->size * dtype_size(type));
}

static void run_group(const Layer *layer, int64_t number, float *room)
{
    const RecurrenceSizes n = layer->n;
    const CellKind cell = layer->recurrence->cell;
    const int64_t *lengths = (const int64_t *)layer->operands[RECUR_LENGTHS];
    Group group = {layer, number % n.directions, number / n.directions * layer->rows, .size = n.size,
                   .width = cell * n.size};
    group.rows = min_i64(layer->rows, n.batch - group.first_row);
    group.terms = layer->terms ? layer->terms + group.direction * cell_term_count(cell) * n.size : NULL;
    const int64_t states = group.rows * n.size, first_state = (group.direction * n.batch + group.first_row) * n.size;
    group.hidden = room;
    group.memory = group.hidden + states;
    group.factors = group.memory + states;
    group.inputs = group.factors + states;
    group.sums = group.inputs + cell * states;
    group.rounded = group.sums + cell * states;
    read_floats(layer, RECUR_HIDDEN, first_state, group.hidden, states);
    read_floats(layer, RECUR_MEMORY, first_state, group.memory, states);
    for (int64_t step = 0; step < n.steps; step++) {
        const int64_t time = layer->recurrence->is_backward[group.direction] ? n.steps - 1 - step : step;
        for (int64_t row = 0; row < group.rows; row++)
            read_floats(layer, RECUR_INPUTS, place_of(&group, time, row) * group.width,
                        group.inputs + row * group.width, group.width);
        multiply_states(&group);
        for (int64_t row = 0; row < group.rows; row++) {
            const bool is_active = !lengths || time < lengths[group.first_row + row];
            if (is_active)
                update_row(&group, row);
            write_state(&group, time, row, is_active ? group.hidden : NULL);
        }
    }
    for (int state = 0; state < cell_state_count(cell); state++)
        for (int64_t row = 0; row < group.rows; row++)
            write_state(&group, n.steps + state, row, state ? group.memory : group.hidden);
}

static Status run_layer(const Task *task, const Run *run, Error *err)
{
    (void)err;
    const Kernel *kernel = task->kernel;
    const Operand *weights = &kernel->operands[RECUR_WEIGHTS], *terms = &kernel->operands[RECUR_TERMS];
    const RecurrenceSizes n = recurrence_sizes(&kernel->attr.recur, &kernel->operands[RECUR_INPUTS].shape);
    Layer layer = {&kernel->attr.recur, n, kernel->result.type, .result = run->addresses[kernel->result.buffer]};
    for (int i = 0; i < RECUR_OPERAND_COUNT; i++)
        layer.operands[i] = kernel->operands[i].shape.rank ? run->addresses[kernel->operands[i].buffer] : NULL;
    layer.weights = operand_floats(run, weights, (float *)run->scratch);
    if (terms->shape.rank)
        layer.terms = operand_floats(run, terms, (float *)(run->scratch + operand_room(weights)));
    const int64_t threads = omp_get_max_threads(), work = shape_span(&weights->shape, 1, 3);
    layer.shares_products = 2 * n.batch * n.directions <= threads && work * n.batch >= WORTH_THREADS;
    layer.rows = min_i64(MOST_ROWS, layer.shares_products ? n.batch : ceil_div(n.batch * n.directions, threads));
    const int64_t groups = ceil_div(n.batch, layer.rows) * n.directions;
    if (layer.shares_products) {
        for (int64_t group = 0; group < groups; group++)
            run_group(&layer, group, (float *)run->thread_scratch);
        return KILN_OK;
    }
#pragma omp parallel for if (with_threads(groups > 1 && kernel_flops(kernel) > WORTH_THREADS))
    for (int64_t group = 0; group < groups; group++)
        run_group(&layer, group, (float *)thread_scratch(run));
    return KILN_OK;
}

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_RECUR && problem->kernel->result.type != KILN_F64;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, cpu_microseconds(problem, 0.3), "groups of %d", MOST_ROWS);
}

static void write_task(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    Task *task = draft->task;
    const Kernel *kernel = task->kernel;
    task->scratch_bytes = operand_room(&kernel->operands[RECUR_WEIGHTS]) + operand_room(&kernel->operands[RECUR_TERMS]);
    task->thread_bytes = group_bytes(&kernel->attr.recur, from_last(&kernel->space, 0));
    task->run = run_layer;
}

const Family cpu_recurrent_family = {"recurrent", applies, .offer = offer, .write = write_task};
