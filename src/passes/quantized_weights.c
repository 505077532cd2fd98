#include "passes/quantized_weights.h"

#include "ops/algebra.h"
#include "ops/compose.h"
#include "ops/shapes.h"

/* With smaller ones, the scales would take much of the room that is saved. */
enum { SMALLEST_BLOCK = 16 };

static Prim *under_float_casts(Prim *x)
{
    while ((is_map(x, SCALAR_CAST) || is_map(x, SCALAR_CAST_STRICT)) && is_computed_in_fp32(x->in[0]->type))
        x = x->in[0];
    return x;
}

/* ---- (codes - zero points) * scales, with all three in the shape of the weights ---- */

static QuantizedWeights read_codes(Program *p, Prim *x, Prim *scales)
{
    Prim *zero_points = is_map(x, SCALAR_SUB) ? x->in[1] : NULL;
    x = under_float_casts(zero_points ? x->in[0] : x);
    if (!is_exact_cast(x))
        return (QuantizedWeights){0};
    Prim *codes = x->in[0];
    const DType type = codes->type;
    if (type == KILN_E4M3 && !zero_points) {
        const Prim *stored = under_views(codes);
        const bool is_fp4 = stored->kind == PRIM_CONSTANT && stored->value->holds_fp4;
        return (QuantizedWeights){codes, scales, .format = is_fp4 ? CODES_E2M1 : CODES_E4M3};
    }
    const bool is_integer = dtype_has_four_bits(type) || type == KILN_I8 || type == KILN_U8;
    if (!is_integer || (zero_points && !is_zero_point(p, zero_points, type)))
        return (QuantizedWeights){0};
    return (QuantizedWeights){codes, scales, zero_points, dtype_has_four_bits(type) ? CODES_UINT4 : CODES_UINT8};
}

static Prim *viewed_as(Program *p, Prim *x, const Prim *view)
{
    return x ? prim_view(p, x, &view->shape, &view->attr.view) : NULL;
}

static QuantizedWeights read_dequantization(Program *p, Prim *x)
{
    x = under_float_casts(x);
    if (x->kind == PRIM_VIEW && shape_count(&x->shape) <= shape_count(&x->in[0]->shape)) {
        const QuantizedWeights inner = read_dequantization(p, x->in[0]);
        return (QuantizedWeights){viewed_as(p, inner.codes, x), viewed_as(p, inner.scales, x),
                                  viewed_as(p, inner.zero_points, x), inner.format};
    }
    if (!is_map(x, SCALAR_MUL) || !is_computed_in_fp32(x->type))
        return (QuantizedWeights){0};
    const QuantizedWeights found = read_codes(p, x->in[0], x->in[1]);
    return found.codes ? found : read_codes(p, x->in[1], x->in[0]);
}

/* ---- Blocks ---- */

/* Whether views alone show that x has one value in each of `count` runs of each row, from column `first`. */
static bool repeats_in_runs(const Prim *x, int64_t first, int64_t count, int64_t length)
{
    if (!count || length <= 1)
        return true;
    const int last = (int)x->shape.rank - 1;
    const Shape space = shape_insert(shape_with(x->shape, last, count), last + 1, length);
    Access access = access_dense(&x->shape);
    access.offset = first;
    access.strides[last] = length;
    access.strides[last + 1] = 1;
    for (const Prim *view = x; view->kind == PRIM_VIEW; view = view->in[0])
        if (!access_compose(&space, &access, &view->shape, &view->attr.view, &access))
            return false;
    return !access.strides[last + 1];
}

static bool repeats_in_blocks(const Prim *x, int64_t block)
{
    const int64_t depth = from_last(&x->shape, 0), whole = depth / block;
    return repeats_in_runs(x, 0, whole, block) && repeats_in_runs(x, whole * block, 1, depth % block);
}

static bool has_blocks_of(const QuantizedWeights *weights, int64_t block)
{
    return block >= SMALLEST_BLOCK && repeats_in_blocks(weights->scales, block) &&
           (!weights->zero_points || repeats_in_blocks(weights->zero_points, block));
}

/* A whole row, or else an extent along which the scales were broadcast. Zero if neither fits. */
static int64_t find_block(const QuantizedWeights *weights)
{
    const int64_t depth = from_last(&weights->codes->shape, 0);
    if (has_blocks_of(weights, depth))
        return depth;
    for (const Prim *view = weights->scales; view->kind == PRIM_VIEW; view = view->in[0])
        for (int axis = 0; axis < view->shape.rank; axis++)
            if (!view->attr.view.strides[axis] && has_blocks_of(weights, view->shape.dims[axis]))
                return view->shape.dims[axis];
    return 0;
}

