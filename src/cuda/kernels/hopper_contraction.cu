/* Matrix products and convolutions on Hopper's tensor cores, at any size. A warp loads tiles through a ring in shared
 * memory, and warpgroups multiply them. With two of those, one block stays on each multiprocessor. With one, a block
 * takes a single tile, and is small enough to start, and to fetch its weights, while the kernel before still runs.
 *
 * Generated: the epilogue (see cuda/steps.h), and
 *   TM, MMA_N     a warpgroup's tile
 *   GROUPS        of warps that multiply
 *   SPLITS        blocks of a cluster that share the depth of one tile; args.steps is each one's share
 *   TAKES_TURNS   the warpgroups work on separate tiles, one's epilogue beside the other's products; otherwise they
 *                 share one tile, twice as tall
 *   STAGES        the ring's length
 *   DEPTH, STEP   the depth of a stage, in bytes (32, 64 or 128) and in elements
 *   IS_CONVOLUTION  rows are output pixels, and the depth runs through each tap's channels
 *   IS_PERMUTED   the weights were packed as take_run describes
 *   PREFETCHES    the epilogue's tensors are fetched into registers while the products run
 *   OVERLAPS_RUNS  whole tiles get an epilogue of their own, which needs more registers
 *   PROMOTES      each stage's sums are added up outside the tensor cores, which keep only 14 bits for FP8 */
#include "hopper.cuh"

constexpr int TN = MMA_N, SLABS = TM / 64, ROWS = 2 * SLABS, RUNS = TN / SPAN;
constexpr int BLOCK_M = TAKES_TURNS ? TM : GROUPS * TM;
constexpr int A_BYTES = BLOCK_M * DEPTH, STAGE_BYTES = A_BYTES + TN * DEPTH;

