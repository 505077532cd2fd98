#include "base/dtype.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/vector.h"

typedef struct TypeFacts {
    const char *name;
    int size; /* 0 if unsupported */
    bool is_float;
    double lowest, highest;
} TypeFacts;

static const TypeFacts TYPES[] = {
    [KILN_NO_TYPE] = {"undefined"},
    [KILN_F32] = {"fp32", 4, true, -FLT_MAX, FLT_MAX},
    [KILN_U8] = {"uint8", 1, false, 0, UINT8_MAX},
    [KILN_I8] = {"int8", 1, false, INT8_MIN, INT8_MAX},
    [KILN_U16] = {"uint16", 2, false, 0, UINT16_MAX},
    [KILN_I16] = {"int16", 2, false, INT16_MIN, INT16_MAX},
    [KILN_I32] = {"int32", 4, false, INT32_MIN, INT32_MAX},
    [KILN_I64] = {"int64", 8, false, -0x1p63, 0x1p63},
    [8] = {"string"},
    [KILN_BOOL] = {"bool", 1, false, 0, 1},
    [KILN_F16] = {"fp16", 2, true, -65504, 65504},
    [KILN_F64] = {"fp64", 8, true, -DBL_MAX, DBL_MAX},
    [KILN_U32] = {"uint32", 4, false, 0, UINT32_MAX},
    [KILN_U64] = {"uint64", 8, false, 0, 0x1p64},
    [14] = {"complex64"},
    [15] = {"complex128"},
    [KILN_BF16] = {"bf16", 2, true, -0x1.fep127, 0x1.fep127},
    [KILN_E4M3] = {"fp8", 1, true, -448, 448},
    [18] = {"float8e4m3fnuz"},
    [KILN_E5M2] = {"fp8e5m2", 1, true, -57344, 57344},
    [20] = {"float8e5m2fnuz"},
    [KILN_U4] = {"uint4", 1, false, 0, 15},
    [KILN_I4] = {"int4", 1, false, -8, 7},
    [23] = {"float4e2m1"},
    [24] = {"float8e8m0"},
    [25] = {"uint2"},
    [26] = {"int2"},
};

static bool is_known(int onnx_type)
{
    return onnx_type >= 0 && onnx_type < (int)(sizeof TYPES / sizeof *TYPES);
}

bool dtype_is_supported(int onnx_type)
{
    return is_known(onnx_type) && TYPES[onnx_type].size;
}

const char *dtype_name(int onnx_type)
{
    return is_known(onnx_type) ? TYPES[onnx_type].name : "unknown";
}

DType type_named(const char *name)
{
    if (!name)
        return KILN_NO_TYPE;
    for (int type = 0; type <= KILN_I4; type++)
        if (dtype_is_supported(type) && !strcmp(name, dtype_name(type)))
            return type;
    return KILN_NO_TYPE;
}

int dtype_size(DType type)
{
    return TYPES[type].size;
}

bool dtype_is_float(DType type)
{
    return TYPES[type].is_float;
}

bool dtype_has_four_bits(DType type)
{
    return type == KILN_U4 || type == KILN_I4;
}

bool dtype_is_signed(DType type)
{
    return TYPES[type].lowest < 0;
}

double dtype_lowest(DType type)
{
    return TYPES[type].lowest;
}

double dtype_highest(DType type)
{
    return TYPES[type].highest;
}

uint8_t fp4_to_e4m3(uint8_t nibble)
{
    static const uint8_t magnitudes[] = {0x00, 0x30, 0x38, 0x3c, 0x40, 0x44, 0x48, 0x4c}; /* 0, 0.5, 1 ... 6 */
    return magnitudes[nibble & 7] | (nibble & 8) << 4;
}

uint8_t e4m3_to_fp4(uint8_t byte)
{
    enum { ONE = 0x38 };
    const int magnitude = byte & 0x7f;
    return (magnitude < ONE ? magnitude != 0 : (2 + (magnitude - ONE) / 4) & 7) | (byte & 0x80) >> 4;
}

/* ---- Floats narrower than FP32. There are no branches here, so that the loops become vector code. ---- */

