/* Changing the float type that a model computes in. */
#pragma once

#include "ops/traits.h"
#include "precision/floats/casts.h"

/* A reason for `wide` that is no reason for FP32: the node keeps the type that it has. */
extern const char KEEPS_ITS_TYPE[];

typedef struct Floats {
    DType type;             /* KILN_NO_TYPE leaves every node that is not wide as it is */
    const Table *wide;      /* from the names of nodes that compute in FP32 to the reason; may be null */
    bool converts_ports;    /* otherwise inputs and outputs keep their types */
    int64_t largest_weight; /* in bytes; larger ones keep their type, and get a Cast. Zero for no limit. */
    bool is_for_engine;     /* so no other runtime will read it */
} Floats;

/* In place, on a typed model. */
Status convert_floats(Model *model, const Floats *how, Error *err);
/* The lowest opset at which the model's operators take the type. */
int floats_opset(const Model *model, DType type);
