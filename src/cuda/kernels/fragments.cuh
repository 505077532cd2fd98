/* How both generations of tensor cores spread sums over a warp: a thread's d[4j + 2r + e] is column
 * 8j + 2 (lane % 4) + e of row 8r + lane / 4. */
#pragma once

constexpr int SPAN = 4 * RUN; /* the columns of four lanes' runs */

/* The shuffle tells ptxas that it is the same throughout the warp. */
DEVICE u32 warp_number()
{
    return __shfl_sync(~0U, threadIdx.x / 32, 0);
}

/* Where a column lies in a table in shared memory. Four lanes read four floats each at a time, from different banks. */
DEVICE u32 table_place(u32 column)
{
    if constexpr (RUN < 4)
        return column;
    return column / SPAN * SPAN + column % RUN / 4 * 16 + column / RUN % 4 * 4 + column % 4;
}

/* A thread's run of a span. Volatile, or ptxas would load every run's columns at once, and spill. */
DEVICE void read_table(float (&to)[RUN], u32 table, int span)
{
    EACH(i, RUN / 4)
        asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(to[4 * i]), "=f"(to[4 * i + 1]), "=f"(to[4 * i + 2]), "=f"(to[4 * i + 3])
                     : "r"(table + threadIdx.x % 4 * 16 + span * SPAN * 4 + 64 * i)
                     : "memory");
}

/* Takes a thread's share of one row of a span. With `SHUFFLES`, four lanes trade theirs so that each has eight
 * neighbouring columns; without, the right operand was put in the order that gives a run. */
template <bool SHUFFLES, int N> DEVICE void take_run(Held<Sum> (&run)[RUN], const Held<Sum> (&d)[N], int span, int row)
{
    static_assert(!SHUFFLES || RUN == 8);
    EACH(i, RUN)
        run[i] = d[2 * RUN * span + i / 2 * 4 + 2 * row + i % 2];
    _Pragma("unroll") for (int bit = 1; SHUFFLES && bit <= 2; bit *= 2)
    {
        const bool is_upper = threadIdx.x & bit;
        EACH(i, 8) {
            if (i & 2 * bit)
                continue;
            Held<Sum> &low = run[i], &high = run[i + 2 * bit];
            const Held<Sum> traded = __shfl_xor_sync(~0U, is_upper ? low : high, bit);
            low = is_upper ? traded : low;
            high = is_upper ? high : traded;
        }
    }
}
