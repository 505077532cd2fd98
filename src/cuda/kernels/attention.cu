/* Fused attention on tensor cores, at any length. A block takes 128 queries of one head at a time, a warpgroup
 * 64 of them, and walks over the keys with a running softmax. The next keys, or the next head, load meanwhile. Two
 * blocks share a multiprocessor where they fit, so that one's exponentials run beside the other's products.
 *
 * Generated: the epilogue (see cuda/steps.h), query_row, key_row and value_row (addresses), masked_score, and
 *   In, Half      the operands' type, and that of the probabilities. FP8 values are widened to it in shared memory.
 *   DEPTH, WIDTH  the head sizes of Q and K, and of V
 *   MMA_N         keys in a step
 *   COPY          bytes in one copy: 16, or 8 where the rows are not aligned
 *   HAS_MASK      scores go through masked_score; otherwise they are only scaled, by a positive number */
#if IS_HOPPER
#include "hopper.cuh"
#else
#include "ampere.cuh"
#endif

constexpr int THREADS = 256, QUERIES = 128, KEYS = MMA_N;
constexpr int VALUES = (KEYS + 15) / 16 * 16; /* the second product takes 16 keys at a time; the spare ones are zero */
constexpr int DEPTH_STEPS = (DEPTH * SIZE<In> + 31) / 32, DEPTH_PANELS = (DEPTH_STEPS + 3) / 4,
              WIDTH_PANELS = (WIDTH + 63) / 64;
constexpr bool WIDENS = SIZE<In> == 1;

/* A panel is 128 bytes of each row, swizzled. */
struct Shared {
    char queries[2][DEPTH_PANELS][QUERIES * 128];
    char keys[2][DEPTH_PANELS][KEYS * 128];
    char values[2][WIDTH_PANELS][VALUES * 128];
    char narrow_values[WIDENS ? VALUES * WIDTH_PANELS * 64 : 16];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

struct Item {
    Index head, first_query;

