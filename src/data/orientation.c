#include "data/orientation.h"

#include "base/tensor.h"

enum { ORIENTATION_TAG = 0x112, ENTRY_BYTES = 12 };

/* Zero past the end. */
static size_t number_at(Bytes exif, size_t at, size_t size)
{
    size_t number = 0;
    for (size_t i = 0; at + size <= exif.size && i < size; i++)
        number = number << 8 | exif.data[at + (exif.data[0] == 'M' ? i : size - 1 - i)];
    return number;
}

static size_t orientation_of(Bytes exif)
{
    const size_t directory = number_at(exif, 4, 4);
    for (size_t i = 0; i < number_at(exif, directory, 2); i++)
        if (number_at(exif, directory + 2 + i * ENTRY_BYTES, 2) == ORIENTATION_TAG)
            return number_at(exif, directory + 2 + i * ENTRY_BYTES + 8, 2);
    return 1;
}

/* Orientations 2 to 4 are mirrorings, and 5 to 8 swap rows and columns too. */
void turn_upright(Arena *arena, Picture *picture, Bytes exif)
{
    const size_t orientation = orientation_of(exif);
    if (orientation < 2 || orientation > 8)
        return;
    const bool swaps = orientation > 4,
               flips_rows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7,
               flips_columns = orientation == 2 || orientation == 3 || orientation >= 7;
    const int64_t row = 3 * (int64_t)picture->width;
    Access from = {flips_rows * row * (picture->height - 1) + flips_columns * (row - 3), {0, 0, 1}};
    from.strides[swaps] = flips_rows ? -row : row;
    from.strides[!swaps] = flips_columns ? -3 : 3;
    const Shape shape = swaps ? SHAPE(picture->width, picture->height, 3) : SHAPE(picture->height, picture->width, 3);
    const Access to = access_dense(&shape);
    const Picture upright = {(int)shape.dims[0], (int)shape.dims[1], arena_alloc(arena, shape_count(&shape), 1)};
    copy_strided(upright.rgb, &to, picture->rgb, &from, &shape, 1);
    *picture = upright;
}
