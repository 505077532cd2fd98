#include "primitives/blocks.h"

#include <string.h>
#include <tgmath.h>

DType held_type(DType type)
{
    return dtype_is_float(type) && type != KILN_F64 ? KILN_F32 : scalar_type(type);
}

#define CASE(name, target, value)           \
    case SCALAR_##name:                     \
        for (int64_t i = 0; i < count; i++) \
            (target)[i] = (value);          \
        break

// NOLINTBEGIN(bugprone-macro-parentheses): Real is a type
#define DEFINE_APPLY_REAL(name, Real)                                                     \
    static void name(ScalarOp op, void *out, const Real *a, const Real *b, int64_t count) \
    {                                                                                     \
        Real *real = out;                                                                 \
        int64_t *truth = out;                                                             \
        switch (op) {                                                                     \
            CASE(NEGATE, real, -a[i]);                                                    \
            CASE(ABS, real, fabs(a[i]));                                                  \
            CASE(IS_NAN, truth, isnan(a[i]) != 0);                                        \
            CASE(FLOOR, real, floor(a[i]));                                               \
            CASE(CEIL, real, ceil(a[i]));                                                 \
            CASE(ROUND, real, rint(a[i]));                                                \
            CASE(SQRT, real, sqrt(a[i]));                                                 \
            CASE(EXP, real, exp(a[i]));                                                   \
            CASE(EXPM1, real, expm1(a[i]));                                               \
            CASE(LOG, real, log(a[i]));                                                   \
            CASE(LOG1P, real, log1p(a[i]));                                               \
            CASE(TANH, real, tanh(a[i]));                                                 \
            CASE(SIGMOID, real, (Real)(1 / (1 + exp(-(double)a[i]))));                    \
            CASE(ERF, real, erf(a[i]));                                                   \
            CASE(SIN, real, sin(a[i]));                                                   \
            CASE(COS, real, cos(a[i]));                                                   \
            CASE(TAN, real, tan(a[i]));                                                   \
            CASE(ASIN, real, asin(a[i]));                                                 \
            CASE(ACOS, real, acos(a[i]));                                                 \
            CASE(ATAN, real, atan(a[i]));                                                 \
            CASE(SINH, real, sinh(a[i]));                                                 \
            CASE(COSH, real, cosh(a[i]));                                                 \
            CASE(ASINH, real, asinh(a[i]));                                               \
            CASE(ACOSH, real, acosh(a[i]));                                               \
            CASE(ATANH, real, atanh(a[i]));                                               \
            CASE(ADD, real, a[i] + b[i]);                                                 \
            CASE(SUB, real, a[i] - b[i]);                                                 \
            CASE(MUL, real, a[i] * b[i]);                                                 \
            CASE(DIV, real, a[i] / b[i]);                                                 \
            CASE(REM, real, fmod(a[i], b[i]));                                            \
            CASE(POW, real, pow(a[i], b[i]));                                             \
            CASE(MIN, real, b[i] < a[i] || isnan(b[i]) ? b[i] : a[i]);                    \
            CASE(MAX, real, b[i] > a[i] || isnan(b[i]) ? b[i] : a[i]);                    \
            CASE(EQUAL, truth, a[i] == b[i]);                                             \
            CASE(LESS, truth, a[i] < b[i]);                                               \
            CASE(LESS_EQUAL, truth, a[i] <= b[i]);                                        \
        default:                                                                          \
            break;                                                                        \
        }                                                                                 \
    }
// NOLINTEND(bugprone-macro-parentheses)

DEFINE_APPLY_REAL(apply_float, float)
DEFINE_APPLY_REAL(apply_double, double)

static uint64_t quotient(uint64_t a, uint64_t b, bool is_signed)
{
    if (!b)
        return 0;
    if (!is_signed)
        return a / b;
    return (int64_t)b == -1 ? -a : (uint64_t)((int64_t)a / (int64_t)b);
}

static uint64_t integer_power(uint64_t base, uint64_t exponent, bool is_signed)
{
    if (is_signed && (int64_t)exponent < 0 && base != 1 && (int64_t)base != -1)
        return 0;
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1)
            result *= base;
    return result;
}

static uint64_t shift_right(uint64_t a, uint64_t bits, bool is_signed)
{
    return is_signed ? (uint64_t)((int64_t)a >> bits) : a >> bits;
}

static unsigned bit_width(DType type)
{
    if (type == KILN_BOOL)
        return 1;
    return type == KILN_I4 || type == KILN_U4 ? 4 : 8 * dtype_size(type);
}

