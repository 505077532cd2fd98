/* Products of few rows by packed weights (primitives/encoding.h), on every GPU. The product is transposed: weights are
 * decoded in registers, straight into the wide side of mma.sync, and the rows are its narrow side. A sum does not mind
 * its order, so a thread takes 16 neighbouring bytes of codes, and the inputs that go with them.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), what packed_codes.cuh needs, and
 *   SCALES               how many blocks a thread's 16 bytes of codes may meet: 1 or 2
 *   BLOCK_M              rows of a block, and of each of its warps
 *   TILES                of 16 columns, for each warp
 *   WARPS_N, WARPS_K     warps side by side, and those that share the depth. A turn is one step of each.
 *   SPLITS               blocks of a cluster that share the depth; args.turns is each one's share
 *   STAGES               the ring's length */
#include "mma.cuh"
#include "packed_codes.cuh"

constexpr int WARPS = WARPS_N * WARPS_K, THREADS = 32 * WARPS, BLOCK_N = 16 * TILES * WARPS_N, GROUPS = BLOCK_M / 8;
constexpr int STEP_PIECES = STEP / 8, TURN_PIECES = WARPS_K * STEP_PIECES;

struct Stage {
    Piece<16> inputs[BLOCK_M * TURN_PIECES];
    Piece<16> codes[TILES][2][THREADS];
    Piece<PARAMETER_BYTES> parameters[TILES][SCALES][THREADS];
};

union Shared {
    Stage stages[STAGES];
    float sums[WARPS_K][BLOCK_M][BLOCK_N + 4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS % TURN_PIECES == 0);

extern __shared__ __align__(128) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

/* Eight lanes read a piece each, of two rows and four quarters of a step, from different banks. */
DEVICE u32 swizzled(u32 row, u32 piece)
{
    return piece ^ (EIGHTS == 4 ? piece / 8 % 2 + row % 2 * 2 : row % 2);
}

/* Rows first, so that blocks which share weights run together. */
struct Share {
    Index split, row, column, first_step;
    u32 warp_n, warp_k;
    int own_turns; /* in which this warp has a step */

    DEVICE Share(const Arguments &args) : split(blockIdx.x % SPLITS), column(blockIdx.x / SPLITS)
    {
        row = peel(column, args.row_tiles) * BLOCK_M;
        column *= BLOCK_N;
        first_step = split * args.turns * WARPS_K;
        const u32 warp = warp_number();
        warp_n = warp % WARPS_N, warp_k = warp / WARPS_N;
        own_turns = min(args.turns, (args.steps - first_step - Index(warp_k) + WARPS_K - 1) / WARPS_K);
    }
};

/* ---- Loading. Tiles past the edge repeat the last one, and inputs past the depth read as zero. ---- */

/* Hides where a value came from. The compiler would work addresses out anew in each turn, to save registers, and that
 * took more instructions than the decoding. */
DEVICE u32 kept(u32 value)
{
    asm volatile("" : "+r"(value));
    return value;
}

DEVICE const char *kept(const char *address)
{
    asm volatile("" : "+l"(address));
    return address;
}

/* Each thread copies what it will decode itself. */
struct WeightLoader {
    const char *codes[TILES], *parameters[TILES];
    u32 codes_to, parameters_to;
    Index place; /* along the depth */
    int turns_left;

    DEVICE WeightLoader(const Arguments &args, const Share &share)
    {
        const u32 lane = threadIdx.x % 32;
        const Index step = share.first_step + share.warp_k;
        EACH(i, TILES) {
            const i64 tile = min(Index(share.column / 16 + share.warp_n * TILES + i), args.tiles - 1);
            codes[i] = kept(args.codes + (tile * args.steps + step) * TILE_BYTES + 16 * lane);
            parameters[i] = kept(args.parameters + (tile * args.blocks * 8 + lane / 4) * PARAMETER_BYTES);
        }
        codes_to = kept(AT(stages[0].codes[0][0][threadIdx.x]));
        parameters_to = kept(AT(stages[0].parameters[0][0][threadIdx.x]));
        place = step * STEP + lane % 4 * (STEP / 4);
        turns_left = share.own_turns;
    }

