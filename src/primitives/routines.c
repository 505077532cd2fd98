#include "primitives/routines.h"

#include <math.h>
#include <string.h>

#include "base/resources.h"

enum { WORTH_THREADS = 1 << 16 };

static Scalar *to_scalars(Arena *scratch, const Tensor *tensor)
{
    return tensor_convert(scratch, tensor, scalar_type(tensor->type)).data;
}

static Scalar *zeros_for(Arena *scratch, const Tensor *tensor)
{
    return NEW_ARRAY(scratch, Scalar, shape_count(&tensor->shape));
}

static void store_scalars(const Tensor *out, const Scalar *values)
{
    dtype_convert(out->data, out->type, values, scalar_type(out->type), shape_count(&out->shape), false);
}

static int64_t from_end(const Tensor *tensor, int axis)
{
    return tensor->shape.dims[tensor->shape.rank - axis];
}

void routine_reduce(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    const Scalar *x = to_scalars(scratch, in);
    const Access dense = access_dense(&in->shape);
    Shape reduced = in->shape;
    for (int axis = 0; axis < reduced.rank; axis++)
        if (!(attr->reduce.axes >> axis & 1))
            reduced.dims[axis] = 1;
    const int64_t count = shape_count(&out->shape), length = shape_count(&reduced);
    int64_t *offsets = NEW_ARRAY(scratch, int64_t, length);
    for (int64_t j = 0; j < length; j++)
        offsets[j] = access_offset(&dense, &reduced, j);
    Scalar *results = zeros_for(scratch, out);
#pragma omp parallel for if (with_threads(count * length > WORTH_THREADS))
    for (int64_t i = 0; i < count; i++) {
        const Scalar *first = x + access_offset(&dense, &out->shape, i);
        Scalar result = *first;
        for (int64_t j = 1; j < length; j++)
            result = scalar_combine(attr->reduce.op, out->type, result, first[offsets[j]]);
        results[i] = result;
    }
    store_scalars(out, results);
}

void routine_scan(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    Scalar *x = to_scalars(scratch, in);
    const int64_t count = shape_count(&in->shape), length = from_end(in, 1);
    for (int64_t first = 0; first < count; first += length)
        for (int64_t i = first + 1; i < first + length; i++)
            x[i] = scalar_combine(attr->op, in->type, x[i - 1], x[i]);
    store_scalars(out, x);
}

void routine_gather(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    (void)scratch;
    const int64_t *offsets = in[1].data;
    const int64_t count = shape_count(&out->shape), size = dtype_size(out->type);
    const uint64_t limit = shape_count(&in->shape);
#pragma omp parallel for if (with_threads(count > WORTH_THREADS))
    for (int64_t i = 0; i < count; i++) {
        const uint64_t at = (uint64_t)access_offset(&attr->view, &out->shape, i) + (uint64_t)offsets[i];
        if (at < limit)
            memcpy((char *)out->data + i * size, (const char *)in->data + at * size, size);
        else
            memset((char *)out->data + i * size, 0, size);
    }
}

void routine_scatter(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    (void)scratch;
    const int64_t *offsets = in[0].data;
    const int64_t count = shape_count(&in->shape), limit = shape_count(&out->shape), size = dtype_size(out->type);
    for (int64_t i = 0; i < count; i++) {
        if (offsets[i] < 0 || offsets[i] >= limit)
            continue;
        char *target = (char *)out->data + offsets[i] * size;
        const char *update = (const char *)in[1].data + i * size;
        if (attr->op == SCALAR_CAST) {
            memcpy(target, update, size);
        } else {
            const Scalar old = scalar_read(target, out->type), new = scalar_read(update, out->type);
            scalar_write(target, out->type, scalar_combine(attr->op, out->type, old, new));
        }
    }
}

static inline void multiply_add(Scalar *sum, Scalar a, Scalar b, bool is_float)
{
    if (is_float)
        sum->real += a.real * b.real;
    else
        sum->integer = (int64_t)((uint64_t)sum->integer + (uint64_t)a.integer * (uint64_t)b.integer);
}

void routine_matmul(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    (void)attr;
    const Scalar *a = to_scalars(scratch, &in[0]), *b = to_scalars(scratch, &in[1]);
    Scalar *sums = zeros_for(scratch, out);
    const int64_t depth = from_end(&in[0], 1), columns = from_end(out, 1), rows = shape_count(&out->shape) / columns;
    const int64_t rows_per_matrix = rows / shape_span(&in[1].shape, 0, in[1].shape.rank - 2);
    const bool is_float = dtype_is_float(out->type);
#pragma omp parallel for if (with_threads(rows * columns > WORTH_THREADS / depth))
    for (int64_t row = 0; row < rows; row++) {
        const Scalar *matrix = b + row / rows_per_matrix * depth * columns;
        for (int64_t k = 0; k < depth; k++)
            for (int64_t n = 0; n < columns; n++)
                multiply_add(&sums[row * columns + n], a[row * depth + k], matrix[k * columns + n], is_float);
    }
    store_scalars(out, sums);
}

