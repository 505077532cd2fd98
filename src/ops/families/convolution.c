/* Convolutions on floats. All of them become PRIM_CONV, between transpositions to and from channels-last. */
#include <inttypes.h>
#include <math.h>

#include "ops/window.h"

/* Channels last. A bias, which may be null, is added before the sum is rounded. */
static Prim *convolve(Program *p, Prim *x, Prim *w, Prim *bias, const Convolution *steps)
{
    if (!bias)
        return prim_conv(p, x, w, steps, x->type);
    expect_shape(bias, "the bias", SHAPE(w->shape.dims[0]));
    Prim *sums = prim_conv(p, x, w, steps, wide_type(x->type));
    return prim_cast(p, add(p, sums, widen(p, bias)), x->type);
}

static void lower_conv(Op *op)
{
    Program *p = op->p;
    const Window window = convolution_window(op, op->in[0], op->in[1]);
    Prim *x = channels_last(p, op->in[0]), *w = channels_last(p, op->in[1]);
    op_output(op, 0, channels_first(p, convolve(p, x, w, op_input(op, 2), &window.steps)));
}

/* ---- ConvTranspose ----
 * With stride s, output q * s + r is the sum over j of x[q - j] * w[j * s + r]. So each phase r is an ordinary
 * convolution with its own share of the taps. One convolution computes all phases as channels, and a view interleaves
 * them. */

enum { MAX_TRANSPOSED_RANK = 6 };

/* Sets `out`, and in pads_before how much of the full result is cut from the start. */
static Window transposed_window(const Op *op, const Prim *x, const Prim *w)
{
    Window window = window_attributes(op, spatial_axes(x), spatial_axes(w));
    const int rank = (int)window.in.rank, given = op_attribute_ints(op, "output_shape").count;
    const int skipped = given == rank + 2 ? 2 : 0; /* some exporters give the batch and the channels too */
    int64_t extra[MAX_SPATIAL_RANK], wanted[MAX_IMAGE_RANK];
    read_per_axis(op, "output_padding", rank, 0, extra);
    read_per_axis(op, "output_shape", rank + skipped, 0, wanted);
    for (int i = 0; i < rank; i++) {
        const int64_t scaled = checked_mul(window.in.dims[i], window.steps.strides[i]);
        const int64_t full = checked_add(scaled, window_span(&window, i) + extra[i] - window.steps.strides[i]);
        int64_t out = full - window.steps.pads_before[i] - window.steps.pads_after[i];
        if (given || window.auto_pad == PAD_SAME_UPPER || window.auto_pad == PAD_SAME_LOWER) {
            out = given ? wanted[skipped + i] : scaled;
            const int64_t cut = max_i64(0, full - out);
            window.steps.pads_before[i] = window.auto_pad == PAD_SAME_UPPER ? cut / 2 : cut - cut / 2;
        }
        if (out < 1)
            raise_error(KILN_BAD_MODEL, "the pads or output_shape leave axis %d with %" PRId64 " elements", i + 2, out);
        window.out.dims[i] = out;
    }
    return window;
}

/* Replaces two neighbouring axes by one. */
static Prim *merge_axes(Program *p, Prim *x, int first)
{
    const int64_t extent = x->shape.dims[first] * x->shape.dims[first + 1];
    return reshape_to(p, x, shape_with(shape_remove(x->shape, first), first, extent));
}

/* Puts zeros between the elements of an axis, and after the last. */
static Prim *spread_axis(Program *p, Prim *x, int axis, int64_t step)
{
    Prim *zero = prim_number(p, x->type, 0);
    return merge_axes(p, pad_axis(p, unsqueeze(p, x, axis + 1), axis + 1, 0, step - 1, zero), axis);
}

