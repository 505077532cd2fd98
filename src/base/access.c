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

/* Of rank 2 or more. It goes by patches of two axes. */
typedef struct StridedCopy {
    char *to;
    const char *from;
    int element_size;
    Shape shape;
    Access write, read;
    int64_t major, minor;  /* those axes */
    int64_t height, width; /* of a patch */
    int64_t down, across;  /* how many there are */
} StridedCopy;

static void copy_numbered_patch(const void *state, int64_t patch)
{
    const StridedCopy *copy = state;
    const int64_t *dims = copy->shape.dims, *write = copy->write.strides, *read = copy->read.strides;
    const int64_t major = copy->major, minor = copy->minor, size = copy->element_size;
    const int64_t column = patch % copy->across * copy->width, row = patch / copy->across % copy->down * copy->height;
    int64_t to_at = copy->write.offset + row * write[major] + column * write[minor];
    int64_t from_at = copy->read.offset + row * read[major] + column * read[minor];
    for (int64_t axis = copy->shape.rank - 3, rest = patch / copy->across / copy->down; axis >= 0;
         rest /= dims[axis--]) {
        to_at += rest % dims[axis] * write[axis];
        from_at += rest % dims[axis] * read[axis];
    }
    const CopyTile extent = {min_i64(copy->height, dims[major] - row),
                             min_i64(copy->width, dims[minor] - column),
                             write[major] * size,
                             write[minor] * size,
                             read[major] * size,
                             read[minor] * size};
    copy_sized_patch(copy->to + to_at * size, copy->from + from_at * size, extent, copy->element_size);
}

void copy_strided(void *to, const Access *to_access, const void *from, const Access *from_access, const Shape *space,
                  int element_size)
{
    const int64_t count = shape_count(space);
    if (!count)
        return;
    StridedCopy copy = {to, from, element_size, *space, *to_access, *from_access};
    Shape *shape = &copy.shape;
    access_coalesce(shape, (Access *[]){&copy.write, &copy.read}, 2);
    while (shape->rank < 2)
        shape->dims[shape->rank++] = 1;
    const int64_t row_axis = shape->rank - 2, column_axis = shape->rank - 1;
    const bool is_line = shape->dims[column_axis] == 1;
    copy.major = is_line ? column_axis : row_axis;
    copy.minor = is_line ? row_axis : column_axis;
    const bool streams = llabs(copy.write.strides[copy.minor]) <= 1 && llabs(copy.read.strides[copy.minor]) <= 1;
    copy.height = 32;
    copy.width = streams ? 4096 : 32;
    copy.down = ceil_div(shape->dims[copy.major], copy.height);
    copy.across = ceil_div(shape->dims[copy.minor], copy.width);
    for_each_index(shape_span(shape, 0, row_axis) * copy.down * copy.across, count > 1 << 16, copy_numbered_patch,
                   &copy);
}
