/* Products of up to 16 rows by weights, at the speed of memory, on every GPU. */
#include <math.h>
#include <stdlib.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/parts.h"
#include "cuda/emit/tensor_cores.h"
#include "cuda/families/reduce.h"

enum { WARPS = 8, THREADS = 32 * WARPS, RUN = 2, PIECE = 16, TURN_BYTES = 64 * WARPS };
enum { MOST_ROWS = 16, MOST_GROUPS = 8, MOST_KEPT_BYTES = 36 << 10 };

/* The constants of matvec.cu. */
typedef struct Streaming {
    int rows, groups, turns, stages, left_bytes;
    bool copies_in_bulk;
} Streaming;

static int64_t row_count(const Kernel *kernel)
{
    return shape_span(&kernel->space, 0, kernel->space.rank - 1);
}

static int64_t depth_bytes(const Kernel *kernel)
{
    return from_last(&kernel->operands[0].shape, 0) * dtype_size(kernel->operands[0].type);
}

/* Of a row of the left operand in shared memory, padded as the weights are. */
static int64_t kept_pitch(const Kernel *kernel)
{
    return round_up(depth_bytes(kernel), 128) + 64;
}

static bool keeps_left(const Kernel *kernel)
{
    return row_count(kernel) * kept_pitch(kernel) <= MOST_KEPT_BYTES;
}

static bool multiplies_fragments(const Problem *problem)
{
    return problem->kernel->operands[0].type != KILN_F32 && !type_refusal(problem);
}

static bool applies(const Problem *problem)
{
    enum { DEEPEST_INT8 = 1 << 17 };
    const Kernel *kernel = problem->kernel;
    if (kernel->kind != KERNEL_MATMUL || row_count(kernel) > MOST_ROWS || !is_packable(problem->plan, kernel) ||
        route_is(problem->route, KNOB_TENSOR_CORES, "off"))
        return false;
    if (kernel_has_prologue(kernel) && (!keeps_left(kernel) || depth_bytes(kernel) % PIECE))
        return false;
    const DType type = kernel->operands[0].type;
    if (type == KILN_I8)
        return dtype_size(kernel_result(kernel)->type) <= 4 && depth_bytes(kernel) < DEEPEST_INT8;
    return type == KILN_F32 || type == KILN_F16 || type == KILN_BF16 || type == KILN_E4M3;
}

/* ---- Shared memory ---- */

static int stage_bytes(const Streaming *streaming)
{
    return 8 * streaming->groups * (streaming->turns * TURN_BYTES + 64);
}

static int bytes_beside_ring(const Streaming *streaming)
{
    return (int)max_i64(streaming->left_bytes, PIECE) + WARPS * streaming->rows * (8 * streaming->groups | 8) * 4;
}

static int shared_bytes(const Streaming *streaming)
{
    return bytes_beside_ring(streaming) + streaming->stages * (stage_bytes(streaming) + PIECE);
}

static int64_t packed_run(const Kernel *kernel)
{
    enum { TILE_COLUMNS = 64, TABLES = 4 };
    return longest_run(kernel, TILE_COLUMNS, TABLES);
}

/* The same packed weights as the other families have, so that a prompt and its tokens share one copy. */
static int64_t tile_count(const Kernel *kernel, int groups)
{
    return ceil_div(round_up(from_last(&kernel->space, 0), PACKED_GROUP), 8L * groups);
}

/* The copy engine takes as long for a short row as for 2 KB, so a stage is at least that deep where it can be. */
static int turns_a_stage(const Problem *problem, const Streaming *streaming)
{
    enum { BULK_TURNS = 4, STAGES_A_MULTIPROCESSOR = 7 };
    const int64_t all = ceil_div(depth_bytes(problem->kernel), TURN_BYTES);
    const int64_t most =
        problem->hardware->shared_bytes / STAGES_A_MULTIPROCESSOR / (8L * streaming->groups * TURN_BYTES);
    const int64_t steps = ceil_div(all, max_i64(most, 1));
    return (int)ceil_div(all, streaming->copies_in_bulk ? min_i64(steps, max_i64(all / BULK_TURNS, 1)) : steps);
}

