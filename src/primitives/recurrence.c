/* Facts about cells, and the plain routine that defines them. */
#include "primitives/recurrence.h"

#include <math.h>

#include "primitives/routines.h"

RecurrenceSizes recurrence_sizes(const Recurrence *recurrence, const Shape *inputs)
{
    const int batch = recurrence->is_batch_major ? 0 : 1;
    return (RecurrenceSizes){inputs->dims[1 - batch], inputs->dims[batch], inputs->dims[2],
                             inputs->dims[3] / recurrence->cell};
}

int64_t recurrence_row(const Recurrence *recurrence, const RecurrenceSizes *n, int64_t time, int64_t in_batch)
{
    const bool is_swapped = recurrence->is_batch_major && time < n->steps;
    return (is_swapped ? in_batch * n->steps + time : time * n->batch + in_batch) * n->directions;
}

int cell_state_count(CellKind cell)
{
    return cell == CELL_LSTM ? 2 : 1;
}

int cell_term_count(CellKind cell)
{
    return cell == CELL_LSTM ? 3 : 1;
}

int cell_activation_count(CellKind cell)
{
    return cell == CELL_RNN ? 1 : cell == CELL_GRU ? 2 : 3;
}

bool multiplies_twice(const Recurrence *recurrence)
{
    return recurrence->cell == CELL_GRU && !recurrence->resets_product;
}

const char *cell_function_name(CellFunction function)
{
#define NAME_OF(name, text) text,
    static const char *const names[] = {CELL_FUNCTIONS(NAME_OF)};
    return names[function];
}

/* NaN passes. */
static double within(double x, double lowest, double highest)
{
    return x < lowest ? lowest : x > highest ? highest : x;
}

double cell_activate(const CellActivation *activation, double x)
{
    const double alpha = activation->alpha, beta = activation->beta;
    switch (activation->function) {
    case FUNCTION_SIGMOID:
        return 1 / (1 + exp(-x));
    case FUNCTION_TANH:
        return tanh(x);
    case FUNCTION_RELU:
        return x < 0 ? 0 : x;
    case FUNCTION_AFFINE:
        return alpha * x + beta;
    case FUNCTION_LEAKY_RELU:
        return x < 0 ? alpha * x : x;
    case FUNCTION_THRESHOLDED_RELU:
        return x > alpha ? x : 0;
    case FUNCTION_SCALED_TANH:
        return alpha * tanh(beta * x);
    case FUNCTION_HARD_SIGMOID:
        return within(alpha * x + beta, 0, 1);
    case FUNCTION_ELU:
        return x < 0 ? alpha * expm1(x) : x;
    case FUNCTION_SOFTSIGN:
        return x / (1 + fabs(x));
    default:
        return fmax(x, 0) + log1p(exp(-fabs(x)));
    }
}

/* ---- The routine ---- */

/* One row of the batch, in one direction. */
typedef struct Sequence {
    const Recurrence *recurrence;
    const CellActivation *activations;
    DType type;
    int64_t size;
    const double *weights, *terms; /* the second may be null */
    double *hidden, *memory, *factors, *sums;
} Sequence;

static double activate(const Sequence *s, int which, double x)
{
    const double clip = s->recurrence->clip;
    return cell_activate(&s->activations[which], clip > 0 && which != ACTIVATES_OUTPUT ? within(x, -clip, clip) : x);
}

static void set_factor(const Sequence *s, int64_t unit, double value)
{
    Scalar stored;
    scalar_write(&stored, s->type, (Scalar){.real = value});
    s->factors[unit] = scalar_read(&stored, s->type).real;
}

static void multiply_gates(const Sequence *s, int first, int end)
{
    for (int64_t row = first * s->size; row < end * s->size; row++) {
        s->sums[row] = 0;
        for (int64_t k = 0; k < s->size; k++)
            s->sums[row] += s->weights[row * s->size + k] * s->factors[k];
    }
}

/* A gate's sum, with its peephole if it has one. */
static double open_gate(const Sequence *s, const double *input, int gate, int64_t unit)
{
    const int64_t at = gate * s->size + unit;
    const bool peeps = s->terms && s->recurrence->cell == CELL_LSTM;
    return activate(s, ACTIVATES_GATES, input[at] + s->sums[at] + (peeps ? s->terms[at] * s->memory[unit] : 0));
}

