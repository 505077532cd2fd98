/* Fused attention on Hopper, at any length. One warp walks the block's steps, and loads their queries, keys and values
 * through rings. Each of a few warpgroups takes 64 queries, and does the steps that it finds in the ring of keys.
 *
 * Generated: what softmax.cuh lists, query_matrix, key_matrix and value_matrix (the last coordinate of a head's boxes),
 * score_mma and value_mma (one instruction of each product), and
 *   ROW                   the bytes of a query or key in one panel: 32, 64 or 128
 *   STAGES, QUERY_STAGES  the lengths of the rings
 *   LOADER_REGISTERS      what a loader keeps, so that each thread that multiplies has REGISTERS; 0 if it keeps all
 *   OVERLAPS              a step's softmax runs beside the second product of the step before */
#include "softmax.cuh"
#include "wgmma.cuh"

constexpr int GROUPS = QUERIES / 64, STEPS_IN_ROW = ROW / 32,
              DEPTH_PANELS = (DEPTH_STEPS + STEPS_IN_ROW - 1) / STEPS_IN_ROW;
constexpr int KEY_PANEL = (KEYS * ROW + 1023) / 1024 * 1024, WIDTH_PANELS = (COLUMNS + 63) / 64;

/* Overlapping warpgroups start their products in turn, so that the others are then at their softmax. */
constexpr bool TAKES_TURNS = OVERLAPS && GROUPS > 1;

/* The tensor cores cannot read FP8 values across their rows, so three warps widen them. */
constexpr bool WIDENS = SIZE<In> == 1;
constexpr int WIDENERS = 96;

struct Shared {
    char queries[QUERY_STAGES][DEPTH_PANELS][QUERIES * ROW];
    char keys[STAGES][DEPTH_PANELS][KEY_PANEL], values[STAGES][WIDTH_PANELS * VALUES * 128];
    char loaded_values[STAGES][WIDENS ? WIDTH_PANELS * VALUES * 64 : 16];
    Step steps[STAGES];
    u32 are_values_done[STAGES];
    u64 asked[QUERY_STAGES], answered[QUERY_STAGES];
    u64 keys_full[STAGES], keys_empty[STAGES], values_loaded[STAGES], values_full[STAGES], values_empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) Shared shared[];
#define AT(field) u32(__cvta_generic_to_shared(&shared->field))

/* ---- Loading. What lies past an edge reads as zero. ---- */

DEVICE void load_queries(const Arguments &args, const Step &step, const Ring<QUERY_STAGES> &items)
{
    const u32 asked = AT(asked[items.stage]);
    barrier_wait(AT(answered[items.stage]), items.parity ^ 1);
    barrier_expect(asked, sizeof shared->queries[0]);
    EACH(panel, DEPTH_PANELS)
        load_box(AT(queries[items.stage][panel]), args.query_map, asked, panel * ROW / SIZE<In>, step.first_query,
                 query_matrix(args, step.head), 0);
}

DEVICE void load_keys(const Arguments &args, const Step &step, const Ring<STAGES> &ring)
{
    const u32 full = AT(keys_full[ring.stage]);
    barrier_wait(AT(keys_empty[ring.stage]), ring.parity ^ 1);
    shared->steps[ring.stage] = step;
    if (step.flags & IS_DONE) {
        barrier_arrive(full);
        return;
    }
    barrier_expect(full, DEPTH_PANELS * KEYS * ROW);
    EACH(panel, DEPTH_PANELS)
        load_box(AT(keys[ring.stage][panel]), args.key_map, full, panel * ROW / SIZE<In>, step.first_key(),
                 key_matrix(args, step.head), 0);
}

DEVICE void load_values(const Arguments &args, const Step &step, const Ring<STAGES> &ring)
{
    constexpr int PANEL = VALUES * 64 * SIZE<In>;
    const u32 full = WIDENS ? AT(values_loaded[ring.stage]) : AT(values_full[ring.stage]);
    const u32 to = WIDENS ? AT(loaded_values[ring.stage]) : AT(values[ring.stage]);
    barrier_wait(AT(values_empty[ring.stage]), ring.parity ^ 1);
    if constexpr (WIDENS)
        shared->are_values_done[ring.stage] = step.flags & IS_DONE;
    if (step.flags & IS_DONE) {
        barrier_arrive(full);
        return;
    }
    barrier_expect(full, WIDTH_PANELS * PANEL);
    EACH(panel, WIDTH_PANELS)
        load_box(to + panel * PANEL, args.value_map, full, step.slice() * COLUMNS + 64 * panel, step.first_key(),
                 value_matrix(args, step.head), 0);
}

