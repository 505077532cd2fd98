/* Drops arithmetic and casts that change nothing, and respells a few things that are quicker or closer another way. */
#include "passes/passes.h"

static bool equals(Program *p, Prim *prim, double number)
{
    Scalar value;
    return prim_is_uniform(p, prim, &value) &&
           (dtype_is_float(prim->type) ? value.real : (double)value.integer) == number;
}

static Prim *without_neutral_operand(Program *p, Prim *prim, double neutral, bool commutes)
{
    if (equals(p, prim->in[1], neutral))
        return prim->in[0];
    return commutes && equals(p, prim->in[0], neutral) ? prim->in[1] : prim;
}

static Prim *small_power(Program *p, Prim *prim)
{
    const bool is_cube = equals(p, prim->in[1], 3);
    if (!is_cube && !equals(p, prim->in[1], 2))
        return without_neutral_operand(p, prim, 1, false);
    Prim *x = dtype_is_float(prim->type) && prim->type != KILN_F64 ? prim_cast(p, prim->in[0], KILN_F32) : prim->in[0];
    Prim *square = prim_binary(p, SCALAR_MUL, x, x);
    return prim_cast(p, is_cube ? prim_binary(p, SCALAR_MUL, square, x) : square, prim->type);
}

/* Integers wrap where floats clamp, so a cast through a float must stay. */
static Prim *one_cast(Program *p, Prim *prim)
{
    const Prim *inner = prim->in[0];
    if (!is_exact_cast(inner) ||
        (dtype_is_float(inner->type) != dtype_is_float(inner->in[0]->type) && !dtype_is_float(prim->type)))
        return prim;
    return is_map(prim, SCALAR_CAST_SATURATE) && prim->type == inner->in[0]->type ? prim
                                                                                  : prim_rebuild(p, prim, inner->in);
}

/* In a log-softmax the largest term is exactly 1, beside which small terms would vanish. So it is left out of the sum.
 */
static Prim *log_of_exponentials(Program *p, Prim *prim)
{
    const Prim *sum = prim->in[0];
    if (sum->kind != PRIM_REDUCE || sum->attr.reduce.op != SCALAR_ADD || !is_map(sum->in[0], SCALAR_EXP) ||
        !is_against_row(sum->in[0]->in[0], SCALAR_SUB, SCALAR_MAX, sum->attr.reduce.axes))
        return prim;
    Prim *terms = sum->in[0], *is_largest = prim_with_number(p, SCALAR_EQUAL, terms->in[0], 0);
    Prim *others = prim_reduce(p, SCALAR_ADD, prim_select(p, is_largest, prim_number(p, prim->type, 0), terms),
                               sum->attr.reduce.axes);
    Prim *ties = prim_reduce(p, SCALAR_ADD, prim_cast(p, is_largest, prim->type), sum->attr.reduce.axes);
    return prim_unary(p, SCALAR_LOG1P, prim_binary(p, SCALAR_ADD, others, prim_with_number(p, SCALAR_SUB, ties, 1)));
}

/* A convolution reads its padding as zeros, so zeros that were joined to its image need not exist. */
static Prim *fold_padding(Program *p, Prim *conv)
{
    Prim *x = conv->in[0], *padded = x->kind == PRIM_VIEW ? x->in[0] : x;
    const int last = (int)x->shape.rank - 1, channel_axis = padded == x ? last : 1;
    if (padded->kind != PRIM_CONCAT || padded->shape.rank != x->shape.rank ||
        prim_move_axis(p, padded, channel_axis, last) != x)
        return conv;
    const int axis = padded->attr.axis, i = axis - 1 - (axis > channel_axis);
    if (axis == 0 || axis == channel_axis)
        return conv;
    Convolution steps = conv->attr.conv;
    Prim *head = padded->in[0], *tail = padded->in[padded->in_count - 1];
    const bool pads_before = equals(p, head, 0), pads_after = equals(p, tail, 0);
    const int kept = padded->in_count - pads_before - pads_after;
    steps.pads_before[i] += pads_before ? head->shape.dims[axis] : 0;
    steps.pads_after[i] += pads_after ? tail->shape.dims[axis] : 0;
    /* Windows that do not overlap are better as a product, which takes no padding. */
    const int64_t span = (conv->in[1]->shape.dims[i + 1] - 1) * steps.dilations[i] + 1;
    if (!kept || kept == padded->in_count || span <= steps.strides[i] ||
        max_i64(steps.pads_before[i], steps.pads_after[i]) >= span)
        return conv;
    Prim *image = prim_concat(p, padded->in + pads_before, kept, axis);
    return fold_padding(p, prim_conv(p, prim_move_axis(p, image, channel_axis, last), conv->in[1], &steps, conv->type));
}

