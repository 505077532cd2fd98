/* Matrix products and convolutions on Hopper's tensor cores. Three families share one template: persistent blocks,
 * persistent blocks whose weights are resident in shared memory, and small blocks with split-K. */
#include <math.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/gemm.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/row_steps.h"
#include "cuda/emit/tensor_cores.h"

enum { FULL_DEPTH = 128, LEAST_DEPTH = 32, HALF_SHARED = 112 << 10 }; /* in bytes */
enum { RUN = 8, MOST_TABLES = 4 };

static bool applies(const Problem *problem)
{
    return may_use_wgmma(problem) && is_gemm(problem) && !has_stray_total(problem->kernel);
}

static const char *refuses(const Problem *problem)
{
    const char *refusal = gemm_refusal(problem);
    return refusal ? refusal : window_refusal(problem->kernel);
}

/* ---- Tiles ---- */

static const Tile TILES[] = {
    {"64x64", 64, 64, 1, true},
    {"128x64", 128, 64, 0.95, true},
    {"256x64", 256, 64, 0.85, true},
    {"64x128", 64, 128, 0.95, true},
    {"128x128", 128, 128, 0.845, true},
    {"192x128", 192, 128, 0.805, true},
    {"128x256", 128, 256, 0.755, false},
    {"256x128", 256, 128, 0.78, false},
    {"128x96", 128, 96, 0.84, true, .is_for_deep = true},
    {"128x160", 128, 160, 0.78, false, .is_for_deep = true},
    {"256x160", 256, 160, 0.8, false, .is_for_one_wave = true},
    {"192x192", 192, 192, 0.8, false, .sharers = 3, .is_for_one_wave = true},
    {"128x128-skip", 128, 128, 0.845, true, .skips_padding = true},
    {"192x128-skip", 192, 128, 0.805, true, .skips_padding = true},
    {"128x64-shared", 128, 64, 0.9, false, .is_for_one_wave = true},
    {"128x128-shared", 128, 128, 0.83, false, .is_for_one_wave = true},
};

/* For few rows, where a block takes one tile. */
static const Tile SMALL_TILES[] = {
    {"64x32", 64, 32, .splits = 1},
    {"64x64", 64, 64, .splits = 1},
    {"64x128", 64, 128, .splits = 1},
    {"128x64", 128, 64, .splits = 1},
    {"64x32/2", 64, 32, .splits = 2},
    {"64x64/2", 64, 64, .splits = 2},
    {"64x128/2", 64, 128, .splits = 2},
    {"64x32/4", 64, 32, .splits = 4},
    {"64x64/4", 64, 64, .splits = 4},
    {"64x64/3", 64, 64, .splits = 3},
    {"64x32/3", 64, 32, .splits = 3},
    {"64x128/3", 64, 128, .splits = 3},
    {"64x128/4", 64, 128, .splits = 4},
    {"128x64/4", 128, 64, .splits = 4},
    {"128x128/4", 128, 128, .splits = 4},
    {"128x64/3", 128, 64, .splits = 3, .is_for_deep = true},
    {"128x64/5", 128, 64, .splits = 5, .is_for_deep = true},
    {"64x32/5", 64, 32, .splits = 5, .is_for_deep = true},
};

/* For shallow products, whose weights fit beside the ring. */
static const Tile RESIDENT_TILES[] = {
    {"128x128", 128, 128, 0.83, true, .residents = 2}, {"192x128", 192, 128, 0.745, true, .residents = 2},
    {"64x128", 64, 128, 0.81, true, .residents = 3},   {"128x64", 128, 64, 0.83, true, .residents = 3},
    {"128x32", 128, 32, 0.6, true, .residents = 3},
};

static bool promotes(const Gemm *gemm)
{
    return promotes_sums(&gemm->problem);
}

static int group_count(const Tile *tile)
{
    if (tile->splits)
        return 1;
    return (int)max_i64(2, max_i64(tile->residents, tile->sharers));
}

static int group_rows(const Tile *tile)
{
    return tile->takes_turns ? tile->rows : tile->rows / group_count(tile);
}

static int thread_sums(const Tile *tile)
{
    return group_rows(tile) * tile->columns / 128;
}

static int thread_registers(const Tile *tile)
{
    return registers_among(group_count(tile));
}