/* As a matrix. */
static Prim *first_of_each_block(Program *p, Prim *x, int64_t block)
{
    if (!x)
        return NULL;
    const int last = (int)x->shape.rank - 1;
    const int64_t blocks = ceil_div(x->shape.dims[last], block);
    return reshape_to(p, prim_slice(p, x, last, 0, blocks, block), SHAPE(shape_span(&x->shape, 0, last), blocks));
}

/* ---- Layers that were joined, such as Q, K and V, or the two of a gate ---- */

static bool have_one_encoding(const QuantizedWeights *a, const QuantizedWeights *b)
{
    if (!a->codes || !b->codes)
        return a->codes == b->codes;
    return a->codes->type == b->codes->type && a->format == b->format && a->block == b->block &&
           a->scales->type == b->scales->type;
}

/* A matrix with a row for each of `like`, in that one's shape. */
static Prim *shaped_like(Program *p, Prim *matrix, const Prim *like)
{
    return reshape_to(p, matrix, shape_with(like->shape, (int)like->shape.rank - 1, matrix->shape.dims[1]));
}

static Prim *joined_rows(Program *p, Prim *const *pieces, int count, int axis)
{
    return first_of_each_block(p, prim_concat(p, pieces, count, axis), 1);
}

/* With `are_transposed` the pieces are matrices that have the depth first. */
static QuantizedWeights find_in_pieces(Program *p, const Prim *concat, bool are_transposed)
{
    const int count = concat->in_count, axis = are_transposed ? 0 : concat->attr.axis;
    Prim **codes = NEW_ARRAY(p->arena, Prim *, 3 * (size_t)count), **scales = codes + count, **zeros = scales + count;
    QuantizedWeights first = {0};
    bool has_zero_points = false;
    for (int i = 0; i < count; i++) {
        Prim *rows = are_transposed ? swap_last_axes(p, concat->in[i]) : concat->in[i];
        const QuantizedWeights piece = find_quantized_weights(p, rows);
        first = i ? first : piece;
        if (!piece.codes || !have_one_encoding(&first, &piece))
            return (QuantizedWeights){0};
        codes[i] = shaped_like(p, piece.codes, rows);
        scales[i] = shaped_like(p, piece.scales, rows);
        zeros[i] = piece.zero_points ? shaped_like(p, piece.zero_points, rows)
                                     : prim_fill(p, scales[i]->type, &scales[i]->shape, 0);
        has_zero_points |= piece.zero_points != NULL;
    }
    return (QuantizedWeights){joined_rows(p, codes, count, axis), joined_rows(p, scales, count, axis),
                              has_zero_points ? joined_rows(p, zeros, count, axis) : NULL, first.format, first.block};
}

QuantizedWeights find_quantized_weights(Program *p, Prim *rows)
{
    if (!rows->is_constant || !is_computed_in_fp32(rows->type))
        return (QuantizedWeights){0};
    const Prim *joined = under_float_casts(rows);
    if (is_reshape(joined) && joined->in[0]->shape.rank &&
        from_last(&joined->in[0]->shape, 0) == from_last(&rows->shape, 0))
        joined = joined->in[0];
    if (joined->kind == PRIM_CONCAT && joined->attr.axis < joined->shape.rank - 1)
        return find_in_pieces(p, joined, false);
    joined = under_float_casts(swap_last_axes(p, rows));
    if (joined->kind == PRIM_CONCAT && joined->shape.rank == 2 && joined->attr.axis == 1)
        return find_in_pieces(p, joined, true);

    const QuantizedWeights found = read_dequantization(p, rows);
    const int64_t block = found.codes ? find_block(&found) : 0;
    if (!block)
        return (QuantizedWeights){0};
    return (QuantizedWeights){first_of_each_block(p, found.codes, 1), first_of_each_block(p, found.scales, block),
                              first_of_each_block(p, found.zero_points, block), found.format, block};
}

bool are_encoded_alike(Program *p, Prim *a, Prim *b)
{
    const QuantizedWeights of_a = find_quantized_weights(p, swap_last_axes(p, a));
    const QuantizedWeights of_b = find_quantized_weights(p, swap_last_axes(p, b));
    return have_one_encoding(&of_a, &of_b);
}
