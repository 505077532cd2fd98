/* Attention of a few queries over many keys, as in decoding. The queries of all heads that share keys and values are
 * the rows of one tile, so the cache is read once. Its keys are dealt to the warps of a cluster's blocks, 16 at a time,
 * and go straight into registers. The warps' results are then merged in a fixed order.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), what add_attention gives, and
 *   ROWS     of a tile, up to 16
 *   WARPS    of a block
 *   SPLITS   blocks of a cluster
 *   args.group  the heads that share keys and values; args.stacked is their queries together */
#include "barriers.cuh"
#include "mma.cuh"

constexpr int THREADS = 32 * WARPS, KEYS = 16, HALVES = ROWS > 8 ? 2 : 1;
constexpr int DEPTH_STEPS = (DEPTH + 31) / 32, PANELS = (WIDTH + 63) / 64;
constexpr int ROW_RUNS = WIDTH / RUN, OWN_RUNS = (ROWS * ROW_RUNS + SPLITS - 1) / SPLITS;

/* One run of a row's weighted values, from some of the keys. The weights are relative to the highest score of those. */
struct alignas(16) Share {
    float sums[RUN], highest, total;
};

struct Shared {
    alignas(16) float sums[WARPS][ROWS][WIDTH + 4];
    float highest[WARPS][ROWS], total[WARPS][ROWS];
    Share mail[SPLITS > 1 ? OWN_RUNS : 1][SPLITS];
    u64 delivered;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && RUN == 4);

extern __shared__ __align__(16) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

struct Tile {
    Index first_head, first_row, rows;
    const char *keys, *values;

    DEVICE Tile(const Arguments &args)
    {
        Index number = blockIdx.x / SPLITS;
        first_row = peel(number, args.row_tiles) * ROWS;
        first_head = number * args.group;
        rows = min(Index(ROWS), args.stacked - first_row);
        keys = key_row(args, first_head, 0);
        values = value_row(args, first_head, 0);
    }
};

/* Rows past the last repeat it. */
struct Query {
    Index head, number;

    DEVICE void find(const Arguments &args, const Tile &tile, Index row)
    {
        head = tile.first_row + min(row, tile.rows - 1);
        number = peel(head, args.head_queries);
        head += tile.first_head;
    }
};

/* ---- Loading. Lane 4g + t has 8 elements of a row at a time. Keys past the last repeat it. ---- */

template <int LENGTH> DEVICE Piece<16> piece_of(const char *row, int element)
{
    return LENGTH % 64 == 0 || element < LENGTH ? global<Piece<16>>(row + 2 * element) : Piece<16>{};
}

/* Queries and keys spread the depth over the lanes in the same order, so it need not be the instruction's own. */
DEVICE void load_depth(Piece<16> (&pieces)[DEPTH_STEPS], const char *row)
{
    EACH(step, DEPTH_STEPS)
        pieces[step] = piece_of<DEPTH>(row, 32 * step + threadIdx.x % 4 * 8);
}

DEVICE void load_keys(const Arguments &args, const Tile &tile, Index first, Piece<16> (&keys)[2][DEPTH_STEPS])
{
    EACH(i, 2)
        load_depth(keys[i],
                   tile.keys + i64(min(first + 8 * i + Index(threadIdx.x % 32 / 4), args.keys - 1)) * args.key_pitch);
}

