/* Convolutions of very few channels, whose pixels are too short for tensor cores to load one at a time. */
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

/* [width, channels], and far outside for the padding. */
static Prim *offset_table(Program *p, const Pixels *pixels, int64_t columns, int64_t before, Shape shape)
{
    Prim *nowhere = prim_integer(p, KILN_I64, INT64_C(1) << 61), *pieces[2 * MOST_CHANNELS];
    Prim *starts = prim_binary(p, SCALAR_MUL, prim_iota(p, &SHAPE(columns, 1), 0),
                               prim_integer(p, KILN_I64, pixels->access.strides[2]));
    for (int i = 0; i < shape.dims[1]; i++)
        pieces[i] = prim_binary(p, SCALAR_ADD, starts,
                                i < pixels->channels ? prim_integer(p, KILN_I64, pixels->offsets[i]) : nowhere);
    Prim *rows[] = {prim_broadcast(p, nowhere, &SHAPE(before, shape.dims[1])),
                    prim_concat(p, pieces, (int)shape.dims[1], 1),
                    prim_broadcast(p, nowhere, &SHAPE(shape.dims[0] - before - columns, shape.dims[1]))};
    return prim_concat(p, rows, COUNT_OF(rows), 0);
}

/* One gather does the layout, the padding and the model's first cast, so the image is read once. */
static Prim *padded_image(Program *p, Prim *x, int64_t before, int64_t width, int64_t channels)
{
    Pixels pixels = pixels_of(p, x);
    Prim *offsets = offset_table(p, &pixels, x->shape.dims[2], before, SHAPE(width, channels));
    pixels.access.strides[2] = 0;
    const Prim *stored = pixels.stored;
    const bool is_cast = is_map(stored, SCALAR_CAST) || is_map(stored, SCALAR_CAST_STRICT);
    const bool skips_cast = is_cast && stored->in[0]->kind == PRIM_INPUT;
    Prim *padded = prim_gather(p, skips_cast ? stored->in[0] : pixels.stored, offsets,
                               &SHAPE(x->shape.dims[0], x->shape.dims[1], width, channels), &pixels.access);
    return skips_cast ? prim_rebuild(p, stored, &padded) : padded;
}

static Prim *padded_filters(Program *p, Prim *w, int64_t channels)
{
    Shape rest = w->shape;
    rest.dims[3] = channels - w->shape.dims[3];
    return prim_concat(p, (Prim *[]){w, prim_fill(p, w->type, &rest, 0)}, 2, 3);
}

/* A row of taps is read as one pixel of an image whose pixels overlap, each starting on 16 bytes. */
Prim *fold_taps(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_CONV || prim->shape.rank != 4 || prim->attr.conv.phases[0])
        return prim;
    Program *p = r->p;
    Prim *x = prim->in[0], *w = prim->in[1];
    Convolution conv = prim->attr.conv;
    const int64_t size = dtype_size(x->type), taps = w->shape.dims[2], given = x->shape.dims[3];
    int64_t channels = given;
    while (conv.strides[1] * channels * size % ALIGNMENT)
        channels++;
    if (size > 2 || conv.groups > 1 || conv.dilations[1] > 1 || taps == 1 || !w->is_constant ||
        given * size % ALIGNMENT == 0 || given > MOST_CHANNELS || taps * channels * size > LONGEST_ROW)
        return prim;
    const int64_t width = round_up(conv.pads_before[1] + x->shape.dims[2] + conv.pads_after[1], conv.strides[1]);
    x = padded_image(p, x, conv.pads_before[1], width, channels);
    Access rows = access_dense(&x->shape);
    rows.strides[2] *= conv.strides[1];
    x = prim_view(p, x, &SHAPE(x->shape.dims[0], x->shape.dims[1], prim->shape.dims[2], taps * channels), &rows);
    w = prim_reshape(p, padded_filters(p, w, channels), &SHAPE(w->shape.dims[0], w->shape.dims[1], 1, taps * channels));
    conv.strides[1] = 1;
    conv.pads_before[1] = conv.pads_after[1] = 0;
    return prim_conv(p, x, w, &conv, prim->type);
}
