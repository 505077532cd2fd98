/* Included in the namespace of a part that is a map: one block's share of it, as in map.cu. */
static_assert(THREADS == ::THREADS);

DEVICE void at_block(const Arguments &args, Index block)
{
    at_run(args, block * THREADS + threadIdx.x);
}
