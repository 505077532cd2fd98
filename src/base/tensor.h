/* Shapes, strided access, and dense row-major tensors in host memory. */
#pragma once

#include "base/arena.h"
#include "base/dtype.h"

/* As far as --max-rank goes. The rest is room for lowerings, which split axes. */
enum { MAX_MODEL_RANK = 12, MAX_RANK = 16 };

/* Dimensions past `rank` are kept zero, so shapes can be hashed and compared as bytes. */
typedef struct Shape {
    int64_t rank;
    int64_t dims[MAX_RANK];
} Shape;

#define SHAPE(...) ((Shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})

/* The element at index (i, j, ...) of some shape is at offset + i * strides[0] + j * strides[1] + ...
 * Strides count elements and may be zero or negative. They are zero for axes of extent 1 and past the rank. */
typedef struct Access {
    int64_t offset;
    int64_t strides[MAX_RANK];
} Access;

typedef struct Tensor {
    DType type;
    Shape shape;
    void *data;
    /* The data is a read-only mapping of a file. Only then may it be unaligned, which dtype_convert, copy_strided and
     * the evaluator allow for. */
    bool is_mapped;
    bool holds_fp4; /* it is E4M3, but was read from FP4, and so fits 4 bits */
} Tensor;

static inline int64_t min_i64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}
static inline int64_t max_i64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}
static inline int64_t ceil_div(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}
static inline int64_t round_up(int64_t a, int64_t multiple)
{
    return ceil_div(a, multiple) * multiple;
}

/* No negative extent, and few enough elements that counts, strides and byte sizes cannot overflow. Whatever takes a
 * shape from outside checks this once; the other functions assume it. */
bool shape_is_valid(const Shape *shape);
int64_t shape_count(const Shape *shape);
/* The product of the extents from axis `first` up to, not including, `end`. */
int64_t shape_span(const Shape *shape, int64_t first, int64_t end);
/* An extent, counting from 0 for the last. */
int64_t from_last(const Shape *shape, int back);
bool shape_equal(const Shape *a, const Shape *b);
/* These two go into the keys of stored caches, so what they give must never change. */
uint64_t shape_hash(const Shape *shape, uint64_t seed);
uint64_t strides_hash(const Access *access, const Shape *shape, uint64_t seed);

/* Such as "[1, 3, 224, 224]". Returned by value, so `shape_text(&s).chars` can be an argument. */
typedef struct ShapeText {
    char chars[24 * MAX_RANK];
} ShapeText;
ShapeText shape_text(const Shape *shape);

Access access_dense(const Shape *shape);
bool access_equal(const Access *a, const Access *b);
bool access_is_dense(const Access *access, const Shape *shape);
/* Where the element lies that is number `index` of `shape` in row-major order. */
int64_t access_offset(const Access *access, const Shape *shape, int64_t index);
/* Whether it reads only among the first `count` elements. The shape must not be empty. */
bool access_stays_inside(const Access *access, const Shape *shape, int64_t count);

/* `outer` reads, over `space`, from a dense tensor of `shape` that is itself read through `inner`. Finds the one
 * access that does both, if there is one. */
bool access_compose(const Shape *space, const Access *outer, const Shape *shape, const Access *inner, Access *both);

/* Drops axes of extent 1 and merges neighbours that every one of the accesses walks as one, in place. */
void access_coalesce(Shape *space, Access *const *accesses, int count);

/* Zeroed. */
Tensor tensor_create(Arena *arena, DType type, const Shape *shape);
/* If it is mapped, takes it out of resident memory. It can still be read. */
void tensor_drop_pages(const Tensor *tensor);
size_t tensor_bytes(const Tensor *tensor);
Tensor tensor_convert(Arena *arena, const Tensor *tensor, DType type);
double tensor_get(const Tensor *tensor, int64_t index);
int64_t tensor_get_integer(const Tensor *tensor, int64_t index);
void tensor_set(Tensor *tensor, int64_t index, double value);
/* A NaN counts as infinite. */
double tensor_largest_magnitude(const Tensor *tensor);

/* Copies the elements of `space` between strided arrays, on several threads if there are many. */
void copy_strided(void *to, const Access *to_access, const void *from, const Access *from_access, const Shape *space,
                  int element_size);
