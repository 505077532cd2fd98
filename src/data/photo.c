#include "data/photo.h"

#include <math.h>

#include "base/file_kinds.h"
#include "data/decode.h"

PhotoOptions photo_default_options(void)
{
    return (PhotoOptions){.channels = 3, .scale = 1.0F / 255, .std = {1, 1, 1}, .padding = 114};
}

/* A triangle filter along the rows, as wide as the shrinkage. The result is transposed, so two calls do both axes. */
static Picture resize_and_transpose(Arena *arena, const Picture *from, int width)
{
    const Picture to = {width, from->height, arena_alloc(arena, (size_t)width * from->height, 3)};
    const double step = (double)from->width / width, reach = fmax(step, 1);
    float *weights = NEW_ARRAY(arena, float, 2 * (size_t)reach + 3);
    for (int x = 0; x < width; x++) {
        const double centre = (x + 0.5) * step;
        const int first = (int)fmax(0, centre - reach + 0.5),
                  count = (int)fmin(from->width, centre + reach + 0.5) - first;
        float total = 0;
        for (int i = 0; i < count; i++)
            total += weights[i] = (float)fmax(0, 1 - fabs(first + i + 0.5 - centre) / reach);
        for (size_t at = 0; at < (size_t)from->height * 3; at++) {
            const uint8_t *source = from->rgb + (at / 3 * from->width + first) * 3 + at % 3;
            float sum = 0;
            for (int i = 0; i < count; i++, source += 3)
                sum += weights[i] * (float)*source;
            to.rgb[(size_t)x * from->height * 3 + at] = (uint8_t)(sum / total + 0.5F);
        }
    }
    return to;
}

static Picture fitted(Arena *arena, const Picture *picture, PhotoFit fit, int height, int width)
{
    if (fit != PHOTO_STRETCH) {
        const double down = (double)height / picture->height, across = (double)width / picture->width;
        const double scale = fit == PHOTO_CROP ? fmax(down, across) : fmin(down, across);
        height = (int)fmax(1, round(picture->height * scale));
        width = (int)fmax(1, round(picture->width * scale));
    }
    const Picture half_done = resize_and_transpose(arena, picture, width);
    return resize_and_transpose(arena, &half_done, height);
}

static float channel_of(const uint8_t *rgb, int channel, const PhotoOptions *options)
{
    if (options->channels == 1)
        return roundf(0.299F * (float)rgb[0] + 0.587F * (float)rgb[1] + 0.114F * (float)rgb[2]);
    return rgb[options->bgr ? 2 - channel : channel];
}

Status photo_read(Arena *arena, const char *path, const PhotoOptions *options, int64_t most_bytes, Tensor *tensor,
                  Error *err)
{
    Bytes file;
    Picture picture;
    TRY(file_map(arena, path, &file, err));
    TRY(explain_wrong_file(err, add_context(err, picture_decode(arena, file, most_bytes, &picture, err), "%s", path),
                           path, file));
    const int height = options->height ? options->height : picture.height, channels = options->channels == 1 ? 1 : 3;
    const int width = options->width ? options->width : picture.width;
    if (height != picture.height || width != picture.width)
        picture = fitted(arena, &picture, options->fit, height, width);
    const int top = options->fit == PHOTO_LETTERBOX_CORNER ? 0 : (height - picture.height) / 2;
    const int left = options->fit == PHOTO_LETTERBOX_CORNER ? 0 : (width - picture.width) / 2;

    const Shape shape = options->channels_last ? SHAPE(1, height, width, channels) : SHAPE(1, channels, height, width);
    *tensor = tensor_create(arena, KILN_F32, &shape);
    const uint8_t border[] = {options->padding, options->padding, options->padding};
    const int64_t pixels = (int64_t)height * width;
    for (int64_t at = 0; at < pixels; at++) {
        const int64_t y = at / width - top, x = at % width - left;
        const bool is_inside = y >= 0 && y < picture.height && x >= 0 && x < picture.width;
        const uint8_t *rgb = is_inside ? picture.rgb + (y * picture.width + x) * 3 : border;
        for (int c = 0; c < channels; c++)
            ((float *)tensor->data)[options->channels_last ? at * channels + c : c * pixels + at] =
                (channel_of(rgb, c, options) * options->scale - options->mean[c]) / options->std[c];
    }
    return KILN_OK;
}
