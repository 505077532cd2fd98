/* Writes matrix products for Hopper's tensor cores: how operands must lie, which tile to use, and packed weights. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/steps.h"
#include "primitives/evaluate.h"

enum { ALIGNMENT = 16, STAGE_DEPTH = 128, MOST_SHARED = 227 << 10 }; /* in bytes */
enum { RUN = 8, PACKED_GROUP = 32, MOST_TABLES = 3 };

const char *mma_kind(DType type)
{
    static const char *const kinds[] = {[KILN_F16] = "k16.f32.f16.f16",
                                        [KILN_BF16] = "k16.f32.bf16.bf16",
                                        [KILN_E4M3] = "k32.f32.e4m3.e4m3",
                                        [KILN_I8] = "k32.s32.s8.s8",
                                        [KILN_F32] = "k8.f32.tf32.tf32"};
    return kinds[type];
}

void define_mma(Draft *draft, DType type, int width)
{
    const char *flags = dtype_size(type) == 2 ? ", 1, 1, 0, 0" : ", 1, 1";
    text_format(&draft->constants,
                "#define MMA_N %d\n#define MMA_KIND \"%s\"\n#define MMA_TAIL \"%s\"\n#define MMA_SUM \"+%c\"\n", width,
                mma_kind(type), type == KILN_I8 ? "" : flags, type == KILN_I8 ? 'r' : 'f');
}

/* ---- Operands. The copy engine reads rows of the depth, aligned to 16 bytes, from up to two batch axes. ---- */

static bool is_packable(const Plan *plan, const Kernel *kernel)
{
    return kernel->operands[1].shape.rank == 2 && operand_is_constant(plan, &kernel->operands[1]);
}

static int64_t padded_depth(const Operand *operand, int64_t depth)
{
    return round_up(depth, ALIGNMENT / dtype_size(operand->type));
}

/* With its depth last. */
static Operand as_rows(const Kernel *kernel, int which)
{
    Operand operand = kernel->operands[which];
    for (int i = 0, last = (int)operand.shape.rank - 1; which && i < 2; i++) {
        operand.shape.dims[last - i] = kernel->operands[which].shape.dims[last - 1 + i];
        operand.access.strides[last - i] = kernel->operands[which].access.strides[last - 1 + i];
    }
    return operand;
}

/* The batch is split before its last axis that is longer than 1, which suits the heads of attention. */
static int inner_batch_axis(const Kernel *kernel)
{
    int axis = (int)kernel->operands[1].shape.rank - 2;
    while (axis > 0 && kernel->space.dims[--axis] == 1)
        continue;
    return axis;
}

static bool describe_tiles(const Kernel *kernel, const Operand *rows, TileSource *tiles)
{
    const int last = (int)rows->shape.rank - 1, batch_rank = (int)kernel->operands[1].shape.rank - 2,
              inner = inner_batch_axis(kernel);
    const int64_t size = dtype_size(rows->type), depth = rows->shape.dims[last];
    const Operand parts[] = {merged_axes(rows, batch_rank, last), merged_axes(rows, inner, batch_rank),
                             merged_axes(rows, 0, inner)};
    bool suits = (depth == 1 || rows->access.strides[last] == 1) && rows->access.offset * size % ALIGNMENT == 0;
    *tiles = (TileSource){rows->type, {depth}};
    for (int i = 0; i < COUNT_OF(parts); i++) {
        const int64_t pitch = (parts[i].shape.rank ? parts[i].access.strides[0] : padded_depth(rows, depth)) * size;
        suits &= parts[i].shape.rank <= 1 && pitch > 0 && pitch % ALIGNMENT == 0;
        tiles->extents[i + 1] = shape_count(&parts[i].shape);
        tiles->pitches[i] = pitch;
    }
    return suits;
}

