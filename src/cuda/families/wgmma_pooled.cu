/* A first convolution and its max pooling, on Hopper. The product is transposed: the filters are its rows, and stay in
 * registers, and a row of pixels is its columns. A warpgroup walks down a strip of the image, so a thread pools
 * downwards in its own registers, and across with one shuffle. Only what is left gets the epilogue.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h) for runs of two filters, filter_mma (one instruction), and
 *   PIXELS            of a strip, before pooling. They lie 16 bytes apart, and overlap.
 *   ROW_STEPS         steps of 32 bytes through a row of taps
 *   Y_TAPS, Y_STRIDE  of the convolution
 *   POOL_TAPS         2 or 3 each way. Windows are two apart.
 *   PADS_RIGHT        the last window hangs over the edge
 *   PITCH             bytes of a strip's row in shared memory
 *   GROUPS, STAGES    warpgroups, and the length of each one's ring. A stage has Y_STRIDE rows of the image. */
#include "wgmma.cuh"

constexpr int EIGHTS = PIXELS / 8, OUTPUTS = PIXELS / 2 - (POOL_TAPS - 2);
constexpr int WINDOW_STAGES = (Y_TAPS + Y_STRIDE - 1) / Y_STRIDE;

struct Shared {
    char rows[GROUPS][STAGES][(Y_STRIDE * PITCH + 127) / 128 * 128];
    u64 full[GROUPS][STAGES], empty[GROUPS][STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES > WINDOW_STAGES && RUN == 2);

extern __shared__ __align__(1024) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

/* Some rows of one strip of the result. */
struct Band {
    Index image, first_column, first_row, end_row;

    DEVICE Band(const Arguments &args, Index number) : image(mirrored(number, args.mirror))
    {
        first_column = peel(image, args.strips) * OUTPUTS;
        first_row = peel(image, args.bands) * args.band_rows;
        end_row = min(first_row + args.band_rows, args.height);
    }
    /* These count the convolution's pixels. */
    DEVICE int first_x(const Arguments &args) const
    {
        return 2 * first_column - args.x_before;
    }
    DEVICE int first_y(const Arguments &args) const
    {
        return max(2 * first_row - args.y_before, Index(0));
    }
};

/* After the last of the convolution's rows that a row of the result pools. */
DEVICE int end_of_window(const Arguments &args, Index row)
{
    return min(2 * row - args.y_before + POOL_TAPS, args.y_places);
}

/* Bands are dealt to every block's first warpgroup, then to every second one. */
DEVICE Index first_band(u32 group)
{
    return group * gridDim.x + blockIdx.x;
}

DEVICE void load_bands(const Arguments &args, u32 group)
{
    PTX("prefetch.tensormap [%0];", "l"(&args.image));
    await_last_kernel();
    Ring<STAGES> ring;
    for (Index number = first_band(group); number < args.all_bands; number += GROUPS * gridDim.x) {
        const Band band(args, number);
        const int end = end_of_window(args, band.end_row - 1) + WINDOW_STAGES - 1;
        for (int y = band.first_y(args); y < end; y++, ring.next()) {
            const u32 full = AT(full[group][ring.stage]);
            barrier_wait(AT(empty[group][ring.stage]), ring.parity ^ 1);
            barrier_expect(full, Y_STRIDE * PITCH);
            /* The map counts 8 bytes as an element, since a box has at most 256 of them. */
            load_box(AT(rows[group][ring.stage]), args.image, full, 2 * band.first_x(args), y * Y_STRIDE + args.y_first,
                     band.image, 0);
        }
    }
}

/* ---- Multiplying ---- */

/* A thread has two neighbouring filters, as rows r and r + 8 of its warp's 16. */
DEVICE Index own_filter()
{
    return threadIdx.x % 128 / 4 * 2;
}

struct Filters {
    u32 words[Y_TAPS][ROW_STEPS][4];

