/* From packed codes to pairs of 16-bit weights, mostly by bit logic: an integer put into the mantissa of a power of two
 * needs only a subtraction to become a float. primitives/encoding.h has the formats.
 *
 * Generated: In, the type of the weights and their parameters; FORMAT; and the ZERO_POINT of every block, or -1 if each
 * has its own. */
#pragma once

enum { CODES_UINT4, CODES_UINT8, CODES_E2M1, CODES_E4M3 };

constexpr int EIGHTS = FORMAT == CODES_UINT4 || FORMAT == CODES_E2M1 ? 4 : 2; /* of codes, in 16 bytes */
constexpr int STEP = 32 * EIGHTS, TILE_BYTES = 1024;                          /* a tile's depth, and its size */
constexpr int PARAMETER_BYTES = ZERO_POINT < 0 ? 8 : 4;                       /* of a block of two rows */
constexpr bool IS_HALF = IS_SAME<In, F16>;
constexpr u32 PAIR = 0x00010001, NEGATIVE_ZEROS = 0x8000 * PAIR, ONES = (IS_HALF ? 0x3c00 : 0x3f80) * PAIR;
constexpr u32 MAGIC = (IS_HALF ? 0x6400 : 0x4300) * PAIR; /* 1024 or 128, whose last bit counts 1 */

DEVICE u32 fused_pairs(u32 a, u32 b, u32 c)
{
    if constexpr (IS_HALF)
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

/* (word & mask) | bits. The compiler would take two instructions for two constants. */
DEVICE u32 masked_into(u32 word, u32 mask, u32 bits)
{
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}

/* Of two floats that BF16 holds exactly. */
DEVICE u32 upper_halves(float low, float high)
{
    return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

/* One block of one row. */
struct Decoder {
    u32 scales, zero_points; /* each twice */

    /* `words` holds eight codes, of which this gives 2 * pair and the next. */
    DEVICE u32 weights(const u32 *words, int pair) const
    {
        return fused_pairs(values(words, pair), scales, NEGATIVE_ZEROS);
    }

    DEVICE u32 values(const u32 *words, int pair) const
    {
        if constexpr (FORMAT == CODES_UINT4)
            return nibbles(words[0], pair);
        else if constexpr (FORMAT == CODES_UINT8)
            return bytes(words[pair / 2], pair % 2);
        else if constexpr (FORMAT == CODES_E2M1)
            return fp4(words[0] >> 4 * pair);
        else
            return fp8(words[pair / 2] >> pair % 2 * 16);
    }

    /* -(zero point + base), where the base is a pair. */
    DEVICE u32 offset(u32 base) const
    {
        return fused_pairs(zero_points, ONES | NEGATIVE_ZEROS, base | NEGATIVE_ZEROS);
    }

    /* FP16's mantissa holds two nibbles. The upper one is 16 times too large, which is cheaper to mend than a shift. */
    DEVICE u32 nibbles(u32 word, int pair) const
    {
        constexpr u32 SIXTEENTH = 0x2c00 * PAIR, SIXTY_FOUR = 0x5400 * PAIR;
        if (IS_HALF && pair % 2)
            return fused_pairs(masked_into(word >> pair / 2 * 8, 0xf0 * PAIR, MAGIC), SIXTEENTH, offset(SIXTY_FOUR));
        return fused_pairs(masked_into(word >> 4 * pair, 0xf * PAIR, MAGIC), ONES, offset(MAGIC));
    }

    /* BF16's mantissa is too short for a byte, so that goes through FP32's. */
    DEVICE u32 bytes(u32 word, int half) const
    {
        if constexpr (IS_HALF)
            return fused_pairs(__byte_perm(word, MAGIC, half ? 0x5352 : 0x5150), ONES, offset(MAGIC));
        const float base = 0x1p23F + BF16::widen(zero_points);
        auto value = [&](int byte) { return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - base; };
        return upper_halves(value(2 * half), value(2 * half + 1));
    }

    /* Its bits go to the bottom of the exponent, subnormals and all, and a power of two makes up for the bias. */
    static DEVICE u32 fp4(u32 word)
    {
        const u32 magnitudes = (word & 7 * PAIR) << (IS_HALF ? 9 : 6);
        return fused_pairs(masked_into(word << 12, NEGATIVE_ZEROS, magnitudes), (IS_HALF ? 0x7400 : 0x7e80) * PAIR,
                           NEGATIVE_ZEROS);
    }

    static DEVICE u32 fp8(u32 codes)
    {
        const u32 halves = e4m3_to_f16(codes);
        return IS_HALF ? halves : upper_halves(F16::widen(halves), F16::widen(halves >> 16));
    }
};

/* For row r of a tile, or with `half` for r + 8. */
DEVICE Decoder decoder_of(const Piece<PARAMETER_BYTES> &parameters, int half)
{
    const u32 twice = half ? 0x3232 : 0x1010, scales = __byte_perm(parameters.words[0], 0, twice);
    if constexpr (ZERO_POINT < 0)
        return {scales, __byte_perm(parameters.words[PARAMETER_BYTES / 4 - 1], 0, twice)};
    else
        return {scales, In::narrow(ZERO_POINT, ZERO_POINT)};
}
