/* From a JPEG, PNG, WebP, BMP or TIFF file to pixels. */
#pragma once

#include "base/file.h"
#include "base/tensor.h"

/* Gives the stored values as [height, width, 3], red first, in the file's own type: UINT8 for most, and UINT16 for deep
 * ones. Grey is repeated, and alpha is dropped rather than blended, as Pillow and OpenCV do. It tells the format from
 * the bytes, not the name, and turns the picture upright if its Exif data says how. */
Status picture_decode(Arena *arena, const char *path, int64_t most_bytes, Tensor *picture, Error *err);
