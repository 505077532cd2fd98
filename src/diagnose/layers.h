/* Finding where the error starts between two versions of a model. docs/accuracy.md describes the result. */
#pragma once

#include "base/json.h"
#include "measure/samples.h"

typedef struct Version {
    const Model *model;
    EngineOptions options;
} Version;

/* An object with "layers", "first_fault" and "suspects", which belongs to the arena. `bad_scales` are the first
 * version's, and may be null. Memory does not grow with the data, nor with the size of the tensors. */
Status compare_layers(Arena *arena, const Version *lowered, const Version *reference, const Samples *samples,
                      const json_t *bad_scales, json_t **result, Error *err);

/* ---- Between layers.c and suspects.c ---- */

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
