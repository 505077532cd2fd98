/* Arithmetic on primitives, for lowerings that are mostly formulas. Operands are broadcast against each other. */
#pragma once

#include "ops/op.h"

Prim *add(Program *p, Prim *a, Prim *b);
Prim *subtract(Program *p, Prim *a, Prim *b);
Prim *multiply(Program *p, Prim *a, Prim *b);
Prim *divide(Program *p, Prim *a, Prim *b);
/* These return x for a factor of 1 or a term of 0. */
Prim *scale_by(Program *p, Prim *x, double factor);
Prim *shift_by(Program *p, Prim *x, double term);
/* `number - x`. */
Prim *subtract_from(Program *p, double number, Prim *x);
Prim *reciprocal(Program *p, Prim *x);
/* The cheapest spelling of `x` to a power. */
Prim *power(Program *p, Prim *x, double exponent);
/* x where the condition holds, and `otherwise` elsewhere. */
Prim *keep_where(Program *p, Prim *condition, Prim *x, double otherwise);
Prim *is_within(Program *p, Prim *x, double lowest, double highest);

/* Reductions keep their axes, with extent 1. Bit i is axis i. */
Prim *sum_over(Program *p, Prim *x, uint32_t axes);
Prim *mean_over(Program *p, Prim *x, uint32_t axes);
/* The axes from `first` up to, not including, `end`. */
uint32_t axes_between(int64_t first, int64_t end);

/* The type that `widen` gives. */
DType wide_type(DType type);
/* Whether x is left out, or is known to be zero throughout. */
bool is_known_zero(Program *p, Prim *x);
/* The indices along an axis, in `type`, shaped to broadcast along `axis` of a tensor of `rank`. */
Prim *counting(Program *p, DType type, int64_t extent, int axis, int64_t rank);
/* INT64, for the last two axes of a shape: the column less the row. */
Prim *diagonal_numbers(Program *p, const Shape *shape);
/* One index of an axis, which is dropped. */
Prim *pick(Program *p, Prim *x, int axis, int64_t index);
/* Joins pieces of one shape along a new axis. */
Prim *stack(Program *p, Prim *const *pieces, int count, int axis);
Prim *swap_last_axes(Program *p, Prim *x);

/* As NumPy's matmul, with a result of `type`. A matrix `b` leaves a's leading axes as row axes. */
Prim *matrix_product(Program *p, Prim *a, Prim *b, DType type);
/* In x's own type. */
Prim *softmax(Program *p, Prim *x, int axis);
Prim *log_softmax(Program *p, Prim *x, int axis);

/* These raise unless x, called `name` in the message, is as expected. Null passes. They return x. */
Prim *expect_shape(Prim *x, const char *name, Shape shape);
Prim *expect_float(Prim *x, const char *name);
/* An integer attribute that counts something, and so is at least 1. It is required if the fallback is 0. */
int64_t op_count(const Op *op, const char *name, int64_t fallback);
/* `whole / parts`. Raises, naming the two, if there is a remainder. */
int64_t divide_evenly(int64_t whole, const char *whole_name, int64_t parts, const char *parts_name);
