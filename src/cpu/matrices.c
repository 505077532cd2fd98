/* Products of two computed operands, and attention. Each thread takes a band of rows of one matrix at a time. */
#include <dnnl.h>
#include <omp.h>
#include <string.h>

#include "base/resources.h"
#include "cpu/steps.h"
#include "cpu/vectors.h"
#include "primitives/blocks.h"

enum { BAND = 96, THIN_BAND = 24, CHUNK = 1024 };

/* As BLAS takes it: in rows, or with `transposed` in columns, that start `pitch` apart. */
typedef struct Matrix {
    const float *data;
    char transposed;
    int64_t pitch;
} Matrix;

static int64_t stride_from_last(const Operand *operand, int back)
{
    return operand->access.strides[operand->shape.rank - 1 - back];
}

static void convert_row(float *to, const char *from, DType type, int64_t stride, int64_t count)
{
    float packed[CHUNK];
    for (int64_t at = 0, size = dtype_size(type); at < count; at += CHUNK) {
        block_collect(packed, from + at * stride * size, stride, min_i64(CHUNK, count - at), (int)size);
        dtype_convert(to + at, KILN_F32, packed, type, min_i64(CHUNK, count - at), false);
    }
}

static const char *row_address(const Run *run, const Operand *operand, int64_t row)
{
    const int64_t offset = access_offset(&operand->access, &operand->shape, row * from_last(&operand->shape, 0));
    return run->addresses[operand->buffer] + offset * dtype_size(operand->type);
}

/* Rows of one matrix, counted through all of the operand's. They are copied to `*room` unless BLAS can read them. */
static Matrix rows_of(const Run *run, const Operand *operand, int64_t first, int64_t count, float **room)
{
    const int64_t width = from_last(&operand->shape, 0), across = stride_from_last(operand, 0),
                  down = stride_from_last(operand, 1);
    const char *start = row_address(run, operand, first);
    float *copy = *room;
    *room += count * width;
    if (operand->type == KILN_F32 && across == 1 && down >= width)
        return (Matrix){(const float *)start, 'N', down};
    if (operand->type == KILN_F32 && down == 1 && across >= count)
        return (Matrix){(const float *)start, 'T', across};
    for (int64_t row = 0; row < count; row++)
        convert_row(copy + row * width, start + row * down * dtype_size(operand->type), operand->type, across, width);
    return (Matrix){copy, 'N', width};
}

static bool multiply(float *out, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, float scale)
{
    return dnnl_sgemm(a.transposed, b.transposed, rows, columns, depth, scale, a.data, a.pitch, b.data, b.pitch, 0, out,
                      columns) == dnnl_success;
}

typedef bool BandWork(const Task *task, const Run *run, int64_t first_row, int64_t count);

static Status run_bands(const Task *task, const Run *run, BandWork *work, Error *err)
{
    const Shape *space = &task->kernel->space;
    const int64_t rows = from_last(space, 1), matrices = shape_span(space, 0, space->rank - 2);
    const bool is_one_band = matrices == 1 && rows <= BAND; /* which would leave the other threads idle */
    const int64_t bands = ceil_div(rows, is_one_band ? THIN_BAND : BAND), height = ceil_div(rows, bands);
    const int64_t count = matrices * bands;
    bool succeeded = true;
#pragma omp parallel for if (with_threads(count > 1)) reduction(&& : succeeded)
    for (int64_t band = 0; band < count; band++) {
        const int64_t row = band % bands * height;
        omp_set_num_threads(1); /* On threads of its own, oneDNN's sums would depend on their number. */
        succeeded =
            (row >= rows || work(task, run, band / bands * rows + row, min_i64(height, rows - row))) && succeeded;
    }
    return succeeded ? KILN_OK : fail(err, KILN_NO_MEMORY, "oneDNN could not multiply two matrices");
}

/* ---- Products ---- */

