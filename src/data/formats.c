#include "data/formats.h"

#include <jpeglib.h>
#include <libexif/exif-data.h>
#include <png.h>
#include <stb_image.h>
#include <string.h>
#include <tiffio.h>
#include <webp/decode.h>
#include <webp/demux.h>

#include "base/containers.h"

static const char EXIF_LEAD[] = "Exif\0";

void *allocate_pixels(Decoding *decoding, DType type, int64_t height, int64_t width, int channels)
{
    const double most_pixels = 1 << 28, pixels = (double)height * (double)width;
    if (pixels < 1 || pixels > most_pixels)
        raise_error(KILN_BAD_DATA, "it is %ld by %ld pixels, which is too %s", width, height,
                    pixels < 1 ? "small" : "large");
    if (height * width * channels * dtype_size(type) > decoding->most_bytes)
        raise_error(KILN_UNSUPPORTED, "it is %ld by %ld pixels; --max-unpacked-bytes allows more", width, height);
    decoding->stored = tensor_create(decoding->arena, type, &SHAPE(height, width, channels));
    return decoding->stored.data;
}

static bool has_exif_lead(Bytes bytes)
{
    return bytes.size >= sizeof EXIF_LEAD && !memcmp(bytes.data, EXIF_LEAD, sizeof EXIF_LEAD);
}

/* libexif wants the lead that the data has in a JPEG file. */
void read_exif(Decoding *decoding, Bytes exif)
{
    Text whole = text_create(decoding->arena);
    if (!has_exif_lead(exif))
        text_append(&whole, EXIF_LEAD, sizeof EXIF_LEAD);
    text_append(&whole, exif.data, exif.size);
    ExifData *data = exif_data_new();
    if (!data)
        raise_error(KILN_NO_MEMORY, "out of memory");
    exif_data_unset_option(data, EXIF_DATA_OPTION_FOLLOW_SPECIFICATION); /* which would add and drop tags */
    exif_data_load_data(data, (const unsigned char *)whole.chars, whole.length);
    const ExifEntry *entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    if (entry && entry->format == EXIF_FORMAT_SHORT && entry->size >= sizeof(ExifShort))
        decoding->orientation = exif_get_short(entry->data, exif_data_get_byte_order(data));
    exif_data_unref(data);
}

/* ---- JPEG ---- */

static void raise_jpeg_error(j_common_ptr jpeg)
{
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    raise_error(KILN_BAD_DATA, "it is not a whole JPEG photo: %s", message);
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

/* Adobe's CMYK, which is the only kind met in practice, is stored inverted. The black stays, in alpha's place. */
static void cmyk_to_rgb(uint8_t *pixels, size_t size)
{
    for (uint8_t *pixel = pixels; pixel < pixels + size; pixel += 4)
        for (int channel = 0; channel < 3; channel++)
            pixel[channel] = (pixel[channel] * pixel[3] + 127) / 255;
}

void decode_jpeg(Decoding *decoding)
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
    uint8_t *pixels = allocate_pixels(decoding, KILN_U8, jpeg->image_height, jpeg->image_width, channels);
    jpeg_start_decompress(jpeg);
    while (jpeg->output_scanline < jpeg->output_height) {
        uint8_t *row = pixels + (size_t)jpeg->output_scanline * jpeg->output_width * channels;
        jpeg_read_scanlines(jpeg, &row, 1);
    }
    if (channels == 4)
        cmyk_to_rgb(pixels, tensor_bytes(&decoding->stored));
    for (jpeg_saved_marker_ptr marker = jpeg->marker_list; marker; marker = marker->next)
        if (has_exif_lead((Bytes){marker->data, marker->data_length}))
            read_exif(decoding, (Bytes){marker->data, marker->data_length});
}

/* ---- PNG ---- */

typedef struct PngReader {
    png_structp png;
    png_infop info;
    Bytes rest;
} PngReader;

static void release_png(void *resource)
{
    PngReader *reader = resource;
    png_destroy_read_struct(&reader->png, &reader->info, NULL);
}

static void raise_png_error(png_structp png, const char *message)
{
    (void)png;
    raise_error(KILN_BAD_DATA, "it is not a whole PNG photo: %s", message);
}

static void ignore_png_warning(png_structp png, const char *message)
{
    (void)png, (void)message;
}

static void feed_png(png_structp png, png_bytep to, size_t size)
{
    Bytes *rest = png_get_io_ptr(png);
    if (size > rest->size)
        png_error(png, "it is cut short");
    memcpy(to, rest->data, size);
    *rest = (Bytes){rest->data + size, rest->size - size};
}

