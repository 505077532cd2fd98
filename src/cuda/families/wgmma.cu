/* Matrix products and convolutions on Hopper's tensor cores, at any size. A warp loads tiles through a ring in shared
 * memory, and warpgroups multiply them. With several of those, one block stays on each multiprocessor. With one, a
 * block takes a single tile, and is small enough to start, and to fetch its weights, while the kernel before still
 * runs.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), and
 *   TM, MMA_N     a warpgroup's tile
 *   GROUPS        of warps that multiply, and REGISTERS for each of their threads
 *   SPLITS        blocks of a cluster that share the depth of one tile; args.steps is each one's share
 *   TAKES_TURNS   the warpgroups work on separate tiles, one's epilogue beside another's products; otherwise they
 *                 share one taller tile
 *   STAGES        the ring's length
 *   DEPTH, STEP   the depth of a stage, in bytes (32, 64 or 128) and in elements
 *   RESIDENT_STEPS  if not 0, all of a block's tiles have the same columns, and their weights are loaded once
 *   IS_CONVOLUTION  rows are output pixels, and the depth runs through each tap's channels
 *   SKIPS_PADDING  each image is a batch, and a tile leaves out the rows of taps that read only padding
 *   IS_PERMUTED   the weights were packed as take_run describes
 *   FETCHES_WEIGHTS  while the kernel before still runs, those that the ring has no room for are brought to L2
 *   HAS_RESIDUAL  the loader asks L2 for each tile of args.residual, which the epilogue will read
 *   PREFETCHES    the epilogue's tensors are fetched into registers while the products run
 *   HOLDS_MOMENTS  so are the moments of its rows, which the products otherwise wait for
 *   OVERLAPS_RUNS  whole tiles get an epilogue of their own, which needs more registers
 *   TRANSPOSES    the result's rows are not aligned, so runs are of one element
 *   PROMOTES      each stage's sums are added up outside the tensor cores, which keep only 14 bits for FP8 */
#include "wgmma_ring.cuh"

constexpr int SLABS = TM / 64, ROWS = 2 * SLABS, RUNS = TN / SPAN;

/* ---- Multiplying ---- */

using Sums = Held<Sum>[SLABS][TN / 2];

