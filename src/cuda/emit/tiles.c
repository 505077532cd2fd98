#include "cuda/emit/tiles.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/emit/operands.h"

Problem contraction_problem(const Kernel *kernel, int most_tables)
{
    const Operand *left = &kernel->operands[0];
    const Shape *right = &kernel->operands[1].shape;
    const bool is_convolution = kernel->kind == KERNEL_CONV;
    const int64_t batch_rank = is_convolution ? 0 : right->rank - 2;
    return (Problem){shape_span(right, 0, batch_rank),
                     shape_span(&kernel->space, batch_rank, kernel->space.rank - 1),
                     from_last(&kernel->space, 0),
                     is_convolution ? shape_span(right, 1, right->rank - 1) : 1,
                     from_last(&left->shape, 0) * dtype_size(left->type),
                     epilogue_needs(kernel, most_tables)};
}

int64_t tile_count(const Problem *problem, const Tile *tile)
{
    return problem->batches * ceil_div(problem->rows, tile->rows) * ceil_div(problem->columns, tile->columns);
}

static int compare_tiles(const void *a, const void *b)
{
    const Tile *left = a, *right = b;
    return left->cost == right->cost ? strcmp(left->name, right->name)
                                     : (left->cost > right->cost) - (left->cost < right->cost);
}

bool choose_tile(const Draft *draft, const Problem *problem, const Tile *tiles, int count, Estimate *estimate,
                 int variant, Tile *chosen)
{
    Tile *ranked = arena_copy(draft->arena, tiles, count * sizeof *tiles);
    for (Tile *tile = ranked; tile < ranked + count; tile++) {
        tile->cost = estimate(draft, problem, tile);
        if (isfinite(tile->cost) && route_is(draft->gpu->route, KNOB_TILE, tile->name))
            tile->cost = 0;
    }
    qsort(ranked, count, sizeof *ranked, compare_tiles);
    *chosen = ranked[variant % count];
    return variant < (ranked[0].cost == 0 ? 1 : count) && isfinite(chosen->cost);
}

void add_problem(Draft *draft, const Problem *problem, const Tile *tile, int64_t steps)
{
    draft->packing = is_packable(draft->plan, draft->kernel) ? PACKED_BY_ROW : NOT_PACKED;
    define(draft, "IS_PERMUTED", draft->packing == PACKED_BY_ROW);
    text_format(&draft->constants, "#define IS_CONVOLUTION %d\n", draft->kernel->kind == KERNEL_CONV);
    add_index(draft, "rows", problem->rows);
    add_index(draft, "columns", problem->columns);
    add_index(draft, "steps", steps);
    add_mirror(draft, tile_count(problem, tile));
    add_extent(draft, "row_tiles", ceil_div(problem->rows, tile->rows));
    add_extent(draft, "column_tiles", ceil_div(problem->columns, tile->columns));
}