static bool continues(const Prim *first, const Prim *second, int axis)
{
    if (first->kind != PRIM_VIEW || second->kind != PRIM_VIEW || first->in[0] != second->in[0] || first->is_constant)
        return false;
    Access next = first->attr.view;
    next.offset += first->shape.dims[axis] * next.strides[axis];
    return next.strides[axis] && access_equal(&next, &second->attr.view);
}

/* Slices that are joined as they lay are one slice, whose tensor can then be computed in its place. */
static Prim *rejoin_slices(Program *p, Prim *concat)
{
    const int axis = concat->attr.axis;
    Prims pieces = {0};
    for (int i = 0; i < concat->in_count; i++) {
        Prim *piece = concat->in[i];
        if (pieces.count && continues(pieces.items[pieces.count - 1], piece, axis)) {
            const Prim *first = pieces.items[--pieces.count];
            Shape shape = first->shape;
            shape.dims[axis] += piece->shape.dims[axis];
            piece = prim_view(p, first->in[0], &shape, &first->attr.view);
        }
        PUSH(p->arena, pieces, piece);
    }
    return pieces.count < concat->in_count ? prim_concat(p, pieces.items, pieces.count, axis) : concat;
}

/* A decoder may stack what each layer predicts, only to take the last. */
static Prim *without_other_pieces(Program *p, Prim *view)
{
    Access access;
    Prim *piece = only_piece_read(&view->shape, &view->attr.view, view->in[0], &access);
    return piece ? prim_view(p, piece, &view->shape, &access) : view;
}

Prim *simplify(Rewriter *r, Prim *prim)
{
    Program *p = r->p;
    if (prim->kind == PRIM_CONV)
        return fold_padding(p, prim);
    if (prim->kind == PRIM_VIEW && prim->in[0]->kind == PRIM_CONCAT && use_count(r, prim->in[0]) == 1)
        return without_other_pieces(r->p, prim);
    if (prim->kind == PRIM_CONCAT)
        return rejoin_slices(p, prim);
    if (prim->kind == PRIM_GATHER && is_exact_cast(prim->in[0]))
        return prim_cast(p, prim_gather(p, prim->in[0]->in[0], prim->in[1], &prim->shape, &prim->attr.view),
                         prim->type);
    switch (prim->kind == PRIM_MAP ? prim->attr.op : SCALAR_OP_COUNT) {
    case SCALAR_ADD:
    case SCALAR_SUB:
        return without_neutral_operand(p, prim, 0, prim->attr.op == SCALAR_ADD);
    case SCALAR_MUL:
    case SCALAR_DIV:
        return without_neutral_operand(p, prim, 1, prim->attr.op == SCALAR_MUL);
    case SCALAR_POW:
        return small_power(p, prim);
    case SCALAR_LOG:
        return log_of_exponentials(p, prim);
    case SCALAR_SELECT:
        if (equals(p, prim->in[0], true))
            return prim->in[1];
        return equals(p, prim->in[0], false) ? prim->in[2] : prim;
    case SCALAR_CAST:
    case SCALAR_CAST_STRICT:
    case SCALAR_CAST_SATURATE:
        return one_cast(p, prim);
    default:
        return prim;
    }
}