DEVICE void start_stage(Sums &sums, const Ring<STAGES> &ring, int step, u32 group)
{
    const u64 a = descriptor<DEPTH>(AT(stages[ring.stage]) + (TAKES_TURNS ? 0 : group * TM * DEPTH));
    const u64 b = descriptor<DEPTH>(right_tile(ring.stage, step));
    barrier_wait(AT(full[ring.stage]), ring.parity);
    mma_begin();
    EACH(k, DEPTH / 32)
        EACH(slab, SLABS)
            mma(sums[slab], a + slab * 64 * DEPTH / 16 + 2 * k, b + 2 * k, k || (!PROMOTES && step));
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
        start_stage(PROMOTES ? partial : sums, ring, step, group);
        if (TAKES_TURNS && step == steps - 1 && is_first_lane)
            barrier_arrive(AT(turn[(group + 1) % GROUPS]));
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

/* ---- Finishing ---- */

/* A thread's part of a tile: ROWS rows of RUNS runs. */
struct Part {
    const Arguments &args;
    Index batch_row, first_row, first_column;

    DEVICE Part(const Arguments &args, const Tile &tile, u32 warp)
        : args(args), batch_row(tile.batch * args.rows),
          first_row(tile.row + (TAKES_TURNS ? 0 : warp / 4 * TM) + warp % 4 * 16 + threadIdx.x % 32 / 4),
          first_column(tile.column + threadIdx.x % 4 * RUN)
    {
    }
    DEVICE Index row(int r) const
    {
        return first_row + r / 2 * 64 + r % 2 * 8;
    }
    DEVICE Index column(int run) const
    {
        return first_column + SPAN * run;
    }
    DEVICE bool has(int r, int run) const
    {
        return row(r) < args.rows && column(run) < args.columns;
    }
    DEVICE Fetched fetch_run(int r, int run) const
    {
        return fetch(args, batch_row + min(row(r), args.rows - 1), column(run) < args.columns ? column(run) : 0);
    }
};

/* The values that go with a tile's columns, on their way to a warpgroup's tables. */
struct Columns {
    static constexpr int SHARES = (TN + 127) / 128;
    float values[SHARES][TABLE_ROOM];

    DEVICE void read(const Arguments &args, const Tile &tile)
    {
        EACH(i, SHARES)
            read_columns(args, min(Index(tile.column + threadIdx.x % 128 + 128 * i), args.columns - 1), values[i]);
    }
    DEVICE void share(u32 group, u32 turn) const
    {
        EACH(i, SHARES)
            EACH(table, TABLES)
                if (threadIdx.x % 128 + 128 * i < TN)
                    shared->tables[group][turn][table][table_place(threadIdx.x % 128) + 128 * i] = values[i][table];
        if (TABLES)
            PTX("bar.sync %0, 128;", "r"(group + 1));
    }
};

/* The same for its rows, such as the factors of a norm. */
struct Rows {
    static constexpr int SHARES = (TM + 127) / 128;
    Index rows[SHARES];
    RowMoments moments[SHARES];
    float values[SHARES][ROW_ROOM];

    DEVICE static bool has(int i)
    {
        return ROW_TABLES && threadIdx.x % 128 + 128 * i < TM;
    }
    DEVICE void compute(const Arguments &args)
    {
        EACH(i, SHARES)
            if (has(i))
                read_rows(args, rows[i], moments[i], values[i]);
    }
    DEVICE void read(const Arguments &args, const Tile &tile, u32 group)
    {
        EACH(i, SHARES) {
            const Index row = tile.row + (TAKES_TURNS ? 0 : group * TM) + threadIdx.x % 128 + 128 * i;
            rows[i] = tile.batch * args.rows + min(row, args.rows - 1);
            if (has(i))
                moments[i] = load_moments(args, rows[i]);
        }
        if (!HOLDS_MOMENTS)
            compute(args);
    }
    DEVICE void share(const Arguments &args, u32 group, u32 turn)
    {
        if (HOLDS_MOMENTS)
            compute(args);
        EACH(i, SHARES)
            EACH(table, ROW_TABLES)
                if (has(i))
                    shared->row_tables[group][turn][table * TM + threadIdx.x % 128 + 128 * i] = values[i][table];
        if (ROW_TABLES)
            PTX("bar.sync %0, 128;", "r"(group + 1));
    }
};

/* Volatile for the same reason as read_table. */
DEVICE void read_row(float (&values)[ROW_ROOM], u32 group, u32 turn, int r, u32 of_eight = threadIdx.x % 32 / 4)
{
    const volatile float *first = shared->row_tables[group][turn] + threadIdx.x % 128 / 32 * 16 + of_eight;
    EACH(table, ROW_TABLES)
        values[table] = first[table * TM + r / 2 * 64 + r % 2 * 8];
}

DEVICE void read_tables(float (&columns)[TABLE_ROOM][RUN], u32 group, u32 turn, int run)
{
    EACH(table, TABLES)
        read_table(columns[table], AT(tables[group][turn][table]), run);
}

#if TRANSPOSES
/* L2 takes as long for a part of a sector as for all of it. So where each element is stored alone, a warp passes its
 * sums through shared memory, and its lanes then take neighbouring columns of one row. */
DEVICE void finish_tile(const Arguments &args, const Tile &tile, const Part &part, const Sums &sums,
                        const Fetched (&)[RUNS][ROWS], u32 group, u32 turn)
{
    const u32 lane = threadIdx.x % 32;
    auto &passed = (Held<Sum>(&)[8][40])shared->eight_rows[threadIdx.x / 32];
    EACH(r, ROWS) {
        const Index first = part.row(r) - lane / 4, last = min(args.rows - 1 - first, Index(7));
        EACH(span, TN / 32) {
            const Index column = tile.column + 32 * span + lane;
            __syncwarp();
            EACH(i, 8)
                passed[lane / 4][i / 2 * 8 + lane % 4 * 2 + i % 2] =
                    sums[r / 2][16 * span + i / 2 * 4 + r % 2 * 2 + i % 2];
            __syncwarp();
            if (last < 0 || column >= args.columns)
                continue;
            float columns[TABLE_ROOM][RUN];
            EACH(table, TABLES)
                columns[table][0] = shared->tables[group][IS_RESIDENT ? 0 : turn][table][32 * span + lane];
            /* Past the end, the last row is done again. All are fetched first, since they may be updated in place. */
            Fetched fetched[8];
            EACH(i, 8)
                fetched[i] = fetch(args, part.batch_row + first + min(Index(i), last), column);
            EACH(i, 8) {
                const Index own = min(Index(i), last);
                const Held<Sum> results[RUN] = {passed[own][lane]};
                float row_values[ROW_ROOM];
                read_row(row_values, group, turn, r, own);
                finish(args, part.batch_row + first + own, column, results, columns,
                       with_row<ROW_TABLES>(fetched[i], row_values));
            }
        }
    }
}
#else
DEVICE void finish_tile(const Arguments &args, const Tile &tile, const Part &part, const Sums &sums,
                        const Fetched (&fetched)[RUNS][ROWS], u32 group, u32 turn)
{
    float row_values[ROWS][ROW_ROOM];
    EACH(r, OVERLAPS_RUNS * ROWS)
        read_row(row_values[r], group, turn, r);
    /* Without a branch for each run, the arithmetic of several can overlap. */
    auto finish_runs = [&](bool is_whole) {
        Moments moments[ROWS] = {};
        EACH(run, RUNS) {
            float columns[TABLE_ROOM][RUN];
            read_tables(columns, group, IS_RESIDENT ? 0 : turn, run);
            EACH(r, ROWS) {
                Held<Sum> results[RUN];
                take_run<!IS_PERMUTED>(results, sums[r / 2], run, r % 2);
                if (!OVERLAPS_RUNS) /* there are no registers to keep them in */
                    read_row(row_values[r], group, turn, r);
                const bool is_inside = is_whole || part.has(r, run);
                const Index row = part.batch_row + part.row(r);
                if (is_inside)
                    moments[r].add(finish(
                        args, row, part.column(run), results, columns,
                        with_row<ROW_TABLES>(PREFETCHES ? fetched[run][r] : part.fetch_run(r, run), row_values[r])));
                if ((run + 1) * SPAN % MOMENT_SPAN == 0) {
                    store_moments(args, row, part.column(run), moments[r], is_inside);
                    moments[r] = {};
                }
            }
        }
    };
    if (OVERLAPS_RUNS && tile.row + BLOCK_M <= args.rows && tile.column + TN <= args.columns)
        finish_runs(true);
    else
        finish_runs(false);
}
#endif

/* ---- A warpgroup's tiles ---- */

DEVICE void compute_tiles(const Arguments &args, u32 warp)
{
    constexpr int IN_TURN = TAKES_TURNS ? GROUPS : 1;
    const u32 group = warp / 4;
    Ring<STAGES> ring;
    Columns own;
    if (TAKES_TURNS)
        ring.skip(steps_of_tiles(args, blockIdx.x, group));
    await_last_kernel();
    if (IS_RESIDENT) {
        own.read(args, Tile(args, blockIdx.x));
        own.share(group, 0);
    }
    u32 parity = 0;
    for (u32 number = blockIdx.x + TAKES_TURNS * group * gridDim.x;
         number<args.tiles; number += IN_TURN * gridDim.x, parity ^= GROUPS> 1) {
        const Tile tile(args, number);
        const Part part(args, tile, warp);
        if (!IS_RESIDENT)
            own.read(args, tile);
        Rows own_rows;
        own_rows.read(args, tile, group);
        Fetched fetched[RUNS][ROWS];
        EACH(run, PREFETCHES * RUNS)
            EACH(r, ROWS)
                fetched[run][r] = part.fetch_run(r, run);

        Sums sums;
        if (TAKES_TURNS) /* a fresh barrier has just left parity 1, so the first warpgroup starts at once */
            barrier_wait(AT(turn[group]), parity ^ (group == 0));
        multiply(sums, ring, tile.steps, group);
        ring.skip(steps_of_tiles(args, number + gridDim.x, IN_TURN - 1));

        if (!IS_RESIDENT)
            own.share(group, parity);
        own_rows.share(args, group, parity);
        finish_tile(args, tile, part, sums, fetched, group, parity);
    }
}

/* ---- A cluster's tile. Its blocks take the runs in turn, and each gets all the sums for its own. ---- */

#if SPLITS > 1
constexpr int ALL_RUNS = ROWS * RUNS, OWN_RUNS = (ALL_RUNS + SPLITS - 1) / SPLITS, FOURS = RUN / 4;

/* In the ring, which is free by then. */
DEVICE Piece<16> &mailbox(int own_run, u32 sender, int four)
{
    static_assert(OWN_RUNS * SPLITS * FOURS * 128 * sizeof(Piece<16>) <= sizeof shared->stages);
    return ((Piece<16> *)shared->stages)[((own_run * SPLITS + sender) * FOURS + four) * 128 + threadIdx.x];
}

DEVICE void trade_sums(const Sums &sums, u32 split)
{
    if (threadIdx.x == 0)
        barrier_expect(AT(gathered), (ALL_RUNS + SPLITS - 1 - split) / SPLITS * SPLITS * FOURS * 128 * 16);
    PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
    EACH(i, ALL_RUNS) {
        Held<Sum> run[RUN];
        take_run<!IS_PERMUTED>(run, sums[i % ROWS / 2], i / ROWS, i % 2);
        EACH(j, FOURS)
            PTX("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];",
                "r"(in_block(__cvta_generic_to_shared(&mailbox(i / SPLITS, split, j)), i % SPLITS)),
                "r"(in_block(AT(gathered), i % SPLITS)), "r"(Sum::narrow(run[4 * j])), "r"(Sum::narrow(run[4 * j + 1])),
                "r"(Sum::narrow(run[4 * j + 2])), "r"(Sum::narrow(run[4 * j + 3])));
    }
}

DEVICE void compute_split_tile(const Arguments &args, u32 warp)
{
    const u32 split = blockIdx.x % SPLITS;
    const Tile tile(args, blockIdx.x / SPLITS);
    const Part part(args, tile, warp);
    await_last_kernel();
    Columns own;
    own.read(args, tile);
    Rows own_rows;
    own_rows.read(args, tile, 0);
    Fetched fetched[OWN_RUNS];
    EACH(i, OWN_RUNS)
        fetched[i] = part.fetch_run((split + SPLITS * i) % ROWS, (split + SPLITS * i) / ROWS);

    Sums sums;
    Ring<STAGES> ring;
    multiply(sums, ring, args.steps, 0);
    trade_sums(sums, split);
    own.share(0, 0);
    own_rows.share(args, 0, 0);
    barrier_wait(AT(gathered), 0);
    EACH(i, OWN_RUNS) {
        const u32 r = (split + SPLITS * i) % ROWS, run = (split + SPLITS * i) / ROWS;
        if (run >= RUNS)
            continue;
        float columns[TABLE_ROOM][RUN], row_values[ROW_ROOM];
        Held<Sum> results[RUN] = {};
        read_tables(columns, 0, 0, run);
        read_row(row_values, 0, 0, r);
        EACH(j, SPLITS * FOURS) {
            const Piece<16> piece = mailbox(i, j / FOURS, j % FOURS);
            EACH(e, 4)
                results[j % FOURS * 4 + e] += Sum::widen(piece.words[e]);
        }
        Moments moments = {};
        if (part.has(r, run))
            moments = finish(args, part.batch_row + part.row(r), part.column(run), results, columns,
                             with_row<ROW_TABLES>(fetched[i], row_values));
        store_moments(args, part.batch_row + part.row(r), part.column(run), moments, part.has(r, run));
    }
}
#endif

KERNEL CLUSTER __launch_bounds__(GROUPS == 1 ? 160 : 128 * (GROUPS + 1), GROUPS == 1 ? 2 : 1)
    kernel(const __grid_constant__ Arguments args)
{
    const u32 warp = warp_number();
    if (threadIdx.x == 0) {
        EACH(stage, STAGES) {
            barrier_init(AT(full[stage]), 1);
            barrier_init(AT(empty[stage]), TAKES_TURNS ? 4 : 4 * GROUPS);
        }
        EACH(group, GROUPS)
            barrier_init(AT(turn[group]), 4);
        barrier_init(AT(gathered), 1);
        publish_barriers();
    }
    __syncthreads();
    allow_next_kernel();
    if (warp >= 4 * GROUPS) {
        if constexpr (GROUPS > 1)
            give_up_registers();
        if (warp == 4 * GROUPS && is_elected())
            load_tiles(args);
    } else {
#if SPLITS > 1
        compute_split_tile(args, warp);
#else
        if constexpr (GROUPS > 1)
            take_registers<REGISTERS>();
        compute_tiles(args, warp);
#endif
    }
}
