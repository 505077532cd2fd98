/* Naming the nodes that cause the error between two versions of a model. */
#pragma once

#include "base/json.h"
#include "measure/samples.h"

typedef struct Version {
    const Model *model;
    EngineOptions options;
} Version;

typedef struct LayerError {
    const Node *node; /* null for an input */
    const Value *value;
    double squared_error, squares;
    double vanished; /* the part of the squared error where the reference is too small for the type */
    double largest, largest_seen;
    int64_t non_finite;
    double rel, rel_before, growth; /* the second is the worst of its inputs' */
    bool reads_clipped;
} LayerError;

typedef VEC(LayerError) LayerErrors;

const char *cause_of(const LayerError *layer);
/* Returns each group of suspect nodes to FP32 in turn, and lists them by how much of the outputs' error goes. */
Status rank_suspects(Arena *arena, const Version *lowered, const Version *reference, const Samples *samples,
                     const LayerErrors *layers, json_t *suspects, Error *err);
