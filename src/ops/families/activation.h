/* Activation functions by name, for their own operators and for the recurrent layers. */
#pragma once

#include "ops/algebra.h"

typedef struct Activation {
    const char *name;
    int parameter_count;
    float alpha, beta; /* their defaults */
    Prim *(*apply)(Program *p, Prim *x, double alpha, double beta);
} Activation;

/* Raises if there is none. Case does not matter. */
Activation activation_named(const char *name);
