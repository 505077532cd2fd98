/* A block puts the first elements of one piece of a row in order, with the keys in registers. It narrows the piece down
 * to a few candidates, and sorts those with a bitonic network. Any cut that passes the best keys of `count` threads
 * passes all that are wanted, and seldom many more. Where it does, a radix selection over all the keys finds a closer
 * one. Generated: what keys.cuh needs, THREADS, ITEMS (the keys of a thread), args.first, .result, .length, .piece,
 * .pieces, .count and .width (of a row of the result). */
#include "keys.cuh"

constexpr int BINS = 2 * THREADS, DIGIT_BITS = THREADS == 64 ? 7 : THREADS == 256 ? 9 : 11, PLACE_BITS = 16;
constexpr int ROOM = 2 * THREADS; /* for candidates */
static_assert(BINS == 1 << DIGIT_BITS && ITEMS * THREADS + 1 < 1 << PLACE_BITS);

struct alignas(2 * sizeof(Key)) Candidate {
    u32 place;
    Key key;

    DEVICE bool operator<(const Candidate &other) const
    {
        if constexpr (KEY_BITS == 32)
            return (u64(key) << 32 | place) < (u64(other.key) << 32 | other.place);
        return key < other.key || (key == other.key && place < other.place);
    }
};

/* ---- Cutting ---- */

DEVICE int running_sum(int value)
{
    EACH(bit, 5) {
        const int before = __shfl_up_sync(~0U, value, 1 << bit);
        value += threadIdx.x % 32 >> bit ? before : 0;
    }
    return value;
}

struct Bin {
    int number, before, count;
};

/* The bin where the running count reaches `wanted`. Each thread has two, which it empties. */
DEVICE Bin find_bin(int *bins, int wanted)
{
    __shared__ int warp_totals[THREADS / 32];
    __shared__ Bin found;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    __syncthreads();
    const int2 own = ((int2 *)bins)[threadIdx.x];
    ((int2 *)bins)[threadIdx.x] = {0, 0};
    int end = running_sum(own.x + own.y);
    if (lane == 31)
        warp_totals[warp] = end;
    __syncthreads();
    end += __shfl_sync(~0U, running_sum(lane < warp ? warp_totals[lane] : 0), 31);
    const int middle = end - own.y, start = middle - own.x, number = 2 * threadIdx.x;
    if (start < wanted && wanted <= end)
        found = wanted <= middle ? Bin{number, start, own.x} : Bin{number + 1, middle, own.y};
    __syncthreads();
    return found;
}

/* The keys up to `last`, of which there are `count`. */
struct Cut {
    Key last;
    int count;
};

/* A cut with `wanted` keys or more, and no more than `most` unless too many are equal. It looks at the low `bits`. */
template <int N> DEVICE Cut find_cut(const Key (&keys)[N], int bits, int wanted, int most, int *bins)
{
    Key low = 0; /* of the range that is left, which has `bits` bits */
    int before = 0;
    for (;;) {
        const Key span = LAST_KEY >> (KEY_BITS - bits);
        bits = max(0, bits - DIGIT_BITS);
        EACH(i, N)
            if (keys[i] - low <= span)
                atomicAdd(&bins[(keys[i] - low) >> bits], 1);
        const Bin bin = find_bin(bins, wanted - before);
        low += Key(bin.number) << bits;
        before += bin.before;
        if (!bits || before + bin.count <= most)
            return {low + ((Key(1) << bits) - 1), before + bin.count};
    }
}

/* Returns how many keys pass the cut. If they fit, they are the candidates. `total` starts at zero. */
DEVICE int collect(const Key (&keys)[ITEMS], Key last, Candidate *candidates, int *total)
{
    int own = 0;
    EACH(i, ITEMS)
        own += keys[i] <= last;
    int at = own ? atomicAdd(total, own) : ROOM;
    if (at + own <= ROOM) {
        EACH(i, ITEMS)
            if (keys[i] <= last)
                candidates[at++] = {i * THREADS + threadIdx.x, keys[i]};
    }
    __syncthreads();
    return *total;
}

/* ---- Sorting. A thread holds two neighbours, so only those that are 64 apart meet through shared memory. ---- */

