/* Element types, indices and memory access, for every kernel. NVRTC has no headers, so nothing else is included. */
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")
#define INFINITY __uint_as_float(0x7f800000)

struct alignas(64) TensorMap {
    u64 opaque[16];
};

/* Lets the next kernel set itself up. */
DEVICE void allow_next_kernel()
{
#if __CUDA_ARCH__ >= 900
    PTX("griddepcontrol.launch_dependents;");
#endif
}

/* Every kernel calls this before it touches a tensor, unless in an early part (see plan/plan.h). */
DEVICE void await_last_kernel()
{
#if __CUDA_ARCH__ >= 900
    PTX("griddepcontrol.wait;");
#endif
}

/* ---- Indices. The generator defines Index: 32 bits unless some tensor is too large. ---- */

/* An extent, with what it takes to divide by it in one multiplication. */
struct Extent {
    Index size;
    u32 magic, shift;
};

/* Returns rest % extent, and leaves rest / extent. */
DEVICE Index peel(Index &rest, const Extent &extent)
{
    const Index whole = rest;
    if constexpr (sizeof(Index) == 4)
        rest = (__umulhi(whole, extent.magic) + whole) >> extent.shift;
    else
        rest /= extent.size;
    return whole - rest * extent.size;
}

/* Work is numbered from 0, or with a `mirror` down from that. */
DEVICE Index mirrored(Index number, Index mirror)
{
    return abs(mirror - number);
}

/* And not negative. */
DEVICE bool is_below(Index index, Index end)
{
    return sizeof(Index) == 4 ? u32(index) < u32(end) : u64(index) < u64(end);
}

/* ---- Types. Each has the Bits that are stored, and the Held form that is computed in. ---- */

template <class Stored, class Value, int WIDTH> struct Integer {
    using Bits = Stored;
    using Held = Value;
    static constexpr int BITS = WIDTH;
    static constexpr bool IS_FLOAT = false, IS_SIGNED = Value(-1) < 0;
    static constexpr Value HIGHEST = Value(~0ULL >> (64 - WIDTH + IS_SIGNED)), LOWEST = IS_SIGNED ? ~HIGHEST : 0;
    static DEVICE Held widen(Bits bits)
    {
        return Held(bits);
    }
    static DEVICE Bits narrow(Held value)
    {
        return Bits(value);
    }
    static DEVICE Held wrap(u64 value)
    {
        constexpr int SPARE = 8 * sizeof(Value) - WIDTH;
        return Held(Held(value << SPARE) >> SPARE);
    }
};

using Bool = Integer<u8, u8, 1>;
using I4 = Integer<u8, signed char, 4>;
using U4 = Integer<u8, u8, 4>;
using I8 = Integer<u8, signed char, 8>;
using U8 = Integer<u8, u8, 8>;
using I16 = Integer<u16, short, 16>;
using U16 = Integer<u16, u16, 16>;
using I32 = Integer<u32, int, 32>;
using U32 = Integer<u32, u32, 32>;
using I64 = Integer<u64, i64, 64>;
using U64 = Integer<u64, u64, 64>;

template <class Stored, class Value> struct Float {
    using Bits = Stored;
    using Held = Value;
    static constexpr bool IS_FLOAT = true;
};

struct F64 : Float<u64, double> {
    static DEVICE double widen(u64 bits)
    {
        return __longlong_as_double(bits);
    }
    static DEVICE u64 narrow(double value)
    {
        return __double_as_longlong(value);
    }
};

struct F32 : Float<u32, float> {
    static DEVICE float widen(u32 bits)
    {
        return __uint_as_float(bits);
    }
    static DEVICE u32 narrow(float value)
    {
        return __float_as_uint(value);
    }
};

/* The narrow floats convert two at a time, the first into the low bits. */
struct F16 : Float<u16, float> {
    static DEVICE float widen(u16 bits)
    {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    static DEVICE u32 narrow(float low, float high = 0)
    {
        u32 pair;
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
        asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
            : "=r"(pair)
            : "f"(low), "f"(high));
#endif
        return pair;
    }
};

struct BF16 : Float<u16, float> {
    static DEVICE float widen(u16 bits)
    {
        return __uint_as_float(u32(bits) << 16);
    }
    static DEVICE u32 narrow(float low, float high = 0)
    {
#if __CUDA_ARCH__ >= 800
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
        return pair;
#else
        auto to_nearest_even = [](float value) {
            const u32 bits = __float_as_uint(value);
            return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        };
        return to_nearest_even(low) | to_nearest_even(high) << 16;
#endif
    }
};

/* An 8-bit float without the instruction for it: scaled so that its subnormals are FP32's, and rounded as an integer.
 */
