/* A product of up to 16 rows, which is a stream of weights. A block takes a tile of columns at a time, and its warps
 * share the depth. The weights come through a ring, which fills while the kernel before still runs. A small layer fits
 * in the ring whole, so once its input exists it only has to multiply.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), fetch_early, and
 *   In            the operands' type
 *   ROWS          the most that it takes
 *   GROUPS        of 8 columns, in a tile
 *   TURNS         of 64 bytes of depth, that each warp takes from a stage
 *   STAGES        of the ring
 *   PACKED_RUN    the run that the weights were put in order for
 *   LEFT_BYTES    room for the whole left operand; 0 if that stays in global memory
 *   IS_RAGGED     the depth is no multiple of 16 bytes
 *   COPIES_IN_BULK  by the copy engine, and not by each thread
 *   MULTIPLIES_FRAGMENTS  on tensor cores
 *   HAS_PROLOGUE  the left operand is computed here, by prologue::at_row */
#include "weight_stream.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, TILE = 8 * GROUPS, PAIRS = TILE / RUN;
constexpr int CHUNK = 64 * WARPS * TURNS; /* the bytes of a stage's depth */

struct Shared {
    char left[LEFT_BYTES ? LEFT_BYTES : 16]; /* first, where a prologue expects it */
    Stream<STAGES, TILE, CHUNK, WARPS, COPIES_IN_BULK> weights;
    Held<Sum> sums[WARPS][ROWS][TILE | 8];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(128) Shared shared[];

/* ---- The weights ---- */

/* The next stage that a block will load. */
struct Cursor {
    Index tile, byte;

    DEVICE bool has_more(const Arguments &args) const
    {
        return tile < args.tiles;
    }
    DEVICE void load(const Arguments &args, u32 stage)
    {
        const Index first = tile * TILE;
        shared->weights.load(stage, args.right + i64(first) * args.right_pitch + byte, args.right_pitch,
                             has_more(args) ? min(Index(TILE), args.right_rows - first) : 0,
                             min(Index(CHUNK), args.right_pitch - byte));
        if ((byte += CHUNK) >= args.right_pitch)
            byte = 0, tile += gridDim.x;
    }
};

/* Of a row of the packed weights (see pack_by_row in cuda/emit/operands.c). */
DEVICE Index column_of(Index row)
{
    const u32 within = row % (4 * PACKED_RUN);
    return row - within + within % 8 / 2 * PACKED_RUN + within / 8 * 2;
}

/* ---- The left operand ---- */

DEVICE Piece<16> left_from_memory(const Arguments &args, Index row, Index byte)
{
    const char *from = args.left + i64(row) * args.left_pitch + byte;
    if (!IS_RAGGED || byte + 16 <= args.depth_bytes)
        return global<Piece<16>>(from);
    Run<In, 16 / SIZE<In>> end = {};
    EACH(i, 16 / SIZE<In>)
        if (byte + i * SIZE<In> < args.depth_bytes)
            end.set(i, global<In::Bits>(from + i * SIZE<In>));
    return {end.words[0], end.words[1], end.words[2], end.words[3]};
}

/* Rows past the last repeat it. */
DEVICE Piece<16> left_piece(const Arguments &args, Index row, Index byte)
{
    row = ROWS == 1 ? 0 : min(row, args.rows - 1);
    return LEFT_BYTES ? *(const Piece<16> *)&shared->left[row * args.kept_pitch + byte]
                      : left_from_memory(args, row, byte);
}

DEVICE void keep_left(const Arguments &args)
{
#if HAS_PROLOGUE
    for (Index first = 0; first < args.rows; first += prologue::TEAMS) {
        const int number = threadIdx.x / prologue::LANES;
        const prologue::Team team = {number, int(threadIdx.x % prologue::LANES), first + number < args.rows};
        prologue::at_row(args.prologue, team.has_row ? first + number : 0, team);
    }
#else
    constexpr int PIECES = (LEFT_BYTES / 16 + THREADS - 1) / THREADS;
    Piece<16> pieces[PIECES ? PIECES : 1] = {};
    EACH(i, PIECES) {
        Index row = threadIdx.x + i * THREADS;
        const Index byte = 16 * peel(row, args.kept_pieces);
        if (row < args.rows && byte < args.depth_bytes)
            pieces[i] = left_from_memory(args, row, byte);
    }
    EACH(i, PIECES)
        if (threadIdx.x + i * THREADS < LEFT_BYTES / 16)
            ((Piece<16> *)shared->left)[threadIdx.x + i * THREADS] = pieces[i];
#endif
    __syncthreads();
}

/* ---- Multiplying. Lane 4g + t has 16 bytes of the depth, for column g of each group. ---- */

#if MULTIPLIES_FRAGMENTS

/* Both operands spread the depth over the lanes in the same order, so it need not be the instruction's own. */
struct Sums {
    Held<Sum> of[GROUPS][4];

