/* The .npy format, in memory: what .npy and .npz files share. */
#pragma once

#include "base/file.h"
#include "base/tensor.h"

typedef struct NpyHeader {
    Tensor tensor;     /* with no data, and with no type unless it holds plain numbers */
    const char *descr; /* NumPy's name for the type, and what follows it */
    bool is_fortran, is_big_endian;
    size_t size;
} NpyHeader;

/* `front` is the start of a file of `whole_size` bytes. */
Status npy_decode_header(Arena *arena, Bytes front, size_t whole_size, NpyHeader *header, Error *err);

/* The tensor points into `bytes` if they are in the right order and aligned. */
Status npy_decode(Arena *arena, Bytes bytes, Tensor *tensor, Error *err);

/* Gives the header, and changes the tensor to a type that NumPy has. */
Bytes npy_encode(Arena *arena, Tensor *tensor);
