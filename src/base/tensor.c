#include "base/tensor.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/containers.h"
#include "base/file.h"
#include "base/resources.h"

bool shape_is_valid(const Shape *shape)
{
    const int64_t most_elements = INT64_C(1) << 48;
    if (shape->rank < 0 || shape->rank > MAX_RANK)
        return false;
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        const int64_t extent = shape->dims[axis];
        if (extent < 0 || __builtin_mul_overflow(count, max_i64(extent, 1), &count) || count > most_elements)
            return false;
    }
    return true;
}

int64_t shape_span(const Shape *shape, int64_t first, int64_t end)
{
    int64_t count = 1;
    for (int64_t axis = first; axis < end; axis++)
        count *= shape->dims[axis];
    return count;
}

int64_t from_last(const Shape *shape, int back)
{
    return shape->dims[shape->rank - 1 - back];
}

int64_t shape_count(const Shape *shape)
{
    return shape_span(shape, 0, shape->rank);
}

bool shape_equal(const Shape *a, const Shape *b)
{
    return a->rank == b->rank && !memcmp(a->dims, b->dims, a->rank * sizeof *a->dims);
}

static size_t hashed_bytes(const Shape *shape)
{
    enum { FEWEST_AXES = 12 };
    return max_i64(shape->rank, FEWEST_AXES) * sizeof *shape->dims;
}

uint64_t shape_hash(const Shape *shape, uint64_t seed)
{
    return hash_bytes(shape, sizeof shape->rank + hashed_bytes(shape), seed);
}

uint64_t strides_hash(const Access *access, const Shape *shape, uint64_t seed)
{
    return hash_bytes(access->strides, hashed_bytes(shape), seed);
}

ShapeText shape_text(const Shape *shape)
{
    ShapeText text = {"["};
    size_t length = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        length += snprintf(text.chars + length, sizeof text.chars - length, "%s%" PRId64, axis ? ", " : "",
                           shape->dims[axis]);
    text.chars[length] = ']';
    return text;
}

Tensor tensor_create(Arena *arena, DType type, const Shape *shape)
{
    return (Tensor){type, *shape, arena_alloc(arena, shape_count(shape), dtype_size(type))};
}

size_t tensor_bytes(const Tensor *tensor)
{
    return (size_t)shape_count(&tensor->shape) * dtype_size(tensor->type);
}

void tensor_drop_pages(const Tensor *tensor)
{
    if (tensor->is_mapped)
        file_drop_pages((Bytes){tensor->data, tensor_bytes(tensor)});
}

static char *element(const Tensor *tensor, int64_t index)
{
    return (char *)tensor->data + index * dtype_size(tensor->type);
}

enum { CONVERTED_BLOCK = 1 << 16 };

static void convert_block(const void *state, int64_t block)
{
    const Tensor *const *pair = state, *to = pair[0], *from = pair[1];
    const int64_t first = block * CONVERTED_BLOCK;
    dtype_convert(element(to, first), to->type, element(from, first), from->type,
                  min_i64(CONVERTED_BLOCK, shape_count(&from->shape) - first), false);
}

Tensor tensor_convert(Arena *arena, const Tensor *tensor, DType type)
{
    const Tensor result = tensor_create(arena, type, &tensor->shape);
    const int64_t count = shape_count(&tensor->shape);
    for_each_index(ceil_div(count, CONVERTED_BLOCK), count > CONVERTED_BLOCK, convert_block,
                   (const Tensor *[]){&result, tensor});
    return result;
}

double tensor_get(const Tensor *tensor, int64_t index)
{
    double value;
    dtype_convert(&value, KILN_F64, element(tensor, index), tensor->type, 1, false);
    return value;
}

double tensor_largest_magnitude(const Tensor *tensor)
{
    enum { CHUNK = 1024 };
    const int64_t count = shape_count(&tensor->shape);
    double largest = 0, values[CHUNK];
    for (int64_t at = 0; at < count; at += CHUNK) {
        const int64_t length = min_i64(CHUNK, count - at);
        dtype_convert(values, KILN_F64, (const char *)tensor->data + at * dtype_size(tensor->type), tensor->type,
                      length, false);
        for (int64_t i = 0; i < length; i++)
            if (!(fabs(values[i]) <= largest))
                largest = isnan(values[i]) ? INFINITY : fabs(values[i]);
    }
    return largest;
}

int64_t tensor_get_integer(const Tensor *tensor, int64_t index)
{
    int64_t value;
    dtype_convert(&value, KILN_I64, element(tensor, index), tensor->type, 1, false);
    return value;
}

void tensor_set(Tensor *tensor, int64_t index, double value)
{
    dtype_convert(element(tensor, index), tensor->type, &value, KILN_F64, 1, false);
}