    DEVICE void load_next(const Arguments &args, u32 stage)
    {
        if (turns_left-- <= 0)
            return;
        EACH(i, TILES) {
            EACH(half, 2)
                start_copy<16, false>(codes_to + stage * sizeof(Stage) + (2 * i + half) * THREADS * 16,
                                      codes[i] + half * TILE_BYTES / 2, 16);
            codes[i] += WARPS_K * TILE_BYTES;
        }
        EACH(j, SCALES) {
            Index block = place + 16 * j;
            peel(block, args.block);
            EACH(i, TILES)
                start_copy<PARAMETER_BYTES, true>(
                    parameters_to + stage * sizeof(Stage) + (i * SCALES + j) * THREADS * PARAMETER_BYTES,
                    parameters[i] + u64(u32(block)) * (8 * PARAMETER_BYTES), PARAMETER_BYTES);
        }
        place += WARPS_K * STEP;
    }
};

/* A thread copies the same piece of a few rows. Rows past the edge are not copied: whatever lies there reaches only
 * their own sums, which nobody reads. */
struct InputLoader {
    static constexpr int ROWS_AT_ONCE = THREADS / TURN_PIECES, COPIES = (BLOCK_M + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
    static_assert(ROWS_AT_ONCE % 2 == 0); /* so that they are swizzled alike */
    const char *from;
    u32 to;
    int rows_left, turns_left;
    Index depth_left;

    DEVICE InputLoader(const Arguments &args, const Share &share)
    {
        const u32 row = threadIdx.x / TURN_PIECES, piece = threadIdx.x % TURN_PIECES;
        const Index first = share.first_step * STEP + 8 * piece;
        from = kept(args.inputs + (i64(share.row + row) * args.pitch + first) * SIZE<In>);
        to = kept(AT(stages[0].inputs[0]) + 16 * (row * TURN_PIECES + swizzled(row, piece)));
        rows_left = kept(u32(min(Index(BLOCK_M), args.rows - share.row) - row));
        depth_left = args.depth - first;
        turns_left = args.turns;
    }

    DEVICE void copy(const Arguments &args, u32 stage, const char *start, int bytes) const
    {
        EACH(i, COPIES)
            if (i * ROWS_AT_ONCE < rows_left)
                start_copy<16, false>(to + stage * sizeof(Stage) + i * THREADS * 16,
                                      start + i64(args.pitch) * (bytes ? i * ROWS_AT_ONCE * SIZE<In> : 0), bytes);
    }

    DEVICE void load_next(const Arguments &args, u32 stage)
    {
        if (turns_left-- <= 0)
            return;
        if (depth_left >= 8)
            copy(args, stage, from, 16);
        else
            copy(args, stage, depth_left > 0 ? from : args.inputs, max(depth_left, Index(0)) * SIZE<In>);
        from += WARPS_K * STEP * SIZE<In>;
        depth_left -= WARPS_K * STEP;
    }
};

/* ---- Multiplying ---- */

using Sums = float[TILES][GROUPS][4];

/* Which pieces of a stage's inputs a thread multiplies, in its first row. */
struct Reader {
    u32 pieces[EIGHTS];

