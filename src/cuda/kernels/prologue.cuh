/* For a product's prologue. Each block computes the whole left operand, and keeps it at the start of its shared memory.
 * Whatever else a prologue stores, every block writes alike. */

extern __shared__ __align__(128) char kept[];

template <class T, int N> DEVICE void keep_run(char *, Index at, const Held<T> (&values)[N])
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