DEVICE void load_steps(const Arguments &args)
{
    if (is_elected())
        PTX("prefetch.tensormap [%0]; prefetch.tensormap [%1]; prefetch.tensormap [%2];", "l"(&args.query_map),
            "l"(&args.key_map), "l"(&args.value_map));
    await_last_kernel();
    Ring<QUERY_STAGES> items;
    Ring<STAGES> ring;
    KeyWalk walk(args);
    for (;; ring.next(), walk.advance(args)) {
        if (is_elected()) {
            if (walk.step.flags & IS_FIRST)
                load_queries(args, walk.step, items);
            load_keys(args, walk.step, ring);
            if (WIDENS || !(walk.step.flags & IS_DONE))
                load_values(args, walk.step, ring);
        }
        __syncwarp();
        if (walk.step.flags & IS_DONE)
            return;
        if (walk.step.flags & IS_FIRST)
            items.next();
    }
}

/* ---- FP8 values. They come in swizzled rows of 64 bytes, and their columns go in take_run's order. ---- */

DEVICE void widen_stage(u32 stage, u32 thread)
{
#pragma unroll 1
    for (u32 at = thread; at < WIDTH_PANELS * VALUES * 2; at += WIDENERS) {
        const u32 row = at / 2, span = at % 2;
        Piece<16> narrow[2], wide;
        EACH(i, 2)
            narrow[i] = ((const Piece<16> *)shared->loaded_values[stage])[4 * row + ((2 * span + i) ^ row / 2 % 4)];
        EACH(j, 4) {
            EACH(q, 4)
                wide.words[q] = e4m3_to_f16(narrow[q / 2].words[q % 2 * 2 + j / 2] >> j % 2 * 16);
            ((Piece<16> *)shared->values[stage])[8 * row + ((4 * span + j) ^ row % 8)] = wide;
        }
    }
}

DEVICE void widen_values(u32 thread)
{
    for (Ring<STAGES> ring;; ring.next()) {
        barrier_wait(AT(values_loaded[ring.stage]), ring.parity);
        if (shared->are_values_done[ring.stage])
            return;
        widen_stage(ring.stage, thread);
        publish();
        barrier_arrive(AT(values_full[ring.stage]));
    }
}

/* ---- Multiplying ---- */

DEVICE void release(u32 barrier)
{
    if (is_elected())
        barrier_arrive(barrier);
}

/* Waits for a step's keys, and for its queries. The shuffles tell ptxas that the whole warp branches alike. */
DEVICE Step await_step(const Ring<STAGES> &ring, const Ring<QUERY_STAGES> &items)
{
    barrier_wait(AT(keys_full[ring.stage]), ring.parity);
    const u32 word = ((const u32 *)&shared->steps[ring.stage])[threadIdx.x % 4];
    const Step step = {__shfl_sync(~0U, word, 0), __shfl_sync(~0U, word, 1), __shfl_sync(~0U, word, 2),
                       __shfl_sync(~0U, word, 3)};
    if (step.flags & IS_FIRST)
        barrier_wait(AT(asked[items.stage]), items.parity);
    return step;
}

DEVICE void release_keys(const Step &step, u32 stage, Ring<QUERY_STAGES> &items)
{
    release(AT(keys_empty[stage]));
    if (step.flags & IS_LAST) {
        release(AT(answered[items.stage]));
        items.next();
    }
}

DEVICE void start_scores(Scores &scores, u32 query_stage, u32 key_stage, u32 warp)
{
    const u64 a = descriptor<ROW>(AT(queries[query_stage]) + warp / 4 * 64 * ROW),
              b = descriptor<ROW>(AT(keys[key_stage]));
    mma_begin();
    EACH(k, DEPTH_STEPS)
        score_mma(scores, a + k / STEPS_IN_ROW * QUERIES * ROW / 16 + k % STEPS_IN_ROW * 2,
                  b + k / STEPS_IN_ROW * KEY_PANEL / 16 + k % STEPS_IN_ROW * 2, k);
    mma_commit();
}

/* The values are read across their rows, so the descriptor also says how far apart their panels lie. */
DEVICE void start_sums(Sums &sums, Weights &weights, u32 stage, bool adds)
{
    const u64 b = (descriptor(AT(values[stage])) & ~0x3fff0000ULL) | u64(VALUES * 128 / 16) << 16;
    EACH(i, 4 * VALUE_STEPS) /* or the compiler would finish them after the fence */
        asm volatile("" : "+r"(weights[i]));
    mma_begin();
    EACH(k, VALUE_STEPS)
        value_mma(sums, &weights[4 * k], b + k * 16 * 8, k || adds);
    mma_commit();
}

DEVICE void pin_sums(Sums &sums)
{
    pin((float(&)[COLUMNS / 2]) sums);
}

DEVICE void await_turn(u32 group)
{
    if constexpr (TAKES_TURNS)
        PTX("bar.sync %0, 256;", "r"(1 + group));
}

DEVICE void pass_turn(u32 group)
{
    if constexpr (TAKES_TURNS)
        PTX("bar.arrive %0, 256;", "r"(group == GROUPS - 1 ? 1 : 2 + group));
}

