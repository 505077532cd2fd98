/* The matrix instructions of every GPU since Turing, where a warp multiplies what it holds in registers, and the copies
 * that feed them. */
#pragma once
#include "fragments.cuh"

/* ---- Copies to shared memory, of BYTES that are aligned to that. Those from `used` on become zero. ---- */

template <int BYTES, bool KEEPS_IN_L1> DEVICE void start_copy(u32 to, const char *from, int used)
{
#if __CUDA_ARCH__ >= 800
    if constexpr (KEEPS_IN_L1 || BYTES < 16)
        PTX("cp.async.ca.shared.global [%0], [%1], %3, %2;", "r"(to), "l"(from), "r"(used), "n"(BYTES));
    else
        PTX("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;", "r"(to), "l"(from), "r"(used));
#else /* Turing has no cp.async, so the piece goes through registers at once. */
    Piece<BYTES> piece = {};
    if (used)
        piece = global<Piece<BYTES>>(from);
    EACH(i, BYTES / 4)
        piece.words[i] &= __funnelshift_lc(~0U, 0, max(0, 8 * (used - 4 * i)));
    *(Piece<BYTES> *)__cvta_shared_to_generic(to) = piece;
#endif
}

DEVICE void end_copy_group()
{
#if __CUDA_ARCH__ >= 800
    PTX("cp.async.commit_group;");
#endif
}

/* Until no more than that many of this thread's groups are on their way. */
template <int GROUPS> DEVICE void await_copies()
{
#if __CUDA_ARCH__ >= 800
    PTX("cp.async.wait_group %0;", "n"(GROUPS));
#endif
}

/* ---- Fragments ---- */

/* Four tiles of 8 rows by 16 bytes. Lane 8t + r gives the address of row r of tile t. */
template <bool TRANSPOSES = false> DEVICE void load_fragments(u32 (&to)[4], u32 from)
{
    if constexpr (TRANSPOSES)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from)
                     : "memory");
}

/* ---- 16 rows by 8 columns by 32 bytes of depth, added to d[0] to d[3] ---- */

#define WARP_MMA(kind, constraint, a, b0, b1)                                           \
    asm("mma.sync.aligned.m16n8" kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
        "{%0, %1, %2, %3};"                                                             \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])        \
        : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"(b0), "r"(b1))

#if __CUDA_ARCH__ >= 800
DEVICE void warp_mma(F16, float *d, const u32 *a, u32 b0, u32 b1)
{
    WARP_MMA("k16.row.col.f32.f16.f16.f32", "+f", a, b0, b1);
}

DEVICE void warp_mma(BF16, float *d, const u32 *a, u32 b0, u32 b1)
{
    WARP_MMA("k16.row.col.f32.bf16.bf16.f32", "+f", a, b0, b1);
}

DEVICE void warp_mma(I8, int *d, const u32 *a, u32 b0, u32 b1)
{
    WARP_MMA("k32.row.col.s32.s8.s8.s32", "+r", a, b0, b1);
}

/* The instruction alone would truncate. */
DEVICE u32 to_tf32(u32 bits)
{
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}

DEVICE void warp_mma(F32, float *d, const u32 *a, u32 b0, u32 b1)
{
    const u32 rounded[] = {to_tf32(a[0]), to_tf32(a[1]), to_tf32(a[2]), to_tf32(a[3])};
    WARP_MMA("k8.row.col.f32.tf32.tf32.f32", "+f", rounded, to_tf32(b0), to_tf32(b1));
}

/* FP32 as the sum of two TF32 numbers. The instruction's own truncation gives the high one. */
struct SplitF32 : F32 {
};

DEVICE u32 low_half(u32 bits)
{
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xffffe000));
}

/* The product of the low halves is left out, as under 2^-20 of the whole. Tensor cores truncate their sums, which
 * would add up along the depth, so each step starts from zero. */
DEVICE void warp_mma(SplitF32, float *sums, const u32 *a, u32 b0, u32 b1)
{
    const u32 low[] = {low_half(a[0]), low_half(a[1]), low_half(a[2]), low_half(a[3])};
    float d[4] = {};
    WARP_MMA("k8.row.col.f32.tf32.tf32.f32", "+f", low, b0, b1);
    WARP_MMA("k8.row.col.f32.tf32.tf32.f32", "+f", a, low_half(b0), low_half(b1));
    WARP_MMA("k8.row.col.f32.tf32.tf32.f32", "+f", a, b0, b1);
    EACH(i, 4)
        sums[i] += d[i];
}

#else /* Turing's instructions are smaller, and have neither BF16 nor TF32. */
DEVICE void warp_mma(F16, float *d, const u32 *a, u32 b0, u32 b1)
{
    EACH(half, 2)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
}

DEVICE void warp_mma(I8, int *d, const u32 *a, u32 b0, u32 b1)
{
    EACH(quarter, 4)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(d[quarter % 2 * 2]), "+r"(d[quarter % 2 * 2 + 1])
            : "r"(a[quarter]), "r"(quarter / 2 ? b1 : b0));
}
#endif

/* Without FP8 instructions the same values go through FP16 ones. Hopper's own mma.sync does no better. */
DEVICE void warp_mma(E4M3, float *d, const u32 *a, u32 b0, u32 b1)
{
#if __CUDA_ARCH__ >= 890 && __CUDA_ARCH__ != 900
    WARP_MMA("k32.row.col.f32.e4m3.e4m3.f32", "+f", a, b0, b1);
#else
    EACH(half, 2) {
        const u32 low = a[2 * half], high = a[2 * half + 1], b = half ? b1 : b0;
        const u32 wide[] = {e4m3_to_f16(low), e4m3_to_f16(high), e4m3_to_f16(low >> 16), e4m3_to_f16(high >> 16)};
        warp_mma(F16{}, d, wide, e4m3_to_f16(b), e4m3_to_f16(b >> 16));
    }
#endif
}
