/* A map that reads some tensors down the rows, and writes along them. A block takes one tile. Those tensors go through
 * shared memory, so that neighbouring threads touch neighbouring bytes on both sides.
 *
 * Generated: THREADS, RUN, args.rows, .columns, .row_tiles and .column_tiles, and
 *   ROWS, COLUMNS    a tile
 *   STAGED, WIDEST   how many tensors go through shared memory, and the bytes of their widest element
 *   RUN_DOWN         the rows in one load of those
 *   for_each_staged(args, batch, visit)         calls visit(number, T{}, address, offset, pitch of a column)
 *   at_run(args, batch, row, column, staged)    the steps, which get each such run from staged(number, T{}) */

constexpr int PITCH = ROWS + 1; /* odd, so that a row's elements lie in different banks */

__shared__ __align__(16) char tiles[STAGED][COLUMNS * PITCH * WIDEST];

template <class T> DEVICE typename T::Bits &cell(int number, int row, int column)
{
    return ((typename T::Bits *)tiles[number])[column * PITCH + row];
}

/* Calls visit(turn, along, across) for this thread's runs of a tile, whose lines are LENGTH long. */
template <int LENGTH, int LENGTH_OF_RUN, class Visit> DEVICE void for_own_runs(Visit visit)
{
    constexpr int RUNS = ROWS * COLUMNS / LENGTH_OF_RUN;
    EACH(turn, (RUNS + THREADS - 1) / THREADS) {
        const int first = (turn * THREADS + threadIdx.x) * LENGTH_OF_RUN;
        if (RUNS % THREADS == 0 || first < ROWS * COLUMNS)
            visit(turn, first % LENGTH, first / LENGTH);
    }
}

/* All the loads come first, so that they are in flight together. Those past an edge repeat what is inside it. */
template <class T> DEVICE void stage(int number, const char *from, Index at, Index pitch, Index rows, Index columns)
{
    using Bits = typename T::Bits;
    Run<T, RUN_DOWN> runs[(ROWS * COLUMNS / RUN_DOWN + THREADS - 1) / THREADS];
    for_own_runs<ROWS, RUN_DOWN>([&](int turn, int row, int column) {
        runs[turn] = load_run<T, RUN_DOWN>(from, at + (row < rows ? row : 0) + (column < columns ? column : 0) * pitch);
    });
    for_own_runs<ROWS, RUN_DOWN>([&](int turn, int row, int column) {
        EACH(e, RUN_DOWN)
            cell<T>(number, row + e, column) = Bits(runs[turn].bits(e));
    });
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    Index batch = mirrored(blockIdx.x, args.mirror);
    const Index first_column = peel(batch, args.column_tiles) * COLUMNS, first_row = peel(batch, args.row_tiles) * ROWS;
    const Index rows = args.rows - first_row, columns = args.columns - first_column;
    allow_next_kernel();
    await_last_kernel();
    for_each_staged(args, batch, [&](int number, auto type, const char *from, Index at, Index pitch) {
        stage<decltype(type)>(number, from, at + first_row + first_column * pitch, pitch, rows, columns);
    });
    __syncthreads();
    for_own_runs<COLUMNS, RUN>([&](int, int column, int row) {
        auto staged = [&](int number, auto type) {
            Run<decltype(type), RUN> run = {};
            EACH(e, RUN)
                run.set(e, cell<decltype(type)>(number, row, column + e));
            return run;
        };
        if (row < rows && column < columns)
            at_run(args, batch, first_row + row, first_column + column, staged);
    });
}
