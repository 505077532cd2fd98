/* What PRIM_RECUR computes: the cells of RNN, GRU and LSTM. */
#pragma once

#include "base/tensor.h"

/* Each stands for its number of gates. These have ONNX's order. */
typedef enum CellKind { CELL_RNN = 1, CELL_GRU = 3, CELL_LSTM = 4 } CellKind;
enum { GATE_UPDATE, GATE_RESET, GATE_NEW };
enum { GATE_INPUT, GATE_OUTPUT, GATE_FORGET, GATE_CELL };

/* All but the lengths have one float type. One of rank 0 is absent, which any but the first two may be. */
typedef enum RecurrenceOperand {
    RECUR_INPUTS,  /* [steps, batch, directions, gates * size]: the products of the layer's input, with the biases */
    RECUR_WEIGHTS, /* [directions, gates * size, size] */
    RECUR_HIDDEN,  /* [directions, batch, size]: the first hidden state */
    RECUR_MEMORY,  /* the same for an LSTM's cell state */
    RECUR_TERMS,   /* [directions, terms * size]: an LSTM's three peepholes, or the bias that a GRU resets */
    RECUR_LENGTHS, /* INT64 [batch] */
    RECUR_OPERAND_COUNT
} RecurrenceOperand;

/* X(NAME, ONNX's name) */
#define CELL_FUNCTIONS(X)                  \
    X(SIGMOID, "Sigmoid")                  \
    X(TANH, "Tanh")                        \
    X(RELU, "Relu")                        \
    X(AFFINE, "Affine")                    \
    X(LEAKY_RELU, "LeakyRelu")             \
    X(THRESHOLDED_RELU, "ThresholdedRelu") \
    X(SCALED_TANH, "ScaledTanh")           \
    X(HARD_SIGMOID, "HardSigmoid")         \
    X(ELU, "Elu")                          \
    X(SOFTSIGN, "Softsign")                \
    X(SOFTPLUS, "Softplus")

#define CELL_ENUMERATOR(name, text) FUNCTION_##name,
typedef enum CellFunction { CELL_FUNCTIONS(CELL_ENUMERATOR) CELL_FUNCTION_COUNT } CellFunction;

typedef struct CellActivation {
    CellFunction function;
    float alpha, beta;
} CellActivation;

/* ONNX's f, g and h. An RNN has only the first, and a GRU the first two. */
enum { ACTIVATES_GATES, ACTIVATES_CANDIDATE, ACTIVATES_OUTPUT, MOST_ACTIVATIONS };

/* It has no padding, since attributes are hashed as bytes. */
typedef struct Recurrence {
    CellKind cell;
    CellActivation activations[2][MOST_ACTIVATIONS]; /* by direction */
    float clip;                                      /* of what the first two are given; zero for none */
    bool is_backward[2];
    bool resets_product;   /* a GRU's linear_before_reset: otherwise it resets the state, and multiplies twice a step */
    bool forgets_by_input; /* an LSTM's input_forget */
    /* The inputs are [batch, steps, ...] instead, and the steps' results lie in that order, though not the states. */
    int32_t is_batch_major;
} Recurrence;

typedef struct RecurrenceSizes {
    int64_t steps, batch, directions, size;
} RecurrenceSizes;

/* From the shape of RECUR_INPUTS. */
RecurrenceSizes recurrence_sizes(const Recurrence *recurrence, const Shape *inputs);
/* Of a step's row of the inputs or of the result, in the first direction. The last states come after the steps. */
int64_t recurrence_row(const Recurrence *recurrence, const RecurrenceSizes *n, int64_t time, int64_t in_batch);
int cell_state_count(CellKind cell);
int cell_term_count(CellKind cell);
int cell_activation_count(CellKind cell);
/* Whether each step is two products, one after the other. */
bool multiplies_twice(const Recurrence *recurrence);

const char *cell_function_name(CellFunction function);
double cell_activate(const CellActivation *activation, double x);
