/* Finds the codes, scales and zero points behind constant weights, without reading them. */
#pragma once

#include "passes/patterns.h"

typedef struct QuantizedWeights {
    Prim *codes;       /* [rows, depth]; null if the weights are not quantized in a way that can stay packed */
    Prim *scales;      /* [rows, blocks], of the type that the model dequantizes in */
    Prim *zero_points; /* the same, or null */
    CodeFormat format;
    int64_t block;
} QuantizedWeights;

/* `rows` has the depth last. Its other axes become one. */
QuantizedWeights find_quantized_weights(Program *p, Prim *rows);

/* For two products' right operands: whether joining them would leave packed whatever could be. */
bool are_encoded_alike(Program *p, Prim *a, Prim *b);