/* On filters [groups, F, taps..., C]: reverses the taps of spatial axis i, and deals them out to `stride` times F. */
static Prim *deal_taps(Program *p, Prim *w, const Window *window, int i)
{
    const int axis = i + 2;
    const int64_t stride = window->steps.strides[i], each = ceil_div(window_span(window, i), stride);
    if (stride == 1)
        return reverse_axis(p, w, axis);
    w = spread_axis(p, w, axis, window->steps.dilations[i]);
    w = pad_axis(p, w, axis, 0, each * stride - w->shape.dims[axis], prim_number(p, w->type, 0));
    w = reshape_to(p, w, shape_insert(shape_with(w->shape, axis, each), axis + 1, stride));
    return merge_axes(p, prim_move_axis(p, reverse_axis(p, w, axis), axis + 1, 1), 1);
}

/* From [C, F / groups, taps...] to [groups, phases * F / groups, taps of a phase..., C / groups]. */
static Prim *phase_filters(Program *p, Prim *w, const Window *window)
{
    const int64_t groups = window->steps.groups;
    const int64_t channels = divide_evenly(w->shape.dims[0], "the number of input channels", groups, "group");
    w = channels_last(p, reshape_to(p, w, shape_insert(shape_with(w->shape, 0, channels), 0, groups)));
    for (int i = (int)window->in.rank - 1; i >= 0; i--)
        w = deal_taps(p, w, window, i);
    return w;
}

/* Pads just enough to reach the outputs that are wanted. `starts` gets the first of them, once interleaved. */
static Convolution phase_steps(const Window *window, int64_t *starts)
{
    Convolution steps = {.groups = window->steps.groups};
    for (int i = 0; i < window->in.rank; i++) {
        const int64_t stride = window->steps.strides[i], cut = window->steps.pads_before[i];
        const int64_t reach = ceil_div(window_span(window, i), stride) - 1, skipped = min_i64(cut / stride, reach);
        steps.strides[i] = 1;
        steps.dilations[i] = stride == 1 ? window->steps.dilations[i] : 1;
        steps.pads_before[i] = reach - skipped;
        steps.pads_after[i] = max_i64(0, ceil_div(checked_add(cut, window->out.dims[i]), stride) - window->in.dims[i]);
        starts[i] = cut - skipped * stride;
    }
    return steps;
}

/* From [N, places..., groups * phases * filters] to [N, (place, phase)..., groups * filters]. */
static Prim *phases_in_place(Program *p, Prim *y, const Convolution *steps, int64_t filters)
{
    const int rank = (int)y->shape.rank - 2;
    Shape split = shape_with(y->shape, rank + 1, steps->groups);
    Shape merged = shape_with(y->shape, rank + 1, steps->groups * filters);
    int order[MAX_RANK] = {0};
    for (int i = 0; i < rank; i++) {
        split = shape_insert(split, (int)split.rank, steps->strides[i]);
        merged.dims[i + 1] *= steps->strides[i];
        order[2 * i + 1] = i + 1;
        order[2 * i + 2] = rank + 2 + i;
    }
    order[2 * rank + 1] = rank + 1;
    order[2 * rank + 2] = 2 * rank + 2;
    y = reshape_to(p, y, shape_insert(split, (int)split.rank, filters));
    return reshape_to(p, prim_transpose(p, y, order), merged);
}

/* Whether it is a constant that varies along axis 1 alone, where a weight has its filters. */
static bool is_by_filter(const Prim *x)
{
    if (!x->is_constant || x->kind != PRIM_VIEW)
        return false;
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (axis != 1 && x->attr.view.strides[axis])
            return false;
    return true;
}

/* Such a constant, for each group, phase and filter of `like`. */
static Prim *by_phase_filter(Program *p, Prim *x, const Prim *like)
{
    const int64_t groups = like->shape.dims[0], filters = x->shape.dims[1], phases = like->shape.dims[1] / filters;
    x = prim_view(p, x, &SHAPE(groups, phases, filters), &(Access){0, {0, 0, access_dense(&x->shape).strides[1]}});
    Shape shape = like->shape;
    for (int axis = 2; axis < shape.rank; axis++)
        shape.dims[axis] = 1;
    return prim_constant(p, prim_value(p, reshape_to(p, x, shape)));
}

