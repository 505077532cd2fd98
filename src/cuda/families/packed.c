/* Products of few rows by weights that stay packed, on the tensor cores of every GPU. */

#include <math.h>

#include "cuda/emit/codes.h"
#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"

enum { RUN = 4, PIECE = 16, TILE_BYTES = 1024, MOST_STAGES = 6 };
enum { GENERAL_SETTING = 1 }; /* the first arrangement, with 16 rows */

/* How a block's warps share its work. */
typedef struct Arrangement {
    int tiles; /* of 16 columns, for each warp */
    int warps_n, warps_k;
    int splits; /* blocks of a cluster that share the depth */
} Arrangement;

static const Arrangement ARRANGEMENTS[] = {
    {1, 2, 4, 1}, {1, 1, 8, 1}, {2, 1, 8, 1}, {2, 2, 4, 1}, {2, 2, 4, 2}, {2, 4, 2, 1}, {2, 4, 2, 2}, {4, 4, 2, 1},
};
static const int BLOCK_ROWS[] = {8, 16, 32, 64};

typedef struct Block {
    Arrangement warps;
    int rows, columns, threads;
} Block;

static Block block_of(int setting)
{
    const Arrangement *warps = &ARRANGEMENTS[setting / COUNT_OF(BLOCK_ROWS)];
    return (Block){*warps, BLOCK_ROWS[setting % COUNT_OF(BLOCK_ROWS)], CODE_TILE_ROWS * warps->tiles * warps->warps_n,
                   32 * warps->warps_n * warps->warps_k};
}

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_PACKED_MATMUL;
}

/* ---- The operands ---- */

static int64_t row_count(const Kernel *kernel)
{
    return shape_span(&kernel->space, 0, kernel->space.rank - 1);
}

static Operand input_rows(const Kernel *kernel)
{
    return merged_axes(&kernel->operands[0], 0, (int)kernel->space.rank - 1);
}

static bool wants_layout(const Problem *problem, int operand, Access *layout)
{
    if (operand > 0)
        return false;
    const Operand *inputs = &problem->kernel->operands[0], rows = input_rows(problem->kernel);
    const int last = (int)inputs->shape.rank - 1, alignment = PIECE / dtype_size(inputs->type);
    Shape padded = inputs->shape;
    padded.dims[last] = round_up(padded.dims[last], alignment);
    *layout = access_dense(&padded);
    return inputs->access.strides[last] != 1 || inputs->access.offset % alignment || rows.shape.rank > 1 ||
           rows.access.strides[0] % alignment;
}

/* How many blocks a thread's piece of codes may meet. */
static int scales_a_piece(const Encoding *encoding)
{
    return encoding->block % (code_tile_depth(encoding->format) / 4) ? 2 : 1;
}

/* ---- Shared memory ---- */

static int stage_bytes(const Kernel *kernel, const Block *block)
{
    const Encoding *encoding = &kernel->attr.encoding;
    const int inputs = block->rows * block->warps.warps_k * code_tile_depth(encoding->format) * 2;
    const int parameters = scales_a_piece(encoding) * (has_zero_points(kernel) ? 8 : 4);
    return inputs + block->threads * block->warps.tiles * (2 * PIECE + parameters);
}

static int sums_bytes(const Block *block)
{
    return block->warps.warps_k * block->rows * (block->columns + 4) * (int)sizeof(float);
}

/* The most that each of two blocks on a multiprocessor may have. */
static int half_of_shared(const Hardware *hardware)
{
    enum { RESERVED = 1024 };
    return (hardware->shared_bytes - RESERVED) / 2;
}

/* Two blocks hide each other's waits, unless their sums take too many registers. */
static bool fits_twice(const Problem *problem, const Block *block)
{
    const int half = half_of_shared(problem->hardware);
    return block->warps.tiles * block->rows <= 64 && sums_bytes(block) <= half &&
           2 * stage_bytes(problem->kernel, block) <= half;
}

static int stage_count(const Problem *problem, const Block *block)
{
    const int room = fits_twice(problem, block) ? half_of_shared(problem->hardware) : problem->hardware->shared_bytes;
    return (int)min_i64(MOST_STAGES, room / stage_bytes(problem->kernel, block));
}

static int shared_bytes(const Problem *problem, const Block *block)
{
    return (int)max_i64((int64_t)stage_count(problem, block) * stage_bytes(problem->kernel, block), sums_bytes(block));
}

/* ---- Tactics ---- */

static int64_t turn_count(const Kernel *kernel, const Block *block)
{
    return ceil_div(kernel->operands[1].shape.dims[1], (int64_t)block->warps.warps_k * block->warps.splits);
}

static int64_t block_count(const Kernel *kernel, const Block *block)
{
    return ceil_div(row_count(kernel), block->rows) * ceil_div(from_last(&kernel->space, 0), block->columns) *
           block->warps.splits;
}

/* Of a multiprocessor, for one block. Decoding and multiplying add up, since both keep the FP16 units busy. */
static double block_microseconds(const Problem *problem, const Block *block)
{
    const double decoding = 33, a_turn = 7, eight_inputs = 12; /* in clocks, for 128 codes of a tile, or of a warp */
    const Hardware *hardware = problem->hardware;
    const double rate =
        hardware->rates.fp16 / hardware->hertz / hardware->multiprocessors * (hardware->has_wgmma ? 0.59 : 0.9);
    const double products = 2.0 * CODE_TILE_ROWS * 128 * block->rows / rate;
    const double warp = block->warps.tiles * (decoding + products) + a_turn + eight_inputs * block->rows / 8;
    const double share = code_tile_depth(problem->kernel->attr.encoding.format) / 128.0;
    return clocks_in_microseconds(problem,
                                  (double)turn_count(problem->kernel, block) * block->threads / 32 * warp * share);
}

