/* A depthwise convolution with the 1x1 layer before it (the expansion), the one after it (the projection), or both.
 * The hidden channels between them never reach memory.
 *
 * A block takes a tile of one image: a band of rows of a narrow strip. It copies the patch under that tile to shared
 * memory. Each warp then takes a slice of 16 hidden channels, and slides down the patch as depthwise_sliding.cu does.
 * It expands each row as weights times pixels, so that a lane gets two channels of a few neighbouring pixels, and
 * filters those in its registers. The filtered slices meet in shared memory, where the block projects them.
 *
 * Generated: an epilogue (see cuda/emit/epilogue.h and ends.h) in the namespace of each layer, In, and
 *   EXPANDS, PROJECTS         which of the 1x1 layers there are
 *   INPUTS, HIDDEN, OUTPUTS   counts of channels
 *   PIXELS                    a lane's outputs in a row
 *   MOST_THREADS              of a block, which limits the registers
 *   the taps and stride of each axis
 * The weights are packed as the lanes hold them. */
#include "own_columns.cuh"

constexpr int RUN = OUTPUT_RUN;
using Sum = F32;
#include "mma.cuh"

constexpr int SLICES = (HIDDEN + 15) / 16, STEPS = (INPUTS + 15) / 16;
constexpr int OWN_PIXELS = PIXELS * X_STRIDE, READ_PIXELS = (PIXELS - 1) * X_STRIDE + X_TAPS; /* hidden, of a lane */
constexpr int PATCH_WIDTH = 4 * OWN_PIXELS, OPEN_ROWS = (Y_TAPS + Y_STRIDE - 1) / Y_STRIDE;
/* A pixel has an odd number of 16-byte pieces, so that neighbours fall in different banks. */
constexpr int PIECES = 2 * STEPS, PIXEL_BYTES = 16 * (PIECES + 1), PATCH_ROW_BYTES = PATCH_WIDTH * PIXEL_BYTES;
constexpr int ROW_SLOTS = 4 * PIXELS, SLOT_BYTES = 32; /* a slot is one filtered pixel of a slice */
constexpr int SPANS = (OUTPUTS + SPAN - 1) / SPAN, PROJECTION_BYTES = PROJECTS * SPANS * SPAN * SLICES * 32;

/* The projection's weights, the filtered slices from args.filtered on, and the patch from args.patch on. */
extern __shared__ __align__(128) char shared[];

DEVICE u32 address_of(u32 offset)
{
    return u32(__cvta_generic_to_shared(shared)) + offset;
}

DEVICE u32 &word_at(u32 address)
{
    return *(u32 *)__cvta_shared_to_generic(address);
}

struct Tile {
    Index image, first_slice, x, y;
    int width, rows;

    DEVICE Tile(const Arguments &args) : image(mirrored(blockIdx.x, args.mirror))
    {
        first_slice = PROJECTS ? 0 : peel(image, args.slice_groups) * args.warps;
        x = peel(image, args.strips) * args.strip_width;
        y = peel(image, args.bands) * args.band_rows;
        width = min(args.strip_width, args.x_outputs - x);
        rows = min(args.band_rows, args.y_outputs - y);
    }
    DEVICE int patch_rows() const
    {
        return (rows - 1) * Y_STRIDE + Y_TAPS;
    }
    DEVICE bool has_row(const Arguments &args, int patch_row) const
    {
        return is_below(y * Y_STRIDE + args.y_first + patch_row, args.height);
    }
    DEVICE bool has_column(const Arguments &args, int patch_column) const
    {
        return is_below(x * X_STRIDE + args.x_first + patch_column, args.width);
    }
    /* As the epilogues count rows. */
    DEVICE Index output(const Arguments &args, int row, int column) const
    {
        return (image * args.y_outputs + y + row) * args.x_outputs + x + column;
    }
};

/* ---- Loading ---- */

/* A product gives a lane two of each eight columns, so the pixels of a row lie in the order that makes those
 * neighbours. What is outside the image becomes zero. */
DEVICE void load_patch(const Arguments &args, const Tile &tile, int warp)
{
    const Index x = tile.x * X_STRIDE + args.x_first, y = tile.y * Y_STRIDE + args.y_first + warp;
    const char *corner = args.image + (i64(tile.image) * args.image_pitch + i64(y) * args.y_pitch) * SIZE<In>;
    const i64 stride = i64(args.warps) * args.y_pitch * SIZE<In>;
    EACH(i, PATCH_WIDTH * PIECES / 32) {
        const u32 number = 32 * i + threadIdx.x % 32, column = number / PIECES, piece = number % PIECES;
        const u32 own = column % OWN_PIXELS, place = own / 2 * 8 + column / OWN_PIXELS * 2 + own % 2;
        const bool exists = 8 * piece < INPUTS && tile.has_column(args, column);
        const char *from = corner + i64(x + Index(column)) * args.x_pitch * SIZE<In> + 16 * piece;
        const u32 to = address_of(args.patch) + place * PIXEL_BYTES + 16 * piece;
#pragma unroll 1
        for (int row = warp; row < tile.patch_rows(); row += args.warps, from += stride) {
            const bool is_inside = exists && tile.has_row(args, row);
            start_copy<16, false>(to + row * PATCH_ROW_BYTES, is_inside ? from : args.image, is_inside ? 16 : 0);
        }
    }
}

