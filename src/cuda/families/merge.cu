/* Merges the sorted runs of each piece of a row. A thread finds the rank of one element, by bisecting each other run.
 * Generated: what keys.cuh needs, THREADS, MOST_RUNS, args.first, .result, .total, .length, .piece, .run, .count and
 * .width (of a row of the result). */
#include "keys.cuh"

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    const Index at = Index(blockIdx.x) * THREADS + threadIdx.x;
    allow_next_kernel();
    await_last_kernel();
    if (at >= args.total)
        return;
    const Index row = at / args.length, index = at % args.length, piece = index / args.piece;
    const Index start = at - index % args.piece, end = min(start + args.piece, (row + 1) * args.length);
    const Index own_run = at - index % args.run;
    const Key key = load_key(args.first, at);
    Index rank = at - own_run;
    Index ahead[MOST_RUNS] = {};
    for (Index step = Index(1) << (63 - __clzll(args.run)); step; step /= 2) {
        EACH(i, MOST_RUNS) {
            const Index run = min(i64(start) + i64(i) * args.run, i64(end)), probe = run + ahead[i] + step - 1;
            const bool exists = run != own_run && probe < min(run + args.run, end);
            const Key other = load_key(args.first, exists ? probe : at);
            const Index passed = exists && (other < key || (other == key && probe < at)) ? step : 0;
            ahead[i] += passed;
            rank += passed;
        }
        if (rank >= args.count)
            return;
    }
    store<I64>(args.result, row * args.width + piece * args.count + rank, index);
}
