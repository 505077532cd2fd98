/* A block takes one group of boxes, best first. Each box that is kept strikes out the later ones that it overlaps.
 * Generated: THREADS, args.first (boxes), .second (candidates), .result, .length, .limit and .overlap. */

/* No multiplication is fused into an addition, so that a box on the threshold goes the same way as on the CPU. */
DEVICE float area(float4 box)
{
    return __fmul_rn(fmaxf(box.z - box.x, 0), fmaxf(box.w - box.y, 0));
}

DEVICE bool overlaps(float4 a, float4 b, float most)
{
    const float common = area({fmaxf(a.x, b.x), fmaxf(a.y, b.y), fminf(a.z, b.z), fminf(a.w, b.w)});
    return common > 0 && common / (area(a) + area(b) - common) > most;
}

/* From `first` on, or else the length. Each warp looks for itself; the others strike out only later boxes meanwhile. */
DEVICE i64 next_kept(const char *is_kept, i64 first, i64 length)
{
    for (; first < length; first += 32) {
        const i64 own = first + threadIdx.x % 32;
        const u32 found = __ballot_sync(~0U, own < length && is_kept[own]);
        if (found)
            return first + __ffs(found) - 1;
    }
    return length;
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    const i64 length = args.length, group = blockIdx.x * length;
    const float4 *boxes = (const float4 *)args.first + group;
    char *is_kept = args.result + group;
    allow_next_kernel();
    await_last_kernel();
    for (i64 i = threadIdx.x; i < length; i += THREADS)
        is_kept[i] = args.second[group + i];
    __syncthreads();
    i64 best = 0;
    for (i64 kept = 0; kept < args.limit; kept++, best++) {
        best = next_kept(is_kept, best, length);
        if (best == length)
            break;
        for (i64 i = best + 1 + threadIdx.x; i < length; i += THREADS)
            if (is_kept[i] && overlaps(boxes[best], boxes[i], args.overlap))
                is_kept[i] = false;
        __syncthreads();
    }
    for (i64 i = best + threadIdx.x; i < length; i += THREADS)
        is_kept[i] = false;
}
