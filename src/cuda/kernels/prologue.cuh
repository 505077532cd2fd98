/* Included in the namespace of a product's prologue, where these hide the usual stores. Each block computes the whole
 * left operand, and keeps it at the start of its shared memory. */

extern __shared__ __align__(128) char kept[];

template <class T, int N> DEVICE void store_run(char *, Index at, const Held<T> (&values)[N])
{
    const Run<T, N> run = narrow_run<T>(values);
    char *to = kept + at * SIZE<T>;
    if constexpr (run.BYTES < 4) {
        EACH(i, N)
            ((typename T::Bits *)to)[i] = run.bits(i);
    } else {
        EACH(i, (run.BYTES + 15) / 16)
            ((Piece<run.BYTES> *)to)[i] = run.piece(i);
    }
}