/* Under dependent launch, blocks go wherever the kernel before them has left room, so two may share a multiprocessor
 * while another idles. Long ones ask for over half of its shared memory, which keeps them apart. */
static bool keeps_apart(const Problem *problem, const Block *block)
{
    const double long_block = 1.5; /* in microseconds */
    return problem->hardware->has_dependent_launch &&
           block_count(problem->kernel, block) <= problem->hardware->multiprocessors &&
           block_microseconds(problem, block) > long_block;
}

/* Every block reads its rows of the inputs from L2, so narrow blocks of many rows are bound by that. */
static double cache_bound(const Problem *problem, const Block *block)
{
    const double reached = 0.53; /* of the rate that TMA gets */
    const Kernel *kernel = problem->kernel;
    const double depth = (double)from_last(&kernel->operands[0].shape, 0) / block->warps.splits;
    const double bits = 16.0 * (double)min_i64(block->rows, row_count(kernel)) +
                        block->columns * code_bits(kernel->attr.encoding.format);
    return cache_microseconds(problem, (double)block_count(kernel, block) * depth * bits / 8) / reached;
}

static double estimate(const Problem *problem, const Block *block)
{
    const double set_up = 1, exchange = 0.5, alone = 1.1;
    const int64_t blocks = block_count(problem->kernel, block), multiprocessors = problem->hardware->multiprocessors;
    const bool has_company = fits_twice(problem, block) && blocks > multiprocessors;
    const double work =
        (double)ceil_div(blocks, multiprocessors) * block_microseconds(problem, block) * (has_company ? 1 : alone);
    return LAUNCH_MICROSECONDS + set_up + (block->warps.splits > 1) * exchange +
           fmax(overlapped(work, memory_microseconds(problem)), cache_bound(problem, block));
}

static bool can_run(const Problem *problem, const Block *block)
{
    return (block->warps.splits == 1 || problem->hardware->has_clusters) && stage_count(problem, block) >= 2 &&
           sums_bytes(block) <= problem->hardware->shared_bytes;
}

/* A name has the tile, the blocks that split its depth, and how many warps of each lie along the depth. */
static void offer(const Problem *problem, Tactics *tactics)
{
    const int64_t rows = row_count(problem->kernel);
    for (int setting = 0; setting < COUNT_OF(ARRANGEMENTS) * COUNT_OF(BLOCK_ROWS); setting++) {
        const Block block = block_of(setting);
        const bool is_general = setting == GENERAL_SETTING;
        const bool suits_rows = (block.rows >= rows || block.rows >= 32) && (block.rows < 2 * rows || block.rows == 8);
        if (!(suits_rows || is_general) || !can_run(problem, &block))
            continue;
        Tactic *tactic = add_tactic(tactics, setting, estimate(problem, &block), "%dx%d/%d, %d deep", block.rows,
                                    block.columns, block.warps.splits, block.warps.warps_k);
        tactic->is_general = is_general;
        tactic->starts_early = fits_twice(problem, &block) && !keeps_apart(problem, &block);
    }
}

/* ---- The kernel ---- */

static void add_operands(Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    const Operand *inputs = &kernel->operands[0], *codes = &kernel->operands[1];
    add_codes(draft);
    add_address(draft, "inputs", inputs->buffer, inputs->type, inputs->access.offset);
    add_index(draft, "rows", row_count(kernel));
    add_index(draft, "columns", from_last(&kernel->space, 0));
    add_index(draft, "depth", from_last(&inputs->shape, 0));
    add_index(draft, "pitch", input_rows(kernel).access.strides[0]);
    add_index(draft, "tiles", codes->shape.dims[0]);
    add_index(draft, "steps", codes->shape.dims[1]);
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Problem problem = draft_problem(draft);
    const Kernel *kernel = draft->kernel;
    const Encoding *encoding = &kernel->attr.encoding;
    const Block block = block_of(tactic->setting);
    draft->template = "packed.cu";
    draft->threads = block.threads;
    draft->blocks = block_count(kernel, &block);
    define(draft, "SHARED_BYTES", draft->shared_bytes = shared_bytes(&problem, &block));
    if (keeps_apart(&problem, &block))
        draft->shared_bytes = (int)max_i64(draft->shared_bytes, half_of_shared(draft->hardware) + TILE_BYTES);
    define(draft, "BLOCKS_TOGETHER", 1 + fits_twice(&problem, &block));
    define(draft, "STAGES", stage_count(&problem, &block));
    define(draft, "SCALES", scales_a_piece(encoding));
    define(draft, "BLOCK_M", block.rows);
    define(draft, "TILES", block.warps.tiles);
    define(draft, "WARPS_N", block.warps.warps_n);
    define(draft, "WARPS_K", block.warps.warps_k);
    define(draft, "SPLITS", block.warps.splits);
    text_format(&draft->constants, "#define CLUSTER%s\n",
                block.warps.splits > 1 ? " __cluster_dims__(SPLITS, 1, 1)" : "");
    add_operands(draft);
    add_index(draft, "turns", turn_count(kernel, &block));
    add_extent(draft, "row_tiles", ceil_div(row_count(kernel), block.rows));
    write_epilogue(draft, RUN, 0);
}

const Family packed_family = {"packed", applies, NULL, wants_layout, offer, write_kernel, .takes_pairs = true};