DEVICE void load_projection_weights(const Arguments &args)
{
#pragma unroll 2
    for (int at = 16 * threadIdx.x; at < PROJECTION_BYTES; at += 16 * blockDim.x)
        start_copy<16, false>(address_of(at), args.projection_weights + at, 16);
}

/* What a lane keeps of a slice, for its two channels. */
struct Slice {
    int number, channel;
    Run<In, 2> taps[Y_TAPS * X_TAPS];
    float depthwise_columns[depthwise::TABLE_ROOM][2];
#if EXPANDS
    Run<In, 8> fragments[STEPS];
    float expansion_columns[expansion::TABLE_ROOM][2];
#endif

    DEVICE void load_weights(const Arguments &args, int slice)
    {
        number = slice;
        channel = 16 * slice + threadIdx.x % 32 / 4 * 2;
#if EXPANDS
        EACH(step, STEPS)
            fragments[step] =
                load_run<In, 8>(args.expansion_weights, ((slice * STEPS + step) * 32 + threadIdx.x % 32) * 8);
#endif
        EACH(tap, Y_TAPS * X_TAPS)
            taps[tap] = load_run<In, 2>(args.taps + channel * SIZE<In>, tap * 16 * SLICES);
    }
    DEVICE void load_columns(const Arguments &args)
    {
#if EXPANDS
        read_own_columns(args.expansion, channel, HIDDEN, expansion_columns);
#endif
        read_own_columns(args.depthwise, channel, HIDDEN, depthwise_columns);
    }
};

/* Where a layer's sums start. */
template <int TABLE, int ROOM> DEVICE float bias_in(const float (&columns)[ROOM][2], int e)
{
    return TABLE < 0 ? 0 : columns[TABLE < 0 ? 0 : TABLE][e];
}

/* Keeps a value in a register, where it would be worked out again for each row. */
template <class T> DEVICE T kept(T value)
{
    asm("" : "+r"(value));
    return value;
}

/* ---- Hidden pixels ---- */

using Pixels = Run<In, 2>[OWN_PIXELS];

#if EXPANDS
/* Gives a lane's hidden pixels, a row at a time. The convolution pads those, so they are zero outside the image. */
struct Rows {
    u32 next, inside[OWN_PIXELS], biases[4];
    Index y;

    DEVICE Rows(const Arguments &args, const Tile &tile, const Slice &slice) : y(tile.y * Y_STRIDE + args.y_first)
    {
        const u32 lane = threadIdx.x % 32;
        next = address_of(args.patch) + (lane / 16 * 8 + lane % 8) * PIXEL_BYTES + lane / 8 % 2 * 16;
        EACH(i, OWN_PIXELS)
            inside[i] = kept(tile.has_column(args, lane % 4 * OWN_PIXELS + i) ? ~0U : 0);
        EACH(i, 4)
            biases[i] = kept(__float_as_uint(bias_in<expansion::BIAS_TABLE>(slice.expansion_columns, i / 2)));
    }
    DEVICE void take(const Arguments &args, const Slice &slice, Pixels &pixels)
    {
        float sums[OWN_PIXELS / 2][4];
        EACH(i, 2 * OWN_PIXELS)
            sums[i / 4][i % 4] = __uint_as_float(biases[i % 4]);
        EACH(step, STEPS)
            EACH(pair, OWN_PIXELS / 4) {
                u32 b[4];
                load_fragments(b, next + pair * 16 * PIXEL_BYTES + 32 * step);
                EACH(i, 2)
                    warp_mma(In{}, sums[2 * pair + i], slice.fragments[step].words, b[2 * i], b[2 * i + 1]);
            }
        const u32 has_row = kept(is_below(y++, args.height) ? ~0U : 0);
        EACH(i, OWN_PIXELS) {
            const float results[] = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
            const auto pair = finish(args.expansion, 0, slice.channel, results, slice.expansion_columns, {}, false);
            pixels[i].words[0] = clamped(args.expansion, pair).words[0] & inside[i] & has_row;
        }
        next = kept(next + PATCH_ROW_BYTES);
    }
};
#else
struct Rows {
    u32 next;

