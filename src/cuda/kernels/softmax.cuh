/* The running softmax of fused attention, on the sums of either generation of tensor cores.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), what key_walk.cuh lists, and
 *   In, Weight     the operands' type, and that of the probabilities
 *   DEPTH, WIDTH   the head sizes of Q and K, and of V
 *   COLUMNS        of the sums, which hold one slice of the width
 *   SCALES_FIRST   every score is scaled, capped and biased before the softmax. Otherwise only a marked step's are,
 *                  and the others' scale, which is positive, is part of the exponential. */
#include "fragments.cuh"
#include "key_walk.cuh"

/* The second product takes 32 bytes of weights at a time. Spare ones weigh nothing. */
constexpr int KEYS_AT_ONCE = 32 / SIZE<Weight>, VALUE_STEPS = (KEYS + KEYS_AT_ONCE - 1) / KEYS_AT_ONCE,
              VALUES = VALUE_STEPS * KEYS_AT_ONCE;
constexpr int DEPTH_STEPS = (DEPTH * SIZE<In> + 31) / 32, SPANS = (COLUMNS + SPAN - 1) / SPAN;
constexpr float LARGEST = 3.4028234664e38F;

/* See stays_below_high_bases. It pays only with small heads, where the softmax is the limit. */
constexpr bool COMPARES_BITS = __CUDA_ARCH__ == 900 && DEPTH + COLUMNS <= 160;

/* A weight is exp(score - base), and the base moves only when a score passes it by this much, which soon becomes rare.
 */
constexpr float SLACK = 5.5F;

using Scores = float[KEYS / 2];
using Weights = u32[4 * VALUE_STEPS];
using Sums = float[SPANS * SPAN / 2];

