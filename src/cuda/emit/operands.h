/* The operands of products and convolutions on tensor cores: how they must lie, and how weights are packed. */
#pragma once

#include "cuda/emit/draft.h"

enum { PACKED_GROUP = 32 };

/* Along the width (0), the height (1) or the third axis (2). One that a convolution lacks has an extent of 1. */
Window window_along(const Kernel *kernel, int direction);
/* Why TMA cannot walk a convolution's windows; null if it can, and for a product. */
const char *window_refusal(const Kernel *kernel);
/* Why depthwise.cu cannot run a depthwise convolution, or null. */
const char *depthwise_refusal(const Problem *problem);
bool depthwise_wants_layout(const Problem *problem, int operand, Access *layout);
/* The largest power of two of channels that every pixel is aligned to, and has a multiple of. */
int64_t aligned_channels(const Operand *image);
/* args.width and height, and in elements x_pitch, y_pitch and image_pitch. A sequence is an image of one row. */
void add_image_layout(Draft *draft, const Operand *x);
/* Neighbouring groups are joined, with zeros between their weights, until they fill aligned tiles. How many are left.
 */
int64_t merged_groups(const Kernel *convolution);
bool product_wants_layout(const Problem *problem, int operand, Access *layout);

bool is_packable(const Plan *plan, const Kernel *kernel);
Tensor pack_weights(Arena *arena, const Draft *draft);
uint64_t packed_key(const Draft *draft);
/* With its depth last, and packed if the draft says so. */
Operand right_operand(const Draft *draft);
/* For attention: whether the copy engine can read an operand, whose batch it sees as two axes. */
bool find_tiles(const Kernel *kernel, int which, TileSource *tiles);
int64_t inner_batches(const Kernel *kernel);
/* What the loader of wgmma.cu needs, for stages `depth` bytes deep. */
void add_tile_sources(Draft *draft, int depth, int rows, int columns);
/* Of those, args.right alone. */
void add_right_tiles(Draft *draft, int depth, int columns);
/* The load of the first whole tensor that the epilogue reads and the copy engine can fetch, or null. Its rows have one
 * axis, or an image's three. */
const Step *find_residual(const Kernel *kernel, int axes, TileSource *tiles);
/* HAS_RESIDUAL and args.residual: that tensor, unless `rows` is 0. With one axis a box has that many rows; with three
 * it is a square of that side. */
void add_residual(Draft *draft, int axes, int rows, int columns);
