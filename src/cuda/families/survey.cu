/* A warp takes one query, and writes its Sight (primitives/attention.h).
 * Generated: scores.cuh, THREADS, HIDING_GAP, args.result, .rows and .queries. */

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

    auto mask_of = [&](int key) { return mask_at<1>(args, head, query, key); };

    float highest = -INFINITY;
#pragma unroll 4
    for (int key = lane; key < keys; key += 32)
        highest = fmaxf(highest, mask_of(key).added[0]);
    highest = across_warp(highest, [](float a, float b) { return fmaxf(a, b); });

    Sight sight = {keys, 0};
#pragma unroll 4
    for (int key = lane; key < keys; key += 32) {
        const float added = mask_of(key).added[0];
        if (!(added == -INFINITY || highest - added >= HIDING_GAP))
            sight = {min(sight.first, key), key + 1, sight.seen | 1U << (key >> args.chunk_shift)};
    }
    sight = joined_across_warp(sight);

#pragma unroll 4
    for (int key = sight.first + lane; key < sight.end; key += 32) {
        const Mask<1> mask = mask_of(key);
        sight.marked |= u32(mask.added[0] != 0 || !mask.keeps[0]) << (key >> args.chunk_shift);
    }
    sight.marked = bits_in_warp(sight.marked);
    if (lane == 0)
        global<Sight>(args.result + i64(row) * sizeof sight) = sight;
}