struct Shared {
    char stages[STAGES][STAGE_BYTES];
    float tables[GROUPS][GROUPS][TABLE_ROOM][TN]; /* by warpgroup, and by tile in turn */
    u64 full[STAGES], empty[STAGES], turn[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

/* Tiles run along the columns first, so the left operand comes from memory once and the weights stay in L2. */
struct Tile {
    Index batch, column, row;

    DEVICE Tile(const Arguments &args, Index number) : batch(number)
    {
        column = peel(batch, args.column_tiles) * TN;
        row = peel(batch, args.row_tiles) * BLOCK_M;
    }
};

/* ---- Loading. What lies past an edge reads as zero. ---- */

#if IS_CONVOLUTION

/* The copy engine walks on from the first pixel's window, through rows and images, reading one tap of each. */
struct Cursor {
    int column, x, y, image, channel, tap, x_tap, y_tap;

    DEVICE Cursor(const Arguments &args, Tile tile, Index step) : column(tile.column)
    {
        x = peel(tile.row, args.x_outputs) * args.x_stride + args.x_first;
        y = peel(tile.row, args.y_outputs) * args.y_stride + args.y_first;
        image = tile.row;
        channel = peel(step, args.tap_steps) * STEP;
        tap = step;
        x_tap = peel(step, args.x_taps);
        y_tap = step;
    }
    DEVICE void load_left(const Arguments &args, u32 to, u32 full) const
    {
        PTX("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};",
            "r"(to), "l"(&args.left), "r"(full), "r"(channel), "r"(x), "r"(y), "r"(image),
            "h"(short(x_tap * args.x_dilation)), "h"(short(y_tap * args.y_dilation)));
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
        fetch_box(args.right, k, column, 0);
    }
    DEVICE void next(const Arguments &)
    {
        k += STEP;
    }
};

#endif

/* Weights do not wait for the kernel before. They fill the ring, and the rest go as far as L2. */
DEVICE int load_weights_ahead(const Arguments &args, Cursor cursor)
{
    const int count = min(int(args.steps), STAGES);
#pragma unroll 1
    for (int step = 0; step < count; step++, cursor.next(args)) {
        barrier_expect(AT(full[step]), STAGE_BYTES);
        cursor.load_right(args, AT(stages[step]) + A_BYTES, AT(full[step]));
    }
#pragma unroll 1
    for (int step = count; GROUPS == 1 && blockIdx.x / SPLITS < args.column_tiles.size && step < args.steps;
         step++, cursor.next(args))
        cursor.fetch_right(args);
    return count;
}

DEVICE void load_tiles(const Arguments &args)
{
    const Index first_step = blockIdx.x % SPLITS * args.steps;
    PTX("prefetch.tensormap [%0]; prefetch.tensormap [%1];", "l"(&args.left), "l"(&args.right));
    int ahead = IS_PERMUTED ? load_weights_ahead(args, Cursor(args, Tile(args, blockIdx.x / SPLITS), first_step)) : 0;
    await_last_kernel();
    Ring<STAGES> ring;
    for (u32 number = blockIdx.x / SPLITS; number < args.tiles; number += gridDim.x / SPLITS, ahead = 0) {
        Cursor cursor(args, Tile(args, number), first_step);
#pragma unroll 1
        for (int step = 0; step < args.steps; step++, ring.next(), cursor.next(args)) {
            const u32 stage = AT(stages[ring.stage]), full = AT(full[ring.stage]);
            if (step >= ahead) {
                barrier_wait(AT(empty[ring.stage]), ring.parity ^ 1);
                barrier_expect(full, STAGE_BYTES);
                cursor.load_right(args, stage + A_BYTES, full);
            }
            cursor.load_left(args, stage, full);
        }
    }
}

/* ---- Multiplying ---- */

using Sums = Held<Sum>[SLABS][TN / 2];

DEVICE void start_stage(Sums &sums, const Ring<STAGES> &ring, u32 group, bool adds)
{
    const u64 a = descriptor<DEPTH>(AT(stages[ring.stage]) + (TAKES_TURNS ? 0 : group * TM * DEPTH));
    const u64 b = descriptor<DEPTH>(AT(stages[ring.stage]) + A_BYTES);
    barrier_wait(AT(full[ring.stage]), ring.parity);
    mma_begin();
    EACH(k, DEPTH / 32)
        EACH(slab, SLABS)
            mma(sums[slab], a + slab * 64 * DEPTH / 16 + 2 * k, b + 2 * k, k || adds);
    mma_commit();
}

/* One stage is always in flight, unless its sums are promoted. */
DEVICE void multiply(Sums &sums, Ring<STAGES> &ring, int steps, u32 group)
{
    const bool is_first_lane = threadIdx.x % 32 == 0;
    Sums partial;
    u32 previous = 0;
    EACH(i, PROMOTES * SLABS * TN / 2)
        sums[i / (TN / 2)][i % (TN / 2)] = 0;
#pragma unroll 1
    for (int step = 0; step < steps; step++, ring.next()) {
        start_stage(PROMOTES ? partial : sums, ring, group, !PROMOTES && step);
        if (TAKES_TURNS && step == steps - 1 && is_first_lane)
            barrier_arrive(AT(turn[group ^ 1]));
        mma_wait<!PROMOTES>();
        EACH(slab, PROMOTES * SLABS) {
            pin(partial[slab]);
            EACH(i, TN / 2)
                sums[slab][i] += partial[slab][i];
        }
        if (step && is_first_lane)
            barrier_arrive(previous);
        previous = AT(empty[ring.stage]);
    }
    mma_wait<0>();
    EACH(slab, SLABS)
        pin(sums[slab]);
    if (is_first_lane)
        barrier_arrive(previous);
}

/* The blocks of a cluster send their sums to the first, whose ring is free by then. Says whether this is the first. */
DEVICE bool gather_splits(Sums &sums)
{
    constexpr int FOURS = SLABS * TN / 8;
    static_assert((SPLITS - 1) * FOURS * 16 * 128 <= sizeof shared->stages);
    const u32 split = blockIdx.x % SPLITS;
    Piece<16> *room = (Piece<16> *)shared->stages + threadIdx.x;
    auto sum = [&](int i) -> Held<Sum> & { return sums[i / (TN / 2)][i % (TN / 2)]; };
    PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
    if (split) {
        u32 to;
        asm("mapa.shared::cluster.u32 %0, %1, 0;"
            : "=r"(to)
            : "r"(u32(__cvta_generic_to_shared(room + (split - 1) * FOURS * 128))));
        EACH(i, FOURS)
            asm volatile("st.shared::cluster.v4.b32 [%4], {%0, %1, %2, %3};"
                         : MMA_SUM(sum(4 * i)), MMA_SUM(sum(4 * i + 1)), MMA_SUM(sum(4 * i + 2)),
                           MMA_SUM(sum(4 * i + 3))
                         : "r"(to + i * 128 * 16)
                         : "memory");
    }
    PTX("barrier.cluster.arrive; barrier.cluster.wait;");
    if (split)
        return false;
    EACH(i, (SPLITS - 1) * FOURS) {
        const Piece<16> piece = room[128 * i];
        EACH(e, 4)
            sum(4 * (i % FOURS) + e) += Sum::widen(piece.words[e]);
    }
    return true;
}

/* ---- A warpgroup's tiles ---- */

DEVICE void compute_tiles(const Arguments &args, u32 warp)
{
    constexpr int SHARES = (TN + 127) / 128;
    const u32 group = warp / 4, thread = threadIdx.x % 128, lane = thread % 32;
    Ring<STAGES> ring;
    if (TAKES_TURNS)
        ring.skip(group * args.steps);
    await_last_kernel();
    u32 parity = 0;
    for (u32 number = blockIdx.x / SPLITS + TAKES_TURNS * group * gridDim.x; number < args.tiles;
         number += (1 + TAKES_TURNS) * gridDim.x, parity ^= GROUPS - 1) {
        const Tile tile(args, number);
        const Index first_row = tile.row + (TAKES_TURNS ? 0 : group * TM) + warp % 4 * 16 + lane / 4;
        const Index first_column = tile.column + lane % 4 * RUN, batch_row = tile.batch * args.rows;
        auto row_of = [&](int r) { return first_row + r / 2 * 64 + r % 2 * 8; };
        auto fetch_run = [&](int r, int run) {
            const Index column = first_column + SPAN * run < args.columns ? first_column + SPAN * run : 0;
            return fetch(args, batch_row + min(row_of(r), args.rows - 1), column);
        };

        float own_columns[SHARES][TABLE_ROOM];
        EACH(i, SHARES)
            read_columns(args, min(Index(tile.column + thread + 128 * i), args.columns - 1), own_columns[i]);
        Fetched fetched[RUNS][ROWS];
        EACH(run, PREFETCHES * RUNS)
            EACH(r, ROWS)
                fetched[run][r] = fetch_run(r, run);

        Sums sums;
        if (TAKES_TURNS) /* a fresh barrier has just left parity 1, so the first warpgroup starts at once */
            barrier_wait(AT(turn[group]), parity ^ (group == 0));
        multiply(sums, ring, args.steps, group);
        if (TAKES_TURNS)
            ring.skip(args.steps);
        if constexpr (SPLITS > 1)
            if (!gather_splits(sums))
                return;

        EACH(i, SHARES)
            EACH(table, TABLES)
                if (thread < TN)
                    shared->tables[group][parity][table][thread + 128 * i] = own_columns[i][table];
        if (TABLES)
            PTX("bar.sync %0, 128;", "r"(group + 1));
        /* Without a branch for each run, the arithmetic of several can overlap. */
        auto finish_tile = [&](bool is_whole) {
            EACH(run, RUNS) {
                float columns[TABLE_ROOM][RUN];
                EACH(table, TABLES)
                    read_table(columns[table], AT(tables[group][parity][table][SPAN * run + lane % 4 * RUN]));
                EACH(r, ROWS) {
                    Held<Sum> results[RUN];
                    take_run<!IS_PERMUTED>(results, sums[r / 2], run, r % 2);
                    if (is_whole || (row_of(r) < args.rows && first_column + SPAN * run < args.columns))
                        finish(args, batch_row + row_of(r), first_column + SPAN * run, results, columns,
                               PREFETCHES ? fetched[run][r] : fetch_run(r, run));
                }
            }
        };
        if (OVERLAPS_RUNS && tile.row + BLOCK_M <= args.rows && tile.column + TN <= args.columns)
            finish_tile(true);
        else
            finish_tile(false);
    }
}

KERNEL CLUSTER __launch_bounds__(GROUPS == 1 ? 160 : 384, GROUPS == 1 ? 2 : 1)
    kernel(const __grid_constant__ Arguments args)
{
    const u32 warp = warp_number();
    if (threadIdx.x == 0) {
        EACH(stage, STAGES) {
            barrier_init(AT(full[stage]), 1);
            barrier_init(AT(empty[stage]), TAKES_TURNS ? 4 : 4 * GROUPS);
        }
        EACH(group, 2)
            barrier_init(AT(turn[group]), 4);
        publish_barriers();
    }
    __syncthreads();
    allow_next_kernel();
    if (warp >= 4 * GROUPS) {
        if constexpr (GROUPS > 1)
            PTX("setmaxnreg.dec.sync.aligned.u32 24;");
        if (warp == 4 * GROUPS && is_elected())
            load_tiles(args);
    } else {
        if constexpr (GROUPS > 1)
            PTX("setmaxnreg.inc.sync.aligned.u32 240;");
        compute_tiles(args, warp);
    }
}
