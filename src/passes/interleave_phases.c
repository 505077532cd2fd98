/* Convolutions whose result is larger than their image, as one small filter for each phase of the result. */
#include <string.h>

#include "passes/passes.h"

enum { RUN = 8 }; /* of filters, which a kernel stores together */

static bool may_have_phases(int64_t rank, int64_t filters)
{
    return rank >= 3 && rank - 2 <= MAX_PHASED_RANK && filters % RUN == 0;
}

/* ---- A convolution of an image whose pixels are repeated ----
 * Neighbouring taps then read the same pixel, and can be added up beforehand: doubling before a 3 by 3 filter leaves
 * four of 2 by 2. */

/* The image before its pixels were repeated `factor` times along the axes in `axes`; or null. */
static Prim *image_before(Program *p, Prim *x, int64_t factor, uint32_t axes, int64_t *factors)
{
    const int last = (int)x->shape.rank - 1;
    Shape split = SHAPE(x->shape.dims[0]), small = x->shape;
    for (int axis = 1; axis < last; axis++) {
        factors[axis - 1] = axes >> (axis - 1) & 1 ? factor : 1;
        if (x->shape.dims[axis] % factors[axis - 1])
            return NULL;
        split.dims[split.rank++] = small.dims[axis] /= factors[axis - 1];
        split.dims[split.rank++] = factors[axis - 1];
    }
    split.dims[split.rank++] = x->shape.dims[last];
    x = prim_reshape(p, x, &split);
    for (int axis = 2; axis < split.rank - 1; axis += 2) {
        if (x->kind != PRIM_VIEW || x->attr.view.strides[axis])
            return NULL;
        x = prim_slice(p, x, axis, 0, 1, 1);
    }
    return prim_reshape(p, x, &small);
}

static Prim *find_small_image(Program *p, Prim *x, int64_t *factors)
{
    enum { LARGEST_FACTOR = 8 };
    if (x->kind != PRIM_VIEW || x->in[0]->kind != PRIM_VIEW ||
        shape_count(&x->in[0]->in[0]->shape) >= shape_count(&x->shape))
        return NULL;
    for (uint32_t axes = (1U << (x->shape.rank - 2)) - 1; axes; axes--) {
        for (int64_t factor = LARGEST_FACTOR; factor > 1; factor--) {
            Prim *small = image_before(p, x, factor, axes, factors);
            if (small)
                return small;
        }
    }
    return NULL;
}

/* At phase r, tap t reads the small image's pixel (r + t) / factor of the window. */
static int64_t taps_left(int64_t taps, int64_t factor)
{
    return (taps + factor - 2) / factor + 1;
}

/* Adds up the taps of an axis, and joins the filters of its phases along axis 0. */
static Prim *sum_taps(Program *p, Prim *w, int axis, int64_t factor)
{
    const int64_t taps = w->shape.dims[axis], count = taps_left(taps, factor);
    Prim **phases = NEW_ARRAY(p->arena, Prim *, factor), **sums = NEW_ARRAY(p->arena, Prim *, count);
    Shape one_tap = w->shape;
    one_tap.dims[axis] = 1;
    for (int64_t phase = 0; phase < factor; phase++) {
        for (int64_t i = 0; i < count; i++) {
            const int64_t first = max_i64(i * factor - phase, 0), end = min_i64((i + 1) * factor - phase, taps);
            sums[i] = first < end ? prim_slice(p, w, axis, first, 1, 1) : prim_fill(p, w->type, &one_tap, 0);
            for (int64_t tap = first + 1; tap < end; tap++)
                sums[i] = prim_binary(p, SCALAR_ADD, sums[i], prim_slice(p, w, axis, tap, 1, 1));
        }
        phases[phase] = prim_concat(p, sums, (int)count, axis);
    }
    return prim_concat(p, phases, (int)factor, 0);
}

