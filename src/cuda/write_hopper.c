/* Writes matrix products and convolutions for Hopper's tensor cores, and chooses their tiles. */
#include <math.h>

#include "cuda/operands.h"
#include "cuda/tiles.h"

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

/* The speeds were measured on an H100. */
static const Tile TILES[] = {
    {"64x64", 64, 64, 0.4, true},       {"128x64", 128, 64, 0.55, true},   {"256x64", 256, 64, 0.62, true},
    {"64x128", 64, 128, 0.6, true},     {"128x128", 128, 128, 0.86, true}, {"192x128", 192, 128, 0.98, true},
    {"128x256", 128, 256, 0.99, false}, {"256x128", 256, 128, 1, false},
};

static bool promotes(const Draft *draft)
{
    return draft->kernel->operands[0].type == KILN_E4M3 && route_is(draft->gpu->route, KNOB_FP8_SUMS, "promoted");
}

static int group_rows(const Tile *tile)
{
    return tile->takes_turns ? tile->rows : tile->rows / 2;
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

bool write_hopper_contraction(Draft *draft, int variant)
{
    const DType type = draft->kernel->operands[0].type;
    const Problem problem = contraction_problem(draft->kernel, MOST_TABLES);
    Tile tile;
    if (!choose_tile(draft, &problem, TILES, COUNT_OF(TILES), estimate, variant, &tile))
        return false;
    const int depth = stage_depth(&problem), stage_bytes = (tile.rows + tile.columns) * depth;
    const int other_bytes = 4 * (int)max_i64(problem.epilogue.tables, 1) * tile.columns * (int)sizeof(float) + 1024;
    const int stages = (int)min_i64(8 * FULL_DEPTH / depth, (MOST_SHARED - other_bytes) / stage_bytes);
    const bool prefetches = has_room_to_prefetch(draft, &problem, &tile);
    draft->template = "hopper_contraction.cu";
    draft->tactic = arena_format(draft->arena, "wgmma %s", tile.name);
    draft->threads = 384;
    draft->blocks = min_i64(tile_count(&problem, &tile), draft->gpu->multiprocessors);
    define(draft, "SHARED_BYTES", draft->shared_bytes = stages * stage_bytes + other_bytes);
    define(draft, "STAGES", stages);
    define(draft, "DEPTH", depth);
    define(draft, "STEP", depth / dtype_size(type));
    define(draft, "TM", group_rows(&tile));
    define(draft, "TAKES_TURNS", tile.takes_turns);
    define(draft, "PREFETCHES", prefetches);
    define(draft, "OVERLAPS_RUNS", prefetches && thread_sums(&tile) <= 128);
    define(draft, "PROMOTES", promotes(draft));
    define_mma(draft, type, tile.columns);
    add_problem(draft, &problem, &tile, step_count(&problem));
    add_index(draft, "tiles", tile_count(&problem, &tile));
    add_tile_sources(draft, depth, tile.rows, tile.columns);
    write_epilogue(draft, RUN, MOST_TABLES);
    return true;
}
