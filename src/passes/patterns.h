/* What the passes and the fusion ask of primitives, and the few builders that passes share. */
#pragma once

#include "primitives/build.h"
#include "primitives/evaluate.h"

/* By id: who reads each primitive that an output needs, with null for an output. */
Prims *find_readers(Arena *arena, const Program *program);

bool is_map(const Prim *prim, ScalarOp op);
/* A matrix product, a convolution or attention. */
bool is_contraction(const Prim *prim);
bool is_reshape(const Prim *prim);
/* For a view or a gather: whether its access takes whole rows of `width` elements, which are its last axis. */
bool keeps_last_axis(const Prim *prim, int64_t width);
/* A view that repeats one value along each row. */
bool is_same_along_rows(const Prim *prim);
/* A matrix product by one constant matrix. */
bool multiplies_by_weights(const Prim *prim);
/* The same, by floats that were never quantized, and so may be changed. */
bool is_float_layer(const Prim *prim);
/* A cast that keeps every value. */
bool is_exact_cast(const Prim *prim);
/* FP32, FP16 or BF16. */
bool is_computed_in_fp32(DType type);
/* A cast between floats of 16 bits or more that need not round. */
bool is_loose_cast(const Prim *prim);
/* Whether `prim` is `x op reduction(x)`, over these axes. */
bool is_against_row(const Prim *prim, ScalarOp op, ScalarOp reduction, uint32_t axes);
/* The division in which a softmax along the last axis ends. */
bool is_softmax(const Prim *prim);
/* For floats: whether it is one number throughout. */
bool is_number(Program *p, Prim *prim, double *number);
/* The values of a tensor that varies along one axis at most, as a vector. Null if it may vary along another. */
Prim *vector_along(Program *p, Prim *x, int axis);

/* The same along the last axis, for a constant, and in FP32. */
Prim *column_constant(Program *p, Prim *x);
/* For a small float constant: whether all of it is finite and above zero. */
bool is_positive(Program *p, Prim *constant);
/* Whether any `terms` of these weights can be added up within their type's range. */
bool can_be_summed(Program *p, Prim *weights, int64_t terms);
/* The contraction that `sums` is, perhaps corrected in INT32 for zero points; or null. */
const Prim *product_behind_sums(const Prim *sums);
/* The saturating cast to 8 bits in which a quantization ends. */
bool is_quantizer(const Prim *prim);

/* Whether a float is a constant that integers of the type `codes` could hold. */
bool is_zero_point(Program *p, const Prim *x, DType codes);
const Prim *under_views(const Prim *prim);
/* A power of two, up to 16, that divides each of these INT64 offsets. */
int64_t known_alignment(const Prim *offsets);
/* Constant offsets that are the sum of two smaller tables, as for the rows and the columns of an image. */
bool is_outer_sum(const Prim *prim);

/* x as `values * scale`, looking through views, loose casts and dequantization. */
typedef struct Scaled {
    Prim *values;
    Prim *scale;    /* an FP32 constant of x's shape */
    bool are_codes; /* 8-bit integers, or floats that are the difference of two */
} Scaled;

Scaled unscaled(Program *p, Prim *x, bool numbers_only);

/* For an access that stays within one piece of a concatenation: that piece, and the access to it. Null on failure. */
Prim *piece_read(const Shape *space, const Access *access, const Prim *concat, Access *in_piece);
/* The same for any access: null too if it reaches another piece. */
Prim *only_piece_read(const Shape *space, const Access *access, const Prim *concat, Access *in_piece);
/* Where a space reads a view through `access`, and the two do not compose: finds whether they would with some axes of
 * the space split, as the channels of a group norm must be into groups. */
bool split_to_compose(const Shape *space, const Access *access, const Prim *view, Shape *split);
/* The axes of `split` that the given ones of `shape` were split into. */
uint32_t split_axes(const Shape *shape, uint32_t axes, const Shape *split);

/* A view or a gather of which keeps_last_axis holds, for an operand whose rows have another width. */
typedef struct RowView {
    Shape shape;
    Access access;
} RowView;

RowView with_width(const Prim *prim, int64_t width);
/* The same matrix product or convolution as `model`, of other operands. */
Prim *product_like(Program *p, const Prim *model, Prim *a, Prim *b, DType type);
/* x * scale + bias. Either may be null. */
Prim *scale_and_shift(Program *p, Prim *x, Prim *scale, Prim *bias);