/* It needs the fewest registers. The warpgroups drift apart, so that one's softmax runs beside another's products. */
DEVICE void do_steps_singly(const Arguments &args, u32 warp)
{
    Running running = {};
    Sums sums = {};
    Ring<QUERY_STAGES> items;
#pragma unroll 1
    for (Ring<STAGES> ring;; ring.next()) {
        const Step step = await_step(ring, items);
        if (step.flags & IS_DONE)
            return;
        if (step.first_query + warp / 4 * 64 >= args.queries) {
            release_keys(step, ring.stage, items);
            barrier_wait(AT(values_full[ring.stage]), ring.parity);
            release(AT(values_empty[ring.stage]));
            continue;
        }
        Scores scores;
        Weights weights;
        start_scores(scores, items.stage, ring.stage, warp);
        const Edges edges = load_edges(args, step);
        mma_wait<0>();
        pin(scores);
        release_keys(step, ring.stage, items);
        const Decay decay = exponentiate(args, running, scores, step, edges, warp);
        pack(weights, scores);
        if (!(step.flags & IS_FIRST))
            apply(decay, sums);
        barrier_wait(AT(values_full[ring.stage]), ring.parity);
        start_sums(sums, weights, ring.stage, !(step.flags & IS_FIRST));
        mma_wait<0>();
        pin_sums(sums);
        release(AT(values_empty[ring.stage]));
        if (step.flags & IS_LAST)
            conclude<!WIDENS>(args, sums, running.total, step, warp);
    }
}

/* Each pass has the first product of one step and the second of the one before, even where they are of two items. The
 * first pass has no step before it, and multiplies its own values by nothing. */
DEVICE void do_steps_overlapped(const Arguments &args, u32 warp)
{
    Running running = {};
    Sums sums = {};
    Weights weights = {};
    Step last = {0, 0, 0, IS_DONE};
    Ring<QUERY_STAGES> items;
    Ring<STAGES> ring, behind;
    if (warp / 4 == GROUPS - 1)
        pass_turn(GROUPS - 1);
#pragma unroll 1
    for (;; behind = ring, ring.next()) {
        const Step step = await_step(ring, items);
        if (step.flags & IS_DONE)
            break;
        Scores scores;
        barrier_wait(AT(values_full[behind.stage]), behind.parity);
        await_turn(warp / 4);
        start_scores(scores, items.stage, ring.stage, warp);
        start_sums(sums, weights, behind.stage, !(last.flags & IS_FIRST));
        pass_turn(warp / 4);
        const Edges edges = load_edges(args, step);
        mma_wait<1>();
        pin(scores);
        release_keys(step, ring.stage, items);
        const Running before = running;
        const Decay decay = exponentiate(args, running, scores, step, edges, warp);
        pin(scores);
        mma_wait<0>();
        pin_sums(sums);
        if (!(last.flags & IS_DONE))
            release(AT(values_empty[behind.stage]));
        pack(weights, scores);
        if (last.flags & IS_LAST)
            conclude<!WIDENS>(args, sums, before.total, last, warp);
        if (!(step.flags & IS_FIRST))
            apply(decay, sums);
        last = step;
    }
    if (warp / 4 == 0)
        await_turn(0);
    barrier_wait(AT(values_full[behind.stage]), behind.parity);
    start_sums(sums, weights, behind.stage, !(last.flags & IS_FIRST));
    mma_wait<0>();
    pin_sums(sums);
    conclude<!WIDENS>(args, sums, running.total, last, warp);
}

KERNEL __launch_bounds__(128 * (GROUPS + 1), BLOCKS_TOGETHER) kernel(const __grid_constant__ Arguments args)
{
    const u32 warp = warp_number();
    if (threadIdx.x == 0) {
        EACH(i, QUERY_STAGES) {
            barrier_init(AT(asked[i]), 1);
            barrier_init(AT(answered[i]), 4 * GROUPS);
        }
        EACH(stage, STAGES) {
            barrier_init(AT(keys_full[stage]), 1);
            barrier_init(AT(keys_empty[stage]), 4 * GROUPS);
            barrier_init(AT(values_loaded[stage]), 1);
            barrier_init(AT(values_full[stage]), WIDENS ? WIDENERS : 1);
            barrier_init(AT(values_empty[stage]), 4 * GROUPS);
        }
        publish_barriers();
    }
    __syncthreads();
    allow_next_kernel();
    if (warp >= 4 * GROUPS) {
        if constexpr (LOADER_REGISTERS)
            give_up_registers<LOADER_REGISTERS>();
        if (warp == 4 * GROUPS)
            load_steps(args);
        else if constexpr (WIDENS)
            widen_values(threadIdx.x % 128 - 32);
    } else {
        if constexpr (LOADER_REGISTERS)
            take_registers<REGISTERS>();
        await_last_kernel();
        if constexpr (OVERLAPS)
            do_steps_overlapped(args, warp);
        else
            do_steps_singly(args, warp);
    }
}
