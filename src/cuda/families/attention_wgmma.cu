/* Fused attention on Hopper, at any length. One thread loads queries, keys and values through rings, and each of a few
 * warpgroups takes 64 queries. They wait for nothing but those rings, so they drift apart, and one's exponentials run
 * beside another's products.
 *
 * Generated: what softmax.cuh lists, and
 *   ROW        the bytes of a query or key in one panel: 32, 64 or 128
 *   STAGES     the length of the ring of keys and values
 *   REGISTERS  of a thread that multiplies, if it takes those of the loaders; otherwise 0 */
#include "softmax.cuh"
#include "wgmma.cuh"

constexpr int GROUPS = QUERIES / 64, STEPS_IN_ROW = ROW / 32,
              DEPTH_PANELS = (DEPTH_STEPS + STEPS_IN_ROW - 1) / STEPS_IN_ROW;
constexpr int KEY_PANEL = (KEYS * ROW + 1023) / 1024 * 1024, WIDENERS = 96;

struct Stage {
    char keys[DEPTH_PANELS][KEY_PANEL], values[WIDTH_PANELS][VALUES * 128];
};

struct Shared {
    char queries[2][DEPTH_PANELS][QUERIES * ROW];
    Stage stages[STAGES];
    char narrow_values[STAGES][WIDTH_PANELS][WIDENS ? VALUES * 64 : 8];
    u64 asked[2], answered[2], full[STAGES], widened[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

/* ---- Loading. What lies past an edge reads as zero. ---- */

DEVICE void load_items(const Arguments &args)
{
    constexpr int STAGE_BYTES = DEPTH_PANELS * KEYS * ROW + WIDTH_PANELS * VALUES * 64 * SIZE<In>;
    PTX("prefetch.tensormap [%0]; prefetch.tensormap [%1]; prefetch.tensormap [%2];", "l"(&args.query_map),
        "l"(&args.key_map), "l"(&args.value_map));
    await_last_kernel();
    Ring<2> items;
    Ring<STAGES> ring;
    for (Index number = blockIdx.x; number < args.items; number += gridDim.x, items.next()) {
        const Item item(args, number);
        Index outer = item.head;
        const int inner = peel(outer, args.inner_batches);
        barrier_wait(AT(answered[items.stage]), items.parity ^ 1);
        barrier_expect(AT(asked[items.stage]), sizeof shared->queries[0]);
        EACH(panel, DEPTH_PANELS)
            load_box(AT(queries[items.stage][panel]), args.query_map, AT(asked[items.stage]), panel * ROW / SIZE<In>,
                     item.first_query, inner, outer);
#pragma unroll 1
        for (int key = 0; key < args.keys; key += KEYS, ring.next()) {
            const u32 full = AT(full[ring.stage]);
            barrier_wait(AT(empty[ring.stage]), ring.parity ^ 1);
            barrier_expect(full, STAGE_BYTES);
            EACH(panel, DEPTH_PANELS)
                load_box(AT(stages[ring.stage].keys[panel]), args.key_map, full, panel * ROW / SIZE<In>, key, inner,
                         outer);
            EACH(panel, WIDTH_PANELS)
                load_box(WIDENS ? AT(narrow_values[ring.stage][panel]) : AT(stages[ring.stage].values[panel]),
                         args.value_map, full, 64 * panel, key, inner, outer);
        }
    }
}

/* From rows of 64 bytes to rows of 128, each with the swizzle of its length, and in the order that take_run needs. */
DEVICE void widen_span(u32 stage, u32 row, u32 span)
{
    Piece<16> narrow[2], wide;
    EACH(i, 2)
        narrow[i] = ((const Piece<16> *)shared->narrow_values[stage])[4 * row + ((2 * span + i) ^ row / 2 % 4)];
    EACH(j, 4) {
        EACH(q, 4)
            wide.words[q] = e4m3_to_f16(narrow[q / 2].words[q % 2 * 2 + j / 2] >> j % 2 * 16);
        ((Piece<16> *)shared->stages[stage].values)[8 * row + ((4 * span + j) ^ row % 8)] = wide;
    }
}

DEVICE void widen_values(const Arguments &args, u32 thread)
{
    Ring<STAGES> ring;
    for (Index number = blockIdx.x; number < args.items; number += gridDim.x) {
        for (int key = 0; key < args.keys; key += KEYS, ring.next()) {
            barrier_wait(AT(full[ring.stage]), ring.parity);
#pragma unroll 1
            for (u32 span = thread; span < WIDTH_PANELS * VALUES * 2; span += WIDENERS)
                widen_span(ring.stage, span / 2, span % 2);
            publish();
            barrier_arrive(AT(widened[ring.stage]));
        }
    }
}

/* ---- Multiplying ---- */

DEVICE void multiply_keys(float (&scores)[KEYS / 2], u32 queries, u32 keys)
{
    const u64 a = descriptor<ROW>(queries), b = descriptor<ROW>(keys);
    mma_begin();
    EACH(k, DEPTH_STEPS)
        mma(scores, a + k / STEPS_IN_ROW * QUERIES * ROW / 16 + k % STEPS_IN_ROW * 2,
            b + k / STEPS_IN_ROW * KEY_PANEL / 16 + k % STEPS_IN_ROW * 2, k);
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

DEVICE void answer_items(const Arguments &args, u32 warp)
{
    await_last_kernel();
    Running running = {};
    Ring<2> items;
    Ring<STAGES> ring;
    for (Index number = blockIdx.x; number < args.items; number += gridDim.x, items.next()) {
        const Item item(args, number);
        auto query = [&] { return item.first_query + 16 * warp + thread_afresh() % 32 / 4; };
        const bool has_queries = item.first_query + warp / 4 * 64 < args.queries;
        barrier_wait(AT(asked[items.stage]), items.parity);
#pragma unroll 1
        for (Index first_key = 0; first_key < args.keys; first_key += KEYS, ring.next()) {
            barrier_wait(AT(full[ring.stage]), ring.parity);
            if (has_queries) {
                float scores[KEYS / 2];
                u32 weights[VALUES / 4];
                multiply_keys(scores, AT(queries[items.stage]) + warp / 4 * 64 * ROW, AT(stages[ring.stage].keys));
                mask(args, scores, item.head, query(), first_key);
                exponentiate(args, running, scores, weights, args.queries - item.first_query - 16 * Index(warp),
                             first_key == 0);
                if (WIDENS)
                    barrier_wait(AT(widened[ring.stage]), ring.parity);
                multiply_values(running, weights, AT(stages[ring.stage].values), first_key != 0);
            }
            if (is_elected())
                barrier_arrive(AT(empty[ring.stage]));
        }
        if (is_elected())
            barrier_arrive(AT(answered[items.stage]));
        if (item.first_query + 16 * warp < args.queries)
            conclude<!WIDENS>(args, running, item.head, query());
    }
}

KERNEL __launch_bounds__(128 * (GROUPS + 1), BLOCKS_TOGETHER) kernel(const __grid_constant__ Arguments args)
{
    const u32 warp = warp_number();
    if (threadIdx.x == 0) {
        EACH(i, 2) {
            barrier_init(AT(asked[i]), 1);
            barrier_init(AT(answered[i]), 4 * GROUPS);
        }
        EACH(stage, STAGES) {
            barrier_init(AT(full[stage]), 1);
            barrier_init(AT(widened[stage]), WIDENERS);
            barrier_init(AT(empty[stage]), 4 * GROUPS);
        }
        publish_barriers();
    }
    __syncthreads();
    allow_next_kernel();
    if (warp >= 4 * GROUPS) {
        if constexpr (REGISTERS)
            give_up_registers<32>();
        if (warp == 4 * GROUPS && is_elected())
            load_items(args);
        else if (WIDENS && warp > 4 * GROUPS)
            widen_values(args, threadIdx.x % 128 - 32);
    } else {
        if constexpr (REGISTERS)
            take_registers<REGISTERS>();
        answer_items(args, warp);
    }
}
