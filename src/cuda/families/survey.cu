/* A warp takes one query, and writes its Sight (primitives/attention.h).
 * Generated: THREADS, HIDING_GAP, mask_at, args.result, .rows, .queries, .keys and .chunk_shift. */

template <class T, class Combine> DEVICE T across_warp(T value, Combine combine)
{
    EACH(bit, 5)
        value = combine(value, __shfl_xor_sync(~0U, value, 1 << bit));
    return value;
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    const Index row = Index(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
    const int lane = threadIdx.x % 32, keys = args.keys;
    allow_next_kernel();
    await_last_kernel();
    if (row >= args.rows)
        return;
    Index head = row;
    const Index query = peel(head, args.queries);

    float highest = -INFINITY;
#pragma unroll 4
    for (int key = lane; key < keys; key += 32)
        highest = fmaxf(highest, mask_at(args, head, query, key).added);
    highest = across_warp(highest, [](float a, float b) { return fmaxf(a, b); });

    int first = keys, end = 0;
    u32 seen = 0, marked = 0;
#pragma unroll 4
    for (int key = lane; key < keys; key += 32) {
        const float added = mask_at(args, head, query, key).added;
        if (added == -INFINITY || highest - added >= HIDING_GAP)
            continue;
        first = min(first, key);
        end = key + 1;
        seen |= 1U << (key >> args.chunk_shift);
    }
    first = across_warp(first, [](int a, int b) { return min(a, b); });
    end = across_warp(end, [](int a, int b) { return max(a, b); });

#pragma unroll 4
    for (int key = first + lane; key < end; key += 32) {
        const Mask mask = mask_at(args, head, query, key);
        marked |= u32(mask.added != 0 || !mask.keeps) << (key >> args.chunk_shift);
    }
    seen = across_warp(seen, [](u32 a, u32 b) { return a | b; });
    marked = across_warp(marked, [](u32 a, u32 b) { return a | b; });
    if (lane == 0)
        global<uint4>(args.result + i64(row) * 16) = {u32(first), u32(end), seen, marked};
}
