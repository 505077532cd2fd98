/* The shared memory of wgmma.cu, and the thread that fills it. What lies past an edge reads as zero. */
#include "wgmma.cuh"

constexpr int TN = MMA_N, BLOCK_M = TAKES_TURNS ? TM : GROUPS * TM;
constexpr int A_BYTES = BLOCK_M * DEPTH, B_BYTES = TN * DEPTH;
constexpr bool IS_RESIDENT = RESIDENT_STEPS > 0;

struct Shared {
    char stages[STAGES][A_BYTES + (IS_RESIDENT ? 0 : B_BYTES)];
    char weights[IS_RESIDENT ? RESIDENT_STEPS * B_BYTES : 16];
    float tables[GROUPS][GROUPS == 1 || IS_RESIDENT ? 1 : 2][TABLE_ROOM][TN]; /* by warpgroup, and by tile in turn */
    float row_tables[GROUPS][GROUPS == 1 ? 1 : 2][ROW_TABLES ? ROW_TABLES * TM : 2];
#if TRANSPOSES
    float eight_rows[4 * GROUPS][8][40]; /* by warp: 32 columns, and a gap that spreads the rows over the banks */
#endif
    u64 full[STAGES], empty[STAGES], turn[GROUPS], gathered;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

DEVICE u32 right_tile(u32 stage, int step)
{
    return IS_RESIDENT ? AT(weights) + step * B_BYTES : AT(stages[stage]) + A_BYTES;
}

/* Tiles run along the columns first, so the left operand comes from memory once and the weights stay in L2. */
struct Tile {
    Index batch, column, row;
    int first_step = 0, steps;

    DEVICE Tile(const Arguments &args, Index number) : batch(mirrored(number, args.mirror)), steps(args.steps)
    {
        column = peel(batch, args.column_tiles) * TN;
#if SKIPS_PADDING /* all images go down together, so that each block gets tiles of every height, short and long */
        row = batch;
        batch = peel(row, args.images);
        row *= BLOCK_M;
        skip_padding(args);
#else
        row = peel(batch, args.row_tiles) * BLOCK_M;
#endif
    }
#if SKIPS_PADDING
    /* Leaves out the rows of taps that are above or below the image for all of its pixels, but not the last one. */
    DEVICE void skip_padding(const Arguments &args)
    {
        Index top = row, bottom = min(row + BLOCK_M, args.rows) - 1;
        peel(top, args.x_outputs);
        peel(bottom, args.x_outputs);
        int first = 0, last = args.y_taps.size - 1;
        while (first < last && bottom * args.y_stride + args.y_first + first * args.y_dilation < 0)
            first++;
        while (first < last && top * args.y_stride + args.y_first + last * args.y_dilation >= args.height)
            last--;
        first_step = first * args.x_taps.size * args.tap_steps.size;
        steps = (last + 1 - first) * args.x_taps.size * args.tap_steps.size;
    }
#endif
};

/* Of the tiles that a block takes from that one on. */
DEVICE int steps_of_tiles(const Arguments &args, Index number, int count)
{
    int steps = SKIPS_PADDING ? 0 : count * args.steps;
    for (int i = 0; i < SKIPS_PADDING * count; i++)
        steps += Tile(args, number + i * gridDim.x).steps;
    return steps;
}

#if IS_CONVOLUTION

/* The copy engine walks on from the first pixel's window, through rows and images, reading one tap of each. */
struct Cursor {
    int column, x, y, z, image, first_channel = 0, channel, tap, x_tap, y_tap, z_tap;