static Prim *convolve_small_image(Rewriter *r, Prim *conv)
{
    enum { FEWEST_PIXELS = 256 }; /* with fewer, the larger weights cost more than the products that are saved */
    Program *p = r->p;
    Prim *w = conv->in[1];
    Convolution steps = conv->attr.conv;
    const int last = (int)conv->shape.rank - 1;
    if (r->rounds_every_step || !w->is_constant || !dtype_is_float(w->type) || dtype_size(w->type) == 1 ||
        steps.groups > 1 || steps.phases[0] || !may_have_phases(last + 1, conv->shape.dims[last]))
        return conv;
    Prim *small = find_small_image(p, conv->in[0], steps.phases);
    if (!small || shape_span(&small->shape, 0, last) < FEWEST_PIXELS)
        return conv;
    if (!can_be_summed(p, w, shape_span(&w->shape, 1, last)))
        return conv;
    for (int i = 0; i < last - 1; i++) {
        const int64_t factor = max_i64(steps.phases[i], 1), outputs = conv->shape.dims[i + 1];
        if (steps.strides[i] > 1 || steps.dilations[i] > 1)
            return conv;
        const int64_t before = ceil_div(steps.pads_before[i], factor), cut = before * factor - steps.pads_before[i];
        const int64_t places = ceil_div(cut + outputs, factor), taps = taps_left(w->shape.dims[i + 1], factor);
        steps.pads_before[i] = before;
        steps.pads_after[i] = places + taps - 1 - before - small->shape.dims[i + 1];
        steps.cut_before[i] = cut;
        steps.cut_after[i] = places * factor - cut - outputs;
    }
    Prim *sums = prim_cast(p, w, w->type == KILN_F64 ? KILN_F64 : KILN_F32);
    for (int i = last - 2; i >= 0; i--)
        sums = sum_taps(p, sums, i + 1, max_i64(steps.phases[i], 1));
    return prim_conv(p, small, prim_cast(p, sums, w->type), &steps, conv->type);
}

/* ---- A transposed convolution ----
 * It is lowered to a convolution that has its phases as channels, and a view that interleaves them. */

/* Whether a view reads [N, places..., phases * F] as [N, (place, phase)..., 1, F]. Sets the phases. */
static bool reads_by_phase(const Prim *view, Convolution *steps)
{
    const Shape *from = &view->in[0]->shape, *to = &view->shape;
    const int last = (int)from->rank - 1;
    if (to->rank != 2 * last + 1 || !may_have_phases(from->rank, from_last(to, 0)))
        return false;
    const Access dense = access_dense(from);
    Access expected = {0, {dense.strides[0]}};
    int64_t columns = from_last(to, 0);
    expected.strides[to->rank - 1] = 1;
    bool agrees = to->dims[0] == from->dims[0] && from_last(to, 1) == 1;
    for (int axis = last - 1; axis > 0; axis--) {
        const int of_phase = 2 * axis;
        agrees &= to->dims[of_phase - 1] == from->dims[axis];
        steps->phases[axis - 1] = to->dims[of_phase];
        expected.strides[of_phase - 1] = dense.strides[axis];
        expected.strides[of_phase] = to->dims[of_phase] > 1 ? columns : 0;
        columns *= to->dims[of_phase];
    }
    return agrees && columns == from->dims[last] && access_equal(&expected, &view->attr.view);
}

/* Sets the cuts to what a view leaves out of `whole`, and narrows `kept` to the rest. */
static bool find_cuts(const Prim *view, const Shape *whole, Convolution *steps, Shape *kept)
{
    for (int axis = 1; axis < whole->rank - 1; axis++) {
        Access index = {0};
        index.strides[axis] = 1;
        if (!access_compose(&view->shape, &view->attr.view, whole, &index, &index))
            return false;
        int64_t lowest = index.offset, highest = index.offset;
        for (int i = 0; i < view->shape.rank; i++) {
            lowest += min_i64(index.strides[i], 0) * (view->shape.dims[i] - 1);
            highest += max_i64(index.strides[i], 0) * (view->shape.dims[i] - 1);
        }
        steps->cut_before[axis - 1] = lowest;
        steps->cut_after[axis - 1] = whole->dims[axis] - 1 - highest;
        kept->dims[axis] = highest - lowest + 1;
    }
    return true;
}

