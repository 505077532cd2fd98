/* A long row goes in rounds. Each cuts it into pieces, which a device can take side by side, and keeps the best of each
 * in order. Those are the next round's row. */
#include "ops/sorting.h"

#include <math.h>

#include "ops/shapes.h"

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

Prim *first_in_order(Program *p, Prim *x, int64_t count, bool descends)
{
    const int last = (int)x->shape.rank - 1;
    count = min_i64(count, x->shape.dims[last]);
    const Shape shape = shape_with(x->shape, last, count);
    if (!shape_count(&shape))
        return prim_fill(p, KILN_I64, &shape, 0);
    Prim *places = NULL; /* of what is left, in the first row */
    for (int64_t run = 0;;) {
        const Sorting sort = next_round(x->shape.dims[last], count, run, descends);
        Prim *order = prim_argsort(p, x, sort);
        places = places ? at_indices(p, places, order) : order;
        if (sort.piece >= x->shape.dims[last])
            return places;
        x = at_indices(p, x, order);
        run = sort.count;
    }
}

Prim *sorted_order(Program *p, Prim *x, bool descends)
{
    return first_in_order(p, x, from_last(&x->shape, 0), descends);
}
