/* Steps with reductions: norms, softmax, pooling. A team of threads takes each row.
 * Generated: args.rows, and at_row(args, row, team). */

KERNEL CLUSTER __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    const int number = ACROSS ? threadIdx.x % TEAMS : threadIdx.x / LANES;
    const u64 row = u64(mirrored(blockIdx.x / BLOCKS, args.mirror)) * TEAMS + number;
    const int lane = ACROSS ? threadIdx.x / TEAMS : threadIdx.x % LANES + blockIdx.x % BLOCKS * LANES;
    const Team team = {number, lane, row < args.rows};
    allow_next_kernel();
    if constexpr (BLOCKS > 1) /* a block's shared memory may be written only once it has started */
        PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
    await_last_kernel();
    at_row(args, team.has_row ? row : 0, team);
}
