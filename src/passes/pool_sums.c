/* A network's first convolution often gives its largest tensor, only for a max pooling to drop three quarters of it.
 * Here the convolution pools its own sums, and its bias and activation come after. */
#include "passes/monotonic.h"
#include "passes/passes.h"

/* ---- The pooling, as ops/families/pooling.c spells it ---- */

/* Gives the image whose windows of `taps` by `taps` pixels, two apart, `maximum` goes through; or null. */
static Prim *pooled_image(Rewriter *r, Prim *maximum, int64_t taps)
{
    const Shape *out = &maximum->shape;
    Prim *image = maximum->in[1]->kind == PRIM_VIEW ? maximum->in[1]->in[0] : maximum;
    const int64_t *dims = image->shape.dims;
    if (image->shape.rank != 4 || 2 * (out->dims[1] - 1) + taps > dims[1] || 2 * (out->dims[2] - 1) + taps > dims[2] ||
        use_count(r, image) != taps * taps)
        return NULL;
    Prim *rest = maximum;
    for (int64_t tap = taps * taps - 1; tap >= 0; tap--) {
        if (tap && (!is_map(rest, SCALAR_MAX) || (rest != maximum && use_count(r, rest) > 1)))
            return NULL;
        Prim *rows = prim_slice(r->p, image, 1, tap / taps, out->dims[1], 2), *pixels = tap ? rest->in[1] : rest;
        if (pixels != prim_slice(r->p, rows, 2, tap % taps, out->dims[2], 2) || use_count(r, pixels) > 1)
            return NULL;
        rest = rest->in[0];
    }
    return image;
}

static bool never_wins(Program *p, Prim *padding)
{
    if (!padding->is_constant)
        return false;
    const Tensor *values = prim_value(p, prim_without_repeats(p, padding));
    bool is_lowest = true;
    for (int64_t i = 0; i < shape_count(&values->shape); i++)
        is_lowest &= tensor_get(values, i) <= dtype_lowest(values->type);
    return is_lowest;
}

/* Takes the padding off, and notes how much of it came before each axis. Null if there is more to a concatenation. */
static Prim *unpadded(Rewriter *r, Prim *image, int64_t *before)
{
    while (image->kind == PRIM_CONCAT) {
        const int axis = image->attr.axis, inner = image->in[0]->is_constant;
        if (axis < 1 || axis > 2 || use_count(r, image->in[inner]) > 1)
            return NULL;
        for (int i = 0; i < image->in_count; i++)
            if (i != inner && !never_wins(r->p, image->in[i]))
                return NULL;
        before[axis - 1] += inner ? image->in[0]->shape.dims[axis] : 0;
        image = image->in[inner];
    }
    return image;
}

/* ---- The convolution ---- */

/* As fold-taps leaves one: a row of taps is a pixel, and the next one starts 16 bytes on, in a copy of its own. */
static bool is_stem(Rewriter *r, const Prim *conv)
{
    if (conv->kind != PRIM_CONV || conv->type != KILN_F32)
        return false;
    const Convolution *steps = &conv->attr.conv;
    const Prim *x = conv->in[0], *w = conv->in[1], *copy = x->kind == PRIM_VIEW ? x->in[0] : x;
    const Access access = x->kind == PRIM_VIEW ? x->attr.view : access_dense(&x->shape);
    const int64_t *strides = access.strides, *filters = w->shape.dims;
    const bool is_copied =
        (copy->kind == PRIM_MAP ? copy->in[0] : copy)->kind == PRIM_GATHER && use_count(r, copy) == 1;
    return is_copied && dtype_size(x->type) == 2 && dtype_is_float(x->type) && !access.offset && strides[3] == 1 &&
           strides[2] == 8 && strides[1] > 0 && (strides[0] | strides[1]) % 8 == 0 && w->is_constant &&
           filters[0] <= MOST_POOLED_FILTERS && filters[2] == 1 &&
           filters[1] * round_up(filters[3], 16) <= DEEPEST_POOLED && steps->groups == 1 && !steps->phases[0] &&
           steps->strides[0] <= LONGEST_POOLED_STRIDE && steps->dilations[0] == 1 && steps->strides[1] == 1 &&
           !steps->pads_before[1] && !steps->pads_after[1];
}

Prim *pool_sums(Rewriter *r, Prim *prim)
{
    if (!r->pools_sums || r->rounds_every_step || !is_map(prim, SCALAR_MAX) || prim->shape.rank != 4)
        return prim;
    Pool pool = {pooled_image(r, prim, 3) ? 3 : 2};
    Prim *padded = pooled_image(r, prim, pool.taps), *image = padded ? unpadded(r, padded, pool.before) : NULL;
    if (!image)
        return prim;
    Prim *conv = image;
    while (never_falls(r->p, conv) && use_count(r, conv->in[0]) == 1)
        conv = conv->in[0];
    if (!is_stem(r, conv))
        return prim;
    for (int i = 0; i < 2; i++) {
        pool.after[i] = 2 * (prim->shape.dims[i + 1] - 1) + pool.taps - pool.before[i] - conv->shape.dims[i + 1];
        if (pool.before[i] > 1 || pool.after[i] < -1 || pool.after[i] > 1)
            return prim;
    }
    Convolution steps = conv->attr.conv;
    steps.pool = pool;
    return applied_to_image(r->p, image, conv, prim_conv(r->p, conv->in[0], conv->in[1], &steps, KILN_F32));
}
