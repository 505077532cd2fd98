/* Tensors as ONNX stores them: raw, in typed lists, in other files, sparse, or two to a byte. */
#pragma once

#include "base/bounds.h"
#include "base/containers.h"
#include "base/tensor.h"
#include "onnx/wire.h"

/* Where a model's bytes are. All of them are mapped from files. */
typedef struct TensorStore {
    Arena *arena;
    Bytes message;
    Bounds bounds;
    const char *path; /* of the model's file; if null, all external data is `external` */
    Bytes external;
    bool copies_files;
    Table mapped; /* from a location to its Bytes */
    Names files;  /* the paths of those */
} TensorStore;

Status tensor_read(TensorStore *store, const OnnxTensor *stored, Tensor *tensor, Error *err);
Status sparse_tensor_read(TensorStore *store, const OnnxSparseTensor *stored, Tensor *tensor, Error *err);

/* The raw form. Only a 4-bit tensor is copied. */
Bytes tensor_raw(Arena *arena, const Tensor *tensor);
