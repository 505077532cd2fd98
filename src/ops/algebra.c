#include "ops/algebra.h"

#include <inttypes.h>

Prim *add(Program *p, Prim *a, Prim *b)
{
    return prim_binary(p, SCALAR_ADD, a, b);
}

Prim *subtract(Program *p, Prim *a, Prim *b)
{
    return prim_binary(p, SCALAR_SUB, a, b);
}

Prim *multiply(Program *p, Prim *a, Prim *b)
{
    return prim_binary(p, SCALAR_MUL, a, b);
}

Prim *divide(Program *p, Prim *a, Prim *b)
{
    return prim_binary(p, SCALAR_DIV, a, b);
}

Prim *scale_by(Program *p, Prim *x, double factor)
{
    return factor == 1 ? x : prim_with_number(p, SCALAR_MUL, x, factor);
}

Prim *shift_by(Program *p, Prim *x, double term)
{
    return term == 0 ? x : prim_with_number(p, SCALAR_ADD, x, term);
}

Prim *subtract_from(Program *p, double number, Prim *x)
{
    return subtract(p, prim_number(p, x->type, number), x);
}

Prim *reciprocal(Program *p, Prim *x)
{
    return divide(p, prim_number(p, x->type, 1), x);
}

Prim *power(Program *p, Prim *x, double exponent)
{
    if (exponent == 1)
        return x;
    if (exponent == 2)
        return multiply(p, x, x);
    return exponent == 0.5 ? prim_unary(p, SCALAR_SQRT, x) : prim_with_number(p, SCALAR_POW, x, exponent);
}

Prim *keep_where(Program *p, Prim *condition, Prim *x, double otherwise)
{
    return prim_select(p, condition, x, prim_number(p, x->type, otherwise));
}

Prim *is_within(Program *p, Prim *x, double lowest, double highest)
{
    Prim *high_enough = prim_binary(p, SCALAR_LESS_EQUAL, prim_number(p, x->type, lowest), x);
    return prim_binary(p, SCALAR_AND, high_enough, prim_with_number(p, SCALAR_LESS_EQUAL, x, highest));
}

Prim *sum_over(Program *p, Prim *x, uint32_t axes)
{
    return prim_reduce(p, SCALAR_ADD, x, axes);
}

Prim *mean_over(Program *p, Prim *x, uint32_t axes)
{
    double count = 1;
    for (int i = 0; i < x->shape.rank; i++)
        if (axes >> i & 1)
            count *= (double)x->shape.dims[i];
    return prim_with_number(p, SCALAR_DIV, sum_over(p, x, axes), count);
}

uint32_t axes_between(int64_t first, int64_t end)
{
    return (1U << end) - (1U << first);
}

DType wide_type(DType type)
{
    return dtype_is_float(type) && type != KILN_F64 ? KILN_F32 : type;
}

bool is_known_zero(Program *p, Prim *x)
{
    Scalar value;
    return !x || (prim_is_uniform(p, x, &value) && (dtype_is_float(x->type) ? value.real == 0 : value.integer == 0));
}

Prim *counting(Program *p, DType type, int64_t extent, int axis, int64_t rank)
{
    const Shape shape = checked_shape(SHAPE(extent));
    return along_axis(p, prim_cast(p, prim_iota(p, &shape, 0), type), axis, rank);
}

Prim *diagonal_numbers(Program *p, const Shape *shape)
{
    return subtract(p, index_along(p, shape->dims[shape->rank - 1], 1, 2),
                    index_along(p, shape->dims[shape->rank - 2], 0, 2));
}

Prim *pick(Program *p, Prim *x, int axis, int64_t index)
{
    return squeeze(p, prim_slice(p, x, axis, index, 1, 1), axis);
}

Prim *stack(Program *p, Prim *const *pieces, int count, int axis)
{
    Prim **slices = NEW_ARRAY(p->arena, Prim *, count);
    for (int i = 0; i < count; i++)
        slices[i] = unsqueeze(p, pieces[i], axis);
    return prim_concat(p, slices, count, axis);
}

