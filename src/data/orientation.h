/* Cameras store a photo as the sensor saw it, and note in its Exif data which way is up. */
#pragma once

#include "data/decode.h"

/* `exif` starts at its TIFF header. Damaged data leaves the picture as it is. */
void turn_upright(Arena *arena, Picture *picture, Bytes exif);