static bool multiply_band(const Task *task, const Run *run, int64_t first_row, int64_t count)
{
    const Operand *left = &task->kernel->operands[0], *right = &task->kernel->operands[1];
    const int64_t depth = from_last(&right->shape, 1), width = from_last(&right->shape, 0);
    const int64_t matrix = first_row / shape_span(&left->shape, right->shape.rank - 2, left->shape.rank - 1);
    float *sums = (float *)thread_scratch(run), *room = sums + count * width;
    const Matrix a = rows_of(run, left, first_row, count, &room), b = rows_of(run, right, matrix * depth, depth, &room);
    const bool succeeded = multiply(sums, a, b, count, width, depth, 1);
    steps_run_range(task->steps, run, sums, first_row * width, (first_row + count) * width);
    return succeeded;
}

static Status run_matmul(const Task *task, const Run *run, Error *err)
{
    return run_bands(task, run, multiply_band, err);
}

bool prepare_matmul(const Preparation *with, Task *task)
{
    (void)with;
    if (task->kernel->kind != KERNEL_MATMUL)
        return false;
    const int64_t depth = from_last(&task->kernel->operands[1].shape, 1), width = from_last(&task->kernel->space, 0);
    task->thread_bytes = (BAND * (width + depth) + depth * width) * sizeof(float);
    task->run = run_matmul;
    return true;
}

/* ---- Attention ---- */

enum { QUERIES, KEYS, VALUES, BIAS, KEEP };

static void mask_row(const Kernel *kernel, const Run *run, float *scores, int64_t row, float *room)
{
    const int64_t keys = from_last(&kernel->operands[KEYS].shape, 1);
    for (int which = kernel->operand_count - 1; which >= BIAS; which--) {
        const Operand *mask = &kernel->operands[which];
        convert_row(room, row_address(run, mask, row), mask->type, stride_from_last(mask, 0), keys);
        for (int64_t key = 0; which == KEEP && key < keys; key++)
            scores[key] = room[key] != 0 ? scores[key] : 0;
        if (which == BIAS)
            vector_apply(SCALAR_ADD, scores, (const void *[]){scores, room, NULL}, keys);
    }
}

static bool attend_band(const Task *task, const Run *run, int64_t first_row, int64_t count)
{
    const Kernel *kernel = task->kernel;
    const Operand *operands = kernel->operands;
    const int64_t keys = from_last(&operands[KEYS].shape, 1), depth = from_last(&operands[KEYS].shape, 0);
    const int64_t width = from_last(&kernel->space, 0), first_key = first_row / from_last(&kernel->space, 1) * keys;
    float *sums = (float *)thread_scratch(run), *scores = sums + count * width, *room = scores + count * keys;
    const Matrix q = rows_of(run, &operands[QUERIES], first_row, count, &room);
    Matrix k = rows_of(run, &operands[KEYS], first_key, keys, &room);
    const Matrix v = rows_of(run, &operands[VALUES], first_key, keys, &room);
    k.transposed = k.transposed == 'N' ? 'T' : 'N';
    if (!multiply(scores, q, k, count, keys, depth, kernel->attr.attention.scale))
        return false;
    for (int64_t row = 0; row < count; row++) {
        mask_row(kernel, run, scores + row * keys, first_row + row, room);
        if (!vector_softmax(scores + row * keys, keys) && kernel->attr.attention.nan_rows_are_zero)
            memset(scores + row * keys, 0, keys * sizeof *scores);
    }
    const bool succeeded = multiply(sums, (Matrix){scores, 'N', keys}, v, count, width, keys, 1);
    steps_run_range(task->steps, run, sums, first_row * width, (first_row + count) * width);
    return succeeded;
}

static Status run_attention(const Task *task, const Run *run, Error *err)
{
    return run_bands(task, run, attend_band, err);
}

bool prepare_attention(const Preparation *with, Task *task)
{
    (void)with;
    if (task->kernel->kind != KERNEL_ATTENTION)
        return false;
    const Shape *keys = &task->kernel->operands[KEYS].shape;
    const int64_t length = from_last(keys, 1), widths = from_last(keys, 0) + from_last(&task->kernel->space, 0);
    task->thread_bytes = (BAND * (widths + length) + length * (widths + 1)) * sizeof(float);
    task->run = run_attention;
    return true;
}
