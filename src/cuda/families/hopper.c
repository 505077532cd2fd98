/* Writes matrix products and convolutions for Hopper's tensor cores, and chooses their tiles. */
#include <math.h>

#include "cuda/emit/operands.h"
#include "cuda/emit/tiles.h"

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

/* All of a multiprocessor's, less the loader's. A lone warpgroup leaves half for another block. */
int registers_among(int groups)
{
    return (const int[]){200, 240, 160, 112}[groups - 1];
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
    {"64x32", 64, 32, .splits = 1},     {"64x64", 64, 64, .splits = 1},     {"64x128", 64, 128, .splits = 1},
    {"128x64", 128, 64, .splits = 1},   {"64x32/2", 64, 32, .splits = 2},   {"64x64/2", 64, 64, .splits = 2},
    {"64x128/2", 64, 128, .splits = 2}, {"64x32/4", 64, 32, .splits = 4},   {"64x64/4", 64, 64, .splits = 4},
    {"64x64/3", 64, 64, .splits = 3},   {"64x32/3", 64, 32, .splits = 3},   {"64x128/3", 64, 128, .splits = 3},
    {"64x128/4", 64, 128, .splits = 4}, {"128x64/4", 128, 64, .splits = 4}, {"128x128/4", 128, 128, .splits = 4},
};

