/* Products through BLAS, for which each thread takes a band of rows of one matrix at a time. */
#pragma once

#include "cpu/task.h"

enum { BAND = 96 }; /* the most rows in one */

/* As BLAS takes it: in rows, or with `transposed` in columns, that start `pitch` apart. */
typedef struct Matrix {
    const float *data;
    char transposed;
    int64_t pitch;
} Matrix;

int64_t stride_from_last(const Operand *operand, int back);
/* Rows are counted through all of an operand's matrices. */
const char *row_address(const Run *run, const Operand *operand, int64_t row);
void convert_row(float *to, const char *from, DType type, int64_t stride, int64_t count);
/* Rows of one matrix. They are copied to `*room`, which moves on, unless BLAS can read them. */
Matrix rows_of(const Run *run, const Operand *operand, int64_t first, int64_t count, float **room);
/* False if memory ran out. */
bool multiply_matrices(float *out, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, float scale);

typedef bool BandWork(const Task *task, const Run *run, int64_t first_row, int64_t count);
Status run_bands(const Task *task, const Run *run, BandWork *work, Error *err);
