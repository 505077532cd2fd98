/* The moments that one product leaves for the norm that is folded into the next: [spans of columns, rows] of them. */
#pragma once

#include "base.cuh"

struct alignas(8) Moments {
    float sum, squares;

    DEVICE void add(float value)
    {
        sum += value;
        squares = fmaf(value, value, squares);
    }
    DEVICE void add(Moments more)
    {
        sum += more.sum;
        squares += more.squares;
    }
};

/* Four lanes have the runs of a span. The even ones add up the sums, and the odd ones the squares. */
DEVICE void store_span(char *base, Index rows, Index row, u32 span, Moments moments, bool is_inside)
{
    const bool is_odd = threadIdx.x % 2;
    float total = is_odd ? moments.squares : moments.sum;
    total += __shfl_xor_sync(~0U, is_odd ? moments.sum : moments.squares, 1);
    total += __shfl_xor_sync(~0U, total, 2);
    if (is_inside && threadIdx.x % 4 < 2)
        store<F32>(base, (span * rows + row) * 2 + is_odd, total);
}

/* A row's moments on their way from memory. Nothing waits for the last 32 spans until their total is asked for. */
template <int SPANS> struct Spans {
    static constexpr int IN_FLIGHT = SPANS < 32 ? SPANS : 32;
    Moments earlier, parts[IN_FLIGHT];

    DEVICE void load(const char *base, Index rows, Index row)
    {
        *this = {};
#pragma unroll 1
        for (Index first = 0; first < SPANS; first += IN_FLIGHT) {
            if (first)
                earlier = total();
            EACH(i, IN_FLIGHT) {
                parts[i] = {};
                if (SPANS % IN_FLIGHT == 0 || first + i < SPANS)
                    parts[i] = global<Moments>(base + i64((first + i) * rows + row) * sizeof(Moments));
            }
        }
    }
    DEVICE Moments total() const
    {
        Moments totals = earlier;
        EACH(i, IN_FLIGHT)
            totals.add(parts[i]);
        return totals;
    }
};

/* Gives an epilogue what read_rows found for its row. */
template <int COUNT, class Fetched> DEVICE Fetched with_row(Fetched fetched, const float *values)
{
    EACH(i, COUNT)
        fetched.rows[i] = values[i];
    return fetched;
}