static bool are_all_codes(Program *p, Prim *values, DType type)
{
    const Tensor *tensor = prim_value(p, values);
    bool are = true;
    for (int64_t i = 0; i < shape_count(&tensor->shape); i++) {
        const double value = tensor_get(tensor, i);
        are &= value == floor(value) && value >= dtype_lowest(type) && value <= dtype_highest(type);
    }
    return are;
}

/* For `codes - zero points`. The taps that are only padding get their filter's zero point. */
static Prim *phase_codes_less_zero_points(Program *p, Prim *w, const Window *window)
{
    Prim *centered = phase_filters(p, w, window), *zero_points = by_phase_filter(p, w->in[1], centered);
    const Prim *widened = w->in[0];
    const DType type = widened->kind == PRIM_MAP && widened->attr.op == SCALAR_CAST ? widened->in[0]->type : w->type;
    if ((type != KILN_I8 && type != KILN_U8) || !are_all_codes(p, zero_points, type))
        return centered;
    return subtract(p, prim_cast(p, prim_cast(p, add(p, centered, zero_points), type), w->type), zero_points);
}

/* As phase_filters, but a dequantized weight has its codes rearranged and its scales applied last, where
 * narrow-products looks for them. */
static Prim *phase_filters_under_scales(Program *p, Prim *w, const Window *window)
{
    if (w->kind != PRIM_MAP || dtype_size(w->type) == 1)
        return phase_filters(p, w, window);
    if (w->attr.op == SCALAR_CAST)
        return prim_cast(p, phase_filters_under_scales(p, w->in[0], window), w->type);
    if ((w->attr.op != SCALAR_MUL && w->attr.op != SCALAR_SUB) || !is_by_filter(w->in[1]) || !dtype_is_float(w->type))
        return phase_filters(p, w, window);
    if (w->attr.op == SCALAR_SUB)
        return phase_codes_less_zero_points(p, w, window);
    Prim *codes = phase_filters_under_scales(p, w->in[0], window);
    return multiply(p, codes, by_phase_filter(p, w->in[1], codes));
}

static void lower_conv_transpose(Op *op)
{
    Program *p = op->p;
    Prim *x = op_input_of_rank(op, 0, 3, MAX_TRANSPOSED_RANK);
    Prim *w = op_input_of_rank(op, 1, (int)x->shape.rank, (int)x->shape.rank);
    expect_shape(w, "W", shape_with(w->shape, 0, x->shape.dims[1]));
    const Window window = transposed_window(op, x, w);
    const int64_t groups = window.steps.groups, filters = w->shape.dims[1];
    w = phase_filters_under_scales(p, w, &window);

    Prim *bias = expect_shape(op_input(op, 2), "the bias", SHAPE(checked_mul(groups, filters)));
    if (bias) {
        const Shape by_phase = SHAPE(groups, w->shape.dims[1] / max_i64(filters, 1), filters);
        bias = prim_broadcast(p, reshape_to(p, bias, SHAPE(groups, 1, filters)), &by_phase);
        bias = reshape_to(p, bias, SHAPE(shape_count(&by_phase)));
    }
    int64_t starts[MAX_SPATIAL_RANK] = {0};
    const Convolution steps = phase_steps(&window, starts);
    x = channels_last(p, x);
    Prim *y = phases_in_place(p, convolve(p, x, merge_axes(p, w, 0), bias, &steps), &window.steps, filters);
    for (int i = 0; i < window.in.rank; i++)
        y = prim_slice(p, y, i + 1, starts[i], window.out.dims[i], 1);
    op_output(op, 0, channels_first(p, y));
}

/* ---- The rest ---- */