/* Registers are scarce, and the compiler would keep everything that follows from the thread's number in them. */
DEVICE u32 thread_afresh()
{
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

/* A thread has two rows, the second 8 after this one. Rows past the last may hold anything. */
DEVICE Index own_query(const Step &step)
{
    const u32 thread = thread_afresh();
    return step.first_query + thread / 32 * 16 + thread % 32 / 4;
}

/* `base` is the same in the four lanes that share a row, and `total` is this lane's part. */
struct Running {
    float base[2], total[2];
    bool are_bases_high; /* in the whole warp, only a positive score can move one */
};

/* What the sums so far must be multiplied by, if the bases have moved. */
struct Decay {
    bool is_due;
    float factor[2];
};

/* ---- Masks ---- */

/* The first key that each of a thread's rows sees, and the one after the last. */
struct Edges {
    int first[2], end[2];
};

/* Call it well before it is needed. */
DEVICE Edges load_edges(const Arguments &args, const Step &step)
{
    Edges edges = {};
    if (HAS_SURVEY && step.flags & IS_EDGE) {
        EACH(r, 2) {
            const Sight sight = sight_of(args, step.head, min(own_query(step) + 8 * r, args.queries - 1));
            edges.first[r] = sight.first, edges.end[r] = sight.end;
        }
    }
    return edges;
}

/* A bit for each of a thread's scores in a row, set for the keys before `end`, which counts from the thread's first. */
DEVICE auto bits_before(int end)
{
    const int count = min(max(0, (end >> 3) * 2 + min(end & 7, 2)), KEYS / 4);
    if constexpr (KEYS <= 128)
        return __funnelshift_lc(~0U, 0, count);
    else
        return count == 64 ? ~0ULL : (1ULL << count) - 1;
}

DEVICE void hide_past_edges(Scores &scores, const Edges &edges, int key)
{
    EACH(r, 2) {
        const auto seen = bits_before(edges.end[r] - key) & ~bits_before(edges.first[r] - key);
        EACH(i, KEYS / 4) {
            float &score = scores[i / 2 * 4 + 2 * r + i % 2];
            score = seen >> i & 1 ? score : -INFINITY;
        }
    }
}

DEVICE void hide_past_last_key(const Arguments &args, Scores &scores, Index first_key, Index key)
{
    _Pragma("unroll") for (int j = KEYS / 8 - 1; j >= 0; j--)
    {
        if (first_key + 8 * j + 8 <= args.keys)
            break;
        EACH(i, 4)
            scores[4 * j + i] = key + 8 * j + i % 2 < args.keys ? scores[4 * j + i] : -INFINITY;
    }
}

/* Returns whether the scores have been scaled. */
DEVICE bool mask(const Arguments &args, Scores &scores, const Step &step, const Edges &edges)
{
    const Index key = step.first_key() + thread_afresh() % 4 * 2;
    const bool is_marked = HAS_MASKS && step.flags & IS_MARKED;
    auto for_pairs = [&](auto change) {
        const Index query = own_query(step);
        EACH(i, KEYS / 4)
            change(&scores[2 * i], min(query + i % 2 * 8, args.queries - 1), i / 2 * 8);
    };
    if constexpr (SCALES_FIRST)
        for_pairs(
            [&](float *pair, Index query, int ahead) { add_biases<2>(pair, args, step.head, query, key, ahead); });
    if (is_marked) {
        for_pairs([&](float *pair, Index query, int ahead) {
            if constexpr (!SCALES_FIRST)
                add_biases<2>(pair, args, step.head, query, key, ahead);
            add_masks<2>(pair, args, step.head, query, key, ahead);
        });
    }
    if constexpr (!HAS_SURVEY && !HAS_WHOLE_TILES)
        hide_past_last_key(args, scores, step.first_key(), key);
    if (HAS_SURVEY && step.flags & IS_EDGE)
        hide_past_edges(scores, edges, key);
    return SCALES_FIRST || is_marked;
}

/* ---- One step ---- */

DEVICE bool moves_a_base(const Running &running, const float (&highest)[2])
{
    return __any_sync(~0U, highest[0] > running.base[0] + SLACK || highest[1] > running.base[1] + SLACK);
}

/* Positive floats are in the order of their bits, and Hopper finds the largest of three integers in one instruction. */
DEVICE bool stays_below_high_bases(const Running &running, const Scores &scores, float slope)
{
    float highest[2] = {};
    EACH(i, KEYS / 4)
        asm("{ .reg .b32 a, b, c; mov.b32 a, %0; mov.b32 b, %1; mov.b32 c, %2; max.s32 a, a, b; max.s32 a, a, c; "
            "mov.b32 %0, a; }"
            : "+f"(highest[i % 2])
            : "f"(scores[2 * i]), "f"(scores[2 * i + 1]));
    EACH(r, 2)
        highest[r] *= slope;
    return !moves_a_base(running, highest);
}

DEVICE Decay move_bases(Running &running, const Scores &scores, float slope)
{
    if (COMPARES_BITS && running.are_bases_high && stays_below_high_bases(running, scores, slope))
        return {};
    float highest[2];
    EACH(r, 2) {
        float high[2] = {scores[2 * r], scores[2 * r + 1]};
        _Pragma("unroll") for (int i = 2; i < KEYS / 4; i++) high[i % 2] =
            fmaxf(high[i % 2], scores[i / 2 * 4 + 2 * r + i % 2]);
        highest[r] = fmaxf(high[0], high[1]) * slope;
    }
    Decay decay = {moves_a_base(running, highest)};
    if (!decay.is_due)
        return decay;
    EACH(r, 2) {
        float base = fmaxf(highest[r], running.base[r]);
        EACH(bit, 2)
            base = fmaxf(base, __shfl_xor_sync(~0U, base, 1 << bit));
        decay.factor[r] = scalar::quick_exp2((running.base[r] - base) * scalar::LOG2_E);
        running.base[r] = base;
        running.total[r] *= decay.factor[r];
    }
    running.are_bases_high = !__any_sync(~0U, fminf(running.base[0], running.base[1]) < -SLACK);
    return decay;
}

/* Turns a step's products into weights, still in FP32. A class token often leaves a warp few queries or none. */
DEVICE Decay exponentiate(const Arguments &args, Running &running, Scores &scores, const Step &step, const Edges &edges,
                          u32 warp)
{
    const Index queries_left = args.queries - Index(step.first_query + 16 * warp);
    if (queries_left <= 0)
        return {};
    if (step.flags & IS_FIRST)
        running = {{-LARGEST, -LARGEST}};
    const bool is_scaled = mask(args, scores, step, edges);
    const float slope = is_scaled ? 1 : args.scale;
    const Decay decay = move_bases(running, scores, slope);
    /* A mask of the lowest float would overflow if it were scaled before the base is taken off. */
    if (is_scaled)
        EACH(i, KEYS / 2)
            scores[i] -= running.base[i / 2 % 2];
    EACH(r, 2) {
        if (r && queries_left <= 8)
            break;
        const float offset = is_scaled ? 0 : fminf(running.base[r] * -scalar::LOG2_E, LARGEST);
        float sums[2] = {running.total[r], -0.0F};
        EACH(i, KEYS / 4) {
            float &score = scores[i / 2 * 4 + 2 * r + i % 2];
            score = scalar::quick_exp2(fmaf(score, slope * scalar::LOG2_E, offset));
            sums[i % 2] += score;
        }
        running.total[r] = sums[0] + sums[1];
    }
    return decay;
}

/* As the left operand of a product. That of TF32 then has its keys in the order 0 2 4 6 1 3 5 7, which the values
 * follow. */
template <class T = Weight> DEVICE void pack(Weights &weights, const Scores &scores)
{
    EACH(i, 4 * VALUE_STEPS) {
        if constexpr (SIZE<T> == 2)
            weights[i] = i < KEYS / 4 ? T::narrow(scores[2 * i], scores[2 * i + 1]) : 0;
        else
            weights[i] = __float_as_uint(scores[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
    }
}

DEVICE void apply(const Decay &decay, Sums &sums)
{
    if (decay.is_due)
        EACH(i, COLUMNS / 2)
            sums[i] *= decay.factor[i / 2 % 2];
}

/* Stores the item of which `step` is one. */
template <bool SHUFFLES>
DEVICE void conclude(const Arguments &args, const Sums &sums, const float (&totals)[2], const Step &step, u32 warp)
{
    const Index queries_left = args.queries - Index(step.first_query + 16 * warp);
    const Index first_column = step.slice() * COLUMNS + thread_afresh() % 4 * RUN;
    EACH(r, 2) {
        if (queries_left <= 8 * r)
            break;
        float total = totals[r];
        EACH(bit, 2)
            total += __shfl_xor_sync(~0U, total, 1 << bit);
        const float share = scalar::quick_reciprocal(total);
        const Index query = own_query(step) + 8 * r, row = Index(step.head) * args.queries + query;
        float results[SPANS][RUN];
        EACH(span, SPANS)
            take_run<SHUFFLES>(results[span], sums, span, r);
        if (query >= args.queries)
            continue;
        EACH(span, SPANS) {
            const Index column = first_column + SPAN * span;
            EACH(i, RUN)
                results[span][i] = is_zero_row(total) ? 0 : results[span][i] * share;
            if (column < WIDTH)
                finish(args, row, column, results[span], {}, fetch(args, row, column));
        }
    }
}
