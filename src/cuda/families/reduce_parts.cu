/* Independent parts, of which some have reductions.
 * Generated: THREADS, fetch_early, and at_block(args, block), which runs the part that the block belongs to. */

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    allow_next_kernel();
    fetch_early(args);
    await_last_kernel();
    at_block(args, blockIdx.x);
}
