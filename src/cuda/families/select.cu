/* A block puts the first elements of one piece of a row in order. A radix selection narrows the piece down to little
 * more than those, with the keys in registers, and a bitonic network sorts what is left.
 * Generated: what keys.cuh needs, THREADS, ITEMS (the most keys of a thread), args.first, .result, .length, .piece,
 * .pieces, .count, .width (of a row of the result) and .room (how many are sorted: a power of two). */
#include "keys.cuh"

constexpr int BINS = 2 * THREADS, DIGIT_BITS = THREADS == 64 ? 7 : THREADS == 256 ? 9 : 11, PLACE_BITS = 16;
static_assert(BINS == 1 << DIGIT_BITS && ITEMS * THREADS + 1 < 1 << PLACE_BITS);

struct alignas(2 * sizeof(Key)) Candidate {
    Key key;
    u32 place;

    DEVICE bool operator<(const Candidate &other) const
    {
        if constexpr (KEY_BITS == 32)
            return (u64(key) << 32 | place) < (u64(other.key) << 32 | other.place);
        return key < other.key || (key == other.key && place < other.place);
    }
};

/* The keys up to `last`, of which there are `count`. */
struct Cut {
    Key last;
    int count;
};

/* A thread's keys go in fours, so that their loads overlap. Those past the end are the last of all. */
#define EACH_KEY(i, length)                \
    EACH(four, (ITEMS + 3) / 4)            \
        if (4 * four * THREADS < (length)) \
    _Pragma("unroll") for (int i = 4 * four; i < 4 * four + 4 && i < ITEMS; i++)

DEVICE int running_sum(int value)
{
    EACH(bit, 5) {
        const int before = __shfl_up_sync(~0U, value, 1 << bit);
        value += threadIdx.x % 32 >> bit ? before : 0;
    }
    return value;
}

/* Each thread has two bins, which it empties. Finds the one where the running count reaches `wanted`. */
struct Bin {
    int number, before, count;
};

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

/* A cut with `wanted` keys or more, and no more than `room` unless too many are equal. It looks at the low `bits`. */
DEVICE Cut narrow_down(const Key (&keys)[ITEMS], int length, int bits, int wanted, int room, int *bins)
{
    Key low = 0; /* of the range that is left, which has `bits` bits */
    int before = 0;
    for (;;) {
        const Key span = LAST_KEY >> (KEY_BITS - bits);
        bits = max(0, bits - DIGIT_BITS);
        EACH_KEY(i, length)
        {
            if (keys[i] - low <= span)
                atomicAdd(&bins[(keys[i] - low) >> bits], 1);
        }
        const Bin bin = find_bin(bins, wanted - before);
        low += Key(bin.number) << bits;
        before += bin.before;
        if (!bits || before + bin.count <= room)
            return {low + ((Key(1) << bits) - 1), before + bin.count};
    }
}

/* Each merge begins by mirroring, so every comparison runs the same way. A warp's pairs stay within its own 64 places
 * until they are further apart than 32. */
DEVICE void sort(Candidate *candidates, int count)
{
    const int pair = threadIdx.x;
    for (int span = 2; span <= count; span *= 2) {
        for (int distance = span / 2; distance; distance /= 2) {
            if (distance > 32)
                __syncthreads();
            const int low = 2 * pair - (pair & (distance - 1)),
                      high = low ^ (distance == span / 2 ? span - 1 : distance);
            if (high < count) {
                const Candidate a = candidates[low], b = candidates[high];
                if (b < a)
                    candidates[low] = b, candidates[high] = a;
            }
            if (distance == 64)
                __syncthreads();
            else
                __syncwarp();
        }
    }
    __syncthreads();
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    __shared__ __align__(8) int bins[BINS];
    __shared__ Candidate candidates[BINS];
    __shared__ int held;
    Index row = blockIdx.x;
    const Index piece = peel(row, args.pieces), first = piece * args.piece, start = row * args.length + first;
    const int length = min(args.piece, args.length - first), count = min(Index(length), args.count), room = args.room;
    EACH(i, 2) {
        bins[i * THREADS + threadIdx.x] = 0;
        candidates[i * THREADS + threadIdx.x] = {LAST_KEY, ~0U};
    }
    held = 0;
    allow_next_kernel();
    await_last_kernel();
    __syncthreads();
    if (length <= room) {
        for (u32 place = threadIdx.x; place < length; place += THREADS)
            candidates[place] = {load_key(args.first, start + place), place};
    } else {
        Key keys[ITEMS];
        EACH_KEY(i, length)
        {
            const int place = i * THREADS + threadIdx.x;
            keys[i] = load_key(args.first, start + min(place, length - 1)) | (place < length ? 0 : LAST_KEY);
        }
        Cut cut = narrow_down(keys, length, KEY_BITS, count, room, bins);
        if (cut.count > room) { /* Of equal keys, the first places win. */
            EACH_KEY(i, length)
            {
                keys[i] = keys[i] < cut.last ? 0 : keys[i] == cut.last ? 1 + i * THREADS + threadIdx.x : LAST_KEY;
            }
            cut = narrow_down(keys, length, PLACE_BITS, count, room, bins);
        }
        EACH_KEY(i, length)
        {
            if (keys[i] <= cut.last)
                candidates[atomicAdd(&held, 1)].place = i * THREADS + threadIdx.x;
        }
        __syncthreads();
        for (int i = threadIdx.x; i < cut.count; i += THREADS)
            if (candidates[i].place < length)
                candidates[i].key = load_key(args.first, start + candidates[i].place);
    }
    __syncthreads();
    sort(candidates, room);
    for (int i = threadIdx.x; i < count; i += THREADS)
        store<I64>(args.result, row * args.width + piece * args.count + i, first + candidates[i].place);
}