/* A thread needs about 40 registers beside its sums and what it fetches. */
static int spare_registers(const Gemm *gemm, const Tile *tile)
{
    return thread_registers(tile) - 48 -
           thread_sums(tile) * (4 * (1 + promotes(gemm)) + gemm->epilogue.fetched_bytes) / 4;
}

static bool has_room_to_prefetch(const Gemm *gemm, const Tile *tile)
{
    return spare_registers(gemm, tile) >= 0;
}

static bool transposes(const Gemm *gemm, const Tile *tile)
{
    return tile->splits <= 1 && thread_sums(tile) <= 128 && stores_single_elements(gemm->problem.kernel);
}

static bool holds_moments(const Gemm *gemm, const Tile *tile)
{
    const int registers = span_registers(gemm->problem.kernel) * (int)ceil_div(group_rows(tile), 128);
    return registers && registers <= spare_registers(gemm, tile);
}

/* In bytes. Each tap's channels are read apart, so few channels would leave full stages mostly empty. */
static int stage_depth(const Gemm *gemm)
{
    const int64_t in_halves = round_up(gemm->tap_bytes, FULL_DEPTH / 2);
    if (gemm->tap_bytes <= LEAST_DEPTH)
        return LEAST_DEPTH;
    return in_halves % FULL_DEPTH && in_halves < 2L * FULL_DEPTH ? FULL_DEPTH / 2 : FULL_DEPTH;
}

static int64_t step_count(const Gemm *gemm)
{
    return gemm->taps * ceil_div(gemm->tap_bytes, stage_depth(gemm));
}

/* A convolution that may well have too few tiles of the usual sizes to fill the GPU evenly. */
static bool is_deep(const Gemm *gemm)
{
    return gemm->taps > 1 && step_count(gemm) >= 40 && gemm->columns > 128;
}

static int64_t group_columns(const Gemm *gemm)
{
    return gemm->columns / merged_groups(gemm->problem.kernel);
}

static int64_t resident_bytes(const Gemm *gemm, const Tile *tile)
{
    return tile->residents ? step_count(gemm) * stage_depth(gemm) * tile->columns : 0;
}

/* Each block keeps to one tile of columns. */
static int64_t resident_blocks(const Gemm *gemm, const Tile *tile)
{
    const int64_t across = ceil_div(gemm->columns, tile->columns);
    return min_i64(tile_count(gemm, tile), gemm->problem.hardware->multiprocessors / across * across);
}

/* Tiles that skip padding keep within an image. */
static Gemm by_image(const Gemm *gemm)
{
    Gemm images = *gemm;
    images.batches = gemm->problem.kernel->space.dims[0];
    images.rows /= images.batches;
    return images;
}

/* The share of a 2-D convolution's taps that lie above or below the image, as many do when they are far apart. */
static double share_in_padding(const Kernel *kernel)
{
    if (kernel->kind != KERNEL_CONV || kernel->space.rank != 4)
        return 0;
    const Window down = window_along(kernel, 1);
    int64_t outside = 0;
    for (int64_t tap = 0; tap < down.taps; tap++) {
        const int64_t above = -down.lower - tap * down.dilation, below = down.upper + tap * down.dilation;
        outside += min_i64((max_i64(above, 0) + max_i64(below, 0)) / down.stride, down.outputs);
    }
    return (double)outside / (double)(down.taps * down.outputs);
}

/* ---- Estimates ---- */

/* The busier of L2, which every tile reads its operands from, and memory. A large tile asks for its residual early, and
 * some of that leaves L2 again. */
static double traffic_microseconds(const Gemm *gemm, const Tile *tile)
{
    const Problem *problem = &gemm->problem;
    const double columns = (double)min_i64(tile->columns, gemm->columns), fetched = gemm->epilogue.fetched_bytes;
    const double operands =
        (double)(gemm->taps * gemm->tap_bytes) * (tile->rows + (tile->residents ? 0 : 0.87 * columns));
    const double results = 1.6 * tile->rows * columns * (gemm->stored_bytes + fetched);
    const double waste = tile->splits ? 0.12 : 0.01 + 0.027 * fetched * fmin(1, tile->rows * tile->columns / 16384.0);
    return overlapped(cache_microseconds(problem, (double)tile_count(gemm, tile) * (operands + results)),
                      (1 + waste) * gemm->memory_microseconds);
}

