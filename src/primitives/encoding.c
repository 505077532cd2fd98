#include "primitives/encoding.h"

#include "base/resources.h"

int code_bits(CodeFormat format)
{
    return format == CODES_UINT4 || format == CODES_E2M1 ? 4 : 8;
}

int codes_in_word(CodeFormat format)
{
    return 32 / code_bits(format);
}

int code_tile_depth(CodeFormat format)
{
    return CODE_TILE_WORDS * codes_in_word(format);
}

int code_shift(CodeFormat format, int index)
{
    return code_bits(format) == 4 ? index / 2 * 4 + index % 2 * 16 : 8 * index;
}

int code_offset(DType type)
{
    return dtype_is_float(type) ? 0 : (int)-dtype_lowest(type);
}

Shape packed_shape(CodeFormat format, const Shape *codes)
{
    return SHAPE(ceil_div(codes->dims[0], CODE_TILE_ROWS), ceil_div(codes->dims[1], code_tile_depth(format)),
                 CODE_TILE_ROWS, CODE_TILE_WORDS);
}

void pack_codes(CodeFormat format, const Tensor *codes, const Tensor *packed)
{
    enum { TILE = CODE_TILE_ROWS * CODE_TILE_WORDS, BYTE_VALUES = 256, WORTH_THREADS = 1 << 16 };
    const int64_t rows = codes->shape.dims[0], depth = codes->shape.dims[1], steps = packed->shape.dims[1];
    const int in_word = codes_in_word(format), mask = (1 << code_bits(format)) - 1;
    uint32_t placed[8][BYTE_VALUES]; /* by a code's place in its word, and its byte */
    for (int byte = 0; byte < BYTE_VALUES; byte++) {
        const uint32_t code = format == CODES_E2M1 ? e4m3_to_fp4(byte) : (byte + code_offset(codes->type)) & mask;
        for (int i = 0; i < in_word; i++)
            placed[i][byte] = code << code_shift(format, i);
    }
#pragma omp parallel for if (with_threads(rows * depth > WORTH_THREADS))
    for (int64_t row = 0; row < rows; row++) {
        const uint8_t *from = (const uint8_t *)codes->data + row * depth;
        uint32_t *to =
            (uint32_t *)packed->data + row / CODE_TILE_ROWS * steps * TILE + row % CODE_TILE_ROWS * CODE_TILE_WORDS;
        for (int64_t word = 0; word * in_word < depth; word++) {
            const int count = (int)min_i64(in_word, depth - word * in_word);
            uint32_t bits = 0;
            for (int i = 0; i < count; i++)
                bits |= placed[i][from[word * in_word + i]];
            to[word / CODE_TILE_WORDS * TILE + word % CODE_TILE_WORDS] = bits;
        }
    }
}
