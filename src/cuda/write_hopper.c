/* Writes matrix products and convolutions for Hopper's tensor cores, and chooses their tiles. */
#include <math.h>

#include "cuda/operands.h"
#include "cuda/tiles.h"

enum { FULL_DEPTH = 128, LEAST_DEPTH = 32, MOST_SHARED = 227 << 10, HALF_SHARED = 112 << 10 }; /* in bytes */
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

/* The speeds were measured on an H100. */
static const Tile TILES[] = {
    {"64x64", 64, 64, 0.4, true},       {"128x64", 128, 64, 0.55, true},   {"256x64", 256, 64, 0.62, true},
    {"64x128", 64, 128, 0.6, true},     {"128x128", 128, 128, 0.86, true}, {"192x128", 192, 128, 0.98, true},
    {"128x256", 128, 256, 0.99, false}, {"256x128", 256, 128, 1, false},
};

/* For few rows, where a block takes one tile. */
static const Tile SMALL_TILES[] = {
    {"64x32", 64, 32, .splits = 1},     {"64x64", 64, 64, .splits = 1},   {"64x128", 64, 128, .splits = 1},
    {"128x64", 128, 64, .splits = 1},   {"64x32/2", 64, 32, .splits = 2}, {"64x64/2", 64, 64, .splits = 2},
    {"64x128/2", 64, 128, .splits = 2}, {"64x32/4", 64, 32, .splits = 4}, {"64x64/4", 64, 64, .splits = 4},
    {"64x64/3", 64, 64, .splits = 3},   {"64x32/3", 64, 32, .splits = 3}, {"64x128/3", 64, 128, .splits = 3},
};

static bool promotes(const Draft *draft)
{
    return draft->kernel->operands[0].type == KILN_E4M3 && route_is(draft->gpu->route, KNOB_FP8_SUMS, "promoted");
}

static int group_rows(const Tile *tile)
{
    return tile->takes_turns || tile->splits ? tile->rows : tile->rows / 2;
}

static int thread_sums(const Tile *tile)
{
    return group_rows(tile) * tile->columns / 128;
}

/* A thread has 240 registers, and needs about 40 beside its sums and what it fetches. */
static bool has_room_to_prefetch(const Draft *draft, const Problem *problem, const Tile *tile)
{
    return thread_sums(tile) * (4 * (1 + promotes(draft)) + problem->epilogue.fetched_bytes) / 4 <= 192;
}

/* In bytes. Each tap's channels are read apart, so few channels would leave full stages mostly empty. */
static int stage_depth(const Problem *problem)
{
    const int64_t in_halves = round_up(problem->tap_bytes, FULL_DEPTH / 2);
    if (problem->tap_bytes <= LEAST_DEPTH)
        return LEAST_DEPTH;
    return in_halves % FULL_DEPTH && in_halves < 2L * FULL_DEPTH ? FULL_DEPTH / 2 : FULL_DEPTH;
}

static int64_t step_count(const Problem *problem)
{
    return problem->taps * ceil_div(problem->tap_bytes, stage_depth(problem));
}

/* In stages of a unit tile. Taking turns hides every epilogue but the last. */
static double estimate(const Draft *draft, const Problem *problem, const Tile *tile)
{
    const double area = tile->rows * tile->columns,
                 waves = (double)ceil_div(tile_count(problem, tile), draft->gpu->multiprocessors);
    const double products = (double)step_count(problem) * stage_depth(problem) / FULL_DEPTH / tile->speed;
    const double epilogue =
        1.5 + 0.25 * problem->epilogue.operations + (has_room_to_prefetch(draft, problem, tile) ? 0 : 24);
    if (promotes(draft) && thread_sums(tile) > 64)
        return INFINITY;
    return area * (tile->takes_turns ? waves * fmax(products, (products + epilogue) / 1.8) + epilogue
                                     : waves * (products + epilogue));
}