/* libpng's simple interface would apply the file's gamma, which changes the values. */
void decode_png(Decoding *decoding)
{
    PngReader *reader = NEW(decoding->arena, PngReader);
    arena_own(decoding->arena, release_png, reader);
    png_structp png = reader->png =
        png_create_read_struct(PNG_LIBPNG_VER_STRING, NULL, raise_png_error, ignore_png_warning);
    png_infop info = reader->info = png_create_info_struct(png);
    if (!info)
        raise_error(KILN_NO_MEMORY, "out of memory");
    reader->rest = decoding->file;
    png_set_read_fn(png, &reader->rest, feed_png);
    png_read_info(png, info);
    png_set_expand(png); /* a palette, or fewer than 8 bits */
    png_set_swap(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    const uint32_t height = png_get_image_height(png, info);
    uint8_t *pixels = allocate_pixels(decoding, png_get_bit_depth(png, info) == 16 ? KILN_U16 : KILN_U8, height,
                                      png_get_image_width(png, info), png_get_channels(png, info));
    for (int pass = 0; pass < passes; pass++)
        for (uint32_t y = 0; y < height; y++)
            png_read_row(png, pixels + y * png_get_rowbytes(png, info), NULL);
    png_read_end(png, info); /* the Exif data may follow the pixels */
    png_bytep exif;
    png_uint_32 size;
    if (png_get_eXIf_1(png, info, &size, &exif))
        read_exif(decoding, (Bytes){exif, size});
}

/* ---- WebP ---- */

static void release_webp(void *chunks)
{
    WebPDemuxDelete(chunks);
}

void decode_webp(Decoding *decoding)
{
    const Bytes file = decoding->file;
    WebPBitstreamFeatures features;
    if (WebPGetFeatures(file.data, file.size, &features) != VP8_STATUS_OK)
        raise_error(KILN_BAD_DATA, "it is not a whole WebP photo");
    if (features.has_animation)
        raise_error(KILN_BAD_DATA, "it is an animation; save each frame as a file of its own");
    uint8_t *pixels = allocate_pixels(decoding, KILN_U8, features.height, features.width, 3);
    if (!WebPDecodeRGBInto(file.data, file.size, pixels, tensor_bytes(&decoding->stored), 3 * features.width))
        raise_error(KILN_BAD_DATA, "it is not a whole WebP photo");
    WebPDemuxer *chunks = WebPDemux(&(WebPData){file.data, file.size});
    arena_own(decoding->arena, release_webp, chunks);
    WebPChunkIterator exif;
    if (chunks && WebPDemuxGetChunk(chunks, "EXIF", 1, &exif))
        read_exif(decoding, (Bytes){exif.chunk.bytes, exif.chunk.size});
}

/* ---- BMP ---- */

/* stb_image takes what a file lacks as zeros, so it reads through these, which notice. */
typedef struct BmpReader {
    Bytes rest;
    bool is_cut_short;
} BmpReader;

static void skip_bmp(void *state, int size)
{
    Bytes *rest = &((BmpReader *)state)->rest;
    const size_t skipped = min_i64(max_i64(size, 0), (int64_t)rest->size);
    *rest = (Bytes){rest->data + skipped, rest->size - skipped};
}

static int feed_bmp(void *state, char *to, int room)
{
    BmpReader *reader = state;
    const int size = (int)min_i64(room, (int64_t)reader->rest.size);
    reader->is_cut_short |= !size;
    memcpy(to, reader->rest.data, size);
    skip_bmp(reader, size);
    return size;
}

static int is_bmp_over(void *state)
{
    return !((BmpReader *)state)->rest.size;
}

void decode_bmp(Decoding *decoding)
{
    static const stbi_io_callbacks callbacks = {feed_bmp, skip_bmp, is_bmp_over};
    BmpReader reader = {decoding->file};
    int width, height, channels;
    if (!stbi_info_from_callbacks(&callbacks, &(BmpReader){decoding->file}, &width, &height, &channels))
        raise_error(KILN_BAD_DATA, "it is not a whole BMP photo, or it is compressed; save it as PNG");
    void *pixels = allocate_pixels(decoding, KILN_U8, llabs(height), width, 3); /* negative if the top row is first */
    uint8_t *decoded = stbi_load_from_callbacks(&callbacks, &reader, &width, &height, &channels, 3);
    const bool is_whole = decoded && !reader.is_cut_short;
    if (is_whole)
        memcpy(pixels, decoded, tensor_bytes(&decoding->stored));
    stbi_image_free(decoded);
    if (!is_whole)
        raise_error(KILN_BAD_DATA, "it is not a whole BMP photo");
}

/* ---- TIFF ---- */

static _Noreturn void raise_tiff_error(void)
{
    raise_error(KILN_BAD_DATA, "it is not a whole TIFF photo, or not of a kind that libtiff reads; save it as PNG");
}

static void release_tiff(void *tiff)
{
    TIFFClose(tiff);
}

static int short_tag(TIFF *tiff, uint32_t tag)
{
    uint16_t value = 0;
    TIFFGetFieldDefaulted(tiff, tag, &value);
    return value;
}

static int64_t long_tag(TIFF *tiff, uint32_t tag)
{
    uint32_t value = 0;
    TIFFGetFieldDefaulted(tiff, tag, &value);
    return value;
}

/* Of samples that are grey or RGB as they stand. Others, such as a palette's, have none. */
static DType plain_tiff_type(TIFF *tiff)
{
    const int colours = short_tag(tiff, TIFFTAG_PHOTOMETRIC), channels = short_tag(tiff, TIFFTAG_SAMPLESPERPIXEL);
    const bool is_grey = colours == PHOTOMETRIC_MINISBLACK && (channels == 1 || channels == 2);
    const bool is_rgb =
        (colours == PHOTOMETRIC_MINISBLACK || colours == PHOTOMETRIC_RGB) && (channels == 3 || channels == 4);
    if (!is_grey && !is_rgb)
        return KILN_NO_TYPE;
    const int format = short_tag(tiff, TIFFTAG_SAMPLEFORMAT), bits = short_tag(tiff, TIFFTAG_BITSPERSAMPLE);
    static const char *const kinds[] = {
        [SAMPLEFORMAT_UINT] = "uint", [SAMPLEFORMAT_INT] = "int", [SAMPLEFORMAT_IEEEFP] = "fp"};
    if (format < SAMPLEFORMAT_UINT || format > SAMPLEFORMAT_IEEEFP || bits < 8)
        return KILN_NO_TYPE;
    char name[16];
    snprintf(name, sizeof name, "%s%d", kinds[format], bits);
    return type_named(name);
}

/* A strip is a tile as wide as the picture. Each holds all the channels, or one if they are stored apart. */
static void read_tiff_tiles(Decoding *decoding, TIFF *tiff)
{
    const Tensor *stored = &decoding->stored;
    const int64_t height = stored->shape.dims[0], width = stored->shape.dims[1], channels = stored->shape.dims[2];
    const bool is_tiled = TIFFIsTiled(tiff);
    const int64_t rows =
        is_tiled ? long_tag(tiff, TIFFTAG_TILELENGTH) : min_i64(height, long_tag(tiff, TIFFTAG_ROWSPERSTRIP));
    const int64_t columns = is_tiled ? long_tag(tiff, TIFFTAG_TILEWIDTH) : width;
    const int64_t together = short_tag(tiff, TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE ? 1 : channels;
    Decoding tile = *decoding;
    void *samples = allocate_pixels(&tile, stored->type, rows, columns, (int)together);
    const tmsize_t size = (tmsize_t)tensor_bytes(&tile.stored);
    uint32_t number = 0;
    for (int64_t channel = 0; channel < channels; channel += together) {
        for (int64_t y = 0; y < height; y += rows) {
            for (int64_t x = 0; x < width; x += columns) {
                if ((is_tiled ? TIFFReadEncodedTile : TIFFReadEncodedStrip)(tiff, number++, samples, size) < 0)
                    raise_tiff_error();
                const Access from = {0, {columns * together, together, 1}};
                const Access to = {(y * width + x) * channels + channel, {width * channels, channels, 1}};
                const Shape inside = SHAPE(min_i64(rows, height - y), min_i64(columns, width - x), together);
                copy_strided(stored->data, &to, samples, &from, &inside, dtype_size(stored->type));
            }
        }
    }
}

void decode_tiff(Decoding *decoding)
{
    TIFFSetErrorHandler(NULL); /* libtiff would print, and before 4.5 it has no handlers for one file */
    TIFFSetWarningHandler(NULL);
    TIFF *tiff = TIFFOpen(decoding->path, "r");
    if (!tiff)
        raise_tiff_error();
    arena_own(decoding->arena, release_tiff, tiff);
    const int64_t height = long_tag(tiff, TIFFTAG_IMAGELENGTH), width = long_tag(tiff, TIFFTAG_IMAGEWIDTH);
    const DType type = plain_tiff_type(tiff);
    decoding->orientation = short_tag(tiff, TIFFTAG_ORIENTATION);
    if (type) {
        allocate_pixels(decoding, type, height, width, short_tag(tiff, TIFFTAG_SAMPLESPERPIXEL));
        read_tiff_tiles(decoding, tiff);
    } else { /* asking for the file's own orientation leaves the rows as they are stored */
        uint32_t *pixels = allocate_pixels(decoding, KILN_U8, height, width, 4);
        if (!TIFFReadRGBAImageOriented(tiff, width, height, pixels, decoding->orientation, true))
            raise_tiff_error();
    }
    while (TIFFReadDirectory(tiff))
        if (!(long_tag(tiff, TIFFTAG_SUBFILETYPE) & (FILETYPE_REDUCEDIMAGE | FILETYPE_MASK)))
            raise_error(KILN_BAD_DATA, "it has several pages; save each as a file of its own");
}
