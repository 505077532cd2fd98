#include "ops/window.h"

#include <inttypes.h>

Prim *channels_last(Program *p, Prim *x)
{
    return prim_move_axis(p, x, 1, (int)x->shape.rank - 1);
}

Prim *channels_first(Program *p, Prim *x)
{
    return prim_move_axis(p, x, (int)x->shape.rank - 1, 1);
}

Shape spatial_axes(const Prim *x)
{
    return shape_remove(shape_remove(x->shape, 0), 0);
}

Shape shape_around(int64_t first, Shape spatial, int64_t last)
{
    return checked_shape(shape_insert(shape_insert(spatial, (int)spatial.rank, last), 0, first));
}

/* The upper limit keeps the product of any two values in range. */
static int64_t checked_setting(const char *name, int64_t value, int64_t lowest)
{
    if (value < lowest || value > INT32_MAX)
        raise_error(KILN_BAD_MODEL, "%s holds %" PRId64 ", but its values must be from %" PRId64 " to %d", name, value,
                    lowest, INT32_MAX);
    return value;
}

void read_per_axis(const Op *op, const char *name, int64_t count, int64_t lowest, int64_t *values)
{
    const Ints given = op_attribute_ints(op, name);
    if (given.count != 0 && given.count != count)
        raise_error(KILN_BAD_MODEL, "%s has %d values, but the input's rank calls for %" PRId64, name, given.count,
                    count);
    for (int i = 0; i < count; i++)
        values[i] = given.count ? checked_setting(name, given.items[i], lowest) : lowest;
}

Shape read_kernel_shape(const Op *op, int64_t rank)
{
    if (op_attribute_ints(op, "kernel_shape").count == 0)
        raise_error(KILN_BAD_MODEL, "the attribute kernel_shape is missing");
    Shape taps = {.rank = rank};
    read_per_axis(op, "kernel_shape", rank, 1, taps.dims);
    return checked_shape(taps);
}

