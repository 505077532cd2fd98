/* The scalar operations of primitives/scalar.h, under the same names. T is the type of the last operand.
 * The generator defines APPROXIMATE where the result is too narrow to show the difference, and STORES_INT8 where
 * it is quantized. */
#pragma once

#include "base.cuh"

namespace scalar
{

#define UNARY(name) template <class T> DEVICE Held<T> name(Held<T> a)
#define BINARY(name) template <class T> DEVICE Held<T> name(Held<T> a, Held<T> b)
#define COMPARISON(name) template <class T> DEVICE u8 name(Held<T> a, Held<T> b)
#define FROM_LIBRARY(name, function) \
    UNARY(name)                      \
    {                                \
        return ::function(a);        \
    }

template <class T> constexpr bool IS_QUICK = APPROXIMATE &&T::IS_FLOAT &&SIZE<T> <= 4;

DEVICE float quick_exp2(float x)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float quick_reciprocal(float x)
{
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float quick_tanh(float x)
{
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

constexpr float LOG2_E = 1.4426950408889634F;

/* ---- Casts. To a narrow float, the caller does the rounding. ---- */

template <class To, class From> DEVICE Held<To> cast(Held<From> a)
{
    if constexpr (To::IS_FLOAT && !From::IS_FLOAT &&
                  SIZE<From> == 1) /* the instruction for bytes is four times slower */
        return __int_as_float(0x4b400000 + a) - 0x1.8p23F;
    else if constexpr (To::IS_FLOAT)
        return Held<To>(a);
    else if constexpr (To::BITS == 1)
        return a != 0;
    else if constexpr (From::IS_FLOAT)
        return a != a                         ? 0
               : a <= Held<From>(To::LOWEST)  ? To::LOWEST
               : a >= Held<From>(To::HIGHEST) ? To::HIGHEST
                                              : Held<To>(a);
    else
        return To::wrap(a);
}

/* The same for a byte that is still packed: it goes straight into the mantissa of 2^23. */
template <int N> DEVICE float float_at(const Run<I8, N> &run, int i)
{
    return __uint_as_float(__byte_perm(run.words[i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4)) - 0x1.0001p23F;
}

/* Rounded and saturated to INT8, but still a float. The instructions that convert are four times slower. */
DEVICE float code_of(float a)
{
    return __fadd_rn(__fadd_rn(a == a ? fminf(fmaxf(a, -128), 127) : 0, 0x1.8p23F), -0x1.8p23F);
}

template <class To, class From> DEVICE Held<To> bit_cast(Held<From> a)
{
    return To::widen(From::narrow(a));
}

/* ---- Functions of floats ---- */

FROM_LIBRARY(floor, floor)
FROM_LIBRARY(ceil, ceil)
FROM_LIBRARY(round, rint)
FROM_LIBRARY(sqrt, sqrt)
FROM_LIBRARY(expm1, expm1)
FROM_LIBRARY(log, log)
FROM_LIBRARY(log1p, log1p)
FROM_LIBRARY(sin, sin)
FROM_LIBRARY(cos, cos)
FROM_LIBRARY(tan, tan)
FROM_LIBRARY(asin, asin)
FROM_LIBRARY(acos, acos)
FROM_LIBRARY(atan, atan)
FROM_LIBRARY(sinh, sinh)
FROM_LIBRARY(cosh, cosh)
FROM_LIBRARY(asinh, asinh)
FROM_LIBRARY(acosh, acosh)
FROM_LIBRARY(atanh, atanh)

UNARY(exp)
{
    return IS_QUICK<T> ? quick_exp2(a * LOG2_E) : ::exp(a);
}

UNARY(tanh)
{
    return IS_QUICK<T> ? quick_tanh(a) : ::tanh(a);
}

/* The quick tanh loses the small values of the tail, but so does INT8. */
UNARY(sigmoid)
{
    if constexpr (IS_QUICK<T> && STORES_INT8)
        return 0.5F * quick_tanh(0.5F * a) + 0.5F;
    return IS_QUICK<T> ? quick_reciprocal(1 + quick_exp2(a * -LOG2_E)) : 1 / (1 + ::exp(-a));
}

/* 2a sigmoid(2a), in two instructions. */
UNARY(swish_of_half)
{
    return IS_QUICK<T> && STORES_INT8 ? fmaf(a, quick_tanh(a), a) : 2 * a * sigmoid<T>(2 * a);
}

/* The polynomial is a minimax fit, within 4e-5 before the error of tanh itself. */
UNARY(erf)
{
    const float square = fminf(a * a, 16);
    return IS_QUICK<T> ? quick_tanh(a * (1.128143F + square * (0.104081F - 0.001786F * square))) : ::erf(a);
}

/* ---- Arithmetic. Integers are computed unsigned, where overflow is defined. ---- */

#define ARITHMETIC(name, op)                                                 \
    BINARY(name)                                                             \
    {                                                                        \
        if constexpr (T::IS_FLOAT)                                           \
            return a op b;                                                   \
        else                                                                 \
            return T::BITS == 1 ? (a op b) != 0 : T::wrap(u64(a) op u64(b)); \
    }

ARITHMETIC(add, +)
ARITHMETIC(sub, -)
ARITHMETIC(mul, *)

UNARY(negate)
{
    return T::IS_FLOAT ? -a : sub<T>(0, a);
}

UNARY(abs)
{
    if constexpr (T::IS_FLOAT)
        return fabs(a);
    else
        return a < 0 ? negate<T>(a) : a;
}

BINARY(div)
{
    if constexpr (T::IS_FLOAT)
        return IS_QUICK<T> ? a * quick_reciprocal(b) : a / b;
    else
        return b == 0 ? 0 : T::IS_SIGNED && b == Held<T>(-1) ? negate<T>(a) : Held<T>(a / b);
}

BINARY(rem)
{
    if constexpr (T::IS_FLOAT)
        return fmod(a, b);
    else
        return b == 0 ? 0 : sub<T>(a, mul<T>(div<T>(a, b), b));
}

BINARY(pow)
{
    if constexpr (T::IS_FLOAT) {
        return ::pow(a, b);
    } else {
        u64 result = b >= 0 || a == 1 || a == Held<T>(-1);
        for (u64 base = a, exponent = b; exponent; exponent >>= 1, base *= base)
            result *= exponent & 1 ? base : 1;
        return T::wrap(result);
    }
}

#define EXTREME(name, op)                                                  \
    BINARY(name)                                                           \
    {                                                                      \
        if constexpr (T::IS_FLOAT && SIZE<T> <= 4 && __CUDA_ARCH__ >= 800) \
            asm(#name ".NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));          \
        else if (b op a || b != b)                                         \
            a = b;                                                         \
        return a;                                                          \
    }

EXTREME(min, <)
EXTREME(max, >)

/* Of pairs of 16-bit floats that stay packed. */
#define PAIRED_EXTREME(name)                                                           \
    template <class T> DEVICE Run<T, 2> paired_##name(Run<T, 2> a, Run<T, 2> b)        \
    {                                                                                  \
        if constexpr (__CUDA_ARCH__ < 800)                                             \
            a.words[0] = T::narrow(name<T>(a[0], b[0]), name<T>(a[1], b[1]));          \
        else if constexpr (IS_SAME<T, F16>)                                            \
            asm(#name ".NaN.f16x2 %0, %0, %1;" : "+r"(a.words[0]) : "r"(b.words[0]));  \
        else                                                                           \
            asm(#name ".NaN.bf16x2 %0, %0, %1;" : "+r"(a.words[0]) : "r"(b.words[0])); \
        return a;                                                                      \
    }

PAIRED_EXTREME(min)
PAIRED_EXTREME(max)

/* Of bytes that stay packed. In a comparison of 16 bits, the high byte decides. */
template <int N> DEVICE Run<I8, N> packed_max(Run<I8, N> a, const Run<I8, N> &b)
{
    EACH(i, N / 4)
        a.words[i] = __byte_perm(__vmaxs2(a.words[i] << 8, b.words[i] << 8), __vmaxs2(a.words[i], b.words[i]), 0x7351);
    return a;
}

/* ---- Bits and comparisons. C++ reserves the names of the logical four. ---- */

UNARY(not_)
{
    return T::wrap(~u64(a));
}
BINARY(and_)
{
    return a & b;
}
BINARY(or_)
{
    return a | b;
}
BINARY(xor_)
{
    return a ^ b;
}
BINARY(shift_left)
{
    return u64(b) < T::BITS ? T::wrap(u64(a) << b) : 0;
}
BINARY(shift_right)
{
    return u64(b) < T::BITS ? a >> b : 0;
}
COMPARISON(equal)
{
    return a == b;
}
COMPARISON(less)
{
    return a < b;
}
COMPARISON(less_equal)
{
    return a <= b;
}

template <class T> DEVICE u8 is_nan(Held<T> a)
{
    return a != a;
}

template <class T> DEVICE Held<T> select(u8 condition, Held<T> a, Held<T> b)
{
    return condition ? a : b;
}

/* `fault` is an IndexFault in pinned host memory, or null. */
DEVICE i64 check_index(char *fault, i64 index, i64 extent, i64 site)
{
    if (u64(index) < u64(extent))
        return index;
    if (fault)
        asm volatile("st.v2.u64 [%0], {%1, %2};" ::"l"(fault), "l"(index), "l"(u64(site) << 32 | u32(extent)));
    return index < 0 ? 0 : extent - 1;
}

BINARY(replace)
{
    return b;
}

} // namespace scalar
