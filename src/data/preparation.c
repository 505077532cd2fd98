#include "data/preparation.h"

#include <math.h>
#include <string.h>

#include "base/file.h"

enum { LONGEST_SIDE = 1 << 14 };

static const char *const SCALINGS[] = {"unknown", "bytes", "stored"};
static const char *const FITS[] = {"stretch", "crop", "letterbox", "letterbox-corner"};

/* One number for all channels, or a list of one or three. */
static bool read_channels(const json_t *value, float *channels)
{
    const size_t count = json_array_size(value);
    for (size_t i = 0; i < 3; i++) {
        const json_t *number = json_is_array(value) ? json_array_get(value, count == 1 ? 0 : i) : value;
        if (!json_is_number(number))
            return false;
        channels[i] = (float)json_number_value(number);
    }
    return count <= 3;
}

static bool is_sound(const PhotoOptions *photo)
{
    const int sides[] = {photo->height, photo->width, photo->shortest_edge, photo->longest_edge};
    for (int i = 0; i < COUNT_OF(sides); i++)
        if (sides[i] < 0 || sides[i] > 1 << 28)
            return false;
    for (int i = 0; i < 3; i++)
        if (!isfinite(photo->mean[i]) || !isnormal(photo->std[i]))
            return false;
    const bool has_share = photo->crop_share >= 0.1F && photo->crop_share <= 10;
    return isfinite(photo->scale) && !photo->height == !photo->width && (has_share || photo->crop_share == 0);
}

/* ---- In an engine ---- */

json_t *preparation_to_json(const PhotoOptions *photo)
{
    return json_pack("{ss sf s[fff] s[fff] s[ii] s[ii] ss sf sb sb}", "scaling", SCALINGS[photo->scaling], "scale",
                     photo->scale, "mean", photo->mean[0], photo->mean[1], photo->mean[2], "std", photo->std[0],
                     photo->std[1], photo->std[2], "size", photo->height, photo->width, "edges", photo->shortest_edge,
                     photo->longest_edge, "fit", FITS[photo->fit], "crop_share", photo->crop_share, "bicubic",
                     photo->is_bicubic, "bgr", photo->bgr);
}

static int place_among(const char *word, const char *const *words, int count)
{
    for (int i = 0; i < count; i++)
        if (!strcmp(word, words[i]))
            return i;
    return -1;
}

Status preparation_from_json(const json_t *saved, PhotoOptions *photo, Error *err)
{
    const char *scaling = "", *fit = "";
    json_t *mean = NULL, *std = NULL;
    double scale = 0, crop_share = 0;
    int is_bicubic = 0, bgr = 0;
    const bool is_whole =
        !json_unpack((json_t *)saved, "{ss sF so so s[ii] s[ii] ss sF sb sb}", "scaling", &scaling, "scale", &scale,
                     "mean", &mean, "std", &std, "size", &photo->height, &photo->width, "edges", &photo->shortest_edge,
                     &photo->longest_edge, "fit", &fit, "crop_share", &crop_share, "bicubic", &is_bicubic, "bgr", &bgr);
    const int scaling_at = place_among(scaling, SCALINGS, COUNT_OF(SCALINGS)),
              fit_at = place_among(fit, FITS, COUNT_OF(FITS));
    photo->scaling = scaling_at;
    photo->scale = (float)scale;
    photo->fit = fit_at;
    photo->crop_share = (float)crop_share;
    photo->is_bicubic = is_bicubic;
    photo->bgr = bgr;
    if (!is_whole || scaling_at < 0 || fit_at < 0 || !read_channels(mean, photo->mean) ||
        !read_channels(std, photo->std) || !is_sound(photo))
        return fail(err, KILN_UNSUPPORTED, "it prepares photos in a way that this kiln does not know; upgrade kiln");
    return KILN_OK;
}

/* ---- Hugging Face's ---- */

const char *preprocessor_config_of(Arena *arena, const char *model_path)
{
    const char *folder = arena_format(arena, "%.*s", (int)(basename(model_path) - model_path), model_path);
    const char *path = arena_format(arena, "%spreprocessor_config.json", folder);
    const char *whole = real_path(arena, *folder ? folder : ".");
    if (!file_exists(path) && whole && !strcmp(basename(whole), "onnx"))
        path = arena_format(arena, "%s../preprocessor_config.json", folder);
    return file_exists(path) ? path : NULL;
}

/* Null if the key is missing or null. */
static const json_t *setting(const json_t *config, const char *key)
{
    const json_t *value = json_object_get(config, key);
    return json_is_null(value) ? NULL : value;
}