template <int MANTISSA> DEVICE u32 encode_byte(float value, float largest, u32 overflow)
{
    constexpr int BIAS = (1 << (6 - MANTISSA)) - 1, DROPPED = 23 - MANTISSA;
    const u32 bits = __float_as_uint(fabsf(value)), sign = __float_as_uint(value) >> 31 << 7;
    const u32 normal =
        ((bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA);
    const u32 code = bits < (128 - BIAS) << 23 ? __float2int_rn(fabsf(value) * (1 << (BIAS - 1 + MANTISSA))) : normal;
    const u32 highest = (__float_as_uint(largest) >> DROPPED) - ((127 - BIAS) << MANTISSA);
    return sign | (value != value ? 0x7f : code > highest ? overflow : code);
}

/* The two low bytes of `codes`. */
DEVICE u32 e4m3_to_f16(u32 codes)
{
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"(u16(codes)));
#else
    const u32 high = __byte_perm(codes, 0, 0x1404), magnitudes = high >> 1 & 0x3f803f80;
    const u32 nans = (magnitudes + 0x00800080) & 0x40004000;
    asm("mul.f16x2 %0, %1, %2;"
        : "=r"(codes)
        : "r"((high & 0x80008000) | magnitudes | nans), "r"(0x5c005c00)); /* 256 */
#endif
    return codes;
}

template <bool SATURATES> struct FourExponentBits : Float<u8, float> {
    static DEVICE float widen(u8 bits)
    {
        return F16::widen(e4m3_to_f16(bits));
    }
    static DEVICE u32 narrow(float low, float high = 0)
    {
#if __CUDA_ARCH__ >= 890
        if constexpr (SATURATES) {
            u16 pair;
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
            return pair;
        }
#endif
        return encode_byte<3>(low, 448, 0x7f - SATURATES) | encode_byte<3>(high, 448, 0x7f - SATURATES) << 8;
    }
};

template <bool SATURATES> struct FiveExponentBits : Float<u8, float> {
    static DEVICE float widen(u8 bits)
    {
        return F16::widen(bits << 8);
    }
    static DEVICE u32 narrow(float low, float high = 0)
    {
        return encode_byte<2>(low, 57344, 0x7c - SATURATES) | encode_byte<2>(high, 57344, 0x7c - SATURATES) << 8;
    }
};

/* Floats that are stored as INT8, to the nearest and saturated. ptxas makes one instruction of each pair. */
struct RoundedI8 : Float<u8, float> {
    static DEVICE u32 narrow(float low, float high = 0, u32 above = 0)
    {
        asm("{ .reg .s32 a, b; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.pack.sat.s8.s32.b32 %0, b, a, %0; }"
            : "+r"(above)
            : "f"(low), "f"(high));
        return above;
    }
};

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;

using E4M3 = FourExponentBits<false>;
using E5M2 = FiveExponentBits<false>;
using SaturatedE4M3 = FourExponentBits<true>;
using SaturatedE5M2 = FiveExponentBits<true>;

template <class T> using Held = typename T::Held;
template <class T> constexpr int SIZE = sizeof(typename T::Bits);

template <class T> DEVICE Held<T> rounded(Held<T> value)
{
    return T::widen(T::narrow(value));
}

/* ---- Memory ---- */

template <class Word> DEVICE Word &global(const char *address)
{
    __builtin_assume(__isGlobal(address));
    return *(Word *)address;
}

/* Into L2, a line for each of the grid's first threads. */
DEVICE void fetch_lines(const char *base, Index bytes)
{
    const u64 at = (u64(blockIdx.x) * blockDim.x + threadIdx.x) * 128;
    if (at < bytes)
        PTX("prefetch.global.L2 [%0];", "l"(base + at));
}

template <class T> DEVICE Held<T> load(const char *base, i64 at)
{
    return T::widen(global<typename T::Bits>(base + at * SIZE<T>));
}

template <class T> DEVICE void store(char *base, i64 at, Held<T> value)
{
    global<typename T::Bits>(base + at * SIZE<T>) = T::narrow(value);
}

template <class T> DEVICE Held<T> load_or_zero(const char *base, u64 at, u64 count)
{
    return at < count ? load<T>(base, at) : 0;
}

/* The widest type that moves part of a run. */
template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Piece {
    u32 words[BYTES < 16 ? BYTES / 4 : 4];
};

/* N elements as they are stored, in as few registers as they fit. */
template <class T, int N> struct Run {
    static constexpr int BYTES = N * SIZE<T>, WORDS = (BYTES + 3) / 4;
    u32 words[WORDS];

    /* Higher bits may hold the next elements. */
    DEVICE auto bits(int i) const
    {
        if constexpr (SIZE<T> == 8)
            return words[2 * i] | u64(words[2 * i + 1]) << 32;
        else
            return words[i * SIZE<T> / 4] >> i * SIZE<T> % 4 * 8;
    }

    DEVICE Held<T> operator[](int i) const
    {
        return T::widen(bits(i));
    }

    DEVICE auto piece(int i) const
    {
        Piece<BYTES> piece;
        EACH(j, sizeof piece / 4)
            piece.words[j] = words[4 * i + j];
        return piece;
    }

    /* The words must start at zero. */
    DEVICE void set(int i, u64 bits)
    {
        words[i * SIZE<T> / 4] |= u32(bits) << i * SIZE<T> % 4 * 8;
        if constexpr (SIZE<T> == 8)
            words[2 * i + 1] = bits >> 32;
    }
};

/* Neighbouring elements, aligned to their size or to 16 bytes. */
template <class T, int N> DEVICE Run<T, N> load_run(const char *base, Index at)
{
    Run<T, N> run;
    const char *from = base + i64(at) * SIZE<T>;
    if constexpr (run.BYTES == 1) {
        run.words[0] = global<u8>(from);
    } else if constexpr (run.BYTES == 2) {
        run.words[0] = global<u16>(from);
    } else {
        EACH(i, (run.BYTES + 15) / 16) {
            const auto piece = global<Piece<run.BYTES>>(from + 16 * i);
            EACH(j, sizeof piece / 4)
                run.words[4 * i + j] = piece.words[j];
        }
    }
    return run;
}

/* `count` is a multiple of N. The load has no branch, so that several can be in flight. */
template <class T, int N> DEVICE Run<T, N> load_run_or_zeros(const char *base, u64 at, u64 count)
{
    Run<T, N> run = load_run<T, N>(base, at < count ? Index(at) : 0);
    EACH(i, run.WORDS)
        run.words[i] = at < count ? run.words[i] : 0;
    return run;
}

/* The even elements of such a run, or with ODD the odd ones, from the first of those. */
template <class T, int N, int ODD> DEVICE Run<T, N> load_alternate(const char *base, Index at)
{
    const Run<T, 2 *N> both = load_run<T, 2 * N>(base - ODD * SIZE<T>, at);
    Run<T, N> run = {};
    EACH(i, N)
        run.set(i, typename T::Bits(both.bits(2 * i + ODD)));
    return run;
}

/* Any others. Only the first `count` exist. */
template <class T, int N> DEVICE Run<T, N> load_apart(const char *base, Index at, Index stride, int count)
{
    Run<T, N> run = {};
    EACH(i, N)
        run.set(i, global<typename T::Bits>(base + i64(at + (i < count ? i : 0) * stride) * SIZE<T>));
    return run;
}

template <class T, int N> DEVICE Run<T, N> narrow_run(const Held<T> (&values)[N])
{
    Run<T, N> run = {};
    EACH(i, N) {
        if constexpr (IS_SAME<T, RoundedI8> && N >= 4)
            run.words[i / 4] =
                T::narrow(values[i & ~3], values[(i & ~3) + 1], T::narrow(values[(i | 3) - 1], values[i | 3]));
        else if constexpr (!T::IS_FLOAT || 2 < SIZE<T> || N == 1)
            run.set(i, typename T::Bits(T::narrow(values[i])));
        else if (i % 2 == 0)
            run.set(i, T::narrow(values[i], values[i + 1]));
    }
    return run;
}

template <class T, int N> DEVICE void store_run(char *base, Index at, const Held<T> (&values)[N])
{
    const Run<T, N> run = narrow_run<T>(values);
    char *to = base + i64(at) * SIZE<T>;
    if constexpr (run.BYTES == 1) {
        global<u8>(to) = run.words[0];
    } else if constexpr (run.BYTES == 2) {
        global<u16>(to) = run.words[0];
    } else {
        EACH(i, (run.BYTES + 15) / 16)
            global<Piece<run.BYTES>>(to + 16 * i) = run.piece(i);
    }
}

template <class T, int N>
DEVICE void store_interleaved(char *base, Index at, const Held<T> (&even)[N], const Held<T> (&odd)[N])
{
    Held<T> both[2 * N];
    EACH(i, 2 * N)
        both[i] = i % 2 ? odd[i / 2] : even[i / 2];
    store_run<T>(base, at, both);
}

template <class T, int N>
DEVICE void store_apart(char *base, Index at, Index stride, int count, const Held<T> (&values)[N])
{
    EACH(i, N)
        if (i < count)
            store<T>(base, at + i * stride, values[i]);
}
