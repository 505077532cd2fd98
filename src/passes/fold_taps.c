/* Convolutions of very few channels, whose pixels are too short for tensor cores to load one at a time. */
#include "ops/compose.h"
#include "passes/passes.h"

enum { ALIGNMENT = 16, LONGEST_ROW = 128, MOST_CHANNELS = 32 };

/* An image as places in a stored tensor: one access for the pixels, and an offset for each channel. */
typedef struct Pixels {
    Prim *stored;
    Access access;
    int64_t offsets[MOST_CHANNELS], channels;
} Pixels;

static bool add_channels(Pixels *pixels, Prim *piece)
{
    Access access = piece->kind == PRIM_VIEW ? piece->attr.view : access_dense(&piece->shape);
    Prim *stored = piece->kind == PRIM_VIEW ? piece->in[0] : piece;
    for (int64_t i = 0; i < piece->shape.dims[3]; i++)
        pixels->offsets[pixels->channels++] = access.offset + i * access.strides[3];
    access.offset = access.strides[3] = 0;
    const bool agrees = !pixels->stored || (stored == pixels->stored && access_equal(&access, &pixels->access));
    pixels->stored = stored;
    pixels->access = access;
    return agrees;
}

/* Whether the image is a concatenation of slices of one tensor, as in a space-to-depth. */
static bool add_slices(Program *p, Pixels *pixels, Prim *x)
{
    const Prim *concat = x->kind == PRIM_VIEW ? x->in[0] : x;
    if (concat->kind != PRIM_CONCAT || concat->shape.rank != 4 || prim_move_axis(p, x, 3, concat->attr.axis) != concat)
        return false;
    for (int i = 0; i < concat->in_count; i++)
        if (!add_channels(pixels, prim_move_axis(p, concat->in[i], concat->attr.axis, 3)))
            return false;
    return true;
}

static Pixels pixels_of(Program *p, Prim *x)
{
    Pixels sliced = {0}, whole = {0};
    if (add_slices(p, &sliced, x))
        return sliced;
    add_channels(&whole, x);
    return whole;
}

/* An offset that reads as zero. */
static Prim *nowhere(Program *p)
{
    return prim_integer(p, KILN_I64, INT64_C(1) << 61);
}

/* [width, channels], and far outside for the padding. */
static Prim *offset_table(Program *p, const Pixels *pixels, int64_t columns, int64_t before, Shape shape)
{
    Prim *pieces[2 * MOST_CHANNELS];
    Prim *starts = prim_binary(p, SCALAR_MUL, prim_iota(p, &SHAPE(columns, 1), 0),
                               prim_integer(p, KILN_I64, pixels->access.strides[2]));
    for (int i = 0; i < shape.dims[1]; i++)
        pieces[i] = prim_binary(p, SCALAR_ADD, starts,
                                i < pixels->channels ? prim_integer(p, KILN_I64, pixels->offsets[i]) : nowhere(p));
    Prim *rows[] = {prim_broadcast(p, nowhere(p), &SHAPE(before, shape.dims[1])),
                    prim_concat(p, pieces, (int)shape.dims[1], 1),
                    prim_broadcast(p, nowhere(p), &SHAPE(shape.dims[0] - before - columns, shape.dims[1]))};
    return prim_concat(p, rows, COUNT_OF(rows), 0);
}

/* One gather does the layout, the padding and the model's first cast, so the image is read once. */
static Prim *gather_pixels(Program *p, const Prim *x, Pixels pixels, Prim *offsets)
{
    pixels.access.strides[2] = 0;
    const Prim *stored = pixels.stored;
    const bool is_cast = is_map(stored, SCALAR_CAST) || is_map(stored, SCALAR_CAST_STRICT);
    const bool skips_cast = is_cast && stored->in[0]->kind == PRIM_INPUT;
    const Shape shape = SHAPE(x->shape.dims[0], x->shape.dims[1], offsets->shape.dims[0], offsets->shape.dims[1]);
    Prim *gathered = prim_gather(p, skips_cast ? stored->in[0] : pixels.stored, offsets, &shape, &pixels.access);
    return skips_cast ? prim_rebuild(p, stored, &gathered) : gathered;
}

