/* JPEG and PNG photos as network inputs. */
#pragma once

#include "base/tensor.h"

typedef enum PhotoFit {
    PHOTO_STRETCH,
    PHOTO_CROP,             /* cover the frame, and keep the centre */
    PHOTO_LETTERBOX,        /* fit inside the frame, centred, and pad */
    PHOTO_LETTERBOX_CORNER, /* the same, at the top left */
} PhotoFit;

/* An element is (pixel * scale - mean) / std, with pixels from 0 to 255. Mean and std go by output channel. */
typedef struct PhotoOptions {
    int height, width; /* both zero to keep each photo's own size */
    int channels;      /* 3, or 1 for grey */
    PhotoFit fit;
    bool bgr, channels_last;
    float scale, mean[3], std[3];
    uint8_t padding; /* the pixel value of a letterbox's borders */
} PhotoOptions;

/* Own size, stretched, RGB, channels first, from 0 to 1, and borders of 114. */
PhotoOptions photo_default_options(void);

/* An FP32 batch of one. Resizing is bilinear and antialiased, as in Pillow. */
Status photo_read(Arena *arena, const char *path, const PhotoOptions *options, int64_t most_bytes, Tensor *tensor,
                  Error *err);
