/* Photos as network inputs. */
#pragma once

#include "base/tensor.h"

typedef enum PhotoFit {
    PHOTO_STRETCH,
    PHOTO_CROP,             /* cover the frame, and keep the centre */
    PHOTO_LETTERBOX,        /* fit inside the frame, centred, and pad */
    PHOTO_LETTERBOX_CORNER, /* the same, at the top left */
} PhotoFit;

typedef enum PhotoScaling {
    SCALING_UNKNOWN,  /* nobody has said, so photos are refused */
    SCALING_OF_BYTES, /* the scale is meant for pixels of 0 to 255, and 16-bit ones are first brought to that range */
    SCALING_OF_STORED /* it multiplies whatever values the file holds */
} PhotoScaling;

/* An element is (pixel * scale - mean) / std. Mean and std go by output channel. */
typedef struct PhotoOptions {
    PhotoScaling scaling;
    float scale, mean[3], std[3];
    int height, width;               /* both zero to keep each photo's own shape */
    int shortest_edge, longest_edge; /* if set, the size of such a photo; the second is a limit */
    PhotoFit fit;
    float crop_share; /* if set, the part of the shorter side that PHOTO_CROP keeps */
    bool is_bicubic, bgr;
    int channels; /* 3, or 1 for grey */
    bool channels_last;
} PhotoOptions;

/* Own size, stretched, RGB, channels first, and from 0 to 1 once the scaling is known. */
PhotoOptions photo_default_options(void);

/* An FP32 batch of one. Resizing is antialiased, as in Pillow. */
Status photo_read(Arena *arena, const char *path, const PhotoOptions *options, int64_t most_bytes, Tensor *tensor,
                  Error *err);