    DEVICE Filters(const Arguments &args)
    {
        EACH(i, Y_TAPS * ROW_STEPS * 4) {
            const int tap = i / 4 / ROW_STEPS, step = i / 4 % ROW_STEPS;
            const Index filter = own_filter() + i % 2, word = 8 * step + i / 2 % 2 * 4 + threadIdx.x % 4;
            const bool exists = filter < args.columns && word < args.tap_words;
            words[tap][step][i % 4] =
                exists ? load<U32>(args.weights, (filter * Y_TAPS + tap) * args.tap_words + word) : 0;
        }
    }
};

using Sums = float[PIXELS / 2];

/* Unswizzled: the depth steps by 16 bytes, as the pixels do. */
DEVICE u64 row_descriptor(u32 address)
{
    return (address & 0x3ffff) >> 4 | u64(1) << 16 | u64(8) << 32;
}

DEVICE void release(Ring<STAGES> &ring, u32 group)
{
    if (threadIdx.x % 32 == 0)
        barrier_arrive(AT(empty[group][ring.stage]));
    ring.next();
}

/* One row of the convolution, from the stages that start at `ring`. Then the first of them is done with. */
DEVICE void multiply(Sums &sums, const Filters &filters, Ring<STAGES> &ring, u32 group)
{
    u64 stages[WINDOW_STAGES];
    Ring<STAGES> ahead = ring;
    EACH(i, WINDOW_STAGES) {
        barrier_wait(AT(full[group][ahead.stage]), ahead.parity);
        stages[i] = row_descriptor(AT(rows[group][ahead.stage]));
        ahead.next();
    }
    mma_begin();
    EACH(tap, Y_TAPS)
        EACH(step, ROW_STEPS)
            filter_mma(sums, filters.words[tap][step], stages[tap / Y_STRIDE] + tap % Y_STRIDE * PITCH / 16 + 2 * step,
                       tap || step);
    mma_commit();
    mma_wait<0>();
    pin(sums);
    release(ring, group);
}

/* ---- Pooling. Of each eight pixels, a thread has two of one window, and the next lane has the third. ---- */

DEVICE void hide_padding(const Arguments &args, Sums &highest, int first_x)
{
    EACH(i, PADS_RIGHT ? PIXELS / 2 : 4)
        highest[i] =
            is_below(first_x + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, args.x_places) ? highest[i] : -INFINITY;
}

DEVICE float across(const Sums &highest, int eight, int filter)
{
    const float *own = &highest[4 * eight + 2 * filter], pair = scalar::max<F32>(own[0], own[1]);
    if constexpr (POOL_TAPS == 2)
        return pair;
    const float offered = threadIdx.x % 4 == 0 && eight + 1 < EIGHTS ? own[4] : own[0];
    return scalar::max<F32>(pair, __shfl_sync(~0U, offered, threadIdx.x + 1, 4));
}

DEVICE void finish_row(const Arguments &args, const Band &band, Index row, Sums &highest,
                       const float (&columns)[TABLE_ROOM][RUN])
{
    hide_padding(args, highest, band.first_x(args));
    const Index start = (band.image * args.height + row) * args.width + band.first_column + threadIdx.x % 4;
    const Index left = own_filter() < args.columns ? min(args.width - band.first_column, Index(OUTPUTS)) : 0;
    EACH(eight, EIGHTS) {
        const float results[RUN] = {across(highest, eight, 0), across(highest, eight, 1)};
        const Index pixel = start + 4 * eight;
        if (4 * eight + Index(threadIdx.x % 4) < left)
            finish(args, pixel, own_filter(), results, columns, fetch(args, pixel, own_filter()));
    }
}

DEVICE void compute_bands(const Arguments &args, u32 group)
{
    const Filters filters(args);
    await_last_kernel();
    float columns[TABLE_ROOM][RUN];
    EACH(e, RUN) {
        float values[TABLE_ROOM];
        read_columns(args, min(own_filter() + e, args.columns - 1), values);
        EACH(table, TABLES)
            columns[table][e] = values[table];
    }
    Ring<STAGES> ring;
    Sums sums = {}, highest;
    for (Index number = first_band(group); number < args.all_bands; number += GROUPS * gridDim.x) {
        const Band band(args, number);
        int y = band.first_y(args);
#pragma unroll 1
        for (Index row = band.first_row; row < band.end_row; row++) {
            const bool shares_a_row = POOL_TAPS == 3 && row > band.first_row;
            EACH(i, PIXELS / 2)
                highest[i] = shares_a_row ? sums[i] : -INFINITY;
#pragma unroll 1
            for (; y < end_of_window(args, row); y++) {
                multiply(sums, filters, ring, group);
                EACH(i, PIXELS / 2)
                    highest[i] = scalar::max<F32>(highest[i], sums[i]);
            }
            finish_row(args, band, row, highest, columns);
        }
        EACH(i, WINDOW_STAGES - 1)
            release(ring, group);
    }
}

KERNEL __launch_bounds__(128 * (GROUPS + 1), 1) kernel(const __grid_constant__ Arguments args)
{
    const u32 warp = warp_number();
    if (threadIdx.x == 0) {
        EACH(i, GROUPS * STAGES) {
            barrier_init(AT(full[i / STAGES][i % STAGES]), 1);
            barrier_init(AT(empty[i / STAGES][i % STAGES]), 4);
        }
        publish_barriers();
    }
    __syncthreads();
    allow_next_kernel();
    if (warp >= 4 * GROUPS) {
        give_up_registers();
        if (warp % 4 < GROUPS && is_elected())
            load_bands(args, warp % 4);
    } else {
        take_registers<REGISTERS>();
        compute_bands(args, warp / 4);
    }
}