    DEVICE Cursor(const Arguments &args, Tile tile, Index step) : column(tile.column)
    {
        x = peel(tile.row, args.x_outputs) * args.x_stride + args.x_first;
        y = peel(tile.row, args.y_outputs) * args.y_stride + args.y_first;
        channel = peel(step, args.tap_steps) * STEP;
        tap = step;
        x_tap = peel(step, args.x_taps);
#if IS_VOLUME
        z = peel(tile.row, args.z_outputs) * args.z_stride + args.z_first;
        y_tap = peel(step, args.y_taps);
        z_tap = step;
#else
        y_tap = step;
#endif
        image = SKIPS_PADDING ? tile.batch : tile.row;
#if HAS_GROUPS /* a tile's filters are all of one group */
        peel(tile.column, args.group_filters);
        first_channel = tile.column * args.channels;
#endif
    }
    DEVICE void load_left(const Arguments &args, u32 to, u32 full) const
    {
        const short x_offset = x_tap * args.x_dilation, y_offset = y_tap * args.y_dilation;
#if IS_VOLUME
        PTX("cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};",
            "r"(to), "l"(&args.left), "r"(full), "r"(first_channel + channel), "r"(x), "r"(y), "r"(z), "r"(image),
            "h"(x_offset), "h"(y_offset), "h"(short(z_tap * args.z_dilation)));
#else
        PTX("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};",
            "r"(to), "l"(&args.left), "r"(full), "r"(first_channel + channel), "r"(x), "r"(y), "r"(image),
            "h"(x_offset), "h"(y_offset));
#endif
    }
    DEVICE void load_right(const Arguments &args, u32 to, u32 full) const
    {
        load_box(to, args.right, full, channel, column, tap, 0);
    }
    DEVICE void fetch_right(const Arguments &args) const
    {
        fetch_box(args.right, channel, column, tap);
    }
    DEVICE void next(const Arguments &args)
    {
        if ((channel += STEP) < args.channels)
            return;
        channel = 0, tap++;
        if (++x_tap == args.x_taps.size)
            x_tap = 0, y_tap++;
#if IS_VOLUME
        if (y_tap == args.y_taps.size)
            y_tap = 0, z_tap++;
#endif
    }
};

#else

struct Cursor {
    int row, column, k, inner_batch, outer_batch;

    DEVICE Cursor(const Arguments &args, Tile tile, Index step) : row(tile.row), column(tile.column), k(step * STEP)
    {
        inner_batch = peel(tile.batch, args.inner_batches);
        outer_batch = tile.batch;
    }
    DEVICE void load_left(const Arguments &args, u32 to, u32 full) const
    {
        load_box(to, args.left, full, k, row, inner_batch, outer_batch);
    }
    DEVICE void load_right(const Arguments &args, u32 to, u32 full) const
    {
        load_box(to, args.right, full, k, column, inner_batch, outer_batch);
    }
    DEVICE void fetch_right(const Arguments &args) const
    {
        fetch_box(args.right, k, column);
    }
    DEVICE void next(const Arguments &)
    {
        k += STEP;
    }
};

#endif

/* Weights do not wait for the kernel before. They fill the ring, and the rest go as far as L2. */
DEVICE int load_weights_ahead(const Arguments &args, const Tile &tile, Index first_step)
{
    const int count = min(tile.steps, STAGES);
    Cursor cursor(args, tile, first_step + tile.first_step);
#pragma unroll 1
    for (int step = 0; step < count; step++, cursor.next(args)) {
        barrier_expect(AT(full[step]), A_BYTES + B_BYTES);
        cursor.load_right(args, right_tile(step, step), AT(full[step]));
    }
#pragma unroll 1
    for (int step = count; FETCHES_WEIGHTS && blockIdx.x / SPLITS < args.column_tiles.size && step < args.steps;
         step++, cursor.next(args))
        cursor.fetch_right(args);
    return count;
}

DEVICE void load_tiles(const Arguments &args)
{
    const Index first_step = blockIdx.x % SPLITS * args.steps;
    PTX("prefetch.tensormap [%0]; prefetch.tensormap [%1];", "l"(&args.left), "l"(&args.right));
    int ahead = IS_PERMUTED ? load_weights_ahead(args, Tile(args, blockIdx.x / SPLITS), first_step) : 0;
    await_last_kernel();
    Ring<STAGES> ring;
    for (u32 number = blockIdx.x / SPLITS; number < args.tiles; number += gridDim.x / SPLITS, ahead = 0) {
        const Tile tile(args, number);
        const bool needs_right = !IS_RESIDENT || number < gridDim.x;
        Cursor cursor(args, tile, first_step + tile.first_step);
#pragma unroll 1
        for (int step = 0; step < tile.steps; step++, ring.next(), cursor.next(args)) {
            const u32 full = AT(full[ring.stage]);
            if (step >= ahead) {
                barrier_wait(AT(empty[ring.stage]), ring.parity ^ 1);
                barrier_expect(full, A_BYTES + needs_right * B_BYTES);
                if (needs_right)
                    cursor.load_right(args, right_tile(ring.stage, step), full);
            }
            cursor.load_left(args, AT(stages[ring.stage]), full);
        }
#if HAS_RESIDUAL
        fetch_box(args.residual, tile.column, tile.batch * args.rows + tile.row);
#endif
    }
}
