/* Matrix products and convolutions for every GPU: any window, any number of axes and of groups. A block
 * takes one tile, and its threads gather the operands into a ring, 16 bytes at a time. Those pieces run on from one tap
 * into the next, so on Hopper too this is the faster kernel for images of few channels.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), and
 *   In                        the operands' type
 *   BLOCK_M, BLOCK_N          a block's tile, and WARP_M, WARP_N, a warp's
 *   STAGES, DEPTH             the ring's length, and a stage's depth in bytes (64 or 128)
 *   IS_CONVOLUTION, IS_PERMUTED, PREFETCHES    as in wgmma.cu
 *   REREADS                   neighbouring rows read the same pieces, which should stay in L1
 *   left_row, left_tap        each gives a Place; the two add up to an offset, and to coordinates for is_inside
 *   right_row, right_tap      offsets */
#include "mma.cuh"

constexpr int WARPS_N = BLOCK_N / WARP_N, THREADS = 32 * WARPS_N * BLOCK_M / WARP_M;
constexpr int PIECES = DEPTH / 16, ROWS_AT_ONCE = THREADS / PIECES;
constexpr int LEFT_TURNS = BLOCK_M / ROWS_AT_ONCE, RIGHT_TURNS = BLOCK_N / ROWS_AT_ONCE;
constexpr int SLABS = WARP_M / 16, ROWS = 2 * SLABS, RUNS = WARP_N / 32;
constexpr int A_BYTES = BLOCK_M * DEPTH, STAGE_BYTES = A_BYTES + BLOCK_N * DEPTH;

struct Shared {
    char stages[STAGES][STAGE_BYTES];
    float tables[TABLE_ROOM][BLOCK_N];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && RIGHT_TURNS > 0);

extern __shared__ __align__(128) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

/* Eight rows of one piece fall in different banks. */
DEVICE u32 swizzled(u32 row, u32 piece)
{
    return row * DEPTH + 16 * (piece ^ row / (8 / PIECES) % PIECES);
}

/* Columns first, so that the left operand comes from memory once. A convolution's batch is its groups. */
struct Tile {
    Index batch, column, row;

    DEVICE Tile(const Arguments &args) : batch(mirrored(blockIdx.x, args.mirror))
    {
        column = peel(batch, args.column_tiles) * BLOCK_N;
        row = peel(batch, args.row_tiles) * BLOCK_M;
    }
};

/* ---- Loading. Rows past an edge repeat the last one, and depth past an edge reads as zero. ---- */

/* A thread copies the same piece of a few rows in every stage. */
struct Loader {
    Place left[LEFT_TURNS];
    Index right[RIGHT_TURNS];

    DEVICE Loader(const Arguments &args, const Tile &tile)
    {
        const int row = threadIdx.x / PIECES;
        EACH(i, LEFT_TURNS)
            left[i] = left_row(args, tile.batch, min(tile.row + row + i * ROWS_AT_ONCE, args.rows - 1));
        EACH(i, RIGHT_TURNS)
            right[i] = right_row(args, tile.batch, min(tile.column + row + i * ROWS_AT_ONCE, args.right_rows - 1));
    }

    DEVICE void load(const Arguments &args, int step, u32 stage) const
    {
        const u32 to = AT(stages[stage]) + swizzled(threadIdx.x / PIECES, threadIdx.x % PIECES);
        const Index number = step * PIECES + threadIdx.x % PIECES;
        Index tap = min(number, args.all_pieces - 1);
        const Index piece = IS_CONVOLUTION ? peel(tap, args.tap_pieces) : tap;
        const int bytes = number < args.all_pieces ? min(Index(16), args.tap_bytes - 16 * piece) : 0;
        const Place moved = left_tap(args, tap);
        EACH(i, LEFT_TURNS) {
            const bool exists = is_inside(args, left[i], moved);
            const Index at = exists ? left[i].offset + moved.offset + piece * (16 / SIZE<In>) : 0;
            start_copy<16, REREADS>(to + i * ROWS_AT_ONCE * DEPTH, args.left + i64(at) * SIZE<In>, exists ? bytes : 0);
        }
        const char *weights = args.right + i64(right_tap(args, tap)) * SIZE<In> + 16 * piece;
        EACH(i, RIGHT_TURNS)
            start_copy<16, REREADS>(to + A_BYTES + i * ROWS_AT_ONCE * DEPTH, weights + i64(right[i]) * SIZE<In>, bytes);
    }
};

/* ---- Multiplying ---- */

