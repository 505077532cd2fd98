#include "data/decode.h"
#include "data/orientation.h"

#include <jpeglib.h>
#include <png.h>
#include <string.h>

enum { MOST_PIXELS = 1 << 28 };

typedef struct Decoding {
    Arena *arena;
    Bytes file;
    int64_t most_bytes;
    Picture *picture;
} Decoding;

static void allocate_picture(const Decoding *decoding, size_t height, size_t width, int channels)
{
    if (height * width > MOST_PIXELS)
        raise_error(KILN_BAD_DATA, "it is %zu by %zu pixels, which is too large", width, height);
    if ((int64_t)(height * width) * channels > decoding->most_bytes)
        raise_error(KILN_UNSUPPORTED, "it is %zu by %zu pixels; --max-unpacked-bytes allows more", width, height);
    *decoding->picture = (Picture){(int)height, (int)width, arena_alloc(decoding->arena, height * width, channels)};
}

static void raise_jpeg_error(j_common_ptr jpeg)
{
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    raise_error(KILN_BAD_DATA, "it is not a whole JPEG or PNG photo: %s", message);
}

/* libjpeg would print its warnings, and fill the rest of a short file with grey. */
static void judge_jpeg_message(j_common_ptr jpeg, int level)
{
    enum { WARNING = -1 };
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    if (level == WARNING && strcasestr(message, "premature end"))
        raise_jpeg_error(jpeg);
}

static void release_jpeg(void *jpeg)
{
    jpeg_destroy_decompress(jpeg);
}

/* Adobe's CMYK, which is the only kind met in practice, is stored inverted. */
static void cmyk_to_rgb(const Picture *picture)
{
    for (size_t i = 0; i < (size_t)picture->height * picture->width; i++)
        for (int channel = 0, black = picture->rgb[4 * i + 3]; channel < 3; channel++)
            picture->rgb[3 * i + channel] = (picture->rgb[4 * i + channel] * black + 127) / 255;
}

static void decode_jpeg(const Decoding *decoding)
{
    struct jpeg_decompress_struct *jpeg = NEW(decoding->arena, struct jpeg_decompress_struct);
    jpeg->err = jpeg_std_error(NEW(decoding->arena, struct jpeg_error_mgr));
    jpeg->err->error_exit = raise_jpeg_error;
    jpeg->err->emit_message = judge_jpeg_message;
    arena_own(decoding->arena, release_jpeg, jpeg);
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, decoding->file.data, decoding->file.size);
    jpeg_save_markers(jpeg, JPEG_APP0 + 1, UINT16_MAX);
    jpeg_read_header(jpeg, true);
    const int channels = jpeg->out_color_space == JCS_CMYK ? 4 : 3;
    if (channels == 3)
        jpeg->out_color_space = JCS_RGB;
    allocate_picture(decoding, jpeg->image_height, jpeg->image_width, channels);
    jpeg_start_decompress(jpeg);
    while (jpeg->output_scanline < jpeg->output_height) {
        uint8_t *row = decoding->picture->rgb + (size_t)jpeg->output_scanline * jpeg->output_width * channels;
        jpeg_read_scanlines(jpeg, &row, 1);
    }
    if (channels == 4)
        cmyk_to_rgb(decoding->picture);
    const size_t lead = sizeof "Exif\0";
    for (jpeg_saved_marker_ptr marker = jpeg->marker_list; marker; marker = marker->next)
        if (marker->data_length > lead && !memcmp(marker->data, "Exif\0", lead))
            turn_upright(decoding->arena, decoding->picture, (Bytes){marker->data + lead, marker->data_length - lead});
}

static void release_png(void *png)
{
    png_image_free(png);
}

/* libpng's simple interface does not give it. A chunk is a length, a name, the contents and a checksum. */
static Bytes exif_of_png(Bytes file)
{
    enum { SIGNATURE = 8, FRAME = 12 };
    for (size_t at = SIGNATURE, length; at + FRAME <= file.size; at += FRAME + length) {
        length = png_get_uint_32(file.data + at);
        if (length <= file.size - at - FRAME && !memcmp(file.data + at + 4, "eXIf", 4))
            return (Bytes){file.data + at + 8, length};
    }
    return (Bytes){0};
}

/* Alpha is dropped rather than blended, as Pillow and OpenCV do. */
static void decode_png(const Decoding *decoding)
{
    png_image *png = NEW(decoding->arena, png_image);
    png->version = PNG_IMAGE_VERSION;
    arena_own(decoding->arena, release_png, png);
    if (!png_image_begin_read_from_memory(png, decoding->file.data, decoding->file.size))
        raise_error(KILN_BAD_DATA, "it is not a whole PNG photo: %s", png->message);
    png->format = PNG_FORMAT_RGBA;
    png->flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
    allocate_picture(decoding, png->height, png->width, 4);
    uint8_t *pixels = decoding->picture->rgb;
    if (!png_image_finish_read(png, NULL, pixels, 0, NULL))
        raise_error(KILN_BAD_DATA, "it is not a whole PNG photo: %s", png->message);
    for (size_t i = 0; i < (size_t)png->height * png->width; i++)
        memmove(pixels + 3 * i, pixels + 4 * i, 3);
    turn_upright(decoding->arena, decoding->picture, exif_of_png(decoding->file));
}

static Status decode(void *state, Error *err)
{
    (void)err;
    const Decoding *decoding = state;
    const bool is_png = decoding->file.size >= 8 && !png_sig_cmp(decoding->file.data, 0, 8);
    (is_png ? decode_png : decode_jpeg)(decoding);
    return KILN_OK;
}

Status picture_decode(Arena *arena, Bytes file, int64_t most_bytes, Picture *picture, Error *err)
{
    return guarded(decode, &(Decoding){arena, file, most_bytes, picture}, err);
}
