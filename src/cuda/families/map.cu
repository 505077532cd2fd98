/* Steps alone. Each thread takes one run of neighbouring points.
 * Generated: THREADS, args.runs, and at_run(args, run). */

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    const u64 run = u64(mirrored(blockIdx.x, args.mirror)) * THREADS + threadIdx.x;
    allow_next_kernel();
    await_last_kernel();
    if (run < args.runs)
        at_run(args, run);
}