/* A constant that is the same for every phase, such as a bias, in the shape of the result. Otherwise null. */
static Prim *for_any_phase(Program *p, Prim *constant, const Shape *result)
{
    Prim *columns = vector_along(p, constant, (int)constant->shape.rank - 1);
    if (!columns)
        return NULL;
    const Tensor *values = prim_value(p, columns);
    const size_t period = (size_t)from_last(result, 0) * dtype_size(values->type);
    if (memcmp(values->data, (const char *)values->data + period, tensor_bytes(values) - period) != 0)
        return NULL;
    return prim_broadcast(p, prim_slice(p, columns, 0, 0, from_last(result, 0), 1), result);
}

static Prim *product_with_phases(Program *p, const Prim *product, const Convolution *phased)
{
    Prim *x = product->in[0], *w = product->in[1];
    Convolution steps = {1, {1, 1, 1}, {1, 1, 1}};
    if (product->kind == PRIM_CONV) {
        steps = product->attr.conv;
    } else if (w->shape.rank == 2) { /* conv-as-matmul has been here */
        Shape filters = {x->shape.rank, {w->shape.dims[1], 1, 1, 1, 1}};
        filters.dims[filters.rank - 1] = w->shape.dims[0];
        w = prim_reshape(p, prim_move_axis(p, w, 1, 0), &filters);
    } else {
        return NULL;
    }
    if (steps.groups > 1 || steps.phases[0])
        return NULL;
    memcpy(steps.phases, phased->phases, sizeof steps.phases);
    memcpy(steps.cut_before, phased->cut_before, sizeof steps.cut_before);
    memcpy(steps.cut_after, phased->cut_after, sizeof steps.cut_after);
    return prim_conv(p, x, w, &steps, product->type);
}

/* A product and the arithmetic with constants that follows it, interleaved. Null for anything else. */
static Prim *interleaved(Rewriter *r, Prim *prim, const Convolution *phased, const Shape *result, int depth)
{
    enum { LONGEST_CHAIN = 16 };
    if (prim->is_constant)
        return for_any_phase(r->p, prim, result);
    if (use_count(r, prim) > 1 || depth > LONGEST_CHAIN)
        return NULL;
    if (prim->kind == PRIM_CONV || prim->kind == PRIM_MATMUL)
        return product_with_phases(r->p, prim, phased);
    if (prim->kind != PRIM_MAP)
        return NULL;
    Prim *in[3];
    for (int i = 0; i < prim->in_count; i++)
        if (!(in[i] = interleaved(r, prim->in[i], phased, result, depth + 1)))
            return NULL;
    return prim_rebuild(r->p, prim, in);
}

static Prim *store_by_phase(Rewriter *r, Prim *view)
{
    const Prim *by_phase = view->in[0];
    Convolution phased = {0};
    if (by_phase->kind != PRIM_VIEW || !reads_by_phase(by_phase, &phased))
        return view;
    Shape whole = by_phase->in[0]->shape;
    for (int axis = 1; axis < whole.rank - 1; axis++)
        whole.dims[axis] *= phased.phases[axis - 1];
    whole.dims[whole.rank - 1] = from_last(&by_phase->shape, 0);
    Shape kept = whole; /* several readers must all come to the same convolution */
    if (use_count(r, by_phase) == 1 && !find_cuts(view, &whole, &phased, &kept))
        return view;
    Access in_kept = access_dense(&kept);
    for (int axis = 1; axis < whole.rank - 1; axis++)
        in_kept.offset -= phased.cut_before[axis - 1] * in_kept.strides[axis];
    if (!access_compose(&view->shape, &view->attr.view, &whole, &in_kept, &in_kept))
        return view;
    Prim *result = interleaved(r, by_phase->in[0], &phased, &kept, 0);
    return result ? prim_view(r->p, result, &view->shape, &in_kept) : view;
}

Prim *interleave_phases(Rewriter *r, Prim *prim)
{
    if (r->has_phases && prim->kind == PRIM_CONV)
        return convolve_small_image(r, prim);
    if (r->has_phases && prim->kind == PRIM_VIEW)
        return store_by_phase(r, prim);
    return prim;
}
