/* What decode.c asks of each format's library. These raise their errors. */
#pragma once

#include "base/file.h"
#include "base/tensor.h"

typedef struct Decoding {
    Arena *arena;
    const char *path;
    Bytes file;
    int64_t most_bytes;
    Tensor stored;   /* [height, width, channels]: grey or RGB, either with or without alpha */
    int orientation; /* as Exif numbers it, from 1 to 8; zero if there is none */
} Decoding;

/* Makes `stored`, and gives its data. */
void *allocate_pixels(Decoding *decoding, DType type, int64_t height, int64_t width, int channels);
/* Sets `orientation`. Damaged data leaves it as it is. */
void read_exif(Decoding *decoding, Bytes exif);

void decode_jpeg(Decoding *decoding);
void decode_png(Decoding *decoding);
void decode_webp(Decoding *decoding);
void decode_bmp(Decoding *decoding);
void decode_tiff(Decoding *decoding);
