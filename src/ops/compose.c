#include "ops/compose.h"

#include <inttypes.h>

#include "ops/shapes.h"
#include "primitives/evaluate.h"

Prim *widen(Program *p, Prim *x)
{
    return x && dtype_is_float(x->type) && x->type != KILN_F64 ? prim_cast(p, x, KILN_F32) : x;
}

Prim *reshape_to(Program *p, Prim *x, Shape shape)
{
    return prim_reshape(p, x, &shape);
}

Prim *unsqueeze(Program *p, Prim *x, int axis)
{
    return reshape_to(p, x, shape_insert(x->shape, axis, 1));
}

Prim *squeeze(Program *p, Prim *x, int axis)
{
    return reshape_to(p, x, shape_remove(x->shape, axis));
}

Prim *reverse_axis(Program *p, Prim *x, int axis)
{
    const int64_t extent = x->shape.dims[axis];
    return prim_slice(p, x, axis, extent - 1, extent, -1);
}

Prim *along_axis(Program *p, Prim *vector, int axis, int64_t rank)
{
    Shape shape = {rank};
    for (int i = 0; i < rank; i++)
        shape.dims[i] = i == axis ? shape_count(&vector->shape) : 1;
    return prim_reshape(p, vector, &shape);
}

Prim *index_along(Program *p, int64_t extent, int axis, int64_t rank)
{
    return along_axis(p, prim_iota(p, &SHAPE(extent), 0), axis, rank);
}

Prim *constant_ints(Program *p, const int64_t *items, int count)
{
    return prim_constant(p, &(Tensor){KILN_I64, SHAPE(count), (void *)items});
}

Prim *with_integer(Program *p, ScalarOp op, Prim *x, int64_t number)
{
    const bool is_neutral =
        op == SCALAR_ADD || op == SCALAR_SUB ? number == 0 : (op == SCALAR_MUL || op == SCALAR_DIV) && number == 1;
    if (is_neutral && !dtype_is_float(x->type))
        return x;
    return prim_binary(p, op, x, prim_integer(p, x->type, number));
}

Prim *clamp(Program *p, Prim *x, double lowest, double highest)
{
    return prim_with_number(p, SCALAR_MIN, prim_with_number(p, SCALAR_MAX, x, lowest), highest);
}

Prim *pad_axis(Program *p, Prim *x, int axis, int64_t before, int64_t after, Prim *fill)
{
    const int64_t extent = x->shape.dims[axis], total = checked_add(checked_add(extent, before), after);
    const Shape padded = shape_with(x->shape, axis, total);
    const int64_t kept = checked_add(extent + min_i64(before, 0), min_i64(after, 0));
    if (kept <= 0)
        return prim_broadcast(p, fill, &padded);
    const Shape head = shape_with(padded, axis, max_i64(before, 0)), tail = shape_with(padded, axis, max_i64(after, 0));
    Prim *pieces[3];
    pieces[0] = prim_broadcast(p, fill, &head);
    pieces[1] = prim_slice(p, x, axis, max_i64(-before, 0), kept, 1);
    pieces[2] = prim_broadcast(p, fill, &tail);
    return prim_concat(p, pieces, COUNT_OF(pieces), axis);
}

/* ---- Indexing ---- */

Prim *from_the_start(Program *p, Prim *indices, int64_t extent)
{
    if (dtype_is_float(indices->type))
        raise_error(KILN_BAD_MODEL, "indices must be integers, not %s", dtype_name(indices->type));
    indices = prim_cast(p, indices, KILN_I64);
    Prim *is_negative = with_integer(p, SCALAR_LESS, indices, 0);
    return prim_select(p, is_negative, with_integer(p, SCALAR_ADD, indices, extent), indices);
}

static bool is_checked(const Prim *indices)
{
    while (indices->kind == PRIM_VIEW)
        indices = indices->in[0];
    return indices->kind == PRIM_MAP && indices->attr.op == SCALAR_CHECK_INDEX;
}