    DEVICE void add(const Arguments &args, const Piece<16> (&weights)[GROUPS], Index byte, bool exists)
    {
        const u32 row = threadIdx.x % 32 / 4;
        Piece<16> upper = {}, lower = {};
        if (exists)
            upper = left_piece(args, row, byte);
        if (exists && ROWS > 8)
            lower = left_piece(args, row + 8, byte);
        EACH(half, 2) {
            const int at = 2 * half;
            const u32 a[] = {upper.words[at], lower.words[at], upper.words[at + 1], lower.words[at + 1]};
            EACH(group, GROUPS)
                warp_mma(In{}, of[group], a, weights[group].words[at], weights[group].words[at + 1]);
        }
    }
    DEVICE void share(u32 warp) const
    {
        const u32 lane = threadIdx.x % 32;
        EACH(group, GROUPS)
            EACH(i, ROWS > 8 ? 4 : 2)
                if (lane / 4 < ROWS)
                    shared->sums[warp][lane / 4 + i / 2 * 8][8 * group + lane % 4 * 2 + i % 2] = of[group][i];
    }
};

#else

struct Sums {
    float of[GROUPS][ROWS];

    static DEVICE float element(const Piece<16> &piece, int i)
    {
        return In::widen(piece.words[i * SIZE<In> / 4] >> i * SIZE<In> % 4 * 8);
    }
    DEVICE void add(const Arguments &args, const Piece<16> (&weights)[GROUPS], Index byte, bool exists)
    {
        EACH(row, ROWS) {
            if (!exists || row >= args.rows)
                break;
            const Piece<16> left = left_piece(args, row, byte);
            EACH(i, 16 / SIZE<In>)
                EACH(group, GROUPS)
                    of[group][row] = fmaf(element(left, i), element(weights[group], i), of[group][row]);
        }
    }
    DEVICE void share(u32 warp) const
    {
        EACH(group, GROUPS) {
            EACH(row, ROWS) {
                float sum = of[group][row];
                EACH(bit, 2)
                    sum += __shfl_xor_sync(~0U, sum, 1 << bit);
                if (threadIdx.x % 4 == 0)
                    shared->sums[warp][row][8 * group + threadIdx.x % 32 / 4] = sum;
            }
        }
    }
};

#endif

DEVICE void multiply_stage(const Arguments &args, Sums &sums, u32 stage, Index first_byte)
{
    const u32 lane = threadIdx.x % 32;
    EACH(turn, TURNS) {
        const u32 within = (turn * WARPS + threadIdx.x / 32) * 64 + lane % 4 * 16;
        const bool exists = first_byte + within < args.depth_bytes;
        Piece<16> weights[GROUPS] = {};
        EACH(group, GROUPS)
            if (exists)
                weights[group] = shared->weights.piece(stage, 8 * group + lane / 4, within);
        sums.add(args, weights, first_byte + within, exists);
    }
}

/* ---- The epilogue. A thread adds up the warps' sums for a pair of columns. ---- */

constexpr int OWN_PAIRS = (ROWS * PAIRS + THREADS - 1) / THREADS;

struct Pair {
    Index row, within, column;
    bool exists;

    DEVICE Pair(const Arguments &args, Index tile, int own)
    {
        const u32 number = threadIdx.x + own * THREADS;
        row = number / PAIRS, within = number % PAIRS * RUN;
        column = column_of(tile * TILE + within);
        exists = row < args.rows && column < args.columns;
    }
};

DEVICE void fetch_pairs(const Arguments &args, Index tile, Fetched (&fetched)[OWN_PAIRS])
{
    EACH(own, OWN_PAIRS) {
        const Pair pair(args, tile, own);
        if (pair.exists)
            fetched[own] = fetch(args, pair.row, pair.column);
    }
}

DEVICE void finish_pairs(const Arguments &args, Index tile, const Fetched (&fetched)[OWN_PAIRS])
{
    EACH(own, OWN_PAIRS) {
        const Pair pair(args, tile, own);
        if (!pair.exists)
            continue;
        Held<Sum> results[RUN] = {};
        EACH(warp, WARPS)
            EACH(e, RUN)
                results[e] += shared->sums[warp][pair.row][pair.within + e];
        finish(args, pair.row, pair.column, results, {}, fetched[own]);
    }
}

KERNEL __launch_bounds__(THREADS, BLOCKS_TOGETHER) kernel(const __grid_constant__ Arguments args)
{
    shared->weights.open();
    Cursor ahead = {Index(blockIdx.x)};
    EACH(stage, STAGES)
        ahead.load(args, stage);
    fetch_early(args);
    await_last_kernel();
    allow_next_kernel(); /* no sooner: loading further ahead than one kernel slows the one that runs */

    Fetched fetched[OWN_PAIRS] = {};
    fetch_pairs(args, blockIdx.x, fetched);
    if constexpr (LEFT_BYTES > 0)
        keep_left(args);
    u32 stage = 0, parity = 0;
    for (Index tile = blockIdx.x;;) {
        Sums sums = {};
#pragma unroll 1
        for (Index byte = 0; byte < args.depth_bytes; byte += CHUNK) {
            shared->weights.await(stage, parity);
            multiply_stage(args, sums, stage, byte);
            if (ahead.has_more(args)) {
                __syncthreads();
                ahead.load(args, stage);
            } else {
                shared->weights.skip();
            }
            if (++stage == STAGES)
                stage = 0, parity ^= 1;
        }
        sums.share(threadIdx.x / 32);
        __syncthreads();
        finish_pairs(args, tile, fetched);
        if ((tile += gridDim.x) >= args.tiles)
            return;
        fetch_pairs(args, tile, fetched);
        __syncthreads();
    }
}
