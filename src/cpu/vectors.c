#include "cpu/vectors.h"

#include <math.h>
#include <string.h>

#include "base/vector.h"
#include "primitives/blocks.h"

/* For x from -87 to 88, or NaN. x = k ln 2 + r, with Taylor's series for r. Adding `rounder` leaves k, with the bias of
 * an exponent, in the lowest bits. */
INLINED float bounded_exp(float x)
{
    const float ln2_high = 0.693359375F, ln2_low = -2.12194440e-4F, rounder = 0x1.8p23F + 127;
    float power = x * (float)M_LOG2E + rounder;
    const float k = power - rounder, r = x - k * ln2_high - k * ln2_low;
    uint32_t bits;
    memcpy(&bits, &power, sizeof bits);
    bits <<= 23;
    memcpy(&power, &bits, sizeof bits);
    return power * (1 + r * (1 + r * (1 / 2.F + r * (1 / 6.F + r * (1 / 24.F + r * (1 / 120.F + r * (1 / 720.F)))))));
}

INLINED float within(float x, float lowest, float highest)
{
    x = x < lowest ? lowest : x;
    return x > highest ? highest : x;
}

/* Far out it is the square of a root, which can overflow or vanish as it should. */
INLINED float quick_exp(float x)
{
    const bool is_far = fabsf(x) > 80;
    const float root = bounded_exp(is_far ? within(x / 2, -60, 60) : x);
    return is_far ? root * root : root;
}

INLINED float quick_sigmoid(float x)
{
    return (x < -87 ? 0 : 1) / (1 + bounded_exp(within(-x, -87, 87)));
}

INLINED float quick_tanh(float x)
{
    const float s = x * x,
                near_zero = x * (1 + s * (-1 / 3.F + s * (2 / 15.F + s * (-17 / 315.F + s * (62 / 2835.F)))));
    return s < 0.09F ? near_zero : copysignf(1 - 2 / (bounded_exp(within(2 * fabsf(x), 0, 40)) + 1), x);
}

/* A minimax fit of erf(x) / x in x squared, with a relative error of 2e-8 before rounding. From 3.92 on, erf rounds
 * to 1.
 */
INLINED float quick_erf(float x)
{
    const float s = x * x;
    const float above =
        1.1283791F +
        s * (0.19040701F + s * (0.0527488F + s * (3.765641e-3F + s * (2.8488348e-4F + s * 2.0500859e-6F))));
    const float below =
        1 + s * (0.50207657F + s * (0.11410934F + s * (0.014969265F + s * (1.1625418e-3F + s * 3.809174e-5F))));
    return fabsf(x) >= 3.92F ? copysignf(1, x) : within(x * above / below, -1, 1);
}

INLINED float smaller(float a, float b)
{
    return (b < a) | isnan(b) ? b : a;
}

INLINED float larger(float a, float b)
{
    return (b > a) | isnan(b) ? b : a;
}

#define EACH_ELEMENT(target, value)     \
    for (int64_t i = 0; i < count; i++) \
    (target)[i] = (value)

#define CASE(name, target, value)    \
    case SCALAR_##name:              \
        EACH_ELEMENT(target, value); \
        return true

VECTORISED static bool apply(ScalarOp op, void *out, const float *a, const float *b, const float *c, int64_t count)
{
    float *real = out;
    int64_t *truth = out;
    const int64_t *condition = (const void *)a;
    switch (op) {
        CASE(NEGATE, real, -a[i]);
        CASE(ABS, real, fabsf(a[i]));
        CASE(FLOOR, real, floorf(a[i]));
        CASE(ROUND, real, rintf(a[i]));
        CASE(SQRT, real, sqrtf(a[i]));
        CASE(EXP, real, quick_exp(a[i]));
        CASE(TANH, real, quick_tanh(a[i]));
        CASE(SIGMOID, real, quick_sigmoid(a[i]));
        CASE(ERF, real, quick_erf(a[i]));
        CASE(ADD, real, a[i] + b[i]);
        CASE(SUB, real, a[i] - b[i]);
        CASE(MUL, real, a[i] * b[i]);
        CASE(DIV, real, a[i] / b[i]);
        CASE(MIN, real, smaller(a[i], b[i]));
        CASE(MAX, real, larger(a[i], b[i]));
        CASE(EQUAL, truth, a[i] == b[i]);
        CASE(LESS, truth, a[i] < b[i]);
        CASE(LESS_EQUAL, truth, a[i] <= b[i]);
    case SCALAR_SELECT:
        for (int64_t i = 0; i < count; i++) {
            const float if_true = b[i], if_false = c[i];
            real[i] = condition[i] ? if_true : if_false;
        }
        return true;
    default:
        return false;
    }
}

/* Callers go through plain functions, because clones are always exported. */
bool vector_apply(ScalarOp op, void *out, const void *const *in, int64_t count)
{
    return apply(op, out, in[0], in[1], in[2], count);
}

static bool fits_int32(DType type)
{
    return type == KILN_I8 || type == KILN_U8 || type == KILN_I16 || type == KILN_U16 || type == KILN_I32;
}

/* How a type's integers wrap: their bits, and the sign among them if they have one. */
typedef struct Wrap {
    uint64_t mask, sign;
} Wrap;

static Wrap wrap_of(DType type)
{
    const uint64_t values = UINT64_C(1) << 8 * dtype_size(type);
    return (Wrap){values - 1, dtype_is_signed(type) ? values / 2 : 0};
}

INLINED uint64_t wrapped(uint64_t value, Wrap wrap)
{
    return ((value & wrap.mask) ^ wrap.sign) - wrap.sign;
}