using Sums = Held<Sum>[SLABS][WARP_N / 2];

/* What a warp multiplies in 32 bytes of depth. */
struct Part {
    u32 a[SLABS][4], b[WARP_N / 16][4];

    DEVICE void load(u32 stage, int k, u32 warp_row, u32 warp_column)
    {
        const u32 lane = threadIdx.x % 32;
        EACH(slab, SLABS)
            load_fragments(a[slab],
                           AT(stages[stage]) + swizzled(warp_row + lane % 16, 2 * k + lane / 16) + slab * 16 * DEPTH);
        EACH(pair, WARP_N / 16)
            load_fragments(b[pair], AT(stages[stage]) + A_BYTES + pair * 16 * DEPTH +
                                        swizzled(warp_column + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
    }

    DEVICE void add_to(Sums &sums) const
    {
        EACH(j, WARP_N / 8)
            EACH(slab, SLABS)
                warp_mma(In{}, &sums[slab][4 * j], a[slab], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
};

DEVICE void await_stage()
{
    await_copies<STAGES - 2>();
    __syncthreads();
}

/* Each part is read while the one before is multiplied, from one stage into the next too. */
DEVICE void multiply(const Arguments &args, const Tile &tile, Sums &sums, u32 warp_row, u32 warp_column)
{
    constexpr int PARTS = DEPTH / 32;
    const Loader loader(args, tile);
    EACH(step, STAGES - 1) {
        if (step < args.steps)
            loader.load(args, step, step);
        end_copy_group();
    }
    u32 stage = 0, free = STAGES - 1;
    Part parts[2];
    await_stage();
    parts[0].load(stage, 0, warp_row, warp_column);
#pragma unroll 1
    for (int step = 0; step < args.steps; step++)
        EACH(k, PARTS) {
            if (k == PARTS - 1) {
                await_stage();
                free = stage, stage = stage + 1 < STAGES ? stage + 1 : 0;
            }
            parts[(k + 1) % 2].load(stage, (k + 1) % PARTS, warp_row, warp_column);
            parts[k % 2].add_to(sums);
            if (k == 0) {
                if (step + STAGES - 1 < args.steps)
                    loader.load(args, step + STAGES - 1, free);
                end_copy_group();
            }
        }
}

KERNEL __launch_bounds__(THREADS, BLOCKS_TOGETHER) kernel(const __grid_constant__ Arguments args)
{
    const Tile tile(args);
    const u32 warp = warp_number(), lane = threadIdx.x % 32;
    const u32 warp_row = warp / WARPS_N * WARP_M, warp_column = warp % WARPS_N * WARP_N;
    const Index first_row = tile.row + warp_row + lane / 4, first_column = tile.column + warp_column + lane % 4 * 8;
    const Index rows_before = IS_CONVOLUTION ? 0 : tile.batch * args.rows;
    const Index columns_before = IS_CONVOLUTION ? tile.batch * args.columns : 0;
    auto fetch_run = [&](int r, int run) {
        const Index column = first_column + 32 * run < args.columns ? first_column + 32 * run : 0;
        return fetch(args, rows_before + min(first_row + 8 * r, args.rows - 1), columns_before + column);
    };
    allow_next_kernel();
    await_last_kernel();

    float own_columns[TABLE_ROOM];
    read_columns(args, columns_before + min(Index(tile.column + threadIdx.x), args.columns - 1), own_columns);
    Fetched fetched[RUNS][ROWS];
    EACH(run, PREFETCHES * RUNS)
        EACH(r, ROWS)
            fetched[run][r] = fetch_run(r, run);

    Sums sums = {};
    multiply(args, tile, sums, warp_row, warp_column);

    EACH(table, TABLES)
        if (threadIdx.x < BLOCK_N)
            shared->tables[table][table_place(threadIdx.x)] = own_columns[table];
    if (TABLES)
        __syncthreads();
    EACH(run, RUNS) {
        float columns[TABLE_ROOM][8];
        EACH(table, TABLES)
            read_table(columns[table], AT(tables[table][warp_column]), run);
        EACH(r, !PREFETCHES * ROWS)
            fetched[run][r] = fetch_run(r, run);
        EACH(r, ROWS) {
            Held<Sum> results[8];
            take_run<!IS_PERMUTED>(results, sums[r / 2], run, r % 2);
            if (first_row + 8 * r < args.rows && first_column + 32 * run < args.columns)
                finish(args, rows_before + first_row + 8 * r, columns_before + first_column + 32 * run, results,
                       columns, fetched[run][r]);
        }
    }
}