/* For shallow products, whose weights fit beside the ring. */
static const Tile RESIDENT_TILES[] = {
    {"128x128", 128, 128, 1, true, .residents = 2},
    {"192x128", 192, 128, 0.99, true, .residents = 2},
    {"64x128", 64, 128, 0.98, true, .residents = 3},
    {"128x64", 128, 64, 0.8, true, .residents = 3},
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

static int group_count(const Tile *tile)
{
    return tile->splits ? 1 : tile->residents ? tile->residents : 2;
}

static int thread_registers(const Tile *tile)
{
    return registers_among(group_count(tile));
}

/* A thread needs about 40 registers beside its sums and what it fetches. */
static bool has_room_to_prefetch(const Draft *draft, const Problem *problem, const Tile *tile)
{
    return thread_sums(tile) * (4 * (1 + promotes(draft)) + problem->epilogue.fetched_bytes) / 4 <=
           thread_registers(tile) - 48;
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

/* In clocks. A multiprocessor loads about 50 bytes in one, which its blocks share, and L2 gives 4000 in all. */
static double estimate_small(const Draft *draft, const Problem *problem, const Tile *tile)
{
    const int64_t steps = step_count(problem), blocks = tile_count(problem, tile) * tile->splits;
    const double bytes = (double)steps / tile->splits * stage_depth(problem) * (tile->rows + tile->columns);
    const double ending = thread_sums(tile) * (4 + 2.0 * problem->epilogue.operations) / tile->splits +
                          (tile->splits > 1 ? 400 * tile->splits + 30 * thread_sums(tile) : 0);
    const double waves = (double)ceil_div(blocks, draft->gpu->multiprocessors);
    if (steps % tile->splits || (promotes(draft) && thread_sums(tile) > 32))
        return INFINITY;
    return bytes * fmax(waves / 50, (double)blocks / 4000) +
           (tile->splits > 1 ? waves : ceil(waves / 2)) * (ending + 1500);
}

static int64_t resident_bytes(const Problem *problem, const Tile *tile)
{
    return tile->residents ? step_count(problem) * stage_depth(problem) * tile->columns : 0;
}

/* Each block keeps to one tile of columns. */
static int64_t resident_blocks(const Draft *draft, const Problem *problem, const Tile *tile)
{
    const int64_t across = ceil_div(problem->columns, tile->columns);
    return min_i64(tile_count(problem, tile), draft->gpu->multiprocessors / across * across);
}

static double estimate_resident(const Draft *draft, const Problem *problem, const Tile *tile)
{
    enum { MOST_RESIDENT = 144 << 10 };
    const int64_t blocks = resident_blocks(draft, problem, tile);
    const bool has_suitable_width = tile->columns > 64 ? problem->columns > 64 : problem->columns <= 128;
    if (!blocks || !has_suitable_width || promotes(draft) || !is_packable(draft->plan, draft->kernel) ||
        resident_bytes(problem, tile) > MOST_RESIDENT || !has_room_to_prefetch(draft, problem, tile))
        return INFINITY;
    return (double)ceil_div(tile_count(problem, tile), blocks) * tile->rows * tile->columns / tile->speed;
}

/* ---- The kernel ---- */

/* Two large blocks of a split tile could land on one multiprocessor while others idle. A longer ring prevents that. */
static bool leaves_room(const Draft *draft, const Problem *problem, const Tile *tile)
{
    return tile->splits == 1 || (tile->splits && (thread_sums(tile) < 64 || tile_count(problem, tile) * tile->splits >
                                                                                draft->gpu->multiprocessors));
}

static void write_ring(Draft *draft, const Problem *problem, const Tile *tile, int64_t steps)
{
    const int depth = stage_depth(problem), groups = group_count(tile);
    const int stage_bytes = (tile->rows + (tile->residents ? 0 : tile->columns)) * depth;
    const int64_t tables = (groups == 2 ? 4 : groups) * max_i64(problem->epilogue.tables, 1);
    const int64_t other_bytes = resident_bytes(problem, tile) + tables * tile->columns * (int)sizeof(float) + 1024;
    const int64_t room = (draft->starts_early ? HALF_SHARED : MOST_SHARED) - other_bytes;
    int64_t stages = min_i64((tile->residents ? 16 : 8) * FULL_DEPTH / depth, room / stage_bytes);
    if (tile->splits == 1 && steps <= 4)
        stages = min_i64(stages, steps <= 2 ? 2 : 4);
    if (groups > 1) /* a residual that is asked for too soon would leave L2 before it is read */
        stages = min_i64(stages, (steps == 1 ? 2 : 4 * steps) * groups);
    define(draft, "SHARED_BYTES", draft->shared_bytes = (int)(stages * stage_bytes + other_bytes));
    define(draft, "STAGES", stages);
    define(draft, "DEPTH", depth);
    define(draft, "STEP", depth / dtype_size(draft->kernel->operands[0].type));
    define(draft, "RESIDENT_STEPS", tile->residents ? steps : 0);
    add_tile_sources(draft, depth, tile->rows, tile->columns);
    add_residual(draft, 1, tile->splits ? 0 : tile->rows, tile->columns);
}

/* A long run needs a register for each of its columns in each table. */
static int run_for(const Draft *draft, const Problem *problem, const Tile *tile)
{
    const bool has_room = has_room_to_prefetch(draft, problem, tile) &&
                          thread_sums(tile) + 2 * RUN * (problem->epilogue.tables + 1) <= thread_registers(tile);
    return draft->packing && has_room ? longest_run(draft->kernel, tile->columns, MOST_TABLES) : RUN;
}

static void write_tile(Draft *draft, const Problem *problem, const Tile *tile)
{
    const int splits = (int)max_i64(tile->splits, 1), groups = group_count(tile);
    const int64_t steps = step_count(problem) / splits, tiles = tile_count(problem, tile);
    const bool prefetches = has_room_to_prefetch(draft, problem, tile);
    const char *family = tile->splits ? "small " : tile->residents ? "resident " : "";
    draft->template = "hopper_contraction.cu";
    draft->tactic = arena_format(draft->arena, "wgmma %s%s", family, tile->name);
    draft->threads = tile->splits ? 160 : 128 * (groups + 1);
    draft->blocks = tile->splits      ? tiles * splits
                    : tile->residents ? resident_blocks(draft, problem, tile)
                                      : min_i64(tiles, draft->gpu->multiprocessors);
    draft->starts_early = leaves_room(draft, problem, tile);
    /* Blocks that stream both operands were up to a fifth slower when each started wherever room came free. */
    draft->starts_late = !tile->splits && !tile->residents && tiles > draft->blocks;
    define(draft, "TM", group_rows(tile));
    define(draft, "GROUPS", groups);
    define(draft, "REGISTERS", thread_registers(tile));
    define(draft, "SPLITS", splits);
    define(draft, "TAKES_TURNS", tile->takes_turns);
    define(draft, "PREFETCHES", prefetches);
    define(draft, "OVERLAPS_RUNS", prefetches && thread_sums(tile) <= 128);
    define(draft, "PROMOTES", promotes(draft));
    text_format(&draft->constants, "#define CLUSTER%s\n", splits > 1 ? " __cluster_dims__(SPLITS, 1, 1)" : "");
    define_mma(draft, draft->kernel->operands[0].type, tile->columns);
    add_problem(draft, problem, tile, steps);
    add_index(draft, "tiles", tiles);
    write_ring(draft, problem, tile, steps);
    write_epilogue(draft, run_for(draft, problem, tile), MOST_TABLES);
}

static bool write_among(Draft *draft, const Tile *tiles, int count, Estimate *cost, int variant)
{
    const Problem problem = contraction_problem(draft->kernel, MOST_TABLES);
    Tile tile;
    if (!choose_tile(draft, &problem, tiles, count, cost, variant, &tile))
        return false;
    write_tile(draft, &problem, &tile);
    return true;
}

bool write_hopper_contraction(Draft *draft, int variant)
{
    return write_among(draft, TILES, COUNT_OF(TILES), estimate, variant);
}

bool write_hopper_small(Draft *draft, int variant)
{
    return write_among(draft, SMALL_TILES, COUNT_OF(SMALL_TILES), estimate_small, variant);
}

bool write_hopper_resident(Draft *draft, int variant)
{
    return write_among(draft, RESIDENT_TILES, COUNT_OF(RESIDENT_TILES), estimate_resident, variant);
}
