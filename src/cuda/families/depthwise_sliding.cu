/* Depthwise convolutions of windows up to about 7 by 7. A thread takes a run of channels of a few neighbouring pixels,
 * and slides down a band of rows with all its weights in registers. It reads each row once, and adds it into every
 * output row that is still open. Along a dilated axis, a thread's neighbours are a dilation apart.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), In, PIXELS, the taps, stride and dilation of each axis, and
 *   CHANNELS, X_PITCH  as constants, they cost no instruction in a load's address
 *   AHEAD              how many turns before its load L2 is asked for a row, or 0
 *   SKIPS              rows of taps that only reach outputs beyond the band are left out
 *   BLOCKS_TOGETHER    on a multiprocessor, which limits the registers
 * The weights are packed as [taps, channels]. Bytes too are summed as floats, which is quicker, and exact here. */
#include "own_columns.cuh"

constexpr int THREADS = 128, SPAN = (PIXELS - 1) * X_STRIDE + X_TAPS, OPEN_ROWS = (Y_TAPS + Y_STRIDE - 1) / Y_STRIDE;

using Weights = float[Y_TAPS][X_TAPS][RUN];
using Sums = float[PIXELS][RUN];

DEVICE float float_at(const Run<In, RUN> &run, int e)
{
    if constexpr (IS_SAME<In, I8>)
        return scalar::float_at((const Run<I8, RUN> &)run, e);
    else
        return run[e];
}

/* A thread's work. Turn t reads Y_STRIDE rows, and ends the output row t - (OPEN_ROWS - 1) of the band. */
struct Band {
    Index channel, x, y, rows, image;

    DEVICE Band(const Arguments &args, Index number) : image(number)
    {
        channel = peel(image, args.runs) * RUN;
        x = image % X_DILATION, image /= X_DILATION;
        x += peel(image, args.spans) * PIXELS * X_DILATION;
        y = image % Y_DILATION, image /= Y_DILATION;
        y += peel(image, args.bands) * args.band_rows * Y_DILATION;
        rows = min(args.band_rows, max(Index(0), args.y_outputs - y + Y_DILATION - 1) / Y_DILATION);
    }
};

/* The rows of a turn, loaded during the turn before. What lies beside the image is never loaded, and stays zero. */
struct Rows {
    Run<In, RUN> values[Y_STRIDE][SPAN] = {};
    const char *corner;
    Index first, end; /* of the rows that the band needs */
    u32 inside = 0;   /* a bit for each place of the span */

    DEVICE Rows(const Arguments &args, const Band &band) : first(band.y * Y_STRIDE + args.y_first)
    {
        const Index x = band.x * X_STRIDE + args.x_first, reach = (band.rows - 1) * Y_STRIDE + Y_TAPS - 1;
        corner = args.image + (i64(band.image) * args.image_pitch + i64(x) * X_PITCH + band.channel) * SIZE<In>;
        end = max(Index(0), min(args.height, first + reach * Y_DILATION + 1));
        EACH(i, SPAN)
            inside |= is_below(x + i * X_DILATION, args.width) << i;
        asm("" : "+r"(inside)); /* or it would be worked out again for each row */
    }
    DEVICE Index y(Index turn, int row) const
    {
        return first + (turn * Y_STRIDE + row) * Y_DILATION;
    }
    DEVICE void load(const Arguments &args, Index turn, int row)
    {
        const char *start = corner + i64(y(turn, row)) * args.y_pitch * SIZE<In>;
        const u32 wanted = is_below(y(turn, row), end) ? inside : 0;
        EACH(i, SPAN)
            if (wanted >> i & 1)
                values[row][i] = load_run<In, RUN>(start, i * X_DILATION * X_PITCH);
    }
    /* Into L2. Neighbours ask for the rest of the span. */
    DEVICE void fetch(const Arguments &args, Index turn, int row) const
    {
        const char *start = corner + i64(y(turn, row)) * args.y_pitch * SIZE<In>;
        const u32 wanted = is_below(y(turn, row), end) ? inside : 0;
        EACH(i, SPAN)
            if (i >= X_TAPS / 2 && i < X_TAPS / 2 + PIXELS * X_STRIDE && wanted >> i & 1)
                PTX("prefetch.global.L2 [%0];", "l"(start + i * X_DILATION * X_PITCH * SIZE<In>));
    }
};