DEVICE void keep_one(Candidate &own, const Candidate &other, bool keeps_first)
{
    if ((other < own) == keeps_first)
        own = other;
}

/* `count` is a power of two, from 64 on. The warps that have none of them must have ended. */
DEVICE void sort(Candidate (&own)[2], int count, Candidate *shared)
{
    const int first = 2 * threadIdx.x;
    for (int span = 2; span <= count; span *= 2) {
        const bool rises = !(first & span);
        for (int distance = span / 2; distance >= 64; distance /= 2) {
            __syncthreads();
            EACH(e, 2)
                shared[first + e] = own[e];
            __syncthreads();
            EACH(e, 2)
                keep_one(own[e], shared[(first ^ distance) + e], !(first & distance) == rises);
        }
        EACH(i, 5) {
            const int lanes = 16 >> i;
            if (2 * lanes >= span)
                continue;
            EACH(e, 2) {
                const Candidate other = {__shfl_xor_sync(~0U, own[e].place, lanes),
                                         __shfl_xor_sync(~0U, own[e].key, lanes)};
                keep_one(own[e], other, !(threadIdx.x & lanes) == rises);
            }
        }
        const Candidate low = own[0];
        keep_one(own[0], own[1], rises);
        keep_one(own[1], low, !rises);
    }
}

/* Fills `candidates` with `count` or more of the best, and says how many. Places past the end have the last key. */
DEVICE int find_candidates(const Arguments &args, Index start, int length, int count, Candidate *candidates, int *bins,
                           int *totals)
{
    auto key_at = [&](int place) {
        return load_key(args.first, start + min(place, length - 1)) | (place < length ? 0 : LAST_KEY);
    };
    Key keys[ITEMS], best[1] = {LAST_KEY};
    EACH(i, ITEMS) {
        keys[i] = key_at(i * THREADS + threadIdx.x);
        best[0] = min(best[0], keys[i]);
    }
    const int most = min(ROOM, count + count / 8 + 16);
    if (count <= THREADS * 3 / 4) {
        const int held = collect(keys, find_cut(best, KEY_BITS, count, most, bins).last, candidates, &totals[0]);
        if (held <= ROOM)
            return held;
    }
    const Cut cut = find_cut(keys, KEY_BITS, count, most, bins);
    if (cut.count <= ROOM)
        return collect(keys, cut.last, candidates, &totals[1]);
    /* Of equal keys, the first places win. */
    EACH(i, ITEMS)
        keys[i] = keys[i] < cut.last ? 0 : keys[i] == cut.last ? 1 + i * THREADS + threadIdx.x : LAST_KEY;
    const int held = collect(keys, find_cut(keys, PLACE_BITS, count, most, bins).last, candidates, &totals[1]);
    for (int i = threadIdx.x; i < held; i += THREADS)
        candidates[i].key = key_at(candidates[i].place);
    __syncthreads();
    return held;
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    __shared__ __align__(8) int bins[BINS];
    __shared__ Candidate candidates[ROOM];
    __shared__ int totals[2];
    Index row = blockIdx.x;
    const Index piece = peel(row, args.pieces), first = piece * args.piece, start = row * args.length + first;
    const int length = min(args.piece, args.length - first), count = min(Index(length), args.count);
    ((int2 *)bins)[threadIdx.x] = {0, 0};
    if (threadIdx.x < 2)
        totals[threadIdx.x] = 0;
    __syncthreads();
    allow_next_kernel();
    await_last_kernel();
    const bool sorts_all = length <= min(ROOM, max(128, 2 * count));
    const int held = sorts_all ? length : find_candidates(args, start, length, count, candidates, bins, totals);
    const int sorted = max(64, 1 << (32 - __clz(held - 1)));
    if (2 * threadIdx.x >= sorted)
        return;
    Candidate own[2];
    EACH(e, 2) {
        const u32 at = 2 * threadIdx.x + e;
        own[e] = {~0U, LAST_KEY};
        if (at < held)
            own[e] = sorts_all ? Candidate{at, load_key(args.first, start + at)} : candidates[at];
    }
    sort(own, sorted, candidates);
    EACH(e, 2)
        if (2 * threadIdx.x + e < count)
            store<I64>(args.result, row * args.width + piece * args.count + 2 * threadIdx.x + e, first + own[e].place);
}