/* `largest`, `overflow` and `nan` are codes without a sign. */
typedef struct SmallFloat {
    int bits, mantissa_bits, bias;
    int32_t largest, overflow, nan;
} SmallFloat;

#define F16_FORMAT ((SmallFloat){16, 10, 15, 0x7bff, 0x7c00, 0x7e00})
#define E4M3_FORMAT ((SmallFloat){8, 3, 7, 0x7e, 0x7f, 0x7f})
#define E5M2_FORMAT ((SmallFloat){8, 2, 15, 0x7b, 0x7c, 0x7e})

enum { F32_MANTISSA_BITS = 23, F32_BIAS = 127, F32_INFINITY = 0x7f800000, F32_NAN = 0x7fc00000 };

INLINED uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINED float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINED uint32_t power_of_two_bits(int exponent)
{
    return (uint32_t)(exponent + F32_BIAS) << F32_MANTISSA_BITS;
}

INLINED uint32_t choose(int condition, uint32_t if_so, uint32_t otherwise)
{
    const uint32_t mask = -(uint32_t)condition;
    return (if_so & mask) | (otherwise & ~mask);
}

INLINED uint32_t shift_to_nearest_even(uint32_t bits, int shift)
{
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

INLINED uint32_t encode_small(float value, SmallFloat format, bool saturate)
{
    const int shift = F32_MANTISSA_BITS - format.mantissa_bits;
    const int32_t magnitude = (int32_t)(bits_of(value) & INT32_MAX);
    const uint32_t normal = shift_to_nearest_even(magnitude - power_of_two_bits(-format.bias), shift);
    /* The last place of `anchor` is worth one subnormal step, so the addition does the rounding. */
    const uint32_t anchor = power_of_two_bits(1 - format.bias + shift);
    const uint32_t subnormal = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
    uint32_t code = choose(magnitude < (int32_t)power_of_two_bits(1 - format.bias), subnormal, normal);
    code = choose((int32_t)code > format.largest, choose(saturate, format.largest, format.overflow), code);
    code = choose(magnitude > F32_INFINITY, format.nan, code);
    return code | bits_of(value) >> 31 << (format.bits - 1);
}

INLINED float decode_small(uint32_t code, SmallFloat format)
{
    const int32_t magnitude = (int32_t)code & ((1 << (format.bits - 1)) - 1);
    const uint32_t normal = (magnitude << (F32_MANTISSA_BITS - format.mantissa_bits)) + power_of_two_bits(-format.bias);
    const float step = float_of(power_of_two_bits(1 - format.bias - format.mantissa_bits));
    uint32_t bits = choose(magnitude < 1 << format.mantissa_bits, bits_of((float)magnitude * step), normal);
    bits = choose(magnitude > format.largest, F32_NAN, bits);
    bits = choose((magnitude == format.overflow) & (format.overflow != format.nan), F32_INFINITY, bits);
    return float_of(bits | code >> (format.bits - 1) << 31);
}

INLINED uint32_t encode_bf16(float value)
{
    const uint32_t bits = bits_of(value);
    return choose((int32_t)(bits & INT32_MAX) > F32_INFINITY, (bits | F32_NAN) >> 16, shift_to_nearest_even(bits, 16));
}

/* The body of a case: sets the `count` elements of `to`, each from the `x` of `from` at its place. */
#define MAP(ToType, FromType, expression)                  \
    _Pragma("omp simd") for (size_t i = 0; i < count; i++) \
    {                                                      \
        const FromType x = ((const FromType *)from)[i];    \
        ((ToType *)to)[i] = (ToType)(expression);          \
    }                                                      \
    return

VECTORISED static void store_floats(void *to, DType type, const float *from, size_t count, bool saturate)
{
    switch (type) {
    case KILN_F16:
        MAP(uint16_t, float, encode_small(x, F16_FORMAT, false));
    case KILN_BF16:
        MAP(uint16_t, float, encode_bf16(x));
    case KILN_E4M3:
        MAP(uint8_t, float, encode_small(x, E4M3_FORMAT, saturate));
    case KILN_E5M2:
        MAP(uint8_t, float, encode_small(x, E5M2_FORMAT, saturate));
    case KILN_F64:
        MAP(double, float, x);
    default:
        MAP(float, float, x);
    }
}

/* Exact for every type that `fits_float`. */
VECTORISED static void load_floats(float *to, const void *from, DType type, size_t count)
{
    switch (type) {
    case KILN_F16:
        MAP(float, uint16_t, decode_small(x, F16_FORMAT));
    case KILN_BF16:
        MAP(float, uint16_t, float_of((uint32_t)x << 16));
    case KILN_E4M3:
        MAP(float, uint8_t, decode_small(x, E4M3_FORMAT));
    case KILN_E5M2:
        MAP(float, uint8_t, decode_small(x, E5M2_FORMAT));
    case KILN_BOOL:
        MAP(float, uint8_t, choose(x != 0, 1, 0));
    case KILN_U4:
    case KILN_U8:
        MAP(float, uint8_t, x);
    case KILN_I4:
    case KILN_I8:
        MAP(float, int8_t, x);
    case KILN_U16:
        MAP(float, uint16_t, x);
    case KILN_I16:
        MAP(float, int16_t, x);
    default:
        MAP(float, float, x);
    }
}

static bool fits_float(DType type)
{
    return type == KILN_F32 || dtype_size(type) <= 2;
}

/* ---- Integers, by way of 64 bits. An unsigned 64-bit value keeps its bits. ---- */

VECTORISED static void load_integers(int64_t *to, const void *from, DType type, size_t count)
{
    switch (type) {
    case KILN_BOOL:
        MAP(int64_t, uint8_t, x != 0);
    case KILN_U4:
    case KILN_U8:
        MAP(int64_t, uint8_t, x);
    case KILN_I4:
    case KILN_I8:
        MAP(int64_t, int8_t, x);
    case KILN_U16:
        MAP(int64_t, uint16_t, x);
    case KILN_I16:
        MAP(int64_t, int16_t, x);
    case KILN_U32:
        MAP(int64_t, uint32_t, x);
    case KILN_I32:
        MAP(int64_t, int32_t, x);
    default:
        MAP(int64_t, int64_t, x);
    }
}

VECTORISED static void store_integers(void *to, DType type, const int64_t *from, size_t count)
{
    switch (type) {
    case KILN_BOOL:
        MAP(uint8_t, int64_t, x != 0);
    case KILN_U4:
        MAP(uint8_t, int64_t, x & 15);
    case KILN_I4:
        MAP(int8_t, int64_t, ((x & 15) ^ 8) - 8);
    case KILN_U8:
    case KILN_I8:
        MAP(uint8_t, int64_t, x);
    case KILN_U16:
    case KILN_I16:
        MAP(uint16_t, int64_t, x);
    case KILN_U32:
    case KILN_I32:
        MAP(uint32_t, int64_t, x);
    default:
        MAP(int64_t, int64_t, x);
    }
}

static int64_t clamp_to_integer(double value, DType type)
{
    if (type == KILN_BOOL)
        return value != 0;
    if (isnan(value))
        return 0;
    if (value <= dtype_lowest(type))
        return (int64_t)dtype_lowest(type);
    if (type == KILN_U64)
        return (int64_t)(value >= 0x1p64 ? UINT64_MAX : (uint64_t)value);
    if (value >= dtype_highest(type))
        return type == KILN_I64 ? INT64_MAX : (int64_t)dtype_highest(type);
    return (int64_t)value;
}

/* As clamp_to_integer, for INT8 and UINT8. */
VECTORISED static void store_bytes(void *to, float lowest, float highest, const float *from, size_t count)
{
    MAP(uint8_t, float, (int32_t)(isnan(x) ? 0 : x < lowest ? lowest : x > highest ? highest : x));
}

/* ---- Rounding twice can miss the nearest value, unless the first step rounds to odd. ---- */

static double integer_to_double(int64_t value, bool is_signed, bool to_odd)
{
    const bool negative = is_signed && value < 0;
    uint64_t magnitude = negative ? -(uint64_t)value : (uint64_t)value;
    const uint64_t spare = 0x7ff; /* the low bits that a double may have no room for */
    if (to_odd && magnitude >> DBL_MANT_DIG && magnitude & spare)
        magnitude = (magnitude & ~spare) | (spare + 1);
    return negative ? -(double)magnitude : (double)magnitude;
}

static float double_to_odd_float(double value)
{
    const float nearest = (float)value;
    if (nearest == value || isnan(value))
        return nearest;
    return float_of((bits_of(nearest) - (fabsf(nearest) > fabs(value))) | 1);
}

/* ---- Any type to any other, a block at a time ---- */

enum { BLOCK = 512 };

static void unpack_doubles(double *to, const void *from, DType type, size_t count, bool to_odd)
{
    if (type == KILN_F64) {
        memcpy(to, from, count * sizeof *to);
    } else if (fits_float(type)) {
        float floats[BLOCK];
        load_floats(floats, from, type, count);
        store_floats(to, KILN_F64, floats, count, false);
    } else {
        int64_t integers[BLOCK];
        load_integers(integers, from, type, count);
        for (size_t i = 0; i < count; i++)
            to[i] = integer_to_double(integers[i], dtype_is_signed(type), to_odd);
    }
}

static void block_to_integers(void *to, DType to_type, const void *from, DType from_type, size_t count)
{
    int64_t integers[BLOCK];
    if (dtype_is_float(from_type)) {
        double doubles[BLOCK];
        unpack_doubles(doubles, from, from_type, count, false);
        for (size_t i = 0; i < count; i++)
            integers[i] = clamp_to_integer(doubles[i], to_type);
    } else {
        load_integers(integers, from, from_type, count);
    }
    store_integers(to, to_type, integers, count);
}

static void block_to_floats(void *to, DType to_type, const void *from, DType from_type, size_t count, bool saturate)
{
    float floats[BLOCK];
    if (fits_float(from_type)) {
        load_floats(floats, from, from_type, count);
    } else {
        double doubles[BLOCK];
        unpack_doubles(doubles, from, from_type, count, true);
        for (size_t i = 0; i < count; i++)
            floats[i] = to_type == KILN_F32 ? (float)doubles[i] : double_to_odd_float(doubles[i]);
    }
    store_floats(to, to_type, floats, count, saturate);
}

static void convert_blocks(char *to, DType to_type, const char *from, DType from_type, size_t count, bool saturate)
{
    for (size_t first = 0; first < count; first += BLOCK) {
        const size_t size = count - first < BLOCK ? count - first : BLOCK;
        void *target = to + first * dtype_size(to_type);
        const void *source = from + first * dtype_size(from_type);
        uint64_t aligned[BLOCK];
        if ((uintptr_t)source % dtype_size(from_type))
            source = memcpy(aligned, source, size * dtype_size(from_type));
        if (to_type == KILN_F64)
            unpack_doubles(target, source, from_type, size, false);
        else if (dtype_is_float(to_type))
            block_to_floats(target, to_type, source, from_type, size, saturate);
        else
            block_to_integers(target, to_type, source, from_type, size);
    }
}

void dtype_convert(void *to, DType to_type, const void *from, DType from_type, size_t count, bool saturate)
{
    if (!count)
        return;
    const bool clamps_infinity = saturate && to_type == KILN_E5M2;
    if (to_type == from_type && !clamps_infinity)
        memmove(to, from, count * dtype_size(to_type));
    else if ((uintptr_t)from % dtype_size(from_type))
        convert_blocks(to, to_type, from, from_type, count, saturate);
    else if (from_type == KILN_F32 && dtype_is_float(to_type))
        store_floats(to, to_type, from, count, saturate);
    else if (to_type == KILN_F32 && fits_float(from_type))
        load_floats(to, from, from_type, count);
    else if (from_type == KILN_F32 && (to_type == KILN_I8 || to_type == KILN_U8))
        store_bytes(to, (float)dtype_lowest(to_type), (float)dtype_highest(to_type), from, count);
    else if (to_type == KILN_I64 && !dtype_is_float(from_type))
        load_integers(to, from, from_type, count);
    else if (from_type == KILN_I64 && !dtype_is_float(to_type))
        store_integers(to, to_type, from, count);
    else
        convert_blocks(to, to_type, from, from_type, count, saturate);
}