/* Lengthens the last axis with copies of a number. */
static Prim *lengthened(Program *p, Prim *x, int64_t length, Prim *number)
{
    return pad_axis(p, x, (int)x->shape.rank - 1, 0, length - from_last(&x->shape, 0), number);
}

/* The last spatial axis of a convolution. */
typedef struct Row {
    int64_t taps, stride, before, width, outputs; /* the width includes the padding */
} Row;

/* Pixels are padded until each window starts on 16 bytes, and the windows overlap. */
static Prim *overlapping_windows(Program *p, Prim *x, const Row *row, int64_t channels)
{
    const Pixels pixels = pixels_of(p, x);
    x = gather_pixels(p, x, pixels,
                      offset_table(p, &pixels, x->shape.dims[2], row->before, SHAPE(row->width, channels)));
    Access windows = access_dense(&x->shape);
    windows.strides[2] *= row->stride;
    return prim_view(p, x, &SHAPE(x->shape.dims[0], x->shape.dims[1], row->outputs, row->taps * channels), &windows);
}

/* Each window is copied whole, and padded to `length`. */
static Prim *separate_windows(Program *p, Prim *x, const Row *row, int64_t length)
{
    const Pixels pixels = pixels_of(p, x);
    const int64_t channels = x->shape.dims[3];
    Prim *offsets = offset_table(p, &pixels, x->shape.dims[2], row->before, SHAPE(row->width, channels));
    offsets =
        prim_view(p, offsets, &SHAPE(row->outputs, row->taps * channels), &(Access){0, {row->stride * channels, 1}});
    return gather_pixels(p, x, pixels, lengthened(p, offsets, length, nowhere(p)));
}

/* A row of taps is read as one pixel. Its copy takes whichever form is smaller. Not in one dimension, where the
 * table of offsets would be larger than the signal. */
Prim *fold_taps(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_CONV || prim->shape.rank < 4 || prim->shape.rank > 5 || prim->attr.conv.phases[0])
        return prim;
    Program *p = r->p;
    Prim *x = prim->in[0], *w = prim->in[1];
    Convolution conv = prim->attr.conv;
    const int axis = (int)x->shape.rank - 2, i = axis - 1;
    const int64_t size = dtype_size(x->type), given = from_last(&x->shape, 0);
    const Row row = {w->shape.dims[axis], conv.strides[i], conv.pads_before[i],
                     round_up(conv.pads_before[i] + x->shape.dims[axis] + conv.pads_after[i], conv.strides[i]),
                     prim->shape.dims[axis]};
    if (size > 2 || conv.groups > 1 || conv.dilations[i] > 1 || row.taps == 1 || !w->is_constant ||
        given * size % ALIGNMENT == 0 || given > MOST_CHANNELS)
        return prim;
    int64_t channels = given;
    while (row.stride * channels * size % ALIGNMENT)
        channels++;
    const int64_t whole = round_up(row.taps * given, ALIGNMENT / size);
    const bool are_separate = whole <= row.stride * channels;
    const int64_t length = are_separate ? whole : row.taps * channels;
    if (length * size > LONGEST_ROW)
        return prim;

    Prim *zero = prim_number(p, w->type, 0);
    Shape image = x->shape, filters = w->shape;
    x = prim_reshape(p, x, &SHAPE(image.dims[0], shape_span(&image, 1, axis), image.dims[axis], given));
    x = are_separate ? separate_windows(p, x, &row, length) : overlapping_windows(p, x, &row, channels);
    w = lengthened(p, w, are_separate ? given : channels, zero);
    filters.dims[axis] = 1;
    filters.dims[axis + 1] = row.taps * from_last(&w->shape, 0);
    w = lengthened(p, prim_reshape(p, w, &filters), length, zero);
    image.dims[axis] = row.outputs;
    image.dims[axis + 1] = length;
    conv.strides[i] = 1;
    conv.pads_before[i] = conv.pads_after[i] = 0;
    return prim_conv(p, prim_reshape(p, x, &image), w, &conv, prim->type);
}