/* The four keys whose scores this lane has. */
DEVICE Index own_key(Index first, int i)
{
    return first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

DEVICE void load_values(const Arguments &args, const Tile &tile, Index first, Piece<16> (&values)[4][PANELS])
{
    EACH(i, 4)
        EACH(panel, PANELS)
            values[i][panel] =
                piece_of<WIDTH>(tile.values + i64(min(own_key(first, i), args.keys - 1)) * args.value_pitch,
                                64 * panel + threadIdx.x % 32 / 4 * 8);
}

/* Into L2. That is safe even for the keys that the kernel before has yet to write. */
DEVICE void fetch_ahead(const Arguments &args, const Tile &tile, Index first)
{
    constexpr int TURNS = HAS_SURVEY ? 1 : 4; /* it is not yet known which keys are hidden */
    const bool is_value = threadIdx.x % 32 >= KEYS;
    EACH(turn, TURNS) {
        const Index key = first + turn * KEYS * WARPS * SPLITS + threadIdx.x % KEYS;
        const char *row = is_value ? tile.values + i64(key) * args.value_pitch : tile.keys + i64(key) * args.key_pitch;
        EACH(line, ((DEPTH > WIDTH ? DEPTH : WIDTH) + 63) / 64)
            if (key < args.keys && 64 * line < (is_value ? WIDTH : DEPTH))
                PTX("prefetch.global.L2 [%0];", "l"(row + 128 * line));
    }
}

/* ---- A warp's keys ---- */

DEVICE float weight_of(float score, float highest)
{
    return scalar::quick_exp2((score - (highest == -INFINITY ? 0 : highest)) * scalar::LOG2_E);
}

/* Lane 4g + t has the scores of row g of each half of the tile. The values are the left operand of their product, so
 * that half a tile fills the instruction. The lane thus sums rows 2t and 2t + 1, at the 8 columns from 8g of a panel.
 */
struct Running {
    float sums[HALVES][PANELS][4][4], highest[HALVES], total[HALVES];

    DEVICE float &sum(int half, int row, int panel, int column)
    {
        return sums[half][panel][column / 2][column % 2 * 2 + row];
    }

    /* Turns a half's scores into weights. */
    DEVICE void weigh(int half, float (&scores)[4])
    {
        float high = highest[half];
        EACH(i, 4)
            high = fmaxf(high, scores[i]);
        EACH(bit, 2)
            high = fmaxf(high, __shfl_xor_sync(~0U, high, 1 << bit));
        const float decay = weight_of(highest[half], high);
        highest[half] = high;
        total[half] *= decay;
        EACH(i, 4)
            total[half] += scores[i] = weight_of(scores[i], high);
        EACH(row, 2) {
            const float row_decay = __shfl_sync(~0U, decay, 4 * (threadIdx.x % 4 * 2 + row));
            EACH(i, 8 * PANELS)
                sum(half, row, i / 8, i % 8) *= row_decay;
        }
    }

    DEVICE void add(const u32 (&weights)[HALVES][2], const Piece<16> (&values)[4][PANELS])
    {
        EACH(panel, PANELS) {
            EACH(i, 4) {
                u32 a[4];
                EACH(j, 4)
                    a[j] = __byte_perm(values[j & 2][panel].words[i], values[j | 1][panel].words[i],
                                       j % 2 ? 0x7632 : 0x5410);
                EACH(half, HALVES)
                    warp_mma(In{}, sums[half][panel][i], a, weights[half][0], weights[half][1]);
            }
        }
    }

    DEVICE void share_sums(u32 warp, int half)
    {
        const u32 lane = threadIdx.x % 32;
        EACH(r, 2) {
            const u32 row = 8 * half + lane % 4 * 2 + r;
            EACH(i, 2 * PANELS) {
                const int panel = i / 2, at = i % 2 * 4, column = 64 * panel + lane / 4 * 8 + at;
                if (row < ROWS && column < WIDTH)
                    *(float4 *)&shared->sums[warp][row][column] = {sum(half, r, panel, at), sum(half, r, panel, at + 1),
                                                                   sum(half, r, panel, at + 2),
                                                                   sum(half, r, panel, at + 3)};
            }
        }
    }

    DEVICE void share(u32 warp)
    {
        EACH(half, HALVES) {
            const u32 row = 8 * half + threadIdx.x % 32 / 4;
            EACH(bit, 2)
                total[half] += __shfl_xor_sync(~0U, total[half], 1 << bit);
            if (row < ROWS) {
                shared->highest[warp][row] = highest[half];
                shared->total[warp][row] = total[half];
            }
            share_sums(warp, half);
        }
    }
};

DEVICE void multiply_keys(float (&dots)[2][4], const Piece<16> (&queries)[HALVES][DEPTH_STEPS],
                          const Piece<16> (&keys)[2][DEPTH_STEPS])
{
    EACH(step, 2 * DEPTH_STEPS) {
        const int at = step % 2 * 2;
        u32 a[4];
        EACH(j, 4)
            a[j] = j % 2 < HALVES ? queries[j % HALVES][step / 2].words[at + j / 2] : 0;
        EACH(i, 2)
            warp_mma(In{}, dots[i], a, keys[i][step / 2].words[at], keys[i][step / 2].words[at + 1]);
    }
}

/* Narrows the keys to those that some row sees, as in a cache that is not full. */
DEVICE void skip_hidden_keys(const Arguments &args, const Query (&own)[HALVES], Index &first, Index &end)
{
    if constexpr (HAS_SURVEY) {
        int low = args.keys, high = 0;
        EACH(half, HALVES) {
            const Sight sight = sight_of(args, own[half].head, own[half].number);
            low = min(low, sight.first), high = max(high, sight.end);
        }
        EACH(bit, 3) {
            low = min(low, __shfl_xor_sync(~0U, low, 4 << bit));
            high = max(high, __shfl_xor_sync(~0U, high, 4 << bit));
        }
        first += low, end = high;
    }
}

DEVICE void attend(const Arguments &args, const Tile &tile, const Query (&own)[HALVES], Index first, Running &running)
{
    Piece<16> queries[HALVES][DEPTH_STEPS], keys[2][DEPTH_STEPS], values[4][PANELS];
    EACH(half, HALVES)
        load_depth(queries[half], query_row(args, own[half].head, own[half].number));
    Index end = args.keys;
    skip_hidden_keys(args, own, first, end);
    if (first >= end)
        return;
    load_keys(args, tile, first, keys);
    load_values(args, tile, first, values);
#pragma unroll 1
    while (first < end) {
        const Index next = first + KEYS * WARPS * SPLITS;
        float dots[2][4] = {};
        multiply_keys(dots, queries, keys);
        if (next < end)
            load_keys(args, tile, next, keys);
        u32 weights[HALVES][2];
        EACH(half, HALVES) {
            float scores[4];
            EACH(i, 4) {
                const Index key = own_key(first, i);
                const float score = masked_score(args, own[half].head, own[half].number, min(key, end - 1),
                                                 dots[i / 2][2 * half + i % 2]);
                scores[i] = key < end ? score : -INFINITY;
            }
            running.weigh(half, scores);
            EACH(i, 2)
                weights[half][i] = In::narrow(scores[2 * i], scores[2 * i + 1]);
        }
        running.add(weights, values);
        if (next < end)
            load_values(args, tile, next, values);
        first = next;
    }
}

/* ---- Merging ---- */

template <int COUNT, class Get> DEVICE Share merged(Get get)
{
    Share all = {{}, -INFINITY};
    EACH(i, COUNT)
        all.highest = fmaxf(all.highest, get(i).highest);
    EACH(i, COUNT) {
        const Share share = get(i);
        const float weight = weight_of(share.highest, all.highest);
        all.total += weight * share.total;
        EACH(e, RUN)
            all.sums[e] += weight * share.sums[e];
    }
    return all;
}

DEVICE Share of_block(u32 run)
{
    const u32 row = run / ROW_RUNS, column = run % ROW_RUNS * RUN;
    return merged<WARPS>([&](int warp) {
        const float4 sums = *(const float4 *)&shared->sums[warp][row][column];
        return Share{{sums.x, sums.y, sums.z, sums.w}, shared->highest[warp][row], shared->total[warp][row]};
    });
}

DEVICE void conclude(const Arguments &args, const Tile &tile, u32 run, Share all)
{
    const Index row = tile.first_head * args.queries + tile.first_row + run / ROW_RUNS, column = run % ROW_RUNS * RUN;
    const float share = scalar::quick_reciprocal(all.total);
    EACH(e, RUN)
        all.sums[e] = is_zero_row(all.total) ? 0 : all.sums[e] * share;
    finish(args, row, column, all.sums, {}, fetch(args, row, column));
}

/* The blocks of a cluster take the runs in turn, and each gets all the shares of its own. */
DEVICE void open_mail(u32 runs, u32 split)
{
    if (threadIdx.x == 0) {
        barrier_init(AT(delivered), 1);
        barrier_expect(AT(delivered), (runs + SPLITS - 1 - split) / SPLITS * SPLITS * sizeof(Share));
        publish_barriers();
    }
    PTX("barrier.cluster.arrive; barrier.cluster.wait;");
}

DEVICE void send(const Share &share, u32 run, u32 split)
{
    const u32 to = in_block(AT(mail[run / SPLITS][split]), run % SPLITS),
              barrier = in_block(AT(delivered), run % SPLITS);
    const float words[] = {
        share.sums[0], share.sums[1], share.sums[2], share.sums[3], share.highest, share.total, 0, 0};
    EACH(i, 2)
        PTX("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];",
            "r"(to + 16 * i), "r"(barrier), "r"(F32::narrow(words[4 * i])), "r"(F32::narrow(words[4 * i + 1])),
            "r"(F32::narrow(words[4 * i + 2])), "r"(F32::narrow(words[4 * i + 3])));
}

KERNEL CLUSTER __launch_bounds__(THREADS, 1) kernel(const __grid_constant__ Arguments args)
{
    const Tile tile(args);
    const u32 warp = warp_number(), split = blockIdx.x % SPLITS, runs = tile.rows * ROW_RUNS;
    const Index first_key = (warp * SPLITS + split) * KEYS;
    fetch_ahead(args, tile, first_key);
    if constexpr (SPLITS > 1)
        open_mail(runs, split);
    Running running = {};
    Query own[HALVES];
    EACH(half, HALVES) {
        own[half].find(args, tile, 8 * half + threadIdx.x % 32 / 4);
        running.highest[half] = -INFINITY;
    }
    await_last_kernel();
    allow_next_kernel(); /* as late as in matvec.cu */

    attend(args, tile, own, first_key, running);
    running.share(warp);
    __syncthreads();
    for (u32 run = threadIdx.x; run < runs; run += THREADS) {
        if constexpr (SPLITS > 1)
            send(of_block(run), run, split);
        else
            conclude(args, tile, run, of_block(run));
    }
    if constexpr (SPLITS > 1) {
        barrier_wait(AT(delivered), 0);
        for (u32 slot = threadIdx.x; slot * SPLITS + split < runs; slot += THREADS)
            conclude(args, tile, slot * SPLITS + split, merged<SPLITS>([&](int i) { return shared->mail[slot][i]; }));
    }
}