Window window_attributes(const Op *op, Shape in, Shape taps)
{
    static const char *const auto_pads[] = {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", NULL};
    if (op_attribute_ints(op, "kernel_shape").count) {
        const Shape declared = read_kernel_shape(op, in.rank);
        if (!shape_equal(&declared, &taps))
            raise_error(KILN_BAD_MODEL, "kernel_shape is %s, but the filters' is %s", shape_text(&declared).chars,
                        shape_text(&taps).chars);
    }
    Window window = {.in = in, .taps = taps, .out.rank = in.rank, .steps.groups = op_count(op, "group", 1)};
    /* Some exporters write an empty string for the default. */
    if (*node_string(op->node, "auto_pad", ""))
        window.auto_pad = (AutoPad)op_choice(op, "auto_pad", auto_pads);
    int64_t pads[2 * MAX_SPATIAL_RANK] = {0};
    if (window.auto_pad == PAD_AS_GIVEN)
        read_per_axis(op, "pads", 2 * in.rank, 0, pads);
    read_per_axis(op, "strides", in.rank, 1, window.steps.strides);
    read_per_axis(op, "dilations", in.rank, 1, window.steps.dilations);
    for (int i = 0; i < in.rank; i++) {
        checked_setting("the window's shape", taps.dims[i], 1);
        window.steps.pads_before[i] = pads[i];
        window.steps.pads_after[i] = pads[in.rank + i];
    }
    return window;
}

int64_t window_span(const Window *window, int i)
{
    return (window->taps.dims[i] - 1) * window->steps.dilations[i] + 1;
}

static void pad_to_same_size(Window *window, int i)
{
    const int64_t in = window->in.dims[i], stride = window->steps.strides[i];
    const int64_t total = max_i64(0, (ceil_div(in, stride) - 1) * stride + window_span(window, i) - in);
    window->steps.pads_before[i] = window->auto_pad == PAD_SAME_UPPER ? total / 2 : total - total / 2;
    window->steps.pads_after[i] = total - window->steps.pads_before[i];
}

static int64_t count_places(const Window *window, int i, bool rounds_up)
{
    const int64_t stride = window->steps.strides[i], span = window_span(window, i);
    const int64_t input_end = window->steps.pads_before[i] + window->in.dims[i];
    const int64_t padded = checked_add(input_end, window->steps.pads_after[i]);
    const int64_t room = padded - span + (rounds_up ? stride - 1 : 0);
    if (room < 0)
        raise_error(KILN_BAD_MODEL, "the window spans %" PRId64 ", but axis %d has only %" PRId64 " with its padding",
                    span, i + 2, padded);
    const int64_t last = room / stride;
    /* Rounding up never adds a window that starts after the input. */
    return rounds_up && last * stride >= input_end ? last : last + 1;
}

Window window_read(const Op *op, Shape in, Shape taps)
{
    Window window = window_attributes(op, in, taps);
    const bool keeps_size = window.auto_pad == PAD_SAME_UPPER || window.auto_pad == PAD_SAME_LOWER;
    for (int i = 0; i < in.rank; i++) {
        if (keeps_size)
            pad_to_same_size(&window, i);
        window.out.dims[i] = count_places(&window, i, !keeps_size && node_int(op->node, "ceil_mode", 0));
    }
    window.out = checked_shape(window.out);
    return window;
}

Prim *window_pad(Program *p, Prim *x, int axis, const Window *window, int i, Prim *fill)
{
    const int64_t before = window->steps.pads_before[i];
    const int64_t covered = checked_add((window->out.dims[i] - 1) * window->steps.strides[i], window_span(window, i));
    return pad_axis(p, x, axis, before, max_i64(0, covered - before - window->in.dims[i]), fill);
}

Prim *window_slide(Program *p, Prim *x, int axis, const Window *window, int i, Prim *fill)
{
    const int64_t out = window->out.dims[i], taps = window->taps.dims[i];
    x = window_pad(p, x, axis, window, i, fill);
    const Shape shape = checked_shape(shape_insert(shape_with(x->shape, axis, out), axis + 1, taps));
    const Shape source = shape_insert(x->shape, axis + 1, 1);
    Access access = access_dense(&source);
    const int64_t unit = access.strides[axis];
    access.strides[axis] = out > 1 ? unit * window->steps.strides[i] : 0;
    access.strides[axis + 1] = taps > 1 ? unit * window->steps.dilations[i] : 0;
    return prim_view(p, x, &shape, &access);
}

Window convolution_window(const Op *op, const Prim *x, const Prim *w)
{
    if (x->shape.rank < 3 || x->shape.rank > MAX_IMAGE_RANK || x->shape.rank != w->shape.rank)
        raise_error(KILN_BAD_MODEL, "the input %s and the filters %s must have one rank, from 3 to %d",
                    shape_text(&x->shape).chars, shape_text(&w->shape).chars, MAX_IMAGE_RANK);
    const Window window = window_read(op, spatial_axes(x), spatial_axes(w));
    const int64_t groups = window.steps.groups;
    divide_evenly(w->shape.dims[0], "the number of filters", groups, "group");
    if (x->shape.dims[1] != checked_mul(w->shape.dims[1], groups))
        raise_error(KILN_BAD_MODEL,
                    "the input has %" PRId64 " channels, but filters %s in %" PRId64 " group(s) take %" PRId64,
                    x->shape.dims[1], shape_text(&w->shape).chars, groups, w->shape.dims[1] * groups);
    return window;
}

Prim *window_totals(Program *p, Prim *image, const Shape *filters, const Convolution *steps)
{
    const Shape one_for_each_group = shape_with(*filters, 0, steps->groups);
    Prim *totals = prim_conv(p, image, prim_fill(p, KILN_I8, &one_for_each_group, 1), steps, KILN_I32);
    if (steps->groups == 1)
        return totals;
    const int last = (int)totals->shape.rank - 1;
    const Shape by_group = shape_insert(totals->shape, last + 1, filters->dims[0] / steps->groups);
    return reshape_to(p, prim_broadcast(p, unsqueeze(p, totals, last + 1), &by_group),
                      shape_with(totals->shape, last, filters->dims[0]));
}
