/* Weights as codes of 4 or 8 bits, and how those lie in a device's memory. A weight is (code - zero point) * scale,
 * where a block of neighbours along the depth shares the last two. Each row of codes is one output of a layer.
 *
 * The codes are U32 [rows / 16, steps, 16, 16]: tiles of 16 rows by 16 words, a kilobyte that one warp reads at once.
 * The parameters are floats [rows / 16, blocks, 8, 1 or 2, 2]: the scales of rows r and r + 8, then any zero points.
 * Both are padded with zeros to whole tiles. */
#pragma once

#include "base/tensor.h"

enum { CODE_TILE_ROWS = 16, CODE_TILE_WORDS = 16 };

/* Signed integers are stored plus 8 or 128, which then counts as part of their zero point. */
typedef enum CodeFormat { CODES_UINT4, CODES_UINT8, CODES_E2M1, CODES_E4M3 } CodeFormat;

typedef struct Encoding {
    CodeFormat format;
    int zero_point; /* of every block, unless the parameters have their own */
    int64_t block;
} Encoding;

int code_bits(CodeFormat format);
int codes_in_word(CodeFormat format);
/* The depth of a tile, in codes. */
int code_tile_depth(CodeFormat format);
/* Where a word holds its code number `index`. The even nibbles come first, so that one mask gives two neighbours. */
int code_shift(CodeFormat format, int index);
/* What is added to integers of that type when they are packed. */
int code_offset(DType type);

/* The shape that codes [rows, depth] are packed to. */
Shape packed_shape(CodeFormat format, const Shape *codes);
/* `codes` are I4, U4, I8, U8 or E4M3. For CODES_E2M1 they are E4M3 with the values of FP4. */
void pack_codes(CodeFormat format, const Tensor *codes, const Tensor *packed);