Prim *swap_last_axes(Program *p, Prim *x)
{
    return prim_move_axis(p, x, (int)x->shape.rank - 1, (int)x->shape.rank - 2);
}

static Shape batch_axes(const Prim *matrices)
{
    const int rank = (int)matrices->shape.rank;
    return shape_remove(shape_remove(matrices->shape, rank - 1), rank - 2);
}

static Prim *broadcast_batch(Program *p, Prim *matrices, Shape batch)
{
    for (int64_t i = matrices->shape.rank - 2; i < matrices->shape.rank; i++)
        batch = shape_insert(batch, (int)batch.rank, matrices->shape.dims[i]);
    batch = checked_shape(batch);
    return prim_broadcast(p, matrices, &batch);
}

Prim *matrix_product(Program *p, Prim *a, Prim *b, DType type)
{
    const int a_rank = (int)a->shape.rank, b_rank = (int)b->shape.rank;
    if (a_rank == 0 || b_rank == 0 || a->shape.dims[a_rank - 1] != b->shape.dims[b_rank == 1 ? 0 : b_rank - 2])
        raise_error(KILN_BAD_MODEL, "matrices of shapes %s and %s cannot be multiplied", shape_text(&a->shape).chars,
                    shape_text(&b->shape).chars);
    if (b_rank == 1)
        return squeeze(p, matrix_product(p, a, unsqueeze(p, b, 1), type), a_rank - 1);
    if (a_rank == 1)
        return squeeze(p, matrix_product(p, unsqueeze(p, a, 0), b, type), b_rank - 2);
    if (b_rank == 2)
        return prim_matmul(p, a, b, type);
    const Shape a_batch = batch_axes(a), b_batch = batch_axes(b);
    const Shape batch = broadcast_shapes(&a_batch, &b_batch);
    a = broadcast_batch(p, a, batch);
    return prim_matmul(p, a, broadcast_batch(p, b, batch), type);
}

static Prim *below_largest(Program *p, Prim *x, int axis)
{
    Prim *wide = widen(p, expect_float(x, "the input"));
    return subtract(p, wide, prim_reduce(p, SCALAR_MAX, wide, 1U << axis));
}

Prim *softmax(Program *p, Prim *x, int axis)
{
    Prim *weights = prim_unary(p, SCALAR_EXP, below_largest(p, x, axis));
    return prim_cast(p, divide(p, weights, sum_over(p, weights, 1U << axis)), x->type);
}

Prim *log_softmax(Program *p, Prim *x, int axis)
{
    Prim *shifted = below_largest(p, x, axis);
    Prim *total = sum_over(p, prim_unary(p, SCALAR_EXP, shifted), 1U << axis);
    return prim_cast(p, subtract(p, shifted, prim_unary(p, SCALAR_LOG, total)), x->type);
}

Prim *expect_shape(Prim *x, const char *name, Shape shape)
{
    if (x && !shape_equal(&x->shape, &shape))
        raise_error(KILN_BAD_MODEL, "%s has shape %s, but must have %s", name, shape_text(&x->shape).chars,
                    shape_text(&shape).chars);
    return x;
}

Prim *expect_float(Prim *x, const char *name)
{
    if (x && !dtype_is_float(x->type))
        raise_error(KILN_BAD_MODEL, "%s has type %s, but must have a float type", name, dtype_name(x->type));
    return x;
}

int64_t op_count(const Op *op, const char *name, int64_t fallback)
{
    const int64_t count = fallback > 0 ? node_int(op->node, name, fallback) : op_required_int(op, name);
    if (count < 1 || count > INT32_MAX)
        raise_error(KILN_BAD_MODEL, "%s is %" PRId64 ", but must be from 1 to %d", name, count, INT32_MAX);
    return count;
}

int64_t divide_evenly(int64_t whole, const char *whole_name, int64_t parts, const char *parts_name)
{
    if (parts < 1 || whole % parts != 0)
        raise_error(KILN_BAD_MODEL, "%s (%" PRId64 ") must be a multiple of %s (%" PRId64 ")", whole_name, whole,
                    parts_name, parts);
    return whole / parts;
}