DEVICE void add_taps(Sums &to, const Sums &from, const float (&values)[SPAN][RUN], const float (&weights)[X_TAPS][RUN])
{
    EACH(tap, X_TAPS)
        EACH(e, RUN)
            EACH(pixel, PIXELS)
                to[pixel][e] = fmaf(values[pixel * X_STRIDE + tap][e], weights[tap][e], (tap ? to : from)[pixel][e]);
}

/* The first row of a turn also moves each open row down a place. Sums of rows outside the band are left as rubbish. */
DEVICE void take_turn(const Arguments &args, Sums (&sums)[OPEN_ROWS], Rows &rows, const Weights &weights, Index turn,
                      Index band_rows)
{
    Sums zeros = {};
    EACH(row, Y_STRIDE) {
        float values[SPAN][RUN];
        EACH(i, SPAN)
            EACH(e, RUN)
                values[i][e] = float_at(rows.values[row][i], e);
        rows.load(args, turn + 1, row);
        if (AHEAD)
            rows.fetch(args, turn + 1 + AHEAD, row);
        EACH(open, OPEN_ROWS) {
            const int later = OPEN_ROWS - 1 - open, tap = later * Y_STRIDE + row;
            if (tap < Y_TAPS && (!SKIPS || is_below(turn - later, band_rows)) &&
                (row == 0 || rows.y(turn, row) < rows.end))
                add_taps(sums[open], row ? sums[open] : later ? sums[open + 1] : zeros, values, weights[tap]);
        }
    }
}

KERNEL __launch_bounds__(THREADS, BLOCKS_TOGETHER) kernel(const __grid_constant__ Arguments args)
{
    const u64 number = u64(mirrored(blockIdx.x, args.mirror)) * THREADS + threadIdx.x;
    allow_next_kernel();
    const Band band(args, min(number, u64(args.threads - 1)));
    Run<In, RUN> packed[Y_TAPS * X_TAPS];
    EACH(tap, Y_TAPS * X_TAPS)
        packed[tap] = load_run<In, RUN>(args.weights, tap * CHANNELS + band.channel);
    await_last_kernel();
    if (number >= args.threads)
        return;
    Rows rows(args, band);
    /* The first turn that reaches the image, or ends a row. */
    Index turn = min(max(Index(0), Y_DILATION - 1 - rows.first) / Y_DILATION / Y_STRIDE, Index(OPEN_ROWS - 1));
    EACH(row, Y_STRIDE)
        rows.load(args, turn, row);
    EACH(i, AHEAD * Y_STRIDE)
        rows.fetch(args, turn + 1 + i / Y_STRIDE, i % Y_STRIDE);
    Weights weights;
    float columns[TABLE_ROOM][RUN];
    read_own_columns(args, band.channel, CHANNELS, columns);
    EACH(tap, Y_TAPS * X_TAPS)
        EACH(e, RUN)
            weights[tap / X_TAPS][tap % X_TAPS][e] = float_at(packed[tap], e);

    Sums sums[OPEN_ROWS] = {};
    auto end_turn = [&] {
        const Index y = band.y + (turn - (OPEN_ROWS - 1)) * Y_DILATION;
        const Index first = (band.image * args.y_outputs + y) * args.x_outputs + band.x;
        if (turn < OPEN_ROWS - 1)
            return;
        auto finish_row = [&](bool is_whole) {
            EACH(pixel, PIXELS) {
                const Index row = first + pixel * X_DILATION;
                Held<Sum> results[RUN];
                EACH(e, RUN)
                    results[e] = Held<Sum>(sums[0][pixel][e]);
                if (is_whole || band.x + pixel * X_DILATION < args.x_outputs)
                    finish(args, row, band.channel, results, columns, fetch(args, row, band.channel));
            }
        };
        if (band.x + (PIXELS - 1) * X_DILATION < args.x_outputs)
            finish_row(true);
        else
            finish_row(false);
    };
    const Index turns = band.rows + OPEN_ROWS - 1;
#pragma unroll 1
    for (; turn < turns && rows.y(turn, 0) < rows.end; turn++) {
        take_turn(args, sums, rows, weights, turn, band.rows);
        end_turn();
    }
    /* Below the image, the open rows only move down. */
#pragma unroll 1
    for (; turn < turns; turn++) {
        EACH(open, OPEN_ROWS)
            EACH(pixel, PIXELS)
                EACH(e, RUN)
                    sums[open][pixel][e] = open + 1 < OPEN_ROWS ? sums[open + 1][pixel][e] : 0;
        end_turn();
    }
}