/* A tactic is the groups of a tile, and is negative if it must suit any number of rows. A block leaves half of a
 * multiprocessor to the kernels after it where it can, and more if its weights are few. It has no stages if it does not
 * fit. */
static Streaming streaming_of(const Problem *problem, int setting)
{
    enum { RESERVED = 2048, ENOUGH_STAGES = 3, MOST_STAGES = 8, SHORTEST_IN_BULK = 1024 };
    const Kernel *kernel = problem->kernel;
    const int64_t rows = setting < 0 ? MOST_ROWS : row_count(kernel);
    Streaming streaming = {rows == 1 ? 1 : rows <= 8 ? 8 : MOST_ROWS, abs(setting)};
    streaming.copies_in_bulk = may_use_clusters(problem) && depth_bytes(kernel) >= SHORTEST_IN_BULK;
    if (kernel_has_prologue(kernel) || (setting > 0 && keeps_left(kernel)))
        streaming.left_bytes = (int)min_i64(streaming.rows * kept_pitch(kernel), MOST_KEPT_BYTES);
    streaming.turns = turns_a_stage(problem, &streaming);
    const int64_t needed = ceil_div(depth_bytes(kernel), (int64_t)streaming.turns * TURN_BYTES) *
                           ceil_div(tile_count(kernel, streaming.groups), problem->hardware->multiprocessors);
    const int whole = problem->hardware->shared_bytes - RESERVED, beside = bytes_beside_ring(&streaming);
    const int in_half = (whole / 2 - beside) / (stage_bytes(&streaming) + PIECE),
              in_whole = (whole - beside) / (stage_bytes(&streaming) + PIECE);
    const int64_t wanted = min_i64(needed, max_i64(min_i64(in_half, MOST_STAGES), ENOUGH_STAGES));
    streaming.stages = in_whole >= min_i64(needed, 2) ? (int)min_i64(wanted, in_whole) : 0;
    return streaming;
}

/* ---- Tactics ---- */

static double estimate(const Problem *problem, const Streaming *streaming)
{
    const double set_up = 0.5, step_clocks = 120, tile_clocks = 250, bytes_a_clock = 48, copy_clocks = 70;
    const Kernel *kernel = problem->kernel;
    const double depth = (double)depth_bytes(kernel), rows = (double)row_count(kernel);
    const double tiles = (double)ceil_div(tile_count(kernel, streaming->groups), problem->hardware->multiprocessors);
    const double steps = (double)ceil_div(depth_bytes(kernel), (int64_t)streaming->turns * TURN_BYTES);
    const double weights = tiles * 8 * streaming->groups * depth;
    const double left = (streaming->left_bytes ? 1 : tiles) * rows * depth;
    double clocks = (weights + left) / bytes_a_clock + tiles * (steps * step_clocks + tile_clocks);
    if (streaming->copies_in_bulk)
        clocks = fmax(clocks, tiles * steps * 8 * streaming->groups * copy_clocks);
    if (!multiplies_fragments(problem))
        clocks += weights / dtype_size(kernel->operands[0].type) * rows / 64;
    /* A block that fills a multiprocessor keeps its neighbours from loading ahead. */
    const bool crowds =
        problem->hardware->has_dependent_launch && 2 * shared_bytes(streaming) > problem->hardware->shared_bytes;
    /* Each stage waits for its part of a left operand that is not kept. */
    const double rereading = streaming->left_bytes ? 1 : 1.12 + 0.5 * left / weights;
    const double starved = streaming->stages < fmin(tiles * steps, 3) ? 1.15 : 1;
    /* The tiles that were loaded ahead have nothing to hide their own time behind. */
    const double first_tiles = clocks_in_microseconds(problem, fmin(tiles, 4) * tile_clocks);
    return LAUNCH_MICROSECONDS + set_up + first_tiles + (crowds ? 1.5 : 0) +
           starved * rereading *
               overlapped(clocks_in_microseconds(problem, clocks), 0.94 * memory_microseconds(problem));
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const int most_groups = multiplies_fragments(problem) || row_count(problem->kernel) <= 8 ? MOST_GROUPS : 4;
    const int64_t even = ceil_div(tile_count(problem->kernel, 1), problem->hardware->multiprocessors);
    for (int groups = 1; groups <= most_groups; groups++) {
        const Streaming streaming = streaming_of(problem, groups);
        const bool is_even = groups == ceil_div(even, ceil_div(even, groups));
        if (streaming.stages && (is_even || groups == 2 * even))
            add_tactic(tactics, groups, estimate(problem, &streaming), "%d columns", 8 * groups)->starts_early = true;
    }
    const Streaming general = streaming_of(problem, -1);
    add_tactic(tactics, -1, 1.3 * estimate(problem, &general), "any rows")->is_general = true;
}