    DEVICE Rows(const Arguments &args, const Tile &, const Slice &slice)
        : next(address_of(args.patch) + threadIdx.x % 4 * 2 * PIXEL_BYTES + slice.channel * SIZE<In>)
    {
    }
    DEVICE void take(const Arguments &, const Slice &, Pixels &pixels)
    {
        EACH(i, OWN_PIXELS)
            pixels[i].words[0] = word_at(next + (i / 2 * 8 + i % 2) * PIXEL_BYTES);
        next = kept(next + PATCH_ROW_BYTES);
    }
};
#endif

/* With those of the next lanes. The last lane gets the first one's, which lets a strip that spans the whole image use
 * its padding on the left again on the right. */
DEVICE void widen_row(const Pixels &pixels, float (&values)[READ_PIXELS][2])
{
    EACH(i, READ_PIXELS) {
        Run<In, 2> pixel = pixels[i % OWN_PIXELS];
        if (i >= OWN_PIXELS)
            pixel.words[0] = __shfl_sync(~0U, pixel.words[0], threadIdx.x + i / OWN_PIXELS, 4);
        EACH(e, 2)
            values[i][e] = pixel[e];
    }
}

/* ---- Filtering ---- */

using Sums = float[PIXELS][2];

DEVICE void add_taps(Sums &to, const Sums &from, const float (&values)[READ_PIXELS][2], const float (&taps)[X_TAPS][2])
{
    EACH(tap, X_TAPS)
        EACH(e, 2)
            EACH(pixel, PIXELS)
                to[pixel][e] = fmaf(values[pixel * X_STRIDE + tap][e], taps[tap][e], (tap ? to : from)[pixel][e]);
}

#if PROJECTS
/* Takes a lane's sums, a row at a time. Slot 4p + q of a row has pixel p of lane q. Its halves change places where p
 * is odd, against bank conflicts. */
struct Outputs {
    u32 next;

    DEVICE Outputs(const Arguments &args, const Tile &, const Slice &slice)
        : next(address_of(args.filtered) + (slice.number * args.slots + threadIdx.x % 4) * SLOT_BYTES +
               (threadIdx.x & 28))
    {
    }
    DEVICE void put(const Arguments &args, const Slice &slice, const Sums &sums)
    {
        const bool exists = HIDDEN % 16 == 0 || slice.channel < HIDDEN;
        EACH(pixel, PIXELS) {
            const auto pair = finish(args.depthwise, 0, slice.channel, sums[pixel], slice.depthwise_columns, {}, false);
            word_at((next ^ pixel % 2 * 16) + 4 * pixel * SLOT_BYTES) =
                exists ? clamped(args.depthwise, pair).words[0] : 0;
        }
        next = kept(next + ROW_SLOTS * SLOT_BYTES);
    }
};
#else
struct Outputs {
    Index next;
    int count;

    DEVICE Outputs(const Arguments &args, const Tile &tile, const Slice &slice)
        : next(tile.output(args, 0, threadIdx.x % 4 * PIXELS)),
          count(kept(slice.channel < HIDDEN ? tile.width - int(threadIdx.x % 4) * PIXELS : 0))
    {
    }
    DEVICE void put(const Arguments &args, const Slice &slice, const Sums &sums)
    {
        EACH(pixel, PIXELS)
            if (pixel < count)
                finish(args.depthwise, next + pixel, slice.channel, sums[pixel], slice.depthwise_columns,
                       fetch(args.depthwise, next + pixel, slice.channel));
        next += args.x_outputs;
    }
};
#endif

/* Turn t takes Y_STRIDE rows of the patch, and ends the row t - (OPEN_ROWS - 1) of the tile. Its first row also moves
 * each open row down a place. */
DEVICE void slide(const Arguments &args, const Tile &tile, const Slice &slice)
{
    float taps[Y_TAPS][X_TAPS][2];
    EACH(tap, Y_TAPS * X_TAPS)
        EACH(e, 2)
            taps[tap / X_TAPS][tap % X_TAPS][e] = slice.taps[tap][e];
    Rows rows(args, tile, slice);
    Outputs outputs(args, tile, slice);
    Sums sums[OPEN_ROWS] = {}, biases;
    EACH(i, 2 * PIXELS)
        biases[i / 2][i % 2] = bias_in<depthwise::BIAS_TABLE>(slice.depthwise_columns, i % 2);
#pragma unroll 1
    for (int turn = 0; turn < tile.rows + OPEN_ROWS - 1; turn++)
        EACH(row, Y_STRIDE) {
            if (row && turn * Y_STRIDE + row >= tile.patch_rows())
                break;
            Pixels pixels;
            float values[READ_PIXELS][2];
            rows.take(args, slice, pixels);
            widen_row(pixels, values);
            EACH(open, OPEN_ROWS) {
                const int later = OPEN_ROWS - 1 - open, tap = later * Y_STRIDE + row;
                if (tap >= Y_TAPS || !is_below(turn - later, tile.rows))
                    continue;
                add_taps(sums[open], row ? sums[open] : later ? sums[open + 1] : biases, values, taps[tap]);
                if (tap == Y_TAPS - 1)
                    outputs.put(args, slice, sums[open]);
            }
        }
}

