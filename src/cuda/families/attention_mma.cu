/* Fused attention for every GPU, at any length and with any strides. A block takes 64 or 128 queries of one
 * head at a time, a warp 16 of them. The next keys load meanwhile. A block of 128 stays, and loads its next queries
 * too.
 *
 * Generated: what softmax.cuh lists, query_row, key_row and value_row (addresses). */
#include "mma.cuh"
#include "softmax.cuh"

constexpr int THREADS = 2 * QUERIES, DEPTH_PANELS = (DEPTH_STEPS + 3) / 4;
constexpr int WIDTH_PANELS = (COLUMNS * SIZE<Weight> + 127) / 128, COPY = 16; /* in bytes */
constexpr bool WIDENS = SIZE<In> == 1;

/* A panel is 128 bytes of each row, swizzled. */
struct Shared {
    char queries[QUERIES / 64][DEPTH_PANELS][QUERIES * 128];
    char keys[2][DEPTH_PANELS][KEYS * 128];
    char values[2][WIDTH_PANELS][VALUES * 128];
};
static_assert(sizeof(Shared) + WIDENS * VALUES * WIDTH_PANELS * 64 <= SHARED_BYTES);

extern __shared__ __align__(128) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))
#define NARROW_VALUES ((char *)(shared + 1)) /* FP8 ones, before they are widened */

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

/* Rows from `count` on, and bytes from `used` on, become zero. */
template <int ROWS, int BYTES, bool SWIZZLES>
DEVICE void load_tile(u32 to, const char *from, Index pitch, Index count, int used)
{
    for_own_pieces<ROWS, BYTES>([&](u32 row, u32 byte) {
        const bool exists = row < count && (used >= BYTES || byte < used);
        const u32 target = to + (SWIZZLES ? swizzled<ROWS>(row, byte) : row * BYTES + byte);
        const char *source = from + (exists ? row * pitch + byte : 0);
        start_copy<COPY, false>(target, source, !exists ? 0 : used % COPY ? min(COPY, used - int(byte)) : COPY);
    });
}

DEVICE void load_step(const Arguments &args, const Step &step, u32 item_parity, u32 parity)
{
    constexpr int BYTES = DEPTH_STEPS * 32, USED = DEPTH * SIZE<In>;
    const Index first_key = step.first_key(), skipped = step.slice() * COLUMNS * SIZE<In>;
    if (step.flags & IS_FIRST)
        load_tile<QUERIES, BYTES, true>(AT(queries[item_parity]), query_row(args, step.head, step.first_query),
                                        args.query_pitch, args.queries - step.first_query, USED);
    load_tile<KEYS, BYTES, true>(AT(keys[parity]), key_row(args, step.head, first_key), args.key_pitch,
                                 args.keys - first_key, USED);
    load_tile<VALUES, WIDTH_PANELS *(WIDENS ? 64 : 128), !WIDENS>(
        WIDENS ? u32(__cvta_generic_to_shared(NARROW_VALUES)) : AT(values[parity]),
        value_row(args, step.head, first_key) + skipped, args.value_pitch, args.keys - first_key,
        WIDTH * SIZE<In> - skipped);
}

/* Each thread widens what it loaded itself, so no barrier is needed first. */
DEVICE void widen_values(u32 parity)
{
    for_own_pieces<VALUES, WIDTH_PANELS * 64>([&](u32 row, u32 byte) {
        const auto narrow = *(const Piece<COPY> *)&NARROW_VALUES[row * WIDTH_PANELS * 64 + byte];
        EACH(part, COPY / 8) {
            Piece<16> wide;
            EACH(i, 4)
                wide.words[i] = e4m3_to_f16(narrow.words[2 * part + i / 2] >> i % 2 * 16);
            *(Piece<16> *)(shared->values[parity][0] + swizzled<VALUES>(row, 2 * byte + 16 * part)) = wide;
        }
    });
}

/* ---- One step ---- */

DEVICE void multiply_keys(Scores &scores, u32 queries, u32 keys)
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

DEVICE void multiply_values(Sums &sums, const Weights &weights, u32 parity)
{
    const u32 lane = threadIdx.x % 32;
    EACH(k, VALUE_STEPS) {
        EACH(pair, COLUMNS / 16) {
            u32 b[4];
            if constexpr (SIZE<Weight> == 2) {
                load_fragments<true>(b, AT(values[parity]) +
                                            swizzled<VALUES>(16 * k + lane % 16, 32 * pair + lane / 16 * 16));
            } else { /* ldmatrix cannot transpose TF32 */
                EACH(i, 4)
                    b[i] = *(const u32 *)(shared->values[parity][0] +
                                          swizzled<VALUES>(8 * k + lane % 4 * 2 + i % 2,
                                                           64 * pair + i / 2 * 32 + lane / 4 * 4));
            }
            EACH(j, 2)
                warp_mma(Weight{}, &sums[8 * pair + 4 * j], &weights[4 * k], b[2 * j], b[2 * j + 1]);
        }
    }
}

KERNEL __launch_bounds__(THREADS, BLOCKS_TOGETHER) kernel(const __grid_constant__ Arguments args)
{
    const u32 warp = warp_number();
    allow_next_kernel();
    await_last_kernel();
    KeyWalk walk(args);
    load_step(args, walk.step, 0, 0);
    Running running = {};
    Sums sums = {};
#pragma unroll 1
    for (u32 parity = 0; !(walk.step.flags & IS_DONE); parity ^= 1) {
        const Step step = walk.step;
        const u32 item_parity = walk.round % 2;
        walk.advance(args);
        end_copy_group();
        await_copies<0>();
        if constexpr (WIDENS)
            widen_values(parity);
        __syncthreads();
        if (!(walk.step.flags & IS_DONE))
            load_step(args, walk.step, item_parity ^ 1, parity ^ 1);
        if (step.first_query + 16 * warp >= args.queries)
            continue;
        Scores scores;
        Weights weights;
        multiply_keys(scores, AT(queries[item_parity]) + warp / 4 * 64 * 128, AT(keys[parity]));
        const Decay decay = exponentiate(args, running, scores, step, load_edges(args, step), warp);
        pack(weights, scores);
        if (step.flags & IS_FIRST)
            EACH(i, COLUMNS / 2)
                sums[i] = 0;
        else
            apply(decay, sums);
        multiply_values(sums, weights, parity);
        if (step.flags & IS_LAST)
            conclude<true>(args, sums, running.total, step, warp);
    }
}
