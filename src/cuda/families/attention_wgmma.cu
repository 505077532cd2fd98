/* Fused attention on Hopper, at any length. One warp walks the block's steps, and loads their queries, keys and values
 * through rings. Each of a few warpgroups takes 64 queries, and does the steps that it finds in the ring of keys.
 *
 * Generated: what softmax.cuh lists, query_matrix, key_matrix and value_matrix (the last coordinate of a head's boxes),
 * score_mma and value_mma (one instruction of each product), and
 *   ROW                   the bytes of a query or key in one panel: 32, 64 or 128
 *   STAGES, QUERY_STAGES  the lengths of the rings
 *   REGISTERS             of a thread that multiplies, if it takes those of the loaders; otherwise 0
 *   OVERLAPS              a step's softmax runs beside the second product of the step before
 *   TAKES_TURNS           the warpgroups start their products in turn, so that the others are then at their softmax */
#include "softmax.cuh"
#include "wgmma.cuh"

constexpr int GROUPS = QUERIES / 64, STEPS_IN_ROW = ROW / 32,
              DEPTH_PANELS = (DEPTH_STEPS + STEPS_IN_ROW - 1) / STEPS_IN_ROW;
constexpr int KEY_PANEL = (KEYS * ROW + 1023) / 1024 * 1024, WIDTH_PANELS = (COLUMNS + 63) / 64;

/* FP8 values cannot be multiplied as they lie. Three warps widen them, or for FP8 weights transpose them. */
constexpr bool CONVERTS = SIZE<In> == 1, TRANSPOSES = SIZE<Weight> == 1;
constexpr int CONVERTERS = 96;
constexpr int VALUE_BYTES = TRANSPOSES ? (VALUES + 127) / 128 * COLUMNS * 128 : WIDTH_PANELS * VALUES * 128;

struct Shared {
    char queries[QUERY_STAGES][DEPTH_PANELS][QUERIES * ROW];
    char keys[STAGES][DEPTH_PANELS][KEY_PANEL], values[STAGES][VALUE_BYTES];
    char loaded_values[STAGES][CONVERTS ? WIDTH_PANELS * VALUES * 64 : 16];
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
    const u32 full = CONVERTS ? AT(values_loaded[ring.stage]) : AT(values_full[ring.stage]);
    const u32 to = CONVERTS ? AT(loaded_values[ring.stage]) : AT(values[ring.stage]);
    barrier_wait(AT(values_empty[ring.stage]), ring.parity ^ 1);
    if constexpr (CONVERTS)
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
            if (CONVERTS || !(walk.step.flags & IS_DONE))
                load_values(args, walk.step, ring);
        }
        __syncwarp();
        if (walk.step.flags & IS_DONE)
            return;
        if (walk.step.flags & IS_FIRST)
            items.next();
    }
}

/* ---- FP8 values. They arrive in swizzled rows of 64 bytes, and their columns go in the order that take_run needs.
 * ---- */

DEVICE void widen_values(u32 stage, u32 thread)
{
#pragma unroll 1
    for (u32 at = thread; at < WIDTH_PANELS * VALUES * 2; at += CONVERTERS) {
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

/* A warp takes 32 keys by 16 columns at a time. A transposing load gives a lane two columns of its weights' keys, and
 * byte permutes part them. Odd rows of lanes store their second column first, which halves the bank conflicts. */
DEVICE void transpose_values(u32 stage, u32 thread)
{
    const u32 lane = thread % 32, first_bytes = lane / 4 % 2 ? 0x7531 : 0x6420, second_bytes = first_bytes ^ 0x1111;
#pragma unroll 1
    for (u32 step = thread / 32; step < VALUE_STEPS; step += CONVERTERS / 32) {
        const u32 key = 32 * step + lane, piece = 2 * step + lane / 16;
        EACH(block, COLUMNS / 16) {
            const u32 column = 16 * block + lane % 8 * 2 + (lane / 8 ^ lane) % 2;
            const u32 row = column / 32 * 32 + column % 8 / 2 * 8 + column / 8 % 4 * 2 + column % 2;
            u32 pairs[4];
            asm volatile(
                "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                : "r"(AT(loaded_values[stage]) + (block / 4 * VALUES + key) * 64 + (block % 4 ^ key / 2 % 4) * 16)
                : "memory");
            PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};",
                "r"(AT(values[stage]) + (piece / 8 * COLUMNS + row) * 128 + (piece % 8 ^ row % 8) * 16),
                "r"(__byte_perm(pairs[0], pairs[1], first_bytes)), "r"(__byte_perm(pairs[0], pairs[1], second_bytes)),
                "r"(__byte_perm(pairs[2], pairs[3], first_bytes)), "r"(__byte_perm(pairs[2], pairs[3], second_bytes)));
        }
    }
}

DEVICE void convert_values(u32 thread)
{
    for (Ring<STAGES> ring;; ring.next()) {
        barrier_wait(AT(values_loaded[ring.stage]), ring.parity);
        if (shared->are_values_done[ring.stage])
            return;
        if constexpr (TRANSPOSES)
            transpose_values(ring.stage, thread);
        else
            widen_values(ring.stage, thread);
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

/* Values of 16 bits are read across their rows, so the descriptor also says how far apart their panels lie. */
DEVICE void start_sums(Sums &sums, Weights &weights, u32 stage, bool adds)
{
    const u64 rows = descriptor(AT(values[stage])), panels = (rows & ~0x3fff0000ULL) | u64(VALUES * 128 / 16) << 16;
    EACH(i, 4 * VALUE_STEPS) /* or the compiler would finish them after the fence */
        asm volatile("" : "+r"(weights[i]));
    mma_begin();
    EACH(k, VALUE_STEPS)
        value_mma(sums, &weights[4 * k], TRANSPOSES ? rows + k / 4 * COLUMNS * 8 + k % 4 * 2 : panels + k * 16 * 8,
                  k || adds);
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
            conclude<!CONVERTS>(args, sums, running.total, step, warp);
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
            conclude<!CONVERTS>(args, sums, before.total, last, warp);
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
    conclude<!CONVERTS>(args, sums, running.total, last, warp);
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
            barrier_init(AT(values_full[stage]), CONVERTS ? CONVERTERS : 1);
            barrier_init(AT(values_empty[stage]), 4 * GROUPS);
        }
        publish_barriers();
    }
    __syncthreads();
    allow_next_kernel();
    if (warp >= 4 * GROUPS) {
        if constexpr (REGISTERS)
            give_up_registers<LOADER_REGISTERS>();
        if (warp == 4 * GROUPS)
            load_steps(args);
        else if constexpr (CONVERTS)
            convert_values(threadIdx.x % 128 - 32);
    } else {
        if constexpr (REGISTERS)
            take_registers<REGISTERS>();
        await_last_kernel();
        if constexpr (OVERLAPS)
            do_steps_overlapped(args, warp);
        else
            do_steps_singly(args, warp);
    }
}