/* Of a block that takes that many tiles. Where warpgroups take turns, one's epilogue runs beside another's products. */
static double persistent_microseconds(const Gemm *gemm, const Tile *tile, int64_t tiles)
{
    const double least_step = 232, least_epilogue = 436, a_byte_awaited = 0.2, a_window = 2.7; /* in clocks */
    const double elements = tile->rows * tile->columns;
    const double windows = gemm->taps > 1 ? a_window * tile->rows : 0;
    const double step =
        fmax(overlapped(product_clocks(gemm, elements, stage_depth(gemm)) / tile->speed, least_step), windows);
    const double products = (double)step_count(gemm) * step;
    double epilogue = least_epilogue + epilogue_clocks(gemm, elements);
    if (!has_room_to_prefetch(gemm, tile))
        epilogue += a_byte_awaited * gemm->epilogue.fetched_bytes * elements;
    const double clocks =
        tile->takes_turns
            ? (double)(tiles - 1) * overlapped(products, 1.3 * epilogue / group_count(tile)) + products + epilogue
            : (double)tiles * (products + epilogue / group_count(tile));
    return gemm_microseconds(gemm, clocks, traffic_microseconds(gemm, tile));
}

static double estimate_persistent(const Gemm *gemm, const Tile *tile)
{
    if (promotes(gemm) && thread_sums(tile) > 64)
        return INFINITY;
    const int multiprocessors = gemm->problem.hardware->multiprocessors;
    if (!tile->skips_padding)
        return persistent_microseconds(gemm, tile, ceil_div(tile_count(gemm, tile), multiprocessors));
    const double skipped = share_in_padding(gemm->problem.kernel), least_skipped = 0.05;
    if (skipped < least_skipped)
        return INFINITY;
    const Gemm images = by_image(gemm);
    const int64_t tiles = ceil_div(tile_count(&images, tile), multiprocessors);
    /* With one tile for each block, the longest decides. With few for each image, all are long. */
    const bool gains = tiles > 1 && images.rows >= 4L * tile->rows;
    return (gains ? 1 - 0.8 * skipped : 1.05) * persistent_microseconds(&images, tile, tiles);
}

static double estimate_resident(const Gemm *gemm, const Tile *tile)
{
    enum { MOST_RESIDENT = 144 << 10 };
    const int64_t blocks = resident_blocks(gemm, tile);
    const int64_t columns = group_columns(gemm);
    const bool has_suitable_width = tile->columns > 64 ? columns > 64 : columns <= (tile->columns > 32 ? 128 : 32);
    if (!blocks || !has_suitable_width || promotes(gemm) || !is_packable(gemm->problem.plan, gemm->problem.kernel) ||
        resident_bytes(gemm, tile) > MOST_RESIDENT || !has_room_to_prefetch(gemm, tile))
        return INFINITY;
    const double first_load = (double)resident_bytes(gemm, tile) / 500; /* in clocks */
    return clocks_in_microseconds(&gemm->problem, first_load) +
           persistent_microseconds(gemm, tile, ceil_div(tile_count(gemm, tile), blocks));
}

static double estimate_small(const Gemm *gemm, const Tile *tile)
{
    const double least_step = 172, bytes_a_clock = 86, least_epilogue = 225;
    const int64_t steps = step_count(gemm), depth = stage_depth(gemm),
                  multiprocessors = gemm->problem.hardware->multiprocessors;
    if (steps % tile->splits || (promotes(gemm) && thread_sums(tile) > 32))
        return INFINITY;
    const double elements = tile->rows * tile->columns, splits = tile->splits;
    const double loads = (double)(depth * (tile->rows + min_i64(tile->columns, gemm->columns))) / bytes_a_clock;
    const double step = overlapped(overlapped(product_clocks(gemm, elements, (double)depth) / 0.95, loads), least_step);
    const double exchange = tile->splits > 1 ? 164 * splits + elements / 3 : 0;
    const double epilogue = least_epilogue + 0.9 * epilogue_clocks(gemm, elements) / splits + exchange;
    /* Clusters of over two blocks cannot fill every multiprocessor. */
    const int64_t usable = tile->splits > 2 ? multiprocessors - multiprocessors / 11 : multiprocessors;
    const double waves = (double)ceil_div(tile_count(gemm, tile) * tile->splits, usable);
    const double sustained = is_deep(gemm) ? 1.3 : 1; /* a lone warpgroup's long runs are slower than its short ones */
    return gemm_microseconds(gemm, waves * ((double)steps / splits * step * sustained + epilogue),
                             traffic_microseconds(gemm, tile));
}

