/* Running totals. A block takes a row, a stretch at a time.
 * Generated: T, COMBINE, THREADS, args.first, .result, .length and .identity. */

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    __shared__ Held<T> warp_totals[THREADS / 32];
    const i64 row = i64(blockIdx.x) * args.length;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    allow_next_kernel();
    await_last_kernel();
    Held<T> carried = args.identity;
    for (i64 at = threadIdx.x; at - threadIdx.x < args.length; at += THREADS) {
        Held<T> total = at < args.length ? load<T>(args.first, row + at) : args.identity;
        EACH(bit, 5) {
            const Held<T> before = __shfl_up_sync(~0U, total, 1 << bit);
            total = lane >> bit ? COMBINE<T>(before, total) : total;
        }
        if (lane == 31)
            warp_totals[warp] = total;
        __syncthreads();
        for (int other = 0; other < THREADS / 32; other++) {
            if (other == warp && at < args.length)
                store<T>(args.result, row + at, COMBINE<T>(carried, total));
            carried = COMBINE<T>(carried, warp_totals[other]);
        }
        __syncthreads();
    }
}