/* ---- The kernel ---- */

static void write_prologue(Draft *draft, const Streaming *streaming)
{
    const Kernel *rows = kernel_part(draft->arena, draft->kernel, 0);
    Step *store = &rows->steps.items[rows->steps.count - 1];
    store->access.strides[0] = kept_pitch(draft->kernel) / dtype_size(store->type);
    Draft part = begin_part(draft, rows);
    EMIT(&part, "#include \"prologue.cuh\"\n");
    write_rows(&part, streaming->rows == 1 ? THREADS : 32, THREADS);
    end_part(draft, &part, "prologue");
}

static void add_operands(Draft *draft, const Streaming *streaming)
{
    const Kernel *kernel = draft->kernel;
    const Operand *left = &kernel->operands[0], right = right_operand(draft);
    const int size = dtype_size(left->type);
    add_address(draft, "left", left->buffer, left->type, left->access.offset);
    add_address(draft, "right", right.buffer, right.type, 0);
    add_index(draft, "left_pitch", merged_axes(left, 0, (int)left->shape.rank - 1).access.strides[0] * size);
    add_index(draft, "right_pitch", right.shape.dims[1] * size);
    add_index(draft, "right_rows", right.shape.dims[0]);
    add_index(draft, "kept_pitch", kept_pitch(kernel));
    add_extent(draft, "kept_pieces", kept_pitch(kernel) / PIECE);
    add_index(draft, "depth_bytes", depth_bytes(kernel));
    add_index(draft, "rows", row_count(kernel));
    add_index(draft, "columns", from_last(&kernel->space, 0));
    add_index(draft, "tiles", tile_count(kernel, streaming->groups));
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Problem problem = draft_problem(draft);
    const Kernel *kernel = draft->kernel;
    const Streaming streaming = streaming_of(&problem, tactic->setting);
    const int64_t tiles = tile_count(kernel, streaming.groups);
    draft->template = "matvec.cu";
    draft->threads = THREADS;
    draft->blocks = ceil_div(tiles, ceil_div(tiles, draft->hardware->multiprocessors));
    draft->packing = PACKED_BY_ROW;
    define(draft, "SHARED_BYTES", draft->shared_bytes = shared_bytes(&streaming));
    define(draft, "BLOCKS_TOGETHER", streaming.rows == 1 && multiplies_fragments(&problem) ? 4 : 2);
    define_type(draft, "In", kernel->operands[0].type);
    define(draft, "ROWS", streaming.rows);
    define(draft, "GROUPS", streaming.groups);
    define(draft, "TURNS", streaming.turns);
    define(draft, "STAGES", streaming.stages);
    define(draft, "LEFT_BYTES", streaming.left_bytes);
    define(draft, "IS_RAGGED", depth_bytes(kernel) % PIECE != 0);
    define(draft, "COPIES_IN_BULK", streaming.copies_in_bulk);
    text_format(&draft->constants, "#define MULTIPLIES_FRAGMENTS %d\n#define HAS_PROLOGUE %d\n",
                multiplies_fragments(&problem), kernel_has_prologue(kernel));
    add_operands(draft, &streaming);
    write_early_fetches(draft);
    if (kernel_has_prologue(kernel))
        write_prologue(draft, &streaming);
    draft->kernel = kernel_part(draft->arena, kernel, kernel_part_count(kernel) - 1);
    write_epilogue(draft, RUN, 0);
    define(draft, "PACKED_RUN", draft->run = (int)packed_run(draft->kernel));
    draft->kernel = kernel;
}

const Family matvec_family = {
    "matvec",           applies, NULL, product_wants_layout, offer, write_kernel, "decoding", .takes_prologue = true,
    .takes_pairs = true};
