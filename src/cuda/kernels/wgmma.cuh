/* Hopper's matrix instructions. Addresses in shared memory are 32-bit offsets.
 * Generated: MMA_N (the width of a product), MMA_KIND and MMA_TAIL (its types and flags, as PTX spells them), and
 * MMA_SUM (the constraint of an accumulator). */
#pragma once
#include "fragments.cuh"
#include "tma.cuh"

/* The loader's warpgroup hands its registers to those that multiply. */
template <int KEPT = 24> DEVICE void give_up_registers()
{
    PTX("setmaxnreg.dec.sync.aligned.u32 %0;", "n"(KEPT));
}

template <int COUNT> DEVICE void take_registers()
{
    PTX("setmaxnreg.inc.sync.aligned.u32 %0;", "n"(COUNT));
}

/* ---- Matrix products ---- */

/* A tile whose rows are as long as its swizzle. Adding to it moves by 16 bytes. */
template <int ROW_BYTES = 128> DEVICE u64 descriptor(u32 address)
{
    constexpr u64 EIGHT_ROWS = 8 * ROW_BYTES / 16, SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
    return (address & 0x3ffff) >> 4 | EIGHT_ROWS << 16 | EIGHT_ROWS << 32 | SWIZZLE << 62;
}

DEVICE void mma_begin()
{
    PTX("wgmma.fence.sync.aligned;");
}
DEVICE void mma_commit()
{
    PTX("wgmma.commit_group.sync.aligned;");
}

template <int STILL_RUNNING> DEVICE void mma_wait()
{
    PTX("wgmma.wait_group.sync.aligned %0;", "n"(STILL_RUNNING));
}

/* PTX wants every accumulator named. NAMES_n and SUMS_n list those of a product n wide, and AFTER_n what follows. */
// clang-format off
#define TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define NAMES_8 "%0,%1,%2,%3"
#define NAMES_16 NAMES_8 ",%4,%5,%6,%7"
#define NAMES_24 NAMES_16 ",%8,%9,%10,%11"
#define NAMES_32 NAMES_24 ",%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_104 NAMES_96 ",%48,%49,%50,%51"
#define NAMES_112 NAMES_104 ",%52,%53,%54,%55"
#define NAMES_128 NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_160 NAMES_128 ",%64,%65,%66,%67,%68,%69" TEN(7)
#define NAMES_192 NAMES_160 TEN(8) ",%90,%91,%92,%93,%94,%95"
#define NAMES_256 NAMES_128 ",%64,%65,%66,%67,%68,%69" TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
    ",%120,%121,%122,%123,%124,%125,%126,%127"
#define AFTER_8 "%4, %5", "%6"
#define AFTER_16 "%8, %9", "%10"
#define AFTER_24 "%12, %13", "%14"
#define AFTER_32 "%16, %17", "%18"
#define AFTER_48 "%24, %25", "%26"
#define AFTER_64 "%32, %33", "%34"
#define AFTER_80 "%40, %41", "%42"
#define AFTER_96 "%48, %49", "%50"
#define AFTER_104 "%52, %53", "%54"
#define AFTER_112 "%56, %57", "%58"
#define AFTER_128 "%64, %65", "%66"
#define AFTER_160 "%80, %81", "%82"
#define AFTER_192 "%96, %97", "%98"
#define AFTER_256 "%128, %129", "%130"
#define FOUR(i) MMA_SUM(d[i]), MMA_SUM(d[i + 1]), MMA_SUM(d[i + 2]), MMA_SUM(d[i + 3])
#define EIGHT(i) FOUR(i), FOUR(i + 4)
#define SUMS_8 FOUR(0)
#define SUMS_16 EIGHT(0)
#define SUMS_24 SUMS_16, FOUR(8)
#define SUMS_32 SUMS_16, EIGHT(8)
#define SUMS_48 SUMS_32, EIGHT(16)
#define SUMS_64 SUMS_48, EIGHT(24)
#define SUMS_80 SUMS_64, EIGHT(32)
#define SUMS_96 SUMS_80, EIGHT(40)
#define SUMS_104 SUMS_96, FOUR(48)
#define SUMS_112 SUMS_96, EIGHT(48)
#define SUMS_128 SUMS_112, EIGHT(56)
#define SUMS_160 SUMS_128, EIGHT(64), EIGHT(72)
#define SUMS_192 SUMS_160, EIGHT(80), EIGHT(88)
#define SUMS_256 SUMS_128, EIGHT(64), EIGHT(72), EIGHT(80), EIGHT(88), EIGHT(96), EIGHT(104), EIGHT(112), EIGHT(120)
#define MMA_TEXT(n, operands, adds) "{ .reg .pred p; setp.ne.u32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
    MMA_KIND " {" NAMES_##n "}, " operands ", p" MMA_TAIL "; }"
#define MMA_EXPANDED(n, ...) asm volatile(MMA_TEXT(n, __VA_ARGS__) : SUMS_##n : "l"(a), "l"(b), "r"(adds))
#define MMA_OF_WIDTH(n) MMA_EXPANDED(n, AFTER_##n)
#define MMA(n) MMA_OF_WIDTH(n)
// clang-format on

#ifdef MMA_N
/* 64 rows by MMA_N columns by 32 bytes of depth, 16 rows to a warp. With `adds` zero it overwrites the sums. */
DEVICE void mma(Held<Sum> (&d)[MMA_N / 2], u64 a, u64 b, u32 adds)
{
    MMA(MMA_N);
}
#endif

/* The same for a kernel with products of several widths. */
template <int N> DEVICE void mma_of_width(Held<Sum> *d, u64 a, u64 b, u32 adds)
{
#define IF_WIDTH(n)       \
    if constexpr (N == n) \
        MMA(n);           \
    else
    IF_WIDTH(8)
    IF_WIDTH(16)
    IF_WIDTH(24)
    IF_WIDTH(32)
    IF_WIDTH(48)
    IF_WIDTH(64)
    IF_WIDTH(80)
    IF_WIDTH(96) IF_WIDTH(112) IF_WIDTH(128) IF_WIDTH(160) IF_WIDTH(192) static_assert(N < 0, "it lacks this width");
}

/* Keeps the compiler from moving uses of the sums above the wait for them. */
template <int N> DEVICE void pin(Held<Sum> (&d)[N])
{
    EACH(i, N)
        asm volatile("" : MMA_SUM(d[i])::"memory");
}
