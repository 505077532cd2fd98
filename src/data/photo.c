#include "data/photo.h"

#include <math.h>

#include "data/decode.h"

enum { BORDER = 114 }; /* of a letterbox, as YOLO has it */

PhotoOptions photo_default_options(void)
{
    return (PhotoOptions){.channels = 3, .scale = 1.0F / 255, .std = {1, 1, 1}};
}

static double filter_weight(double distance, bool is_bicubic)
{
    const double x = fabs(distance);
    if (!is_bicubic)
        return fmax(0, 1 - x);
    if (x < 1)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* The stretch of a row that makes one pixel. */
typedef struct Taps {
    int64_t first, count;
    float *weights;
} Taps;

static Taps taps_around(Arena *arena, double centre, double step, int64_t width, bool is_bicubic)
{
    const double spread = fmax(step, 1), reach = is_bicubic ? 2 * spread : spread;
    Taps taps = {(int64_t)fmax(0, centre - reach + 0.5)};
    taps.count = min_i64(width, (int64_t)(centre + reach + 0.5)) - taps.first;
    taps.weights = NEW_ARRAY(arena, float, taps.count);
    float total = 0;
    for (int64_t i = 0; i < taps.count; i++)
        total += taps.weights[i] = (float)filter_weight(((double)(taps.first + i) + 0.5 - centre) / spread, is_bicubic);
    for (int64_t i = 0; i < taps.count; i++)
        taps.weights[i] /= total;
    return taps;
}

static void read_row(const Tensor *picture, int64_t y, float *row)
{
    const size_t count = 3 * picture->shape.dims[1];
    dtype_convert(row, KILN_F32, (const char *)picture->data + y * count * dtype_size(picture->type), picture->type,
                  count, false);
}

/* Filters along the rows. The result is transposed, so two calls do both axes. */
static Tensor resize_and_transpose(Arena *arena, const Tensor *from, int64_t width, bool is_bicubic)
{
    const int64_t height = from->shape.dims[0], old_width = from->shape.dims[1];
    const double step = (double)old_width / (double)width;
    Taps *taps = NEW_ARRAY(arena, Taps, width);
    for (int64_t x = 0; x < width; x++)
        taps[x] = taps_around(arena, ((double)x + 0.5) * step, step, old_width, is_bicubic);
    const Tensor sums = tensor_create(arena, KILN_F32, &SHAPE(width, height, 3));
    const float rounding = dtype_is_float(from->type) ? 0 : 0.5F; /* the conversion truncates */
    float *row = NEW_ARRAY(arena, float, 3 * old_width);
    for (int64_t y = 0; y < height; y++) {
        read_row(from, y, row);
        for (int64_t x = 0; x < width; x++) {
            for (int channel = 0; channel < 3; channel++) {
                float sum = 0;
                for (int64_t i = 0; i < taps[x].count; i++)
                    sum += taps[x].weights[i] * row[3 * (taps[x].first + i) + channel];
                ((float *)sums.data)[3 * (x * height + y) + channel] = sum + rounding;
            }
        }
    }
    return tensor_convert(arena, &sums, from->type);
}

typedef struct Extent {
    int64_t height, width;
} Extent;

static Extent scaled(Extent own, double factor, double (*to_whole)(double))
{
    const double slack = 1e-4; /* so that the side which set the factor is not rounded down */
    return (Extent){(int64_t)fmax(1, to_whole((double)own.height * factor + slack)),
                    (int64_t)fmax(1, to_whole((double)own.width * factor + slack))};
}

static Extent frame_for(Extent own, const PhotoOptions *options)
{
    if (options->height)
        return (Extent){options->height, options->width};
    if (!options->shortest_edge)
        return own;
    const double factor = options->shortest_edge / (double)min_i64(own.height, own.width);
    const double most = options->longest_edge / (double)max_i64(own.height, own.width);
    return scaled(own, options->longest_edge ? fmin(factor, most) : factor, floor);
}

static Extent fitted(Extent own, Extent frame, const PhotoOptions *options)
{
    const double down = (double)frame.height / (double)own.height, across = (double)frame.width / (double)own.width;
    if (options->fit == PHOTO_STRETCH)
        return frame;
    if (options->fit != PHOTO_CROP)
        return scaled(own, fmin(down, across), round);
    if (options->crop_share > 0)
        return scaled(own, fmax(down, across) / options->crop_share, floor);
    return scaled(own, fmax(down, across), round);
}

static float channel_of(const float *rgb, int channel, const PhotoOptions *options, bool is_whole)
{
    if (options->channels != 1)
        return rgb[options->bgr ? 2 - channel : channel];
    const double grey = rgb[1] + 0.299 * (rgb[0] - rgb[1]) + 0.114 * (rgb[2] - rgb[1]);
    return (float)(is_whole ? round(grey) : grey);
}

static Tensor framed(Arena *arena, const Tensor *picture, Extent frame, const PhotoOptions *options)
{
    const int64_t height = picture->shape.dims[0], width = picture->shape.dims[1], pixels = frame.height * frame.width;
    const int64_t top = options->fit == PHOTO_LETTERBOX_CORNER ? 0 : (frame.height - height) / 2;
    const int64_t left = options->fit == PHOTO_LETTERBOX_CORNER ? 0 : (frame.width - width) / 2;
    const int channels = options->channels == 1 ? 1 : 3;
    const Shape shape = options->channels_last ? SHAPE(1, frame.height, frame.width, channels)
                                               : SHAPE(1, channels, frame.height, frame.width);
    const Tensor tensor = tensor_create(arena, KILN_F32, &shape);
    const bool is_whole = !dtype_is_float(picture->type);
    const float per_byte = options->scaling == SCALING_OF_BYTES && picture->type == KILN_U16 ? 257 : 1;
    const float scale = options->scale / per_byte, border[] = {BORDER * per_byte, BORDER * per_byte, BORDER * per_byte};
    float *row = NEW_ARRAY(arena, float, 3 * width);
    for (int64_t y = 0; y < frame.height; y++) {
        const bool has_row = y >= top && y < top + height;
        if (has_row)
            read_row(picture, y - top, row);
        for (int64_t x = 0, at = y * frame.width; x < frame.width; x++, at++) {
            const float *rgb = has_row && x >= left && x < left + width ? row + 3 * (x - left) : border;
            for (int c = 0; c < channels; c++)
                ((float *)tensor.data)[options->channels_last ? at * channels + c : c * pixels + at] =
                    (channel_of(rgb, c, options, is_whole) * scale - options->mean[c]) / options->std[c];
        }
    }
    return tensor;
}

Status photo_read(Arena *arena, const char *path, const PhotoOptions *options, int64_t most_bytes, Tensor *tensor,
                  Error *err)
{
    Tensor picture;
    TRY(picture_decode(arena, path, most_bytes, &picture, err));
    if (options->scaling != SCALING_OF_STORED && picture.type != KILN_U8 && picture.type != KILN_U16)
        return fail(err, KILN_BAD_DATA, "%s holds %s, which has no usual range; give --scale", path,
                    dtype_name(picture.type));
    const Extent own = {picture.shape.dims[0], picture.shape.dims[1]}, frame = frame_for(own, options);
    const Extent size = fitted(own, frame, options);
    if (size.height != own.height || size.width != own.width) {
        picture = resize_and_transpose(arena, &picture, size.width, options->is_bicubic);
        picture = resize_and_transpose(arena, &picture, size.height, options->is_bicubic);
    }
    *tensor = framed(arena, &picture, frame, options);
    return KILN_OK;
}
