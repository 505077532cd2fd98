#include "passes/patterns.h"

#include <math.h>

Prims *find_readers(Arena *arena, const Program *program)
{
    Prims *readers = NEW_ARRAY(arena, Prims, program->prims.count);
    for (int i = 0; i < program->outputs.count; i++)
        PUSH(arena, readers[program->outputs.items[i]->id], NULL);
    for (int id = program->prims.count - 1; id >= 0; id--) {
        Prim *prim = program->prims.items[id];
        if (!readers[id].count)
            continue;
        for (int i = 0; i < prim->in_count; i++)
            PUSH(arena, readers[prim->in[i]->id], prim);
    }
    return readers;
}

bool is_map(const Prim *prim, ScalarOp op)
{
    return prim->kind == PRIM_MAP && prim->attr.op == op;
}

bool is_contraction(const Prim *prim)
{
    return !prim->is_constant && (prim->kind == PRIM_MATMUL || prim->kind == PRIM_PACKED_MATMUL ||
                                  prim->kind == PRIM_CONV || prim->kind == PRIM_ATTENTION);
}

bool is_reshape(const Prim *prim)
{
    return prim->kind == PRIM_VIEW && access_is_dense(&prim->attr.view, &prim->shape) &&
           shape_count(&prim->shape) == shape_count(&prim->in[0]->shape);
}

bool keeps_last_axis(const Prim *prim, int64_t width)
{
    const int last = (int)prim->shape.rank - 1;
    const Shape *from = &prim->in[0]->shape;
    if (last < 0 || !from->rank || prim->shape.dims[last] != width || from_last(from, 0) != width)
        return false;
    bool keeps = prim->attr.view.strides[last] == 1 && prim->attr.view.offset % width == 0;
    for (int axis = 0; axis < last; axis++)
        keeps &= prim->attr.view.strides[axis] % width == 0;
    return keeps;
}

bool multiplies_by_weights(const Prim *prim)
{
    return prim->kind == PRIM_MATMUL && !prim->is_constant && prim->in[1]->is_constant && prim->in[1]->shape.rank == 2;
}

static bool comes_from_codes(const Prim *constant, int depth)
{
    enum { DEEPEST = 12 };
    bool does = dtype_size(constant->type) == 1;
    for (int i = 0; i < constant->in_count; i++)
        does = does || (depth < DEEPEST && comes_from_codes(constant->in[i], depth + 1));
    return does;
}

bool is_same_along_rows(const Prim *prim)
{
    return prim->kind == PRIM_VIEW && prim->shape.rank > 1 && from_last(&prim->shape, 0) > 1 &&
           !prim->attr.view.strides[prim->shape.rank - 1];
}

bool is_float_layer(const Prim *prim)
{
    return multiplies_by_weights(prim) && is_computed_in_fp32(prim->in[0]->type) && !comes_from_codes(prim->in[1], 0);
}

bool is_exact_cast(const Prim *prim)
{
    if (!is_map(prim, SCALAR_CAST) && !is_map(prim, SCALAR_CAST_STRICT))
        return false;
    const DType from = prim->in[0]->type, to = prim->type;
    if (dtype_is_float(to))
        return dtype_size(from) < dtype_size(to) || from == KILN_BOOL;
    return !dtype_is_float(from) && dtype_lowest(to) <= dtype_lowest(from) && dtype_highest(to) >= dtype_highest(from);
}

bool is_computed_in_fp32(DType type)
{
    return type == KILN_F32 || type == KILN_F16 || type == KILN_BF16;
}

bool is_loose_cast(const Prim *prim)
{
    return (is_map(prim, SCALAR_CAST) || is_exact_cast(prim)) && is_computed_in_fp32(prim->type) &&
           is_computed_in_fp32(prim->in[0]->type);
}

bool is_against_row(const Prim *prim, ScalarOp op, ScalarOp reduction, uint32_t axes)
{
    if (!is_map(prim, op) || prim->in[1]->kind != PRIM_VIEW)
        return false;
    const Prim *row = prim->in[1]->in[0];
    const Access once = access_dense(&row->shape);
    return row->kind == PRIM_REDUCE && row->in[0] == prim->in[0] && row->attr.reduce.op == reduction &&
           row->attr.reduce.axes == axes && access_equal(&prim->in[1]->attr.view, &once);
}

bool is_softmax(const Prim *prim)
{
    const uint32_t last = 1U << prim->shape.rank >> 1;
    return is_against_row(prim, SCALAR_DIV, SCALAR_ADD, last) && is_map(prim->in[0], SCALAR_EXP) &&
           is_against_row(prim->in[0]->in[0], SCALAR_SUB, SCALAR_MAX, last);
}

bool is_number(Program *p, Prim *prim, double *number)
{
    Scalar value;
    if (!dtype_is_float(prim->type) || !prim_is_uniform(p, prim, &value))
        return false;
    *number = value.real;
    return true;
}

Prim *vector_along(Program *p, Prim *x, int axis)
{
    for (int i = 0; i < x->shape.rank; i++)
        if (i != axis && x->shape.dims[i] > 1 && (x->kind != PRIM_VIEW || x->attr.view.strides[i]))
            return NULL;
    return prim_view(p, x, &SHAPE(x->shape.dims[axis]), &(Access){0, {access_dense(&x->shape).strides[axis]}});
}