bool contraction_wants_copy(const Plan *plan, const Kernel *kernel, int operand, const Route *route, Access *layout)
{
    (void)route;
    Operand rows = as_rows(kernel, operand);
    if ((operand == 1 && is_packable(plan, kernel)) || describe_tiles(kernel, &rows, &(TileSource){0}))
        return false;
    const int last = (int)rows.shape.rank - 1;
    rows.shape.dims[last] = padded_depth(&rows, rows.shape.dims[last]);
    const Access dense = access_dense(&rows.shape);
    *layout = dense;
    for (int i = 0; operand && i < 2; i++)
        layout->strides[last - i] = dense.strides[last - 1 + i];
    return true;
}

static Shape packed_shape(const Operand *weights)
{
    return SHAPE(round_up(weights->shape.dims[1], PACKED_GROUP), padded_depth(weights, weights->shape.dims[0]));
}

/* In each group of 32 rows, row 8j + 2q + e holds column 8q + 2j + e, so that a thread's sums are neighbours. */
Tensor pack_weights(Arena *arena, const Plan *plan, const Operand *weights)
{
    const Shape shape = packed_shape(weights);
    const int64_t pitch = shape.dims[1], size = dtype_size(weights->type);
    const Tensor whole = constant_evaluate(arena, plan->buffers.items[weights->buffer].constant);
    const Tensor rows = tensor_create(arena, weights->type, &shape),
                 packed = tensor_create(arena, weights->type, &shape);
    copy_strided(rows.data, &(Access){0, {1, pitch}}, whole.data, &weights->access, &weights->shape, (int)size);
    tensor_drop_pages(&whole);
    const Shape groups = SHAPE(shape.dims[0] / PACKED_GROUP, 4, 4, 2 * pitch);
    copy_strided(packed.data, &(Access){0, {32 * pitch, 8 * pitch, 2 * pitch, 1}}, rows.data,
                 &(Access){0, {32 * pitch, 2 * pitch, 8 * pitch, 1}}, &groups, (int)size);
    return packed;
}

/* ---- Tiles ---- */

typedef struct Tile {
    const char *name;  /* a value of the knob */
    int rows, columns; /* of one warpgroup */
    bool takes_turns;
    double speed; /* of its products, relative to the best, as measured on an H100 */
    double cost;
} Tile;

static const Tile TILES[] = {
    {"64x64", 64, 64, true, 0.4},      {"64x128", 64, 128, true, 0.6},    {"128x128", 128, 128, true, 0.86},
    {"192x128", 192, 128, true, 0.98}, {"128x256", 64, 256, false, 0.99}, {"256x128", 128, 128, false, 1},
};

typedef struct Problem {
    int64_t batches, rows, columns, steps;
    EpilogueNeeds epilogue;
    bool promotes;
} Problem;

static int block_rows(const Tile *tile)
{
    return tile->takes_turns ? tile->rows : 2 * tile->rows;
}

static int64_t tile_count(const Problem *problem, const Tile *tile)
{
    return problem->batches * ceil_div(problem->rows, block_rows(tile)) * ceil_div(problem->columns, tile->columns);
}

/* A thread has 240 registers, and needs about 40 beside its sums and what it fetches. */
static bool has_room_to_prefetch(const Problem *problem, const Tile *tile)
{
    return tile->rows * tile->columns / 128 * (4 * (1 + problem->promotes) + problem->epilogue.fetched_bytes) / 4 <=
           192;
}

/* In stages of a unit tile. Taking turns hides every epilogue but the last. */
static double estimate(const Draft *draft, const Problem *problem, const Tile *tile)
{
    const double area = block_rows(tile) * tile->columns,
                 waves = (double)ceil_div(tile_count(problem, tile), draft->gpu->multiprocessors);
    const double products = (double)problem->steps / tile->speed;
    const double epilogue = 1.5 + 0.25 * problem->epilogue.operations + (has_room_to_prefetch(problem, tile) ? 0 : 24);
    if (route_is(draft->gpu->route, KNOB_TILE, tile->name))
        return 0;
    return area * (tile->takes_turns ? waves * fmax(products, (products + epilogue) / 1.8) + epilogue
                                     : waves * (products + epilogue));
}

