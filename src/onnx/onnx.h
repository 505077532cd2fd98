/* Reading and writing ONNX, and raising a model's opset. Errors name the file. */
#pragma once

#include "base/file.h"
#include "graph/graph.h"

enum {
    FP8_OPSET = 19,      /* which also brought 16-bit scales */
    FOUR_BIT_OPSET = 21, /* and blocks */
    ONNX_NEWEST_OPSET = 29
};

typedef struct ModelFile {
    const char *name;
    Bytes contents;  /* mapped */
    bool is_on_disk; /* so the name is its path */
    Bounds bounds;
    bool is_copy; /* of the file, and external data is to be copied too */
} ModelFile;

/* The model, and the mappings that its tensors point into, live in `arena`. It has passed model_verify. Nodes of other
 * domains are kept, for the caller to refuse. Only graph inputs and initializers are sure to have a type. */
Status onnx_read(Arena *arena, const ModelFile *file, Model **model, Error *err);

/* Whole or not at all. Over 2 GB, the weights go to "<path>.data". Values' types are written as they stand, so a pass
 * that changes one must update Value.type, or reset it to KILN_NO_TYPE. */
Status onnx_write(const Model *model, const char *path, Error *err);

/* Rewrites the model, in place, to mean the same at `opset`. Does nothing if it is there or beyond already.
 * It goes on from 13 to 14 if an old Softmax cannot be spelled otherwise.
 * Infer types before, since some new constants take their node's type, and after, since new values have none. */
Status onnx_upgrade(Model *model, int opset, Error *err);

/* ---- A model in two parts, for containers ---- */

enum { ONNX_WEIGHT_ALIGNMENT = 64 };

typedef struct PlacedWeight {
    Bytes bytes;
    bool is_mapped;
    uint64_t offset; /* a multiple of ONNX_WEIGHT_ALIGNMENT */
} PlacedWeight;

/* A message whose large tensors are external data, and where each of them belongs in that data. */
typedef struct SplitModel {
    Bytes message;
    VEC(PlacedWeight) weights; /* by rising offset */
    uint64_t weights_size;
} SplitModel;

typedef void ByteSink(void *state, const void *bytes, size_t size);

/* `location` is the name by which the message refers to the weights. Copies no large tensor. */
Status onnx_split(Arena *arena, const Model *model, const char *location, SplitModel *split, Error *err);
/* Hands over the `weights_size` bytes of external data, in order. */
void onnx_emit_weights(const SplitModel *split, ByteSink *sink, void *state);
/* The inverse. The model borrows both parts, which lie in `file`. */
Status onnx_join(Arena *arena, const ModelFile *file, Bytes message, Bytes weights, Model **model, Error *err);
