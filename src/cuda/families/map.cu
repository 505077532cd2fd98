/* Steps alone. Each thread takes one run of neighbouring points, of one of the kernel's parts.
 * Generated: THREADS, and at_run(args, run), which does nothing past the end of a part; perhaps LAUNCH_BOUNDS. */

#ifndef LAUNCH_BOUNDS
#define LAUNCH_BOUNDS THREADS
#endif

KERNEL __launch_bounds__(LAUNCH_BOUNDS) kernel(const __grid_constant__ Arguments args)
{
    const Index run = mirrored(blockIdx.x, args.mirror) * THREADS + threadIdx.x;
    allow_next_kernel();
    await_last_kernel();
    at_run(args, run);
}
