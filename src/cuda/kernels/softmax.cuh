/* The running softmax of fused attention, on the sums of either generation of tensor cores.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), masked_score, and
 *   In, Half       the operands' type, and that of the probabilities. FP8 values are widened to it in shared memory.
 *   DEPTH, WIDTH   the head sizes of Q and K, and of V
 *   QUERIES, KEYS  how many a block takes at a time
 *   HAS_MASK       scores go through masked_score; otherwise they are only scaled, by a positive number */
#include "fragments.cuh"

constexpr int VALUES = (KEYS + 15) / 16 * 16; /* the second product takes 16 keys at a time; spare ones weigh nothing */
constexpr int DEPTH_STEPS = (DEPTH * SIZE<In> + 31) / 32, WIDTH_PANELS = (WIDTH + 63) / 64;
constexpr bool WIDENS = SIZE<In> == 1;

struct Item {
    Index head, first_query;

    DEVICE Item(const Arguments &args, Index number) : head(mirrored(number, args.mirror))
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

/* A thread has two rows. `highest` is the same in the four lanes that share one; `total` is this lane's part. */
struct Running {
    float sums[WIDTH_PANELS][32], highest[2], total[2];
};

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

/* `queries_left` counts from the warp's first. A class token often leaves it few or none, and rows that do not exist
 * may hold anything. Packing inside the branch would make ptxas spill. */
DEVICE void exponentiate(const Arguments &args, Running &running, float (&scores)[KEYS / 2], u32 (&weights)[VALUES / 4],
                         Index queries_left, bool is_first)
{
    EACH(r, 2) {
        if (queries_left <= 8 * r)
            break;
        auto score = [&](int i) -> float & { return scores[i / 2 * 4 + 2 * r + i % 2]; };
        float high[2] = {is_first ? -INFINITY : running.highest[r], -INFINITY};
        EACH(i, KEYS / 4)
            high[i % 2] = fmaxf(high[i % 2], score(i));
        float highest = fmaxf(high[0], high[1]);
        EACH(bit, 2)
            highest = fmaxf(highest, __shfl_xor_sync(~0U, highest, 1 << bit));
        const float base = highest == -INFINITY ? 0 : highest, decay = weight_of(args, running.highest[r], base);
        running.highest[r] = highest;
        running.total[r] = is_first ? 0 : running.total[r] * decay;
        EACH(i, KEYS / 4)
            running.total[r] += score(i) = weight_of(args, score(i), base);
        if (!is_first)
            EACH(i, 16 * WIDTH_PANELS)
                running.sums[i / 16][i % 16 / 2 * 4 + 2 * r + i % 2] *= decay;
    }
    EACH(i, VALUES / 4)
        weights[i] = i < KEYS / 4 ? Half::narrow(scores[2 * i], scores[2 * i + 1]) : 0;
}

template <bool SHUFFLES> DEVICE void conclude(const Arguments &args, Running &running, Index head, Index first_query)
{
    constexpr int RUNS = (WIDTH + SPAN - 1) / SPAN;
    const Index first_column = thread_afresh() % 4 * RUN;
    EACH(r, 2) {
        float total = running.total[r], results[RUNS][RUN];
        EACH(bit, 2)
            total += __shfl_xor_sync(~0U, total, 1 << bit);
        EACH(run, RUNS)
            take_run<SHUFFLES>(results[run], running.sums[run / 2], run % 2, r);
        const float share = scalar::quick_reciprocal(total);
        const Index query = first_query + 8 * r, row = head * args.queries + query;
        if (query >= args.queries)
            continue;
        EACH(run, RUNS) {
            const Index column = first_column + SPAN * run;
            EACH(i, RUN)
                results[run][i] = NAN_ROWS_ARE_ZERO && !(total > 0) ? 0 : results[run][i] * share;
            if (column < WIDTH)
                finish(args, row, column, results[run], {}, fetch(args, row, column));
        }
    }
}
