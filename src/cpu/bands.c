#include "cpu/bands.h"

#include <dnnl.h>

#include "base/resources.h"
#include "primitives/blocks.h"

enum { THIN_BAND = 24, CHUNK = 1024 };

int64_t stride_from_last(const Operand *operand, int back)
{
    return operand->access.strides[operand->shape.rank - 1 - back];
}

void convert_row(float *to, const char *from, DType type, int64_t stride, int64_t count)
{
    if (type == KILN_F32) {
        block_collect(to, from, stride, count, sizeof(float));
        return;
    }
    float packed[CHUNK];
    for (int64_t at = 0, size = dtype_size(type); at < count; at += CHUNK) {
        block_collect(packed, from + at * stride * size, stride, min_i64(CHUNK, count - at), (int)size);
        dtype_convert(to + at, KILN_F32, packed, type, min_i64(CHUNK, count - at), false);
    }
}

const char *row_address(const Run *run, const Operand *operand, int64_t row)
{
    const int64_t offset = access_offset(&operand->access, &operand->shape, row * from_last(&operand->shape, 0));
    return run->addresses[operand->buffer] + offset * dtype_size(operand->type);
}

Matrix rows_of(const Run *run, const Operand *operand, int64_t first, int64_t count, float **room)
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

bool multiply_matrices(float *out, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, float scale)
{
    return dnnl_sgemm(a.transposed, b.transposed, rows, columns, depth, scale, a.data, a.pitch, b.data, b.pitch, 0, out,
                      columns) == dnnl_success;
}

Status run_bands(const Task *task, const Run *run, BandWork *work, Error *err)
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