static void wrap(uint64_t *values, DType type, int64_t count)
{
    const unsigned spare = 64 - bit_width(type);
    const bool is_signed = dtype_is_signed(type);
    if (!spare)
        return;
    for (int64_t i = 0; i < count; i++)
        values[i] = shift_right(values[i] << spare, spare, is_signed);
}

static void apply_integer(ScalarOp op, DType type, uint64_t *out, const uint64_t *a, const uint64_t *b, int64_t count)
{
    const bool is_signed = dtype_is_signed(type);
    const unsigned width = bit_width(type);
    const uint64_t sign = (uint64_t)is_signed << 63; /* flipping it puts signed numbers in unsigned order */
    switch (op) {
        CASE(NEGATE, out, -a[i]);
        CASE(ABS, out, a[i] & sign ? -a[i] : a[i]);
        CASE(NOT, out, ~a[i]);
        CASE(IS_NAN, out, 0);
        CASE(ADD, out, type == KILN_BOOL ? a[i] | b[i] : a[i] + b[i]);
        CASE(SUB, out, a[i] - b[i]);
        CASE(MUL, out, a[i] * b[i]);
        CASE(DIV, out, quotient(a[i], b[i], is_signed));
        CASE(REM, out, b[i] ? a[i] - quotient(a[i], b[i], is_signed) * b[i] : 0);
        CASE(POW, out, integer_power(a[i], b[i], is_signed));
        CASE(MIN, out, (b[i] ^ sign) < (a[i] ^ sign) ? b[i] : a[i]);
        CASE(MAX, out, (b[i] ^ sign) > (a[i] ^ sign) ? b[i] : a[i]);
        CASE(AND, out, a[i] & b[i]);
        CASE(OR, out, a[i] | b[i]);
        CASE(XOR, out, a[i] ^ b[i]);
        CASE(SHIFT_LEFT, out, b[i] < width ? a[i] << b[i] : 0);
        CASE(SHIFT_RIGHT, out, b[i] < width ? shift_right(a[i], b[i], is_signed) : 0);
        CASE(EQUAL, out, a[i] == b[i]);
        CASE(LESS, out, (a[i] ^ sign) < (b[i] ^ sign));
        CASE(LESS_EQUAL, out, (a[i] ^ sign) <= (b[i] ^ sign));
    default:
        break;
    }
    wrap(out, type, count);
}

static inline void choose(char *out, const int64_t *condition, const char *a, const char *b, int64_t count, int size)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(out + i * size, (condition[i] ? a : b) + i * size, size);
}

void block_check_indices(int64_t *out, const void *const *in, int64_t count, IndexFault *fault)
{
    const int64_t *indices = in[0], *extents = in[1], *sites = in[2];
    int64_t outside = -1;
    for (int64_t i = count - 1; i >= 0; i--) {
        out[i] = indices[i] < 0 ? 0 : indices[i] < extents[i] ? indices[i] : extents[i] - 1;
        if (out[i] != indices[i])
            outside = i;
    }
    if (outside >= 0 && fault) {
#pragma omp critical
        if (!fault->site)
            *fault = (IndexFault){indices[outside], (uint32_t)extents[outside], (uint32_t)sites[outside]};
    }
}

void block_apply(ScalarOp op, DType type, void *out, const void *const *in, int64_t count)
{
    const DType held = held_type(type);
    const void *last = in[scalar_operand_count(op) - 1];
    if (op == SCALAR_SELECT && held == KILN_F32)
        choose(out, in[0], in[1], last, count, 4);
    else if (op == SCALAR_SELECT)
        choose(out, in[0], in[1], last, count, 8);
    else if (op == SCALAR_CHECK_INDEX)
        block_check_indices(out, in, count, NULL);
    else if (held == KILN_F32)
        apply_float(op, out, in[0], last, count);
    else if (held == KILN_F64)
        apply_double(op, out, in[0], last, count);
    else
        apply_integer(op, type, out, in[0], last, count);
}

static inline void collect(char *to, const char *from, int64_t stride, int64_t count, int size)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * size, from + i * stride * size, size);
}

/* Constant sizes turn each memcpy into one move. */
void block_collect(void *to, const void *from, int64_t stride, int64_t count, int size)
{
    if (stride == 1)
        memcpy(to, from, count * size);
    else if (size == 1)
        collect(to, from, stride, count, 1);
    else if (size == 2)
        collect(to, from, stride, count, 2);
    else if (size == 4)
        collect(to, from, stride, count, 4);
    else
        collect(to, from, stride, count, 8);
}
