/* NumPy's .npy and .npz files. Errors name the file. */
#pragma once

#include "base/containers.h"
#include "base/tensor.h"

typedef struct NamedTensor {
    const char *name;
    Tensor tensor;
    bool is_raw; /* the bytes of a file with no header, until array_adopt_raw */
} NamedTensor;

typedef VEC(NamedTensor) NamedTensors;

/* Null if there is none of that name. */
const Tensor *named_tensor_find(const NamedTensors *tensors, const char *name);

/* The result is row-major and in this machine's byte order, and may be a read-only mapping. */
Status npy_read(Arena *arena, const char *path, Tensor *tensor, Error *err);
/* In the archive's order, named without ".npy". What is not an array of plain numbers is passed over. */
Status npz_read(Arena *arena, const char *path, int64_t most_bytes, NamedTensors *tensors, Error *err);
/* The same of either kind of file, without the data. That of a .npy file is called `name`. */
Status arrays_peek(Arena *arena, const char *path, const char *name, int64_t most_bytes, NamedTensors *tensors,
                   Error *err);

/* Whole or not at all. NumPy has no BF16, FP8 or 4-bit types, so those are written as FP32, INT8 or UINT8, which hold
 * every value exactly. */
Status npz_write(Arena *arena, const char *path, const NamedTensor *tensors, int count, Error *err);

/* Gives a tensor that was read from a file the type that a model wants. This succeeds where the types are the same;
 * where the file holds untyped bytes of the right size, as ml_dtypes saves BF16 and FP8; between floats, by rounding;
 * and otherwise where every value is kept exactly. */
Status array_adopt_type(Arena *arena, Tensor *tensor, DType type, Error *err);

/* A copy with more rows, which go through the array's own again. It must have at least one. */
Tensor array_repeat_rows(Arena *arena, const Tensor *array, int64_t rows);

/* Gives raw bytes their type and shape. One extent may be -1, and then comes from their number. */
Status array_adopt_raw(NamedTensor *raw, DType type, const Shape *shape, Error *err);

/* Untyped bytes are read as these types, until array_adopt_type learns better. */
#define UNTYPED_BYTE KILN_E4M3
#define UNTYPED_PAIR KILN_BF16
