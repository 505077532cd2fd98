/* Writes matrix products and convolutions for Hopper's tensor cores, and chooses their tiles. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/operands.h"
#include "cuda/steps.h"

enum { FULL_DEPTH = 128, LEAST_DEPTH = 32, MOST_SHARED = 227 << 10 }; /* in bytes */
enum { RUN = 8, MOST_TABLES = 4 };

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

/* ---- Tiles ---- */

typedef struct Tile {
    const char *name;  /* a value of the knob */
    int rows, columns; /* of one warpgroup */
    bool takes_turns;
    double speed; /* of its products, relative to the best, as measured on an H100 */
    double cost;
} Tile;

static const Tile TILES[] = {
    {"64x64", 64, 64, true, 0.4},      {"128x64", 128, 64, true, 0.55},   {"256x64", 256, 64, true, 0.62},
    {"64x128", 64, 128, true, 0.6},    {"128x128", 128, 128, true, 0.86}, {"192x128", 192, 128, true, 0.98},
    {"128x256", 64, 256, false, 0.99}, {"256x128", 128, 128, false, 1},
};

typedef struct Problem {
    int64_t batches, rows, columns, steps;
    EpilogueNeeds epilogue;
    bool promotes;
    int depth; /* of a stage, in bytes */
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
    const double products = (double)problem->steps * problem->depth / FULL_DEPTH / tile->speed;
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

/* A convolution reads each tap's channels apart, so few channels would leave full stages mostly empty. */
static int stage_depth(int64_t channel_bytes)
{
    const int64_t in_halves = round_up(channel_bytes, FULL_DEPTH / 2);
    if (channel_bytes <= LEAST_DEPTH)
        return LEAST_DEPTH;
    return in_halves % FULL_DEPTH && in_halves < 2 * FULL_DEPTH ? FULL_DEPTH / 2 : FULL_DEPTH;
}

static Problem problem_of(const Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    const Shape *right = &kernel->operands[1].shape;
    const DType type = kernel->operands[0].type;
    const bool is_convolution = kernel->kind == KERNEL_CONV;
    const int64_t batch_rank = is_convolution ? 0 : right->rank - 2;
    const int64_t bytes = from_last(&kernel->operands[0].shape, 0) * dtype_size(type);
    const int depth = is_convolution ? stage_depth(bytes) : FULL_DEPTH;
    return (Problem){shape_span(right, 0, batch_rank),
                     shape_span(&kernel->space, batch_rank, kernel->space.rank - 1),
                     from_last(&kernel->space, 0),
                     ceil_div(bytes, depth) * (is_convolution ? shape_span(right, 1, right->rank - 1) : 1),
                     epilogue_needs(kernel, MOST_TABLES),
                     type == KILN_E4M3 && route_is(draft->gpu->route, KNOB_FP8_SUMS, "promoted"),
                     depth};
}

bool write_contraction(Draft *draft, int variant)
{
    const DType type = draft->kernel->operands[0].type;
    const Problem problem = problem_of(draft);
    Tile tile;
    if (!choose_tile(draft, &problem, variant, &tile))
        return false;
    const int stage_bytes = (block_rows(&tile) + tile.columns) * problem.depth;
    const int other_bytes = 4 * (int)max_i64(problem.epilogue.tables, 1) * tile.columns * (int)sizeof(float) + 1024;
    const int stages = (int)min_i64(8 * FULL_DEPTH / problem.depth, (MOST_SHARED - other_bytes) / stage_bytes);
    draft->template = "contraction.cu";
    draft->threads = 384;
    draft->blocks = min_i64(tile_count(&problem, &tile), draft->gpu->multiprocessors);
    define(draft, "SHARED_BYTES", draft->shared_bytes = stages * stage_bytes + other_bytes);
    define(draft, "STAGES", stages);
    define(draft, "DEPTH", problem.depth);
    define(draft, "STEP", problem.depth / dtype_size(type));
    define(draft, "TM", tile.rows);
    define(draft, "TAKES_TURNS", tile.takes_turns);
    define(draft, "PREFETCHES", has_room_to_prefetch(&problem, &tile));
    define(draft, "OVERLAPS_RUNS", has_room_to_prefetch(&problem, &tile) && tile.rows * tile.columns <= 128 * 128);
    define(draft, "PROMOTES", problem.promotes);
    define_mma(draft, type, tile.columns);
    add_operands(draft, problem.depth, block_rows(&tile), tile.columns);
    add_index(draft, "rows", problem.rows);
    add_index(draft, "columns", problem.columns);
    add_index(draft, "steps", problem.steps);
    add_index(draft, "tiles", tile_count(&problem, &tile));
    add_extent(draft, "row_tiles", ceil_div(problem.rows, block_rows(&tile)));
    add_extent(draft, "column_tiles", ceil_div(problem.columns, tile.columns));
    write_epilogue(draft, RUN, MOST_TABLES);
    return true;
}