Prim *column_constant(Program *p, Prim *x)
{
    Prim *vector = x->is_constant && x->shape.rank ? vector_along(p, x, (int)x->shape.rank - 1) : NULL;
    return vector ? prim_cast(p, vector, KILN_F32) : NULL;
}

bool is_positive(Program *p, Prim *constant)
{
    const Tensor *values = prim_value(p, constant);
    bool is = true;
    for (int64_t i = 0; i < shape_count(&values->shape); i++)
        is &= tensor_get(values, i) > 0 && isfinite(tensor_get(values, i));
    return is;
}

bool can_be_summed(Program *p, Prim *weights, int64_t terms)
{
    if (weights->type != KILN_F16) /* other types reach far beyond any weight */
        return true;
    while (weights->kind == PRIM_VIEW || is_loose_cast(weights))
        weights = weights->in[0];
    return tensor_largest_magnitude(prim_value(p, weights)) * (double)terms <= dtype_highest(KILN_F16);
}

const Prim *product_behind_sums(const Prim *sums)
{
    while (sums->type == KILN_I32 && (is_map(sums, SCALAR_ADD) || is_map(sums, SCALAR_SUB)))
        sums = sums->in[0];
    return is_contraction(sums) ? sums : NULL;
}

bool is_quantizer(const Prim *prim)
{
    return is_map(prim, SCALAR_CAST_SATURATE) && dtype_size(prim->type) == 1;
}

static int64_t alignment_within(const Prim *offsets, int depth)
{
    enum { LARGEST = 16, FEW = 64 };
    if (offsets->kind == PRIM_CONSTANT && shape_count(&offsets->shape) <= FEW) {
        int64_t bits = LARGEST;
        for (int64_t i = 0; i < shape_count(&offsets->shape); i++)
            bits |= tensor_get_integer(offsets->value, i);
        return INT64_C(1) << __builtin_ctzll(bits);
    }
    if (!depth)
        return 1;
    if (offsets->kind == PRIM_VIEW)
        return alignment_within(offsets->in[0], depth - 1);
    if (!is_map(offsets, SCALAR_MUL) && !is_map(offsets, SCALAR_ADD))
        return 1;
    const int64_t a = alignment_within(offsets->in[0], depth - 1), b = alignment_within(offsets->in[1], depth - 1);
    return min_i64(is_map(offsets, SCALAR_MUL) ? a * b : min_i64(a, b), LARGEST);
}

int64_t known_alignment(const Prim *offsets)
{
    enum { DEEPEST = 10 };
    return alignment_within(offsets, DEEPEST);
}

bool is_outer_sum(const Prim *prim)
{
    if (!prim->is_constant || !is_map(prim, SCALAR_ADD) || prim->type != KILN_I64)
        return false;
    for (int i = 0; i < 2; i++) {
        const Prim *table = prim->in[i]->kind == PRIM_VIEW ? prim->in[i]->in[0] : prim->in[i];
        if (shape_count(&table->shape) == 1 || shape_count(&table->shape) >= shape_count(&prim->shape))
            return false;
    }
    return true;
}

static bool is_widened_code(const Prim *x)
{
    return is_exact_cast(x) && (x->in[0]->type == KILN_I8 || x->in[0]->type == KILN_U8);
}

const Prim *under_views(const Prim *prim)
{
    while (prim->kind == PRIM_VIEW)
        prim = prim->in[0];
    return prim;
}

bool is_zero_point(Program *p, const Prim *x, DType codes)
{
    enum { MOST_CHANNELS = 1 << 16 };
    x = under_views(x);
    if (x->is_constant && is_exact_cast(x) && x->in[0]->type == codes)
        return true;
    if (!x->is_constant || shape_count(&x->shape) > MOST_CHANNELS)
        return false;
    const Tensor values = constant_evaluate(p->arena, x);
    bool fits = true;
    for (int64_t i = 0; i < shape_count(&x->shape); i++) {
        const double value = tensor_get(&values, i);
        fits &= value == floor(value) && value >= dtype_lowest(codes) && value <= dtype_highest(codes);
    }
    return fits;
}

