#include "data/decode.h"

#include <string.h>

#include "base/containers.h"
#include "base/file_kinds.h"
#include "data/formats.h"

static const struct {
    size_t offset;
    const char *mark;
    void (*decode)(Decoding *decoding);
} FORMATS[] = {
    {0, "\xff\xd8", decode_jpeg}, {0, "\x89PNG", decode_png}, {8, "WEBP", decode_webp},
    {0, "BM", decode_bmp},        {0, "II", decode_tiff},     {0, "MM", decode_tiff},
};

static Status decode(void *state, Error *err)
{
    Decoding *decoding = state;
    for (int i = 0; i < COUNT_OF(FORMATS); i++) {
        const size_t offset = FORMATS[i].offset, length = strlen(FORMATS[i].mark);
        if (decoding->file.size >= offset + length && !memcmp(decoding->file.data + offset, FORMATS[i].mark, length)) {
            FORMATS[i].decode(decoding);
            return KILN_OK;
        }
    }
    return fail(err, KILN_BAD_DATA, "it is not a JPEG, PNG, WebP, BMP or TIFF photo");
}

/* Cameras store a photo as the sensor saw it. Orientations 2 to 4 are mirrorings, and 5 to 8 swap rows and columns too.
 */
static Tensor upright_rgb(Arena *arena, const Tensor *stored, int orientation)
{
    const int64_t height = stored->shape.dims[0], width = stored->shape.dims[1], pixel = stored->shape.dims[2];
    const bool swaps = orientation >= 5 && orientation <= 8;
    const bool flips_rows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    const bool flips_columns = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
    if (pixel == 3 && !swaps && !flips_rows && !flips_columns)
        return *stored;
    const int64_t row = width * pixel;
    Access from = {flips_rows * row * (height - 1) + flips_columns * (row - pixel), {0, 0, pixel >= 3}};
    from.strides[swaps] = flips_rows ? -row : row;
    from.strides[!swaps] = flips_columns ? -pixel : pixel;
    const Tensor upright =
        tensor_create(arena, stored->type, swaps ? &SHAPE(width, height, 3) : &SHAPE(height, width, 3));
    const Access to = access_dense(&upright.shape);
    copy_strided(upright.data, &to, stored->data, &from, &upright.shape, dtype_size(stored->type));
    return upright;
}

Status picture_decode(Arena *arena, const char *path, int64_t most_bytes, Tensor *picture, Error *err)
{
    Decoding decoding = {arena, path, .most_bytes = most_bytes};
    TRY(file_map(arena, path, &decoding.file, err));
    TRY(explain_wrong_file(err, add_context(err, guarded(decode, &decoding, err), "%s", path), path, decoding.file));
    *picture = upright_rgb(arena, &decoding.stored, decoding.orientation);
    return KILN_OK;
}