static Prim *clamped_indices(Program *p, Prim *indices, int64_t extent)
{
    if (is_checked(indices))
        return indices;
    if (!extent && shape_count(&indices->shape))
        raise_error(KILN_BAD_MODEL, "%" PRId64 " indices point into an axis with no elements",
                    shape_count(&indices->shape));
    return clamp(p, from_the_start(p, indices, extent), 0, (double)(extent - 1));
}

/* Finds the access that gives each of the indices from its own position, if there is one. */
static bool is_evenly_spaced(Program *p, Prim *indices, Access *spacing)
{
    enum { MOST_EXAMINED = 1 << 16 };
    const Shape *shape = &indices->shape;
    const int64_t count = shape_count(shape);
    if (!indices->is_constant || !count || count > MOST_EXAMINED)
        return false;
    const int64_t *items = prim_value(p, indices)->data;
    const Access dense = access_dense(shape);
    *spacing = (Access){.offset = items[0]};
    for (int axis = 0; axis < shape->rank; axis++)
        spacing->strides[axis] = items[dense.strides[axis]] - items[0];
    for (int64_t i = 0; i < count; i++) {
        int64_t expected = spacing->offset, rest = i;
        for (int64_t axis = shape->rank - 1; axis >= 0; rest /= shape->dims[axis--])
            expected += rest % shape->dims[axis] * spacing->strides[axis];
        if (items[i] != expected)
            return false;
    }
    return true;
}

Prim *take(Program *p, Prim *x, Prim *indices, int axis)
{
    const int64_t index_rank = indices->shape.rank, stride = shape_span(&x->shape, axis + 1, x->shape.rank);
    Shape shape = shape_remove(x->shape, axis);
    for (int i = 0; i < index_rank; i++)
        shape = shape_insert(shape, axis + i, indices->shape.dims[i]);
    if (!shape_count(&shape))
        return prim_fill(p, x->type, &shape, 0);

    const Access dense = access_dense(&x->shape);
    Access access = {0};
    for (int i = 0; i < x->shape.rank; i++)
        if (i != axis)
            access.strides[i < axis ? i : i + index_rank - 1] = dense.strides[i];
    indices = clamped_indices(p, indices, x->shape.dims[axis]);
    Access spacing;
    if (is_evenly_spaced(p, indices, &spacing)) {
        access.offset = spacing.offset * stride;
        for (int i = 0; i < index_rank; i++)
            access.strides[axis + i] = spacing.strides[i] * stride;
        return prim_view(p, x, &shape, &access);
    }
    Prim *offsets = with_integer(p, SCALAR_MUL, indices, stride);
    while (offsets->shape.rank < shape.rank - axis)
        offsets = unsqueeze(p, offsets, (int)offsets->shape.rank);
    return prim_gather(p, x, offsets, &shape, &access);
}

void check_element_indices(const Prim *x, const Prim *indices, int axis)
{
    bool fits = indices->shape.rank == x->shape.rank;
    for (int i = 0; i < x->shape.rank; i++)
        fits &= i == axis || indices->shape.dims[i] <= x->shape.dims[i];
    if (!fits)
        raise_error(KILN_BAD_MODEL, "indices of shape %s do not fit data of shape %s",
                    shape_text(&indices->shape).chars, shape_text(&x->shape).chars);
}

Prim *take_along(Program *p, Prim *x, Prim *indices, int axis)
{
    check_element_indices(x, indices, axis);
    Access access = access_dense(&x->shape);
    Prim *offsets = with_integer(p, SCALAR_MUL, clamped_indices(p, indices, x->shape.dims[axis]), access.strides[axis]);
    access.strides[axis] = 0;
    return prim_gather(p, x, offsets, &indices->shape, &access);
}

/* ---- Sorting ---- */

Prim *first_in_order(Program *p, Prim *x, int64_t count, bool descends)
{
    const int last = (int)x->shape.rank - 1;
    const Shape shape = shape_with(x->shape, last, min_i64(count, x->shape.dims[last]));
    if (!shape_count(&shape))
        return prim_fill(p, KILN_I64, &shape, 0);
    return prim_argsort(p, x, (Sorting){x->shape.dims[last], shape.dims[last], .descends = descends});
}

Prim *sorted_order(Program *p, Prim *x, bool descends)
{
    return first_in_order(p, x, from_last(&x->shape, 0), descends);
}