/* ---- The kernel ---- */

/* Two large blocks of a split tile could land on one multiprocessor while others idle. A longer ring prevents that. */
static bool leaves_room(const Gemm *gemm, const Tile *tile)
{
    return tile->splits == 1 ||
           (tile->splits && (thread_sums(tile) < 64 ||
                             tile_count(gemm, tile) * tile->splits > gemm->problem.hardware->multiprocessors));
}

static void write_ring(Draft *draft, const Gemm *gemm, const Tile *tile, int64_t steps)
{
    const int depth = stage_depth(gemm), groups = group_count(tile);
    const int stage_bytes = (tile->rows + (tile->residents ? 0 : tile->columns)) * depth;
    const int64_t tables = (groups == 2 || tile->sharers ? 2L * groups : groups) * max_i64(gemm->epilogue.tables, 1);
    const int64_t row_values = (groups == 1 ? 1 : 2L * groups) * gemm->epilogue.row_tables * group_rows(tile);
    const int64_t passed_sums = transposes(gemm, tile) ? 4 * groups * 8 * 40 : 0;
    const int64_t other_bytes =
        resident_bytes(gemm, tile) + (tables * tile->columns + row_values + passed_sums) * (int)sizeof(float) + 1024;
    const int64_t room = (leaves_room(gemm, tile) ? HALF_SHARED : draft->hardware->shared_bytes) - other_bytes;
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
static int run_for(const Draft *draft, const Gemm *gemm, const Tile *tile)
{
    const bool has_room = has_room_to_prefetch(gemm, tile) &&
                          thread_sums(tile) + 2 * RUN * (gemm->epilogue.tables + 1) <= thread_registers(tile);
    if (transposes(gemm, tile))
        return 1;
    return draft->packing && has_room ? longest_run(draft->kernel, tile->columns, MOST_TABLES) : RUN;
}

/* The copy engine takes its work in order. Asking for all of a deep convolution's weights would hold up the first loads
 * for longer than the kernel before lasts. */
static bool fetches_weights(const Gemm *gemm, const Tile *tile, int64_t steps)
{
    enum { MOST_ROWS = 1536 };
    return tile->splits && (gemm->taps == 1 || steps * tile->columns <= MOST_ROWS);
}

static void write_tile(Draft *draft, const Tile *tile)
{
    const Problem problem = draft_problem(draft);
    const Gemm whole = gemm_of(&problem, MOST_TABLES);
    const Gemm tiled = tile->skips_padding ? by_image(&whole) : whole, *gemm = &tiled;
    const int splits = (int)max_i64(tile->splits, 1), groups = group_count(tile);
    const int64_t steps = step_count(gemm) / splits, tiles = tile_count(gemm, tile);
    const bool prefetches = has_room_to_prefetch(gemm, tile) && !transposes(gemm, tile);
    draft->template = "wgmma.cu";
    draft->threads = tile->splits ? 160 : 128 * (groups + 1);
    draft->blocks = tile->splits      ? tiles * splits
                    : tile->residents ? resident_blocks(gemm, tile)
                                      : min_i64(tiles, draft->hardware->multiprocessors);
    /* Blocks that stream both operands were up to a fifth slower when each started wherever room came free. */
    draft->starts_late = !tile->splits && !tile->residents && tiles > draft->blocks;
    define(draft, "TM", group_rows(tile));
    define(draft, "GROUPS", groups);
    define(draft, "REGISTERS", thread_registers(tile));
    text_format(&draft->constants, "#define SPLITS %d\n#define TRANSPOSES %d\n", splits, transposes(gemm, tile));
    define(draft, "TAKES_TURNS", tile->takes_turns);
    define(draft, "PREFETCHES", prefetches);
    define(draft, "HOLDS_MOMENTS", holds_moments(gemm, tile));
    define(draft, "OVERLAPS_RUNS", prefetches && thread_sums(tile) <= 128);
    define(draft, "FETCHES_WEIGHTS", fetches_weights(gemm, tile, steps));
    define(draft, "PROMOTES", promotes(gemm));
    text_format(&draft->constants, "#define CLUSTER%s\n", splits > 1 ? " __cluster_dims__(SPLITS, 1, 1)" : "");
    define_mma(draft, draft->kernel->operands[0].type, tile->columns);
    add_gemm(draft, gemm, tile, steps);
    add_index(draft, "tiles", tiles);
    text_format(&draft->constants, "#define SKIPS_PADDING %d\n", tile->skips_padding);
    if (tile->skips_padding) {
        add_extent(draft, "images", gemm->batches);
        add_index(draft, "height", draft->kernel->operands[0].shape.dims[1]);
    }
    write_ring(draft, gemm, tile, steps);
    write_epilogue_with_rows(draft, run_for(draft, gemm, tile), MOST_TABLES);
}

/* ---- The families ---- */

/* In microseconds. A tile that cannot be used takes INFINITY. */
typedef double Estimate(const Gemm *gemm, const Tile *tile);

static bool is_offered(const Gemm *gemm, const Tile *tile)
{
    const double waves = (double)tile_count(gemm, tile) / gemm->problem.hardware->multiprocessors;
    if (group_columns(gemm) < gemm->columns && group_columns(gemm) % tile->columns) /* it would cross groups */
        return false;
    const int64_t span = kernel_moment_span(gemm->problem.kernel);
    if (span > SHORTEST_MOMENT_SPAN && (tile->columns % span || tile->splits > 1))
        return false;
    if (thread_sums(tile) > 128 && gemm->epilogue.row_tables && gemm->epilogue.tables > 1) /* it would spill */
        return false;
    /* A block with one tile has no turns to take, so its warpgroups do better to share it. A large one must also fill
     * nearly all the multiprocessors. */
    if (tile->is_for_one_wave && !route_is(gemm->problem.route, KNOB_TILE, tile->name))
        return waves > (thread_sums(tile) > 64 ? 0.85 : 0.5) && waves <= 1;
    return !tile->is_for_deep || is_deep(gemm);
}

static void offer_tiles(const Problem *problem, Tactics *tactics, const Tile *tiles, int count, Estimate *estimate)
{
    const Gemm gemm = gemm_of(problem, MOST_TABLES);
    for (int i = 0; i < count; i++) {
        if (!tactic_is_wanted(tactics, i))
            continue;
        const double microseconds = estimate(&gemm, &tiles[i]);
        if (is_offered(&gemm, &tiles[i]) && isfinite(microseconds))
            add_tactic(tactics, i, microseconds, "%s", tiles[i].name)->starts_early = leaves_room(&gemm, &tiles[i]);
    }
}

static void offer_persistent(const Problem *problem, Tactics *tactics)
{
    offer_tiles(problem, tactics, TILES, COUNT_OF(TILES), estimate_persistent);
}

static void write_persistent(Draft *draft, const Tactic *tactic)
{
    write_tile(draft, &TILES[tactic->setting]);
}

static void offer_resident(const Problem *problem, Tactics *tactics)
{
    offer_tiles(problem, tactics, RESIDENT_TILES, COUNT_OF(RESIDENT_TILES), estimate_resident);
}

static void write_resident(Draft *draft, const Tactic *tactic)
{
    write_tile(draft, &RESIDENT_TILES[tactic->setting]);
}

static void offer_small(const Problem *problem, Tactics *tactics)
{
    offer_tiles(problem, tactics, SMALL_TILES, COUNT_OF(SMALL_TILES), estimate_small);
}

static void write_small(Draft *draft, const Tactic *tactic)
{
    write_tile(draft, &SMALL_TILES[tactic->setting]);
}

const Family wgmma_persistent_family = {"wgmma-persistent",
                                        applies,
                                        refuses,
                                        product_wants_layout,
                                        offer_persistent,
                                        write_persistent,
                                        .schedule = "persistent",
                                        .takes_pairs = true,
                                        .takes_moments = true};
const Family wgmma_resident_family = {"wgmma-resident",
                                      applies,
                                      refuses,
                                      product_wants_layout,
                                      offer_resident,
                                      write_resident,
                                      .schedule = "resident",
                                      .takes_pairs = true,
                                      .takes_moments = true};
const Family wgmma_small_family = {"wgmma-small",
                                   applies,
                                   refuses,
                                   product_wants_layout,
                                   offer_small,
                                   write_small,
                                   .schedule = "small",
                                   .takes_pairs = true,
                                   .takes_moments = true};
