/* A block sorts the indices of a row with a bitonic network. Each merge begins by mirroring, so every comparison runs
 * the same way, and places past the end can simply be skipped.
 * Generated: T, DESCENDS, THREADS, args.first, .result and .length. */

DEVICE bool is_below(Held<T> a, Held<T> b)
{
    return a < b || (a == a && b != b);
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    const i64 length = args.length, row = blockIdx.x * length;
    i64 *order = (i64 *)args.result + row;
    allow_next_kernel();
    await_last_kernel();
    for (i64 i = threadIdx.x; i < length; i += THREADS)
        order[i] = i;
    for (i64 span = 2; span / 2 < length; span *= 2) {
        for (i64 distance = span / 2; distance; distance /= 2) {
            __syncthreads();
            for (i64 pair = threadIdx.x; pair < length; pair += THREADS) {
                const i64 low = 2 * pair - (pair & (distance - 1)),
                          high = low ^ (distance == span / 2 ? span - 1 : distance);
                if (high >= length)
                    continue;
                const i64 i = order[low], j = order[high];
                const Held<T> a = load<T>(args.first, row + (DESCENDS ? j : i)),
                              b = load<T>(args.first, row + (DESCENDS ? i : j));
                if (is_below(b, a) || (!is_below(a, b) && j < i))
                    order[low] = j, order[high] = i;
            }
        }
    }
}
