/* Included in the namespace of a part with reductions: one block's share of it, as in reduce.cu. */

DEVICE void at_block(const Arguments &args, Index block)
{
    const int number = threadIdx.x / LANES;
    const Index row = block * TEAMS + number;
    at_row(args, row < args.rows ? row : 0, {number, int(threadIdx.x % LANES), row < args.rows});
}