/* ---- Projecting ---- */

#if PROJECTS
using ProjectedSums = float[2][2 * RUN];

/* For 32 slots and a span of columns. */
DEVICE void multiply(const Arguments &args, int first_slot, int span, ProjectedSums &sums)
{
    const u32 lane = threadIdx.x % 32, half = lane / 16 ^ lane / 4 % 2;
    const u32 left = address_of(args.filtered) + (first_slot + lane % 16) * SLOT_BYTES + 16 * half;
    const auto *right = (const Piece<16> *)shared + span * SLICES * SPAN * 2 + lane;
#pragma unroll 3
    for (int slice = 0; slice < SLICES; slice++) {
        u32 a[2][4];
        EACH(slab, 2)
            load_fragments(a[slab], left + (slice * args.slots + 16 * slab) * SLOT_BYTES);
        EACH(pair, SPAN / 16) {
            const Piece<16> b = right[(slice * SPAN / 16 + pair) * 32];
            EACH(i, 2)
                EACH(slab, 2)
                    warp_mma(In{}, &sums[slab][8 * pair + 4 * i], a[slab], b.words[2 * i], b.words[2 * i + 1]);
        }
    }
}

/* Slots that hold no output give rubbish, which is not stored. */
DEVICE void project(const Arguments &args, const Tile &tile, int first_slot, int span, int column,
                    const float (&columns)[projection::TABLE_ROOM][RUN])
{
    const int first_row = u32(first_slot) / ROW_SLOTS, first_x = threadIdx.x / 4 % 4 * PIXELS + threadIdx.x / 16 % 2;
    const Index first = tile.output(args, first_row, first_x);
    Index outputs[4];
    bool exists[4];
    projection::Fetched fetched[4];
    EACH(r, 4) {
        const int row = 8 * r / ROW_SLOTS, x = 8 * r % ROW_SLOTS / 4;
        exists[r] = first_row + row < tile.rows && first_x + x < tile.width && column < OUTPUTS;
        outputs[r] = first + row * args.x_outputs + x;
        if (exists[r])
            fetched[r] = fetch(args.projection, outputs[r], column);
    }
    ProjectedSums sums = {};
    multiply(args, first_slot, span, sums);
    EACH(r, 4) {
        float results[RUN];
        take_run<false>(results, sums[r / 2], 0, r % 2);
        if (exists[r])
            finish(args.projection, outputs[r], column, results, columns, fetched[r]);
    }
}

/* The warps take turns through the slots of each span, and go on from one span into the next. */
DEVICE void project_tile(const Arguments &args, const Tile &tile, int warp)
{
    const int slots = (tile.rows * ROW_SLOTS + 31) / 32 * 32;
#pragma unroll 1
    for (int span = 0, slot = 32 * warp; span < SPANS; span++, slot -= slots) {
        if (slot >= slots)
            continue;
        const int column = span * SPAN + threadIdx.x % 4 * RUN;
        float columns[projection::TABLE_ROOM][RUN];
        read_own_columns(args.projection, column, OUTPUTS, columns);
#pragma unroll 1
        for (; slot < slots; slot += 32 * args.warps)
            project(args, tile, slot, span, column, columns);
    }
}
#endif

KERNEL __launch_bounds__(MOST_THREADS, 1) kernel(const __grid_constant__ Arguments args)
{
    const Tile tile(args);
    const int warp = warp_number();
    Slice slice;
    allow_next_kernel();
    slice.load_weights(args, min(Index(SLICES - 1), tile.first_slice + warp));
    await_last_kernel();
    slice.load_columns(args);
    load_patch(args, tile, warp);
    end_copy_group();
    load_projection_weights(args);
    end_copy_group();
    await_copies<1>();
    __syncthreads();
#if PROJECTS
    while (true) {
        slide(args, tile, slice);
        if (slice.number + args.warps >= SLICES)
            break;
        slice.load_weights(args, slice.number + args.warps);
        slice.load_columns(args);
    }
    await_copies<0>();
    __syncthreads();
    project_tile(args, tile, warp);
#else
    if (tile.first_slice + warp < SLICES)
        slide(args, tile, slice);
#endif
}