static Scaled look_under(Program *p, Prim *x, bool numbers_only, int depth)
{
    enum { DEEPEST = 12 };
    const Scaled as_it_is = {x, prim_fill(p, KILN_F32, &x->shape, 1)};
    if (depth == DEEPEST || !is_computed_in_fp32(x->type))
        return as_it_is;
    if (is_exact_cast(x) && dtype_size(x->in[0]->type) == 1)
        return (Scaled){x->in[0], as_it_is.scale, is_widened_code(x)};
    if (is_map(x, SCALAR_SUB) && is_widened_code(x->in[0]) && is_zero_point(p, x->in[1], x->in[0]->in[0]->type))
        return (Scaled){x, as_it_is.scale, true};
    /* Even a model's own cast to 16 bits is passed, as a dequantization in 16 bits would be. */
    if (x->kind == PRIM_VIEW || is_loose_cast(x) || is_map(x, SCALAR_CAST_STRICT)) {
        const Scaled inner = look_under(p, x->in[0], numbers_only, depth + 1);
        if (x->kind == PRIM_VIEW)
            return (Scaled){prim_view(p, inner.values, &x->shape, &x->attr.view),
                            prim_view(p, inner.scale, &x->shape, &x->attr.view), inner.are_codes};
        return dtype_size(inner.values->type) == 1 || inner.are_codes ? inner : as_it_is;
    }
    const bool divides = is_map(x, SCALAR_DIV);
    if (!divides && !is_map(x, SCALAR_MUL))
        return as_it_is;
    const int first_factor = divides ? 1 : 0;
    for (int i = 1; i >= first_factor; i--) {
        double unused;
        if (!x->in[i]->is_constant || (numbers_only && !is_number(p, x->in[i], &unused)))
            continue;
        const Scaled inner = look_under(p, x->in[1 - i], numbers_only, depth + 1);
        return (Scaled){inner.values, prim_binary(p, x->attr.op, inner.scale, prim_cast(p, x->in[i], KILN_F32)),
                        inner.are_codes};
    }
    return as_it_is;
}

Scaled unscaled(Program *p, Prim *x, bool numbers_only)
{
    return look_under(p, x, numbers_only, 0);
}

bool split_to_compose(const Shape *space, const Access *access, const Prim *view, Shape *split)
{
    Shape merged = view->shape;
    Access inner = view->attr.view;
    access_coalesce(&merged, (Access *[]){&inner}, 1);
    if (space->rank + merged.rank - 1 > MAX_MODEL_RANK)
        return false;
    *split = (Shape){0};
    for (int axis = 0; axis < space->rank; axis++) {
        const int64_t stride = access->strides[axis];
        int64_t rest = space->dims[axis];
        for (int at = 1; at < merged.rank; at++) {
            const int64_t boundary = shape_span(&merged, at, merged.rank);
            if (stride <= 0 || boundary <= stride || boundary >= stride * rest || boundary % stride ||
                stride * rest % boundary)
                continue;
            split->dims[split->rank++] = stride * rest / boundary;
            rest = boundary / stride;
        }
        split->dims[split->rank++] = rest;
    }
    const Access dense = access_dense(split);
    Access both;
    return access_compose(split, &dense, space, access, &both) &&
           access_compose(split, &both, &view->shape, &view->attr.view, &both);
}

uint32_t split_axes(const Shape *shape, uint32_t axes, const Shape *split)
{
    uint32_t result = 0;
    for (int axis = 0, at = 0; axis < shape->rank; axis++) {
        int64_t extent = 1;
        do {
            result |= (axes >> axis & 1) << at;
            extent *= split->dims[at++];
        } while (extent < shape->dims[axis]);
    }
    return result;
}

RowView with_width(const Prim *prim, int64_t width)
{
    const int last = (int)prim->shape.rank - 1;
    const int64_t old = prim->shape.dims[last];
    RowView view = {prim->shape, prim->attr.view};
    view.shape.dims[last] = width;
    view.access.offset = view.access.offset / old * width;
    for (int axis = 0; axis < last; axis++)
        view.access.strides[axis] = view.access.strides[axis] / old * width;
    return view;
}

Prim *product_like(Program *p, const Prim *model, Prim *a, Prim *b, DType type)
{
    return model->kind == PRIM_CONV ? prim_conv(p, a, b, &model->attr.conv, type) : prim_matmul(p, a, b, type);
}

Prim *scale_and_shift(Program *p, Prim *x, Prim *scale, Prim *bias)
{
    Prim *scaled = scale ? prim_binary(p, SCALAR_MUL, x, scale) : x;
    return bias ? prim_binary(p, SCALAR_ADD, scaled, bias) : scaled;
}

Prim *piece_read(const Shape *space, const Access *access, const Prim *concat, Access *in_piece)
{
    const int axis = concat->attr.axis;
    const int64_t index =
        access->offset / shape_span(&concat->shape, axis + 1, concat->shape.rank) % concat->shape.dims[axis];
    Prim *const *piece = concat->in;
    int64_t start = 0;
    for (; start + (*piece)->shape.dims[axis] <= index; piece++)
        start += (*piece)->shape.dims[axis];
    Access shifted = access_dense(&(*piece)->shape);
    shifted.offset = -start * shifted.strides[axis];
    return access_compose(space, access, &concat->shape, &shifted, in_piece) ? *piece : NULL;
}

Prim *only_piece_read(const Shape *space, const Access *access, const Prim *concat, Access *in_piece)
{
    const int axis = concat->attr.axis;
    Access along = {0}, index;
    along.strides[axis] = 1;
    Prim *piece = piece_read(space, access, concat, in_piece);
    if (!piece || !access_compose(space, access, &concat->shape, &along, &index))
        return NULL;
    for (Prim *const *before = concat->in; index.offset >= (*before)->shape.dims[axis]; before++)
        index.offset -= (*before)->shape.dims[axis];
    return access_stays_inside(&index, space, piece->shape.dims[axis]) ? piece : NULL;
}
