/* Sliding windows, as convolutions and pools describe them, and the channels-last layout in which both are lowered. */
#pragma once

#include "ops/algebra.h"

typedef enum AutoPad { PAD_AS_GIVEN, PAD_SAME_UPPER, PAD_SAME_LOWER, PAD_NOT } AutoPad;

/* Each shape has one extent for each spatial axis. */
typedef struct Window {
    Shape in, taps, out;
    Convolution steps;
    AutoPad auto_pad;
} Window;

/* Between [N, C, spatial...] and [N, spatial..., C]. */
Prim *channels_last(Program *p, Prim *x);
Prim *channels_first(Program *p, Prim *x);
/* The axes after the first two. */
Shape spatial_axes(const Prim *x);
/* [first, spatial..., last], checked. */
Shape shape_around(int64_t first, Shape spatial, int64_t last);

/* Fills `values` from an attribute of `count` integers, none below `lowest`, or with `lowest` if it is missing. */
void read_per_axis(const Op *op, const char *name, int64_t count, int64_t lowest, int64_t *values);
/* The attribute kernel_shape, which is required. */
Shape read_kernel_shape(const Op *op, int64_t rank);
/* The attributes alone: `out` is not set, and auto_pad is not applied. */
Window window_attributes(const Op *op, Shape in, Shape taps);
/* The attributes, and the padding and output extents that follow from them. */
Window window_read(const Op *op, Shape in, Shape taps);
/* From the first tap to the last. */
int64_t window_span(const Window *window, int i);

/* Pads `axis` of x, which is the window's spatial axis i, as far as the taps reach. */
Prim *window_pad(Program *p, Prim *x, int axis, const Window *window, int i, Prim *fill);
/* Replaces `axis` of x, which is the window's spatial axis i, by [out, taps]. Taps outside x read as `fill`. */
Prim *window_slide(Program *p, Prim *x, int axis, const Window *window, int i, Prim *fill);

/* Checks x [N, C, spatial...] against the filters w [F, C / groups, taps...], and reads their window. */
Window convolution_window(const Op *op, const Prim *x, const Prim *w);

/* For INT8 codes with channels last: the INT32 sum of those that each result of a convolution reads. Its last axis has
 * an extent of 1, unless there are groups. */
Prim *window_totals(Program *p, Prim *image, const Shape *filters, const Convolution *steps);