static void update_gru(const Sequence *s, const double *input, int64_t unit)
{
    const int64_t at = GATE_NEW * s->size + unit;
    double recalled = s->sums[at] + (s->terms ? s->terms[unit] : 0);
    if (s->recurrence->resets_product)
        recalled *= open_gate(s, input, GATE_RESET, unit);
    const double update = open_gate(s, input, GATE_UPDATE, unit);
    s->hidden[unit] = (1 - update) * activate(s, ACTIVATES_CANDIDATE, input[at] + recalled) + update * s->hidden[unit];
}

static void update_lstm(const Sequence *s, const double *input, int64_t unit)
{
    const int64_t at = GATE_CELL * s->size + unit;
    const double admit = open_gate(s, input, GATE_INPUT, unit);
    const double retain = s->recurrence->forgets_by_input ? 1 - admit : open_gate(s, input, GATE_FORGET, unit);
    s->memory[unit] = retain * s->memory[unit] + admit * activate(s, ACTIVATES_CANDIDATE, input[at] + s->sums[at]);
    s->hidden[unit] = open_gate(s, input, GATE_OUTPUT, unit) * activate(s, ACTIVATES_OUTPUT, s->memory[unit]);
}

static void take_step(const Sequence *s, const double *input)
{
    const CellKind cell = s->recurrence->cell;
    for (int64_t unit = 0; unit < s->size; unit++)
        set_factor(s, unit, s->hidden[unit]);
    multiply_gates(s, 0, (int)cell);
    if (multiplies_twice(s->recurrence)) {
        for (int64_t unit = 0; unit < s->size; unit++)
            set_factor(s, unit, open_gate(s, input, GATE_RESET, unit) * s->hidden[unit]);
        multiply_gates(s, GATE_NEW, GATE_NEW + 1);
    }
    for (int64_t unit = 0; unit < s->size; unit++) {
        if (cell == CELL_LSTM)
            update_lstm(s, input, unit);
        else if (cell == CELL_GRU)
            update_gru(s, input, unit);
        else
            s->hidden[unit] = open_gate(s, input, 0, unit);
    }
}

/* Null if it is absent. */
static double *to_doubles(Arena *scratch, const Tensor *tensor)
{
    return tensor->shape.rank ? tensor_convert(scratch, tensor, KILN_F64).data : NULL;
}

void routine_recur(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    const Recurrence *recurrence = &attr->recur;
    const RecurrenceSizes n = recurrence_sizes(recurrence, &in[RECUR_INPUTS].shape);
    const int64_t width = recurrence->cell * n.size, sequences = n.batch * n.directions;
    const double *values[RECUR_OPERAND_COUNT];
    for (int i = 0; i < RECUR_OPERAND_COUNT; i++)
        values[i] = to_doubles(scratch, &in[i]);
    double *results = NEW_ARRAY(scratch, double, (n.steps + 2) * sequences * n.size);
    Sequence s = {recurrence, .type = out->type, .size = n.size, .factors = NEW_ARRAY(scratch, double, n.size),
                  .sums = NEW_ARRAY(scratch, double, width)};
    for (int64_t number = 0; number < sequences; number++) {
        const int64_t row = number / n.directions, direction = number % n.directions;
        s.activations = recurrence->activations[direction];
        s.weights = values[RECUR_WEIGHTS] + direction * width * n.size;
        if (values[RECUR_TERMS])
            s.terms = values[RECUR_TERMS] + direction * cell_term_count(recurrence->cell) * n.size;
        s.hidden = results + (n.steps * sequences + number) * n.size;
        s.memory = s.hidden + sequences * n.size;
        for (int64_t unit = 0; unit < n.size; unit++) {
            const int64_t at = (direction * n.batch + row) * n.size + unit;
            s.hidden[unit] = values[RECUR_HIDDEN] ? values[RECUR_HIDDEN][at] : 0;
            s.memory[unit] = values[RECUR_MEMORY] ? values[RECUR_MEMORY][at] : 0;
        }
        for (int64_t step = 0; step < n.steps; step++) {
            const int64_t time = recurrence->is_backward[direction] ? n.steps - 1 - step : step;
            if (values[RECUR_LENGTHS] && (double)time >= values[RECUR_LENGTHS][row])
                continue;
            const int64_t place = recurrence_row(recurrence, &n, time, row) + direction;
            take_step(&s, values[RECUR_INPUTS] + place * width);
            for (int64_t unit = 0; unit < n.size; unit++)
                results[place * n.size + unit] = s.hidden[unit];
        }
    }
    dtype_convert(out->data, out->type, results, KILN_F64, shape_count(&out->shape), false);
}