    DEVICE Reader(const Share &share)
    {
        const u32 row = threadIdx.x % 32 / 4, first = share.warp_k * STEP_PIECES + threadIdx.x % 4 * EIGHTS;
        EACH(eight, EIGHTS)
            pieces[eight] = kept(row * TURN_PIECES + swizzled(row, first + eight));
    }
};

DEVICE void multiply_step(const Reader &reader, u32 number, Sums &sums)
{
    const Stage &stage = shared->stages[number];
    Piece<16> codes[TILES][2];
    Piece<PARAMETER_BYTES> parameters[TILES][SCALES];
    EACH(i, TILES) {
        EACH(half, 2)
            codes[i][half] = stage.codes[i][half][threadIdx.x];
        EACH(j, SCALES)
            parameters[i][j] = stage.parameters[i][j][threadIdx.x];
    }
    EACH(eight, EIGHTS) {
        u32 weights[TILES][8]; /* the left operands of two instructions */
        EACH(i, TILES)
            EACH(half, 2) {
                const Decoder decoder = decoder_of(parameters[i][eight * SCALES / EIGHTS], half);
                EACH(pair, 4)
                    weights[i][2 * pair + half] = decoder.weights(codes[i][half].words + eight * 4 / EIGHTS, pair);
            }
        EACH(group, GROUPS) {
            const Piece<16> inputs = stage.inputs[8 * group * TURN_PIECES + reader.pieces[eight]];
            EACH(k, 2)
                EACH(i, TILES)
                    warp_mma(In{}, sums[i][group], weights[i] + 4 * k, inputs.words[2 * k], inputs.words[2 * k + 1]);
        }
    }
}

DEVICE void multiply(const Arguments &args, const Share &share, WeightLoader &weights, InputLoader &inputs, Sums &sums)
{
    const Reader reader(share);
    u32 stage = 0, free = STAGES - 1;
#pragma unroll 1
    for (int turn = 0; turn < args.turns; turn++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        weights.load_next(args, free);
        inputs.load_next(args, free);
        end_copy_group();
        if (turn < share.own_turns)
            multiply_step(reader, stage, sums);
        free = stage, stage = stage + 1 < STAGES ? stage + 1 : 0;
    }
}

/* ---- Adding up the warps and blocks that shared the depth, always in the same order ---- */

DEVICE void await_cluster()
{
    if constexpr (SPLITS > 1)
        PTX("barrier.cluster.arrive; barrier.cluster.wait;");
    else
        __syncthreads();
}

DEVICE void add_run(float (&results)[RUN], u32 address, u32 split)
{
    float run[RUN];
    if constexpr (SPLITS > 1) {
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(split));
        asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(run[0]), "=f"(run[1]), "=f"(run[2]), "=f"(run[3])
                     : "r"(address)
                     : "memory");
    } else {
        const Piece<16> piece = *(const Piece<16> *)__cvta_shared_to_generic(address);
        EACH(e, RUN)
            run[e] = __uint_as_float(piece.words[e]);
    }
    EACH(e, RUN)
        results[e] += run[e];
}

/* The threads of a cluster take the runs of its tile in turn. */
struct OwnRun {
    u32 row, column;
    bool exists;

    DEVICE OwnRun(const Arguments &args, const Share &share, int number)
    {
        const u32 run = ((number * WARPS + threadIdx.x / 32) * SPLITS + share.split) * 32 + threadIdx.x % 32;
        row = run / (BLOCK_N / RUN), column = run % (BLOCK_N / RUN) * RUN;
        exists = row < BLOCK_M && share.row + row < args.rows && share.column + column < args.columns;
    }

    DEVICE Fetched fetched(const Arguments &args, const Share &share) const
    {
        return fetch(args, exists ? share.row + row : 0, exists ? share.column + column : 0);
    }
};

KERNEL CLUSTER __launch_bounds__(THREADS, BLOCKS_TOGETHER) kernel(const __grid_constant__ Arguments args)
{
    constexpr int OWN_RUNS = (BLOCK_M * BLOCK_N / RUN + THREADS * SPLITS - 1) / (THREADS * SPLITS);
    const Share share(args);
    WeightLoader weights(args, share);
    InputLoader inputs(args, share);
    allow_next_kernel();
    EACH(turn, STAGES - 1)
        weights.load_next(args, turn);
    await_last_kernel();
    EACH(turn, STAGES - 1) {
        inputs.load_next(args, turn);
        end_copy_group();
    }
    const Fetched first_fetched = OwnRun(args, share, 0).fetched(args, share);
    Sums sums = {};
    multiply(args, share, weights, inputs, sums);

    __syncthreads();
    const u32 lane = threadIdx.x % 32;
    EACH(i, TILES)
        EACH(group, GROUPS)
            EACH(e, 4)
                shared->sums[share.warp_k][8 * group + lane % 4 * 2 + e % 2]
                            [16 * (share.warp_n * TILES + i) + e / 2 * 8 + lane / 4] = sums[i][group][e];
    await_cluster();
#pragma unroll 1
    for (int number = 0; number < OWN_RUNS; number++) {
        const OwnRun run(args, share, number);
        if (!run.exists)
            continue;
        const Fetched fetched = number ? run.fetched(args, share) : first_fetched;
        float results[RUN] = {};
        EACH(split, SPLITS)
            EACH(k, WARPS_K)
                add_run(results, AT(sums[k][run.row][run.column]), split);
        finish(args, share.row + run.row, share.column + run.column, results, {}, fetched);
    }
    if constexpr (SPLITS > 1) /* a block's shared memory must outlast its readers */
        PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
}
