/* A thread for each update. Updates of one element meet in no fixed order.
 * Generated: T, COMBINE, REPLACES, THREADS, args.first (offsets), .second (updates), .result, .length and .room. */

/* Through the aligned word that holds the element, which is the narrowest that every GPU swaps atomically. */
template <class Word> DEVICE void combine_atomically(char *element, Held<T> update)
{
    using Bits = typename T::Bits;
    const int shift = u64(element) % sizeof(Word) * 8;
    Word *word = (Word *)(element - shift / 8), seen = *(volatile Word *)word, expected;
    do {
        expected = seen;
        const Bits combined = T::narrow(COMBINE<T>(T::widen(Bits(seen >> shift)), update));
        seen = atomicCAS(word, expected, seen & ~(Word(Bits(~0ULL)) << shift) | Word(combined) << shift);
    } while (seen != expected);
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
    allow_next_kernel();
    await_last_kernel();
    const u64 offset = at < args.length ? load<I64>(args.first, at) : -1;
    if (offset >= args.room)
        return;
    const Held<T> update = load<T>(args.second, at);
    if constexpr (REPLACES)
        store<T>(args.result, offset, update);
    else if constexpr (SIZE<T> == 8)
        combine_atomically<u64>(args.result + offset * SIZE<T>, update);
    else
        combine_atomically<u32>(args.result + offset * SIZE<T>, update);
}
