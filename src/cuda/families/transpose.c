/* Maps that transpose, by tiles in shared memory. */
#include <stdlib.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/steps.h"

enum { THREADS = 256, MOST_SHARED = 48 << 10, LEAST_SIDE = 8, VECTOR_BYTES = 16 };

typedef struct TileSize {
    int rows, columns;
} TileSize;

static const TileSize TILES[] = {{64, 64}, {32, 32}, {128, 32}, {32, 128}, {256, 16}, {16, 256}};

/* The loads that are dense along another axis than the last. The tile's rows run along that axis. */
typedef struct Staging {
    int axis, count, widest, run;
} Staging;

static bool is_staged(const Kernel *kernel, const Step *step, int axis)
{
    return step->kind == STEP_LOAD && step->access.strides[axis] == 1 &&
           llabs(step->access.strides[kernel->space.rank - 1]) > 1;
}

static Staging staging_along(const Kernel *kernel, int axis)
{
    Staging staging = {axis, .widest = 1};
    int64_t offsets = kernel->space.dims[axis];
    for (const Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++) {
        if (!is_staged(kernel, step, axis))
            continue;
        staging.count++;
        staging.widest = (int)max_i64(staging.widest, dtype_size(step->type));
        offsets |= step->access.offset;
        for (int other = 0; other < kernel->space.rank; other++)
            offsets |= other == axis ? 0 : step->access.strides[other];
    }
    staging.run = 1 << __builtin_ctzll(offsets | VECTOR_BYTES / staging.widest);
    return staging;
}

static Staging find_staging(const Kernel *kernel)
{
    Staging best = {0};
    for (int axis = 0; axis < kernel->space.rank - 1; axis++) {
        const Staging staging = staging_along(kernel, axis);
        if (staging.count > best.count && kernel->space.dims[axis] >= LEAST_SIDE)
            best = staging;
    }
    return best;
}

static bool applies(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    return kernel->kind == KERNEL_MAP && from_last(&kernel->space, 0) >= LEAST_SIDE && find_staging(kernel).count;
}

static int64_t tile_count(const Kernel *kernel, const Staging *staging, const TileSize *tile)
{
    const int64_t rows = kernel->space.dims[staging->axis], columns = from_last(&kernel->space, 0);
    return shape_count(&kernel->space) / rows / columns * ceil_div(rows, tile->rows) * ceil_div(columns, tile->columns);
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const Kernel *kernel = problem->kernel;
    const Staging staging = find_staging(kernel);
    const double instructions =
        kernel->steps.count + staging.count * (4 + 12.0 / staging.run) + 20.0 / longest_aligned_run(kernel);
    for (int i = 0; i < COUNT_OF(TILES); i++) {
        const TileSize *tile = &TILES[i];
        const double points = (double)tile_count(kernel, &staging, tile) * tile->rows * tile->columns;
        const double work =
            issue_microseconds(problem, points, instructions + 100.0 * THREADS / (tile->rows * tile->columns));
        /* Short sides waste part of each cache line. */
        const double waste = 1 + 8.0 / (double)(min_i64(tile->rows, tile->columns) * staging.widest);
        if (staging.count * staging.widest * tile->columns * (tile->rows + 1) <= MOST_SHARED)
            add_tactic(tactics, i, LAUNCH_MICROSECONDS + 0.2 + overlapped(work, waste * memory_microseconds(problem)),
                       "%dx%d", tile->rows, tile->columns);
    }
}

static void swap(int64_t *values, int a, int b)
{
    const int64_t first = values[a];
    values[a] = values[b];
    values[b] = first;
}

/* A copy in which that axis is the one before the last, so that all the earlier ones are the batch. */
static const Kernel *with_rows_along(Arena *arena, const Kernel *original, int axis)
{
    Kernel *kernel = arena_copy(arena, original, sizeof *kernel);
    kernel->steps.items = arena_copy(arena, kernel->steps.items, kernel->steps.count * sizeof(Step));
    swap(kernel->space.dims, axis, (int)kernel->space.rank - 2);
    for (Step *step = kernel->steps.items; step < kernel->steps.items + kernel->steps.count; step++)
        swap(step->access.strides, axis, (int)kernel->space.rank - 2);
    return kernel;
}

static void emit_functions(Draft *draft, int run)
{
    const Kernel *kernel = draft->kernel;
    const Step *steps = kernel->steps.items;
    const int down = (int)kernel->space.rank - 2, along = down + 1;
    StepWriter writer = step_writer(draft, run);
    EMIT(draft,
         "template <class Visit> DEVICE void for_each_staged(const Arguments &args, Index batch, Visit visit)\n{\n");
    emit_indices(draft, &writer.axes, 0, down, "batch");
    for (int i = 0, number = 0; i < kernel->steps.count; i++) {
        if (!is_staged(kernel, &steps[i], down))
            continue;
        const char *address = add_address(draft, NULL, steps[i].buffer, steps[i].type, steps[i].access.offset);
        const char *offset = offset_text(draft, &writer.axes, 0, down, steps[i].access.strides);
        EMIT(draft, "    visit(%d, %s{}, %s, %s, %s);\n", number++, type_name(steps[i].type), address, offset,
             add_index(draft, NULL, steps[i].access.strides[along]));
    }
    EMIT(draft, "}\n\ntemplate <class Staged>\n"
                "DEVICE void at_run(const Arguments &args, Index batch, Index row, Index column, Staged staged)\n{\n");
    emit_indices(draft, &writer.axes, 0, down, "batch");
    EMIT(draft, "    const Index i%d = row, i%d = column / RUN;\n", down, along);
    for (int i = 0, number = 0; i < kernel->steps.count; i++) {
        if (is_staged(kernel, &steps[i], down))
            EMIT(draft, "    const Run<%s, RUN> v%d = staged(%d, %s{});\n", type_name(steps[i].type), i, number++,
                 type_name(steps[i].type));
        else
            emit_step(&writer, i);
    }
    EMIT(draft, "}\n");
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const TileSize *tile = &TILES[tactic->setting];
    const Staging staging = find_staging(draft->kernel);
    const int64_t rows = draft->kernel->space.dims[staging.axis], columns = from_last(&draft->kernel->space, 0);
    draft->template = "transpose.cu";
    draft->blocks = tile_count(draft->kernel, &staging, tile);
    define(draft, "THREADS", draft->threads = THREADS);
    define(draft, "ROWS", tile->rows);
    define(draft, "COLUMNS", tile->columns);
    define(draft, "STAGED", staging.count);
    define(draft, "WIDEST", staging.widest);
    define(draft, "RUN_DOWN", staging.run);
    add_index(draft, "rows", rows);
    add_index(draft, "columns", columns);
    add_extent(draft, "row_tiles", ceil_div(rows, tile->rows));
    add_extent(draft, "column_tiles", ceil_div(columns, tile->columns));
    add_mirror(draft, draft->blocks);
    draft->kernel = with_rows_along(draft->arena, draft->kernel, staging.axis);
    emit_functions(draft, longest_aligned_run(draft->kernel));
}

const Family transpose_family = {"transpose", applies, .offer = offer, .write = write_kernel};
