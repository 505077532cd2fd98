/* Fused attention for every GPU, at any length and with any strides. A block takes 64 or 128 queries of one
 * head at a time, a warp 16 of them. The next keys load meanwhile. A block of 128 stays, and loads its next queries
 * too.
 *
 * Generated: what softmax.cuh lists, query_row, key_row and value_row (addresses), and
 *   COPY    bytes in one copy: 16, or 8 where the rows are not aligned */
#include "mma.cuh"
#include "softmax.cuh"

constexpr int THREADS = 2 * QUERIES, DEPTH_PANELS = (DEPTH_STEPS + 3) / 4;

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

/* Rows from `count` on, and bytes from `USED` on, become zero. */
template <int ROWS, int BYTES, int USED, bool SWIZZLES>
DEVICE void load_tile(u32 to, const char *from, Index pitch, Index count)
{
    for_own_pieces<ROWS, BYTES>([&](u32 row, u32 byte) {
        const bool exists = row < count && (USED == BYTES || byte < USED);
        const u32 target = to + (SWIZZLES ? swizzled<ROWS>(row, byte) : row * BYTES + byte);
        const char *source = from + (exists ? row * pitch + byte : 0);
        start_copy<COPY, false>(target, source, exists ? COPY : 0);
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
        WIDENS ? u32(__cvta_generic_to_shared(NARROW_VALUES)) : AT(values[parity]),
        value_row(args, item.head, first_key), args.value_pitch, min(Index(KEYS), args.keys - first_key));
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
            end_copy_group();
            await_copies<0>();
            if constexpr (WIDENS)
                widen_values(parity);
            __syncthreads();
            const bool is_last = first_key + KEYS >= args.keys;
            if (!is_last || number + gridDim.x < args.items)
                load_step(args, number + is_last * gridDim.x, is_last ? 0 : first_key + KEYS, item_parity ^ 1,
                          parity ^ 1);
            if (!has_queries)
                continue;
            float scores[KEYS / 2];
            u32 weights[VALUES / 4];
            multiply_keys(scores, AT(queries[item_parity]) + warp / 4 * 64 * 128, AT(keys[parity]));
            mask(args, scores, item.head, query(), first_key);
            exponentiate(args, running, scores, weights, args.queries - item.first_query - 16 * Index(warp),
                         first_key == 0);
            multiply_values(running, weights, AT(values[parity]), first_key != 0);
        }
        if (has_queries)
            conclude<true>(args, running, item.head, query());
    }
}
