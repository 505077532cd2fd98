/* The algebra of strided access, declared in tensor.h. */
#include <stdlib.h>
#include <string.h>

#include "base/resources.h"
#include "base/tensor.h"

Access access_dense(const Shape *shape)
{
    Access access = {0};
    int64_t stride = 1;
    for (int64_t axis = shape->rank - 1; axis >= 0; axis--) {
        access.strides[axis] = shape->dims[axis] == 1 ? 0 : stride;
        stride *= shape->dims[axis];
    }
    return access;
}

bool access_equal(const Access *a, const Access *b)
{
    return !memcmp(a, b, sizeof *a);
}

bool access_is_dense(const Access *access, const Shape *shape)
{
    const Access dense = access_dense(shape);
    return access_equal(access, &dense);
}

int64_t access_offset(const Access *access, const Shape *shape, int64_t index)
{
    int64_t offset = access->offset;
    for (int64_t axis = shape->rank - 1; axis >= 0; axis--) {
        if (!index)
            break;
        offset += index % shape->dims[axis] * access->strides[axis];
        index /= shape->dims[axis];
    }
    return offset;
}

bool access_stays_inside(const Access *access, const Shape *shape, int64_t count)
{
    int64_t lowest = access->offset, highest = access->offset;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t reach, *end = access->strides[axis] < 0 ? &lowest : &highest;
        if (__builtin_mul_overflow(access->strides[axis], shape->dims[axis] - 1, &reach) ||
            __builtin_add_overflow(*end, reach, end))
            return false;
    }
    return lowest >= 0 && highest < count;
}

static bool all_walk_as_one(Access *const *accesses, int count, int64_t outer, int inner, int64_t inner_extent)
{
    for (int i = 0; i < count; i++)
        if (accesses[i]->strides[outer] != accesses[i]->strides[inner] * inner_extent)
            return false;
    return true;
}

void access_coalesce(Shape *space, Access *const *accesses, int count)
{
    int rank = 0;
    for (int axis = 0; axis < space->rank; axis++) {
        const int64_t extent = space->dims[axis];
        if (extent == 1)
            continue;
        if (rank > 0 && all_walk_as_one(accesses, count, rank - 1, axis, extent))
            space->dims[rank - 1] *= extent;
        else
            space->dims[rank++] = extent;
        for (int i = 0; i < count; i++)
            accesses[i]->strides[rank - 1] = accesses[i]->strides[axis];
    }
    space->rank = rank;
    for (int axis = rank; axis < MAX_RANK; axis++) {
        space->dims[axis] = 0;
        for (int i = 0; i < count; i++)
            accesses[i]->strides[axis] = 0;
    }
}

/* Writes a dense offset as an index of `shape`. The first axis takes whatever is left. */
static void split_offset(int64_t offset, const Shape *shape, int64_t *index)
{
    for (int64_t axis = shape->rank - 1; axis > 0; axis--) {
        index[axis] = offset % shape->dims[axis];
        offset /= shape->dims[axis];
    }
    index[0] = offset;
}

/* Each outer stride is a step along the inner axes. The two compose if no sum of steps carries into the next axis. */
bool access_compose(const Shape *space, const Access *outer, const Shape *shape, const Access *inner, Access *both)
{
    Shape merged = *shape;
    Access through = *inner;
    access_coalesce(&merged, (Access *[]){&through}, 1);
    Access result = {.offset = through.offset};
    if (!shape_count(space) || !shape_count(shape)) {
        *both = (Access){0};
        return true;
    }
    int64_t lowest[MAX_RANK], highest[MAX_RANK], step[MAX_RANK];
    split_offset(outer->offset, &merged, lowest);
    for (int i = 0; i < merged.rank; i++) {
        highest[i] = lowest[i];
        result.offset += lowest[i] * through.strides[i];
    }
    for (int axis = 0; axis < space->rank; axis++) {
        if (space->dims[axis] == 1)
            continue;
        split_offset(outer->strides[axis], &merged, step);
        for (int i = 0; i < merged.rank; i++) {
            result.strides[axis] += step[i] * through.strides[i];
            *(step[i] < 0 ? &lowest[i] : &highest[i]) += step[i] * (space->dims[axis] - 1);
        }
    }
    for (int i = 1; i < merged.rank; i++)
        if (lowest[i] < 0 || highest[i] >= merged.dims[i])
            return false;
    *both = result;
    return true;
}

/* A rectangle of the two innermost axes: small enough that a transposition stays in the cache. */
typedef struct CopyTile {
    int64_t rows, columns;
    int64_t to_row, to_column, from_row, from_column; /* strides in bytes */
} CopyTile;

static inline void copy_patch(char *to, const char *from, CopyTile patch, size_t size)
{
    const bool whole_rows = patch.to_column == (int64_t)size && patch.from_column == (int64_t)size;
    for (int64_t row = 0; row < patch.rows; row++, to += patch.to_row, from += patch.from_row) {
        if (whole_rows)
            memcpy(to, from, patch.columns * size);
        else
            for (int64_t column = 0; column < patch.columns; column++)
                memcpy(to + column * patch.to_column, from + column * patch.from_column, size);
    }
}

/* Constant sizes turn each memcpy into one move. */
static void copy_sized_patch(char *to, const char *from, CopyTile patch, int size)
{
    if (size == 1)
        copy_patch(to, from, patch, 1);
    else if (size == 2)
        copy_patch(to, from, patch, 2);
    else if (size == 4)
        copy_patch(to, from, patch, 4);
    else
        copy_patch(to, from, patch, 8);
}

void copy_strided(void *to, const Access *to_access, const void *from, const Access *from_access, const Shape *space,
                  int element_size)
{
    const int64_t count = shape_count(space);
    if (!count)
        return;
    Shape shape = *space;
    Access write = *to_access, read = *from_access;
    access_coalesce(&shape, (Access *[]){&write, &read}, 2);
    while (shape.rank < 2)
        shape.dims[shape.rank++] = 1;
    const int64_t row_axis = shape.rank - 2, column_axis = shape.rank - 1;
    const bool is_line = shape.dims[column_axis] == 1;
    const int64_t major = is_line ? column_axis : row_axis, minor = is_line ? row_axis : column_axis;
    const bool streams = llabs(write.strides[minor]) <= 1 && llabs(read.strides[minor]) <= 1;
    const int64_t height = 32, width = streams ? 4096 : 32;
    const int64_t down = ceil_div(shape.dims[major], height), across = ceil_div(shape.dims[minor], width);
    const int64_t patches = shape_span(&shape, 0, row_axis) * down * across;

#pragma omp parallel for if (with_threads(count > 1 << 16))
    for (int64_t patch = 0; patch < patches; patch++) {
        const int64_t column = patch % across * width, row = patch / across % down * height;
        int64_t to_at = write.offset + row * write.strides[major] + column * write.strides[minor];
        int64_t from_at = read.offset + row * read.strides[major] + column * read.strides[minor];
        for (int64_t axis = row_axis - 1, rest = patch / across / down; axis >= 0; rest /= shape.dims[axis--]) {
            to_at += rest % shape.dims[axis] * write.strides[axis];
            from_at += rest % shape.dims[axis] * read.strides[axis];
        }
        const CopyTile extent = {min_i64(height, shape.dims[major] - row), min_i64(width, shape.dims[minor] - column),
                                 write.strides[major] * element_size,      write.strides[minor] * element_size,
                                 read.strides[major] * element_size,       read.strides[minor] * element_size};
        copy_sized_patch((char *)to + to_at * element_size, (const char *)from + from_at * element_size, extent,
                         element_size);
    }
}
