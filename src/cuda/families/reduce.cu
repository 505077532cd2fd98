/* Steps with reductions: norms, softmax, pooling. A team of threads takes each row.
 * Generated: args.rows, and at_row(args, row, team). */

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    const int number = ACROSS ? threadIdx.x % TEAMS : threadIdx.x / LANES;
    const u64 row = u64(mirrored(blockIdx.x, args.mirror)) * TEAMS + number;
    const Team team = {number, int(ACROSS ? threadIdx.x / TEAMS : threadIdx.x % LANES), row < args.rows};
    allow_next_kernel();
    await_last_kernel();
    at_row(args, team.has_row ? row : 0, team);
}