static int compare_tiles(const void *a, const void *b)
{
    const Tile *left = a, *right = b;
    return left->cost == right->cost ? strcmp(left->name, right->name)
                                     : (left->cost > right->cost) - (left->cost < right->cost);
}

static bool choose_tile(const Draft *draft, const Problem *problem, int variant, Tile *chosen)
{
    Tile tiles[COUNT_OF(TILES)];
    int count = 0;
    for (const Tile *tile = TILES; tile < TILES + COUNT_OF(TILES); tile++) {
        tiles[count] = *tile;
        tiles[count].cost = estimate(draft, problem, tile);
        count += !problem->promotes || tile->rows * tile->columns <= 64 * 128;
    }
    qsort(tiles, count, sizeof *tiles, compare_tiles);
    *chosen = tiles[variant % count];
    return variant < (tiles[0].cost == 0 ? 1 : count); /* a pinned tile has no stand-in */
}

static void add_operand(Draft *draft, const char *name, int which, int box_rows)
{
    Operand rows = as_rows(draft->kernel, which);
    if (which && draft->packs_weights) {
        const Shape shape = packed_shape(&draft->kernel->operands[1]);
        rows = (Operand){PACKED_WEIGHTS, rows.type, shape, access_dense(&shape)};
    }
    TileSource tiles;
    describe_tiles(draft->kernel, &rows, &tiles);
    tiles.box_rows = box_rows;
    add_tiles(draft, name, rows.buffer, rows.access.offset, tiles);
}

bool write_contraction(Draft *draft, int variant)
{
    const Kernel *kernel = draft->kernel;
    const Shape *right = &kernel->operands[1].shape;
    const DType type = kernel->operands[0].type;
    const int batch_rank = (int)right->rank - 2, step = STAGE_DEPTH / dtype_size(type);
    const Problem problem = {shape_span(right, 0, batch_rank),
                             shape_span(&kernel->space, batch_rank, kernel->space.rank - 1),
                             from_last(right, 0),
                             ceil_div(from_last(right, 1), step),
                             epilogue_needs(kernel, MOST_TABLES),
                             type == KILN_E4M3 && route_is(draft->gpu->route, KNOB_FP8_SUMS, "promoted")};
    Tile tile;
    if (!choose_tile(draft, &problem, variant, &tile))
        return false;
    const int stage_bytes = (block_rows(&tile) + tile.columns) * STAGE_DEPTH;
    const int other_bytes = 4 * (int)max_i64(problem.epilogue.tables, 1) * tile.columns * (int)sizeof(float) + 256;
    const int stages = (int)min_i64(8, (MOST_SHARED - other_bytes) / stage_bytes);
    draft->template = "contraction.cu";
    draft->threads = 384;
    draft->blocks = min_i64(tile_count(&problem, &tile), draft->gpu->multiprocessors);
    draft->packs_weights = is_packable(draft->plan, kernel);
    define(draft, "SHARED_BYTES", draft->shared_bytes = stages * stage_bytes + other_bytes);
    define(draft, "STAGES", stages);
    define(draft, "STEP", step);
    define(draft, "TM", tile.rows);
    define(draft, "TAKES_TURNS", tile.takes_turns);
    define(draft, "IS_PERMUTED", draft->packs_weights);
    define(draft, "PREFETCHES", has_room_to_prefetch(&problem, &tile));
    define(draft, "PROMOTES", problem.promotes);
    define_mma(draft, type, tile.columns);
    add_operand(draft, "left", 0, block_rows(&tile));
    add_operand(draft, "right", 1, tile.columns);
    add_index(draft, "rows", problem.rows);
    add_index(draft, "columns", problem.columns);
    add_index(draft, "steps", problem.steps);
    add_index(draft, "tiles", tile_count(&problem, &tile));
    add_extent(draft, "row_tiles", ceil_div(problem.rows, block_rows(&tile)));
    add_extent(draft, "column_tiles", ceil_div(problem.columns, tile.columns));
    add_extent(draft, "inner_batches", shape_span(right, inner_batch_axis(kernel), batch_rank));
    write_epilogue(draft, RUN, MOST_TABLES);
    return true;
}