VECTORISED static bool apply_integers(ScalarOp op, Wrap wrap, uint64_t *out, const uint64_t *a, const uint64_t *b,
                                      int64_t count)
{
    switch (op) {
        CASE(CAST, out, wrapped(a[i], wrap));
        CASE(ADD, out, wrapped(a[i] + b[i], wrap));
        CASE(SUB, out, wrapped(a[i] - b[i], wrap));
        CASE(MUL, out, wrapped((a[i] & UINT32_MAX) * (b[i] & UINT32_MAX), wrap));
        CASE(XOR, out, a[i] ^ b[i]);
        CASE(MIN, out, (int64_t)a[i] < (int64_t)b[i] ? a[i] : b[i]);
        CASE(MAX, out, (int64_t)a[i] > (int64_t)b[i] ? a[i] : b[i]);
    default:
        return false;
    }
}

bool vector_apply_integers(ScalarOp op, DType type, int64_t *out, const void *const *in, int64_t count)
{
    return fits_int32(type) && apply_integers(op, wrap_of(type), (uint64_t *)out, in[0], in[1], count);
}

VECTORISED static void integers_to_floats(float *out, const int64_t *in, int64_t count)
{
    EACH_ELEMENT(out, (float)(int32_t)in[i]);
}

VECTORISED static void floats_to_integers(int64_t *out, const float *in, float lowest, float highest, int64_t count)
{
    EACH_ELEMENT(out, (int32_t)(isnan(in[i]) ? 0 : within(in[i], lowest, highest)));
}

bool vector_cast(void *out, DType to, const void *in, DType from, int64_t count)
{
    const bool needs_no_rounding = to == KILN_F32 || (dtype_size(from) == 1 && (to == KILN_F16 || to == KILN_BF16));
    if (fits_int32(from) && needs_no_rounding)
        integers_to_floats(out, in, count);
    else if (fits_int32(from) && fits_int32(to))
        apply_integers(SCALAR_CAST, wrap_of(to), out, in, NULL, count);
    else if (held_type(from) == KILN_F32 && fits_int32(to) && to != KILN_I32) /* whose highest is no float */
        floats_to_integers(out, in, (float)dtype_lowest(to), (float)dtype_highest(to), count);
    else
        return false;
    return true;
}

/* Between a float's bits and an integer that sorts as it does, with NaN beyond either infinity. Compilers find the
 * extremes of integers far more quickly. */
INLINED int32_t ordered(int32_t bits)
{
    return bits ^ (bits >> 31 & INT32_MAX);
}

INLINED float float_at(int32_t place)
{
    const int32_t bits = ordered(place);
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The lanes are summed in halves. Left to itself, the compiler adds them one by one, which takes as long as a short
 * row. */
INLINED float sum_of(const float *values, int64_t count)
{
    enum { LANES = 16 };
    float lanes[LANES] = {0}, rest = 0;
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
#pragma omp simd
        for (int i = 0; i < LANES; i++)
            lanes[i] += values[at + i];
    for (; at < count; at++)
        rest += values[at];
    float quarters[4];
#pragma omp simd
    for (int i = 0; i < 4; i++)
        quarters[i] = (lanes[i] + lanes[i + 8]) + (lanes[i + 4] + lanes[i + 12]);
    return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]) + rest;
}

VECTORISED static double reduce(ScalarOp op, double total, const float *values, int64_t count)
{
    if (op == SCALAR_ADD)
        return total + sum_of(values, count);
    if (op == SCALAR_MUL) {
        for (int64_t i = 0; i < count; i++)
            total *= values[i];
        return total;
    }
    int32_t lowest = INT32_MAX, highest = INT32_MIN;
    for (int64_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        bits = ordered(bits);
        lowest = bits < lowest ? bits : lowest;
        highest = bits > highest ? bits : highest;
    }
    const float low = float_at(lowest), high = float_at(highest);
    if (isnan(low) || isnan(high))
        return NAN;
    return op == SCALAR_MAX ? larger((float)total, high) : smaller((float)total, low);
}

double vector_reduce(ScalarOp op, double total, const float *values, int64_t count)
{
    return reduce(op, total, values, count);
}

VECTORISED static bool accumulate(ScalarOp op, double *totals, const float *values, int64_t count)
{
    switch (op) {
        CASE(ADD, totals, totals[i] + values[i]);
        CASE(MUL, totals, totals[i] * values[i]);
        CASE(MIN, totals, smaller((float)totals[i], values[i]));
        CASE(MAX, totals, larger((float)totals[i], values[i]));
    default:
        return false;
    }
}

void vector_accumulate(ScalarOp op, double *totals, const float *values, int64_t count)
{
    accumulate(op, totals, values, count);
}

VECTORISED static void fill(float *out, float value, int64_t count)
{
    EACH_ELEMENT(out, value);
}

void vector_fill(float *out, float value, int64_t count)
{
    fill(out, value, count);
}

/* Weights too small to matter become zero, since subnormal ones would slow the product that follows. */
VECTORISED static bool softmax(float *values, int64_t count)
{
    const float high = (float)reduce(SCALAR_MAX, -INFINITY, values, count);
    EACH_ELEMENT(values, values[i] - high < -70 ? 0 : bounded_exp(within(values[i] - high, -70, 0)));
    const float share = 1 / sum_of(values, count);
    EACH_ELEMENT(values, values[i] * share);
    return !isnan(share);
}

bool vector_softmax(float *values, int64_t count)
{
    return softmax(values, count);
}
