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

Prim *conv_as_matmul(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_CONV || !has_separate_windows(prim))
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
