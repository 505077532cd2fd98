/* What PRIM_SAMPLE reads: a plane of pixels, between which it interpolates. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* How a coordinate says where it is. The last two go from -1 to 1. */
typedef enum Coordinates {
    IN_PIXELS,
    BETWEEN_CENTRES, /* of the first pixel and the last */
    BETWEEN_EDGES,
} Coordinates;

/* Rows come first, then columns. It has no padding. */
typedef struct Plane {
    int64_t extents[2], strides[2];
    int64_t coordinates;
} Plane;

/* In pixels, a place is coordinate * scale + shift. */
float plane_scale(const Plane *plane, int axis);
float plane_shift(const Plane *plane, int axis);

/* One of the four pixels around a place. One outside the plane reads as zero. */
typedef struct Corner {
    int64_t offset;
    float weight;
    bool is_inside;
} Corner;

void find_corners(const Plane *plane, float y, float x, Corner corners[4]);