    DEVICE Item(const Arguments &args, Index number) : head(number)
    {
        first_query = peel(head, args.query_tiles) * QUERIES;
    }
};

/* Registers are scarce, and the compiler would keep everything that follows from the thread's number in them. */
DEVICE u32 thread_afresh()
{
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

/* ---- Loading ---- */

template <int ROWS> DEVICE u32 swizzled(u32 row, u32 byte)
{
    return byte / 128 * ROWS * 128 + row * 128 + (byte % 128 ^ row % 8 * 16);
}

/* Calls `visit(row, byte)` for this thread's share of a tile. Its rows lie a fixed number apart, in one column. */
template <int ROWS, int BYTES, class Visit> DEVICE void for_own_pieces(Visit visit)
{
    constexpr int PIECES = BYTES / COPY,
                  ACROSS = PIECES <= 4    ? 4
                           : PIECES <= 8  ? 8
                           : PIECES <= 16 ? 16
                                          : 32,
                  DOWN = THREADS / ACROSS;
    const u32 thread = thread_afresh(), row = thread / ACROSS, piece = thread % ACROSS;
    EACH(j, (PIECES + ACROSS - 1) / ACROSS)
        EACH(i, (ROWS + DOWN - 1) / DOWN)
            if (((i + 1) * DOWN <= ROWS || row + i * DOWN < ROWS) &&
                (PIECES % ACROSS == 0 || piece + j * ACROSS < PIECES))
                visit(row + i * DOWN, (piece + j * ACROSS) * COPY);
}

/* Rows from `count` on, and bytes from `USED` on, become zero. */
template <int ROWS, int BYTES, int USED, bool SWIZZLES>
DEVICE void load_tile(u32 to, const char *from, Index pitch, Index count)
{
    for_own_pieces<ROWS, BYTES>([&](u32 row, u32 byte) {
        const bool exists = row < count && (USED == BYTES || byte < USED);
        const u32 target = to + (SWIZZLES ? swizzled<ROWS>(row, byte) : row * BYTES + byte);
        const char *source = from + (exists ? row * pitch + byte : 0);
        if constexpr (COPY == 16)
            PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;", "r"(target), "l"(source), "r"(exists ? 16 : 0));
        else
            PTX("cp.async.ca.shared.global [%0], [%1], 8, %2;", "r"(target), "l"(source), "r"(exists ? 8 : 0));
    });
}

DEVICE void load_step(const Arguments &args, Index number, Index first_key, u32 item_parity, u32 parity)
{
    const Item item(args, number);
    constexpr int BYTES = DEPTH_STEPS * 32, USED = DEPTH * SIZE<In>;
    if (first_key == 0)
        load_tile<QUERIES, BYTES, USED, true>(AT(queries[item_parity]), query_row(args, item.head, item.first_query),
                                              args.query_pitch, args.queries - item.first_query);
    load_tile<KEYS, BYTES, USED, true>(AT(keys[parity]), key_row(args, item.head, first_key), args.key_pitch,
                                       args.keys - first_key);
    load_tile<VALUES, WIDTH_PANELS * 64 * SIZE<In>, WIDTH * SIZE<In>, !WIDENS>(
        WIDENS ? AT(narrow_values) : AT(values[parity]), value_row(args, item.head, first_key), args.value_pitch,
        min(Index(KEYS), args.keys - first_key));
}

/* Each thread widens what it loaded itself, so no barrier is needed first. */
DEVICE void widen_values(u32 parity)
{
    for_own_pieces<VALUES, WIDTH_PANELS * 64>([&](u32 row, u32 byte) {
        const auto narrow = *(const Piece<COPY> *)&shared->narrow_values[row * WIDTH_PANELS * 64 + byte];
        EACH(part, COPY / 8) {
            Piece<16> wide;
            EACH(i, 4)
                wide.words[i] = e4m3_to_f16(narrow.words[2 * part + i / 2] >> i % 2 * 16);
            *(Piece<16> *)(shared->values[parity][0] + swizzled<VALUES>(row, 2 * byte + 16 * part)) = wide;
        }
    });
}

/* ---- One step ---- */

/* A thread has two rows. `highest` is the same in the four lanes that share one; `total` is this lane's part. */
struct Running {
    float sums[WIDTH_PANELS][32], highest[2], total[2];
};

#if IS_HOPPER

DEVICE void multiply_keys(float (&scores)[KEYS / 2], u32 queries, u32 keys)
{
    const u64 a = descriptor(queries), b = descriptor(keys);
    mma_begin();
    EACH(k, DEPTH_STEPS)
        mma(scores, a + k / 4 * QUERIES * 8 + k % 4 * 2, b + k / 4 * KEYS * 8 + k % 4 * 2, k);
    mma_commit();
    mma_wait<0>();
    pin(scores);
}

DEVICE void multiply_values(Running &running, const u32 (&weights)[VALUES / 4], u32 values, bool adds)
{
    const u64 b = descriptor(values);
    mma_begin();
    EACH(k, VALUES / 16) {
        EACH(panel, WIDTH_PANELS) {
            float(&d)[32] = running.sums[panel];
            asm volatile("{ .reg .pred p; setp.ne.u32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64" HALF_KIND
                         " {" NAMES_64 "}, {%32, %33, %34, %35}, %36, p, 1, 1, 1; }"
                         : SUMS_64
                         : "r"(weights[4 * k]), "r"(weights[4 * k + 1]), "r"(weights[4 * k + 2]),
                           "r"(weights[4 * k + 3]), "l"(b + panel * VALUES * 8 + k * 16 * 8), "r"(u32(k || adds)));
        }
    }
    mma_commit();
    mma_wait<0>();
    EACH(panel, WIDTH_PANELS)
        pin(running.sums[panel]);
}

#else

DEVICE void multiply_keys(float (&scores)[KEYS / 2], u32 queries, u32 keys)
{
    const u32 lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
    EACH(i, KEYS / 2)
        scores[i] = 0;
    EACH(k, DEPTH_STEPS) {
        u32 a[4], b[4];
        load_fragments(a, queries + swizzled<QUERIES>(row, 32 * k + lane / 16 * 16));
        EACH(pair, KEYS / 16) {
            load_fragments(b, keys + swizzled<KEYS>(16 * pair + lane / 16 * 8 + lane % 8, 32 * k + lane / 8 % 2 * 16));
            EACH(j, 2)
                warp_mma(In{}, &scores[8 * pair + 4 * j], a, b[2 * j], b[2 * j + 1]);
        }
    }
}

DEVICE void multiply_values(Running &running, const u32 (&weights)[VALUES / 4], u32 values, bool adds)
{
    const u32 lane = threadIdx.x % 32;
    EACH(i, 32 * WIDTH_PANELS)
        running.sums[i / 32][i % 32] = adds ? running.sums[i / 32][i % 32] : 0;
    EACH(k, VALUES / 16) {
        EACH(pair, (WIDTH + 15) / 16) {
            u32 b[4];
            load_fragments<true>(b, values + swizzled<VALUES>(16 * k + lane % 16, 32 * pair + lane / 16 * 16));
            EACH(j, 2)
                warp_mma(Half{}, &running.sums[pair / 4][pair % 4 * 8 + 4 * j], &weights[4 * k], b[2 * j],
                         b[2 * j + 1]);
        }
    }
}

#endif

DEVICE void mask(const Arguments &args, float (&scores)[KEYS / 2], Index head, Index query, Index first_key)
{
    const Index key = first_key + thread_afresh() % 4 * 2;
    EACH(i, HAS_MASK * KEYS / 2)
        scores[i] = masked_score(args, head, min(query + i / 2 % 2 * 8, args.queries - 1),
                                 min(key + i / 4 * 8 + i % 2, args.keys - 1), scores[i]);
    _Pragma("unroll") for (int j = KEYS / 8 - 1; j >= 0; j--)
    {
        if (first_key + 8 * j + 8 <= args.keys)
            break;
        EACH(i, 4)
            scores[4 * j + i] = key + 8 * j + i % 2 < args.keys ? scores[4 * j + i] : -INFINITY;
    }
}

/* A mask of the lowest float would overflow if it were scaled before the largest score is taken off. */
DEVICE float weight_of(const Arguments &args, float score, float highest)
{
    const float slope = args.scale * scalar::LOG2_E;
    return scalar::quick_exp2(HAS_MASK ? (score - highest) * scalar::LOG2_E : fmaf(score, slope, -highest * slope));
}

DEVICE void exponentiate(const Arguments &args, Running &running, const float (&scores)[KEYS / 2],
                         u32 (&weights)[VALUES / 4], bool is_first)
{
    float bases[2];
    EACH(r, 2) {
        float high[2] = {is_first ? -INFINITY : running.highest[r], -INFINITY};
        EACH(i, KEYS / 4)
            high[i % 2] = fmaxf(high[i % 2], scores[i / 2 * 4 + 2 * r + i % 2]);
        float highest = fmaxf(high[0], high[1]);
        EACH(bit, 2)
            highest = fmaxf(highest, __shfl_xor_sync(~0U, highest, 1 << bit));
        bases[r] = highest == -INFINITY ? 0 : highest;
        const float decay = is_first ? 0 : weight_of(args, running.highest[r], bases[r]);
        running.highest[r] = highest;
        running.total[r] = is_first ? 0 : running.total[r] * decay;
        EACH(panel, WIDTH_PANELS)
            EACH(i, 16)
                running.sums[panel][i / 2 * 4 + 2 * r + i % 2] *= decay;
    }
    EACH(i, KEYS / 4) {
        const float low = weight_of(args, scores[2 * i], bases[i % 2]),
                    high = weight_of(args, scores[2 * i + 1], bases[i % 2]);
        running.total[i % 2] += low + high;
        weights[i] = Half::narrow(low, high);
    }
}

DEVICE void conclude(const Arguments &args, Running &running, Index head, Index first_query)
{
    const u32 lane = thread_afresh() % 32;
    EACH(r, 2) {
        float total = running.total[r];
        EACH(bit, 2)
            total += __shfl_xor_sync(~0U, total, 1 << bit);
        const float share = scalar::quick_reciprocal(total);
        const Index query = first_query + 8 * r;
        EACH(run, (WIDTH + 31) / 32) {
            float results[8];
            take_run<true>(results, running.sums[run / 2], run % 2, r);
            EACH(i, 8)
                results[i] = NAN_ROWS_ARE_ZERO && !(total > 0) ? 0 : results[i] * share;
            const Index row = head * args.queries + query, column = 32 * run + lane % 4 * 8;
            if (query < args.queries && column < WIDTH)
                finish(args, row, column, results, {}, fetch(args, row, column));
        }
    }
}

KERNEL __launch_bounds__(THREADS, BLOCKS_TOGETHER) kernel(const __grid_constant__ Arguments args)
{
    const u32 warp = warp_number();
    allow_next_kernel();
    await_last_kernel();
    load_step(args, blockIdx.x, 0, 0, 0);
    Running running = {};
    u32 parity = 0, item_parity = 0;
    for (Index number = blockIdx.x; number < args.items; number += gridDim.x, item_parity ^= 1) {
        const Item item(args, number);
        auto query = [&] { return item.first_query + 16 * warp + thread_afresh() % 32 / 4; };
        const bool has_queries = item.first_query + warp / 4 * 64 < args.queries;
#pragma unroll 1
        for (Index first_key = 0; first_key < args.keys; first_key += KEYS, parity ^= 1) {
            PTX("cp.async.wait_all;");
            if constexpr (WIDENS)
                widen_values(parity);
#if IS_HOPPER
            publish();
#endif
            __syncthreads();
            const bool is_last = first_key + KEYS >= args.keys;
            if (!is_last || number + gridDim.x < args.items)
                load_step(args, number + is_last * gridDim.x, is_last ? 0 : first_key + KEYS, item_parity ^ 1,
                          parity ^ 1);
            if (!has_queries)
                continue;
            float scores[KEYS / 2];
            u32 weights[VALUES / 4] = {};
            multiply_keys(scores, AT(queries[item_parity]) + warp / 4 * 64 * 128, AT(keys[parity]));
            mask(args, scores, item.head, query(), first_key);
            exponentiate(args, running, scores, weights, first_key == 0);
            multiply_values(running, weights, AT(values[parity]), first_key != 0);
        }
        if (has_queries)
            conclude(args, running, item.head, query());
    }
}