/* In clocks. A multiprocessor loads about 50 bytes in one, and its blocks share that. */
static double estimate_small(const Draft *draft, const Problem *problem, const Tile *tile)
{
    const int64_t steps = step_count(problem), blocks = tile_count(problem, tile) * tile->splits;
    const double loading = (double)steps / tile->splits * stage_depth(problem) * (tile->rows + tile->columns) / 50;
    const double ending = thread_sums(tile) * (4 + 2.0 * problem->epilogue.operations) +
                          (tile->splits > 1 ? 1000 + 8 * tile->splits * thread_sums(tile) : 0);
    const double waves = (double)ceil_div(blocks, draft->gpu->multiprocessors);
    if (steps % tile->splits || (promotes(draft) && thread_sums(tile) > 32))
        return INFINITY;
    return waves * loading + ceil(waves / 2) * (ending + 1500);
}

/* ---- The kernel ---- */

static void write_tile(Draft *draft, const Problem *problem, const Tile *tile)
{
    const DType type = draft->kernel->operands[0].type;
    const int depth = stage_depth(problem), stage_bytes = (tile->rows + tile->columns) * depth;
    const int splits = (int)max_i64(tile->splits, 1), groups = tile->splits ? 1 : 2;
    const int other_bytes =
        groups * groups * (int)max_i64(problem->epilogue.tables, 1) * tile->columns * (int)sizeof(float) + 1024;
    const int64_t steps = step_count(problem) / splits, tiles = tile_count(problem, tile);
    int stages =
        (int)min_i64(8 * FULL_DEPTH / depth, ((tile->splits ? HALF_SHARED : MOST_SHARED) - other_bytes) / stage_bytes);
    if (splits == 1 && groups == 1 && steps <= 4)
        stages = steps <= 2 ? 2 : 4;
    const bool prefetches = has_room_to_prefetch(draft, problem, tile);
    draft->template = "hopper_contraction.cu";
    draft->tactic = arena_format(draft->arena, "wgmma %s%s", tile->splits ? "small " : "", tile->name);
    draft->threads = tile->splits ? 160 : 384;
    draft->starts_early = tile->splits;
    draft->blocks = tile->splits ? tiles * splits : min_i64(tiles, draft->gpu->multiprocessors);
    define(draft, "SHARED_BYTES", draft->shared_bytes = stages * stage_bytes + other_bytes);
    define(draft, "STAGES", stages);
    define(draft, "DEPTH", depth);
    define(draft, "STEP", depth / dtype_size(type));
    define(draft, "TM", group_rows(tile));
    define(draft, "GROUPS", groups);
    define(draft, "SPLITS", splits);
    define(draft, "TAKES_TURNS", tile->takes_turns);
    define(draft, "PREFETCHES", prefetches);
    define(draft, "OVERLAPS_RUNS", prefetches && thread_sums(tile) <= 128);
    define(draft, "PROMOTES", promotes(draft));
    text_format(&draft->constants, "#define CLUSTER%s\n", splits > 1 ? " __cluster_dims__(SPLITS, 1, 1)" : "");
    define_mma(draft, type, tile->columns);
    add_problem(draft, problem, tile, steps);
    add_index(draft, "tiles", tiles);
    add_tile_sources(draft, depth, tile->rows, tile->columns);
    write_epilogue(draft, draft->packing && prefetches ? longest_run(draft->kernel, tile->columns, MOST_TABLES) : RUN,
                   MOST_TABLES);
}

bool write_hopper_contraction(Draft *draft, int variant)
{
    const Problem problem = contraction_problem(draft->kernel, MOST_TABLES);
    Tile tile;
    if (!choose_tile(draft, &problem, TILES, COUNT_OF(TILES), estimate, variant, &tile))
        return false;
    write_tile(draft, &problem, &tile);
    return true;
}

bool write_hopper_small(Draft *draft, int variant)
{
    const Problem problem = contraction_problem(draft->kernel, MOST_TABLES);
    Tile tile;
    if (!choose_tile(draft, &problem, SMALL_TILES, COUNT_OF(SMALL_TILES), estimate_small, variant, &tile))
        return false;
    write_tile(draft, &problem, &tile);
    return true;
}
