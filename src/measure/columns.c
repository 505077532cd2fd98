#include "measure/columns.h"

#include <math.h>

#include "measure/metrics.h"
#include "measure/nrmse.h"

static void add_element(Column *column, double actual, double reference)
{
    if (!isfinite(actual) || !isfinite(reference) || is_masked_score(reference, 0))
        return;
    const double step = reference - column->mean;
    column->mean += step / ++column->count;
    column->variation += step * (reference - column->mean);
    column->error += (actual - reference) * (actual - reference);
}

void columns_add(Arena *arena, Columns *columns, const Tensor *actual, const Tensor *reference)
{
    const Shape *shape = &reference->shape;
    const int64_t count = shape_count(shape);
    if (shape->rank < 2 || !count)
        return;
    const int64_t length = shape->dims[shape->rank - 1];
    while (columns->count < length)
        PUSH(arena, *columns, (Column){0});
    Arena *scratch = arena_create(arena);
    double *got = NEW_ARRAY(scratch, double, length), *wanted = NEW_ARRAY(scratch, double, length);
    for (int64_t first = 0; first < count; first += length) {
        load_doubles(got, actual, first, length);
        load_doubles(wanted, reference, first, length);
        for (int64_t i = 0; i < length; i++)
            add_element(&columns->items[i], got[i], wanted[i]);
    }
    arena_destroy(scratch);
}

double columns_lost(const Columns *columns)
{
    enum { FEWEST_ROWS = 8 };
    const double only_rounding = 1e-5, most_error = 0.9; /* a column that is stuck has an error of 1 or more */
    int varying = 0, lost = 0;
    for (int i = 0; i < columns->count; i++) {
        const Column *column = &columns->items[i];
        if (column->count < FEWEST_ROWS ||
            sqrt(column->variation / column->count) <= only_rounding * fabs(column->mean))
            continue;
        varying++;
        lost += sqrt(column->error / column->variation) > most_error;
    }
    return varying ? (double)lost / varying : 0;
}
