/* The .npy format, in memory: what .npy and .npz files share. */
#pragma once

#include "base/file.h"
#include "base/tensor.h"

/* The tensor points into `bytes` if they are in the right order and aligned. */
Status npy_decode(Arena *arena, Bytes bytes, Tensor *tensor, Error *err);

/* Gives the header, and changes the tensor to a type that NumPy has. */
Bytes npy_encode(Arena *arena, Tensor *tensor);