/* A key that is missing has its processor's default. All of them rescale by 1/255, but their means differ. */
static Status read_scaling(const json_t *config, PhotoOptions *photo, Error *err)
{
    const json_t *mean = setting(config, "image_mean"), *factor = setting(config, "rescale_factor");
    const json_t *rescales = setting(config, "do_rescale"), *normalizes = setting(config, "do_normalize");
    const json_t *flips = setting(config, "do_flip_channel_order"); /* MobileViT's, which never normalizes */
    if (!mean && !(json_is_false(normalizes) && (rescales || setting(config, "size"))) && !flips)
        return fail(err, KILN_BAD_DATA, "it has no image_mean");
    if (factor && !json_is_number(factor))
        return fail(err, KILN_BAD_DATA, "its rescale_factor is not a number");
    photo->scaling = SCALING_OF_BYTES;
    photo->bgr = json_is_true(flips);
    if (json_is_false(rescales))
        photo->scale = 1;
    else if (factor)
        photo->scale = (float)json_number_value(factor);
    const bool is_normalized = mean && !json_is_false(normalizes);
    if (is_normalized &&
        (!read_channels(mean, photo->mean) || !read_channels(setting(config, "image_std"), photo->std)))
        return fail(err, KILN_BAD_DATA, "its image_mean and image_std must each be one number or three");
    if (json_is_true(setting(config, "rescale_offset")) || json_is_true(setting(config, "include_top")) ||
        json_is_true(setting(config, "offset")))
        return fail(err, KILN_UNSUPPORTED, "kiln does not follow its rescale_offset, offset or include_top");
    return KILN_OK;
}

/* Negative if it is text, or out of bounds. */
static int side(const json_t *value)
{
    const double length = json_number_value(value);
    return !json_is_string(value) && length >= 0 && length <= LONGEST_SIDE ? (int)length : -1;
}

/* A number, [height, width] or {"height": ..., "width": ...}. Anything else leaves zeros. */
static void read_size(const json_t *size, PhotoOptions *photo)
{
    if (json_is_object(size)) {
        photo->height = side(setting(size, "height"));
        photo->width = side(setting(size, "width"));
    } else {
        photo->height = side(json_is_array(size) ? json_array_get(size, 0) : size);
        photo->width = side(json_is_array(size) ? json_array_get(size, 1) : size);
    }
}

static void read_geometry(const json_t *config, PhotoOptions *photo)
{
    enum { PILLOW_BICUBIC = 3, CONVNEXT_STRETCHES_FROM = 384 };
    const json_t *size = json_is_false(setting(config, "do_resize")) ? NULL : setting(config, "size");
    const json_t *crop = json_is_false(setting(config, "do_center_crop")) ? NULL : setting(config, "crop_size");
    const double share = json_number_value(setting(config, "crop_pct"));
    const int shortest = side(json_is_object(size) ? setting(size, "shortest_edge") : size);
    photo->is_bicubic = json_number_value(setting(config, "resample")) == PILLOW_BICUBIC;
    read_size(crop ? crop : size, photo);
    if (share > 0) {
        photo->height = photo->width = photo->height ? photo->height : shortest;
        photo->fit = crop || shortest < CONVNEXT_STRETCHES_FROM ? PHOTO_CROP : PHOTO_STRETCH;
        photo->crop_share = (float)(photo->height / fmax(1, floor(photo->height / share)));
    } else if (crop) {
        PhotoOptions resized = {0};
        read_size(size, &resized);
        const int before = shortest ? shortest : resized.height, after = (int)min_i64(photo->height, photo->width);
        photo->fit = shortest || before != after ? PHOTO_CROP : PHOTO_STRETCH;
        photo->crop_share = before ? (float)after / (float)before : 0;
    } else if (!photo->height || setting(config, "max_size")) {
        photo->height = photo->width = 0;
        photo->shortest_edge = shortest;
        photo->longest_edge = side(json_is_object(size) ? setting(size, "longest_edge") : setting(config, "max_size"));
    }
}

Status preprocessor_config_read(Arena *arena, const char *path, PhotoOptions *photo, Error *err)
{
    json_t *config;
    TRY(json_read(arena, path, &config, err));
    *photo = photo_default_options();
    TRY(add_context(err, read_scaling(config, photo, err), "%s", path));
    read_geometry(config, photo);
    return is_sound(photo) ? KILN_OK : fail(err, KILN_BAD_DATA, "%s has a size or a number that is out of range", path);
}
