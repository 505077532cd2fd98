/* From a JPEG or PNG file to pixels. */
#pragma once

#include "base/file.h"

typedef struct Picture {
    int height, width;
    uint8_t *rgb; /* row by row */
} Picture;

/* Tells the format from the bytes, not the name, and turns the picture upright if its Exif data says how. */
Status picture_decode(Arena *arena, Bytes file, int64_t most_bytes, Picture *picture, Error *err);
