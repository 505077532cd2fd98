/* On a GPU a long row is sorted in rounds. Each cuts it into pieces, which blocks take side by side, and keeps the best
 * of each in order. Those are the next round's row. */
#include <math.h>

#include "passes/passes.h"

/* For a selection that takes several rounds. With this length, its pieces and the row that they leave are equal work.
 */
static int64_t balanced_piece(int64_t length, int64_t count)
{
    enum { SHORTEST = 4096, UNIT = 1024 };
    const int64_t balanced = round_up((int64_t)sqrt((double)length * (double)count), UNIT);
    return min_i64(max_i64(balanced, SHORTEST), MOST_SELECTED_FROM);
}

/* `run` is the last round's count, or zero. */
static Sorting next_round(int64_t length, int64_t count, int64_t run, bool descends)
{
    Sorting sort = {.descends = descends};
    if (count <= MOST_SORTED) {
        sort.piece = length <= MOST_SELECTED_FROM ? length : balanced_piece(length, count);
        /* Runs of an odd length spread their best elements over the threads of the next round. */
        count |= sort.piece < length && count < MOST_SORTED;
    } else if (run) {
        sort.run = run;
        sort.piece = run * min_i64(ceil_div(length, run), MOST_SORTED_RUNS);
    } else {
        sort.piece = MOST_SORTED;
    }
    sort.count = min_i64(count, sort.piece);
    return sort;
}

/* Each row's elements at indices that are known to lie in it. */
static Prim *at_indices(Program *p, Prim *x, Prim *indices)
{
    Access access = access_dense(&x->shape);
    access.strides[x->shape.rank - 1] = 0;
    return prim_gather(p, x, indices, &indices->shape, &access);
}

Prim *split_sorts(Rewriter *r, Prim *prim)
{
    if (prim->kind != PRIM_ARGSORT || !r->splits_sorts ||
        (prim->attr.sort.piece <= MOST_SELECTED_FROM && prim->attr.sort.count <= MOST_SORTED))
        return prim;
    Program *p = r->p;
    Prim *x = prim->in[0], *places = NULL; /* of what is left, in the first row */
    p->origin = prim->origins.count ? prim->origins.items[0] : NULL;
    for (int64_t run = 0;;) {
        const Sorting sort = next_round(from_last(&x->shape, 0), prim->attr.sort.count, run, prim->attr.sort.descends);
        Prim *order = prim_argsort(p, x, sort);
        places = places ? at_indices(p, places, order) : order;
        if (sort.piece >= from_last(&x->shape, 0))
            break;
        x = at_indices(p, x, order);
        run = sort.count;
    }
    p->origin = NULL;
    return places;
}