int64_t convolution_source(const Convolution *conv, const Shape *x, const Shape *w, const Shape *out, int64_t pixel,
                           int64_t tap)
{
    int64_t source = 0, stride = 1;
    for (int64_t axis = x->rank - 2; axis > 0; axis--) {
        const int64_t at = pixel % out->dims[axis] * conv->strides[axis - 1] - conv->pads_before[axis - 1] +
                           tap % w->dims[axis] * conv->dilations[axis - 1];
        if (at < 0 || at >= x->dims[axis])
            return -1;
        source += at * stride;
        stride *= x->dims[axis];
        pixel /= out->dims[axis];
        tap /= w->dims[axis];
    }
    return source + pixel * stride;
}

/* Turns the number of a pixel of the result into that of its place, and returns the number of its phase. */
static int64_t take_phase(const Convolution *conv, const Shape *out, const Shape *places, int64_t *pixel)
{
    int64_t rest = *pixel, place = 0, phase = 0, place_stride = 1, phase_stride = 1;
    if (!conv->phases[0])
        return 0;
    for (int64_t axis = out->rank - 2; axis > 0; axis--) {
        const int64_t phases = conv->phases[axis - 1], at = rest % out->dims[axis] + conv->cut_before[axis - 1];
        place += at / phases * place_stride;
        phase += at % phases * phase_stride;
        place_stride *= places->dims[axis];
        phase_stride *= phases;
        rest /= out->dims[axis];
    }
    *pixel = place + rest * place_stride;
    return phase;
}

static void convolve_and_pool(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    const Pool *pool = &attr->conv.pool;
    const Shape places = places_of(&attr->conv, &out->shape);
    const Tensor sums = tensor_create(scratch, out->type, &places);
    PrimAttributes plain = *attr;
    plain.conv.pool = (Pool){0};
    routine_conv(scratch, &plain, in, &sums);
    const int64_t height = out->shape.dims[1], width = out->shape.dims[2], filters = out->shape.dims[3];
    for (int64_t i = 0; i < shape_count(&out->shape); i++) {
        const int64_t pixel = i / filters, image = pixel / width / height;
        float highest = -INFINITY;
        for (int64_t tap = 0; tap < pool->taps * pool->taps; tap++) {
            const int64_t y = 2 * (pixel / width % height) - pool->before[0] + tap / pool->taps;
            const int64_t x = 2 * (pixel % width) - pool->before[1] + tap % pool->taps;
            if (y < 0 || y >= places.dims[1] || x < 0 || x >= places.dims[2])
                continue;
            const int64_t place = (image * places.dims[1] + y) * places.dims[2] + x;
            const float sum = ((const float *)sums.data)[place * filters + i % filters];
            highest = sum > highest || isnan(sum) ? sum : highest;
        }
        ((float *)out->data)[i] = highest;
    }
}

void routine_conv(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    if (attr->conv.pool.taps) {
        convolve_and_pool(scratch, attr, in, out);
        return;
    }
    const Scalar *x = to_scalars(scratch, &in[0]), *w = to_scalars(scratch, &in[1]);
    Scalar *sums = zeros_for(scratch, out);
    const int64_t channels = from_end(&in[0], 1), depth = from_end(&in[1], 1), filters = from_end(out, 1);
    const int64_t pixels = shape_count(&out->shape) / filters, taps = shape_span(&in[1].shape, 1, out->shape.rank - 1);
    const Shape places = places_of(&attr->conv, &out->shape);
    const bool is_float = dtype_is_float(out->type);
#pragma omp parallel for if (with_threads(pixels * filters > WORTH_THREADS / depth))
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
        int64_t place = pixel;
        const Scalar *own = w + take_phase(&attr->conv, &out->shape, &places, &place) * filters * taps * depth;
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t source = convolution_source(&attr->conv, &in[0].shape, &in[1].shape, &places, place, tap);
            if (source < 0)
                continue;
            for (int64_t f = 0; f < filters; f++) {
                const Scalar *group = x + source * channels + f / (filters / attr->conv.groups) * depth;
                for (int64_t c = 0; c < depth; c++)
                    multiply_add(&sums[pixel * filters + f], group[c], own[(f * taps + tap) * depth + c], is_float);
            }
        }
    }
    store_scalars(out, sums);
}

static bool overlap_exceeds(const float *a, const float *b, float limit)
{
    const float height = fminf(a[2], b[2]) - fmaxf(a[0], b[0]), width = fminf(a[3], b[3]) - fmaxf(a[1], b[1]);
    if (!(height > 0 && width > 0))
        return false;
    const float shared = height * width;
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared) > limit;
}

static bool overlaps_any(const float *boxes, int64_t box, const int64_t *others, int64_t count, float limit)
{
    for (int64_t i = 0; i < count; i++)
        if (overlap_exceeds(boxes + 4 * others[i], boxes + 4 * box, limit))
            return true;
    return false;
}

void routine_suppress(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    const float *boxes = in[0].data;
    const uint8_t *candidates = in[1].data;
    uint8_t *keeps = out->data;
    const int64_t count = shape_count(&out->shape), length = from_end(out, 1);
    int64_t *kept = NEW_ARRAY(scratch, int64_t, length);
    for (int64_t first = 0; first < count; first += length) {
        int64_t kept_count = 0;
        for (int64_t i = first; i < first + length; i++) {
            keeps[i] = candidates[i] && kept_count < attr->suppress.limit &&
                       !overlaps_any(boxes, i, kept, kept_count, attr->suppress.overlap);
            if (keeps[i])
                kept[kept_count++] = i;
        }
    }
}
