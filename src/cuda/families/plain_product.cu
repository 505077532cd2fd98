/* Any product or convolution in any type, without tensor cores. It is also the true FP32 that others are judged by.
 * Generated: Sum, IS_DIRECT, args.rows, .columns, .depth and .column_tiles, .row_tiles, left(args, batch, row, k),
 * right(args, batch, k, column) and conclude(args, batch, row, column, sum). */

constexpr int THREADS = 256, TILE = 64, STEP = 16, EACH_WAY = 4;

DEVICE Held<Sum> multiply_add(Held<Sum> a, Held<Sum> b, Held<Sum> sum)
{
    return scalar::add<Sum>(scalar::mul<Sum>(a, b), sum);
}

/* For a few columns, as in a depthwise convolution: a thread for each sum, and neighbours take neighbouring groups. */
DEVICE void direct(const Arguments &args)
{
    const u64 point = u64(blockIdx.x) * THREADS + threadIdx.x;
    if (point >= u64(args.rows) * args.batches.size * args.columns)
        return;
    Index row = point;
    const Index column = peel(row, args.column_tiles), batch = peel(row, args.batches);
    Held<Sum> sum = 0;
    for (Index k = 0; k < args.depth; k++)
        sum = multiply_add(left(args, batch, row, k), right(args, batch, k, column), sum);
    conclude(args, batch, row, column, sum);
}

DEVICE void tiled(const Arguments &args)
{
    __shared__ alignas(16) Held<Sum> a[STEP][TILE + 4], b[STEP][TILE + 4];
    Index batch = blockIdx.x;
    const Index first_column = peel(batch, args.column_tiles) * TILE, first_row = peel(batch, args.row_tiles) * TILE;
    const int across = threadIdx.x % 16, down = threadIdx.x / 16;
    Held<Sum> sums[EACH_WAY][EACH_WAY] = {};
    for (Index first = 0; first < args.depth; first += STEP) {
        EACH(i, EACH_WAY) {
            const int m = down + 16 * i, n = (RIGHT_IS_ROWS ? across : down) + 16 * i,
                      k = RIGHT_IS_ROWS ? down : across;
            a[across][m] = first_row + m < args.rows && first + across < args.depth
                               ? left(args, batch, first_row + m, first + across)
                               : 0;
            b[k][n] = first_column + n < args.columns && first + k < args.depth
                          ? right(args, batch, first + k, first_column + n)
                          : 0;
        }
        __syncthreads();
        EACH(k, STEP)
            EACH(i, EACH_WAY)
                EACH(j, EACH_WAY)
                    sums[i][j] = multiply_add(a[k][EACH_WAY * down + i], b[k][EACH_WAY * across + j], sums[i][j]);
        __syncthreads();
    }
    EACH(i, EACH_WAY) {
        EACH(j, EACH_WAY) {
            const Index row = first_row + EACH_WAY * down + i, column = first_column + EACH_WAY * across + j;
            if (row < args.rows && column < args.columns)
                conclude(args, batch, row, column, sums[i][j]);
        }
    }
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    allow_next_kernel();
    await_last_kernel();
    if constexpr (IS_DIRECT)
        direct(args);
    else
        tiled(args);
}
