/* Independent parts, of which some have reductions or are early (see plan/plan.h).
 * Generated: THREADS, HAS_EARLY_PART, fetch_early, and at_block(args, block), which starts and runs the part that the
 * block belongs to. */

/* The next kernel with an early part may overwrite what any kernel before this one reads. So no later kernel may start
 * until those have ended. */
DEVICE void start_part(bool is_early)
{
    if (!is_early)
        await_last_kernel();
    if (HAS_EARLY_PART)
        allow_next_kernel();
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    if (!HAS_EARLY_PART)
        allow_next_kernel();
    fetch_early(args);
    at_block(args, blockIdx.x);
}