static void lower_causal_conv(Op *op)
{
    static const char *const activations[] = {"none", "silu", "swish", NULL};
    Program *p = op->p;
    Prim *x = op_input_of_rank(op, 0, 3, 3), *w = op_input_of_rank(op, 1, 3, 3);
    const int64_t channels = x->shape.dims[1], length = x->shape.dims[2], taps = max_i64(w->shape.dims[2], 1);
    const Convolution steps = {.groups = channels, .strides = {1}, .dilations = {op_count(op, "dilation", 1)}};
    const int64_t history = checked_mul(taps - 1, steps.dilations[0]);
    const Shape state = checked_shape(shape_with(x->shape, 2, history));
    expect_shape(w, "weight", SHAPE(channels, 1, taps));
    Prim *past = expect_shape(op_input(op, 3), "past_state", state);
    Prim *pieces[] = {channels_last(p, past ? past : prim_fill(p, x->type, &state, 0)), channels_last(p, x)};
    Prim *joined = prim_concat(p, pieces, 2, 1);
    op_output(op, 1, channels_first(p, prim_slice(p, joined, 1, length, history, 1)));
    if (shape_count(&x->shape) == 0) {
        op_output(op, 0, x);
        return;
    }
    Prim *y = widen(p, convolve(p, joined, channels_last(p, w), op_input(op, 2), &steps));
    if (op_choice(op, "activation", activations) != 0)
        y = multiply(p, y, prim_unary(p, SCALAR_SIGMOID, y));
    op_output(op, 0, channels_first(p, prim_cast(p, y, x->type)));
}

static void lower_col2im(Op *op)
{
    Program *p = op->p;
    Prim *columns = op_input_of_rank(op, 0, 3, 3);
    const Shape image = op_shape(op, 1), block = op_shape(op, 2);
    if (image.rank != block.rank || image.rank < 1 || image.rank > MAX_SPATIAL_RANK)
        raise_error(KILN_BAD_MODEL, "image_shape %s and block_shape %s must have one length, from 1 to %d",
                    shape_text(&image).chars, shape_text(&block).chars, MAX_SPATIAL_RANK);
    const Window window = window_read(op, image, block);
    const int64_t channels = divide_evenly(columns->shape.dims[1], "axis 1", shape_count(&block), "the block's size");
    expect_shape(columns, "the input", shape_with(columns->shape, 2, shape_count(&window.out)));
    const Shape shape = checked_shape(shape_insert(shape_insert(image, 0, channels), 0, columns->shape.dims[0]));

    /* Cutting an image of offsets into blocks tells where each element of the columns belongs. */
    Prim *offsets = reshape_to(p, counting(p, KILN_I64, shape_count(&shape), 0, 1),
                               shape_insert(image, 0, shape_span(&shape, 0, 2)));
    for (int i = 0; i < image.rank; i++) {
        const int axis = 1 + 2 * i;
        offsets = window_slide(p, offsets, axis, &window, i, prim_integer(p, KILN_I64, -1));
        offsets = prim_move_axis(p, offsets, axis + 1, 1 + i);
    }
    offsets = reshape_to(p, offsets, columns->shape);
    op_output(op, 0, prim_scatter(p, SCALAR_ADD, prim_fill(p, columns->type, &shape, 0), offsets, columns));
}

static const Operator operators[] = {
    {"CausalConvWithState", 2, 4, 2, .lower = lower_causal_conv},
    {"Col2Im", 3, 3, 1, .lower = lower_col2im, .note = "Up to five spatial axes."},
    {"Conv", 2, 3, 1, .lower = lower_conv, .traits = OP_PRODUCT | OP_LAYER | OP_CONVOLVES, .bf16_since = 22,
     .first_parameter = 2},
    {"ConvTranspose", 2, 3, 1, .lower = lower_conv_transpose, .traits = OP_PRODUCT | OP_LAYER | OP_CONVOLVES,
     .bf16_since = 22, .note = "Up to four spatial axes.", .first_parameter = 2},
};

const OperatorFamily convolution_family = {"Convolutions", operators, COUNT_OF(operators)};
