/* Turns a convolution whose windows do not overlap into a matrix product. */
#include "passes/passes.h"

static bool has_separate_windows(const Prim *conv)
{
    const Convolution *steps = &conv->attr.conv;
    bool is_plain = steps->groups == 1 && conv->shape.rank * 2 - 2 <= MAX_RANK;
    for (int i = 0; i < conv->shape.rank - 2; i++) {
        const int64_t taps = conv->in[1]->shape.dims[i + 1];
        is_plain &=
            !steps->pads_before[i] && !steps->pads_after[i] && (taps - 1) * steps->dilations[i] < steps->strides[i];
    }
    /* A strided pixel is best read where it lies, which a product's rows cannot do. */
    const Shape *x = &conv->in[0]->shape, *w = &conv->in[1]->shape;
    return is_plain && (shape_span(w, 1, w->rank - 1) > 1 ||
                        shape_span(x, 1, x->rank - 1) == shape_span(&conv->shape, 1, x->rank - 1));
}

/* An image that others read too would be copied, to bring each window's pixels together. A convolution reads wide
 * pixels as quickly where they lie. */
static bool is_better_in_place(const Rewriter *r, const Prim *conv)
{
    enum { WIDE_PIXEL = 64, LONGEST_STRIDE = 8 };
    const Prim *x = conv->in[0], *image = under_views(x);
    const int last = (int)x->shape.rank - 1;
    bool is = shape_span(&conv->in[1]->shape, 1, last) > 1 && use_count(r, image) > 1 && dtype_size(x->type) <= 2 &&
              x->shape.dims[last] * dtype_size(x->type) >= WIDE_PIXEL &&
              (x->kind != PRIM_VIEW || x->attr.view.strides[last] == 1);
    for (int i = 0; i < last - 1; i++)
        is &= conv->attr.conv.strides[i] <= LONGEST_STRIDE;
    return is;
}

Prim *conv_as_matmul(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_CONV || !has_separate_windows(prim) || is_better_in_place(r, prim))
        return prim;
    Program *p = r->p;
    Prim *x = prim->in[0], *w = prim->in[1];
    const int last = (int)x->shape.rank - 1;
    const Access dense = access_dense(&x->shape);
    Shape windows = prim->shape, rows = prim->shape;
    Access access = {0, {dense.strides[0]}};
    windows.rank = 2 * (int64_t)last;
    for (int i = 1; i <= last; i++) {
        if (i < last)
            access.strides[i] = dense.strides[i] * prim->attr.conv.strides[i - 1];
        windows.dims[last - 1 + i] = w->shape.dims[i];
        access.strides[last - 1 + i] = dense.strides[i] * (i < last ? prim->attr.conv.dilations[i - 1] : 1);
    }
    Prim *a = prim_view(p, x, &windows, &access);
    /* An image in planes is read more quickly a plane at a time. */
    if (x->kind == PRIM_VIEW && x->attr.view.strides[last] > x->attr.view.strides[last - 1]) {
        a = prim_move_axis(p, a, 2 * last - 1, last);
        w = prim_move_axis(p, w, last, 1);
    }
    rows.dims[last] = shape_span(&w->shape, 1, w->shape.rank);
    w = prim_move_axis(p, prim_reshape(p, w, &SHAPE(w->shape.dims[0], rows.dims[last])), 0, 1);
    return prim_matmul(p, prim_reshape(p, a, &rows), w, prim->type);
}
