/* Depthwise convolutions of 16-bit floats on tensor cores, on a GPU that has TMA. depthwise_tma.cu explains how. */
#include <math.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/tensor_cores.h"

enum { RUN = 8, SEGMENT = 8, SEGMENTS = 4, DEPTH = 8, MOST_TABLES = 2 };

static bool applies(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    if (!may_use_wgmma(problem) || !is_depthwise(kernel) || kernel->space.rank != 4 || depthwise_refusal(problem) ||
        type_refusal(problem))
        return false;
    const Operand *x = &kernel->operands[0];
    const Window across = window_along(kernel, 0), down = window_along(kernel, 1);
    return dtype_size(x->type) == 2 && aligned_channels(x) >= RUN && find_tiles(kernel, 0, &(TileSource){0}) &&
           across.stride == down.stride && across.stride <= 2 && across.dilation == 1 && down.dilation == 1 &&
           max_i64(across.taps, down.taps) + across.stride <= DEPTH && down.taps > 1;
}

typedef struct Blocks {
    int warps, across;
} Blocks;

/* The tactics. */
static const Blocks BLOCKS[] = {{4, 4}, {4, 2}, {4, 1}, {8, 4}, {8, 2}, {8, 1}};

typedef struct Squares {
    Window across, down;
    int64_t open, patch_x, stage_bytes, stages, shared_bytes, blocks_together;
    int64_t channel_tiles, peers; /* the second are the blocks of each */
    int64_t x_tiles, rows, all_rows;
} Squares;

static Squares lay_out(const Problem *problem, const Blocks *blocks)
{
    enum { OTHER_REGISTERS = 32, LEAST_REGISTERS = 128, REGISTER_FILE = 512, MOST_STAGES = 8, RESERVED = 1024 };
    const Kernel *kernel = problem->kernel;
    Squares s = {window_along(kernel, 0), window_along(kernel, 1)};
    const int64_t stride = s.across.stride, images = SEGMENTS / blocks->across,
                  halves = ceil_div(stride + s.across.taps, 4);
    s.open = ceil_div(stride + s.down.taps, 2 * stride);
    s.patch_x = (blocks->across * SEGMENT - 2) * stride + 4 * halves;
    s.stage_bytes = round_up(images * 2 * stride * s.patch_x * 16 * blocks->warps, 1024);
    const int64_t registers = 4 * halves * (stride + s.down.taps) + 16 * s.open +
                              (int64_t)RUN * epilogue_needs(kernel, MOST_TABLES).tables + OTHER_REGISTERS;
    s.blocks_together =
        max_i64(REGISTER_FILE / max_i64(round_up(registers, 8), LEAST_REGISTERS) * 4 / blocks->warps, 1);
    const int64_t others = 2L * 4 * (32 * blocks->warps + 8) * 16 + 8L * MOST_STAGES;
    const int64_t room = problem->hardware->shared_bytes / s.blocks_together - RESERVED - others;
    s.stages = min_i64(room / s.stage_bytes, MOST_STAGES);
    s.shared_bytes = s.stages * s.stage_bytes + others;
    s.x_tiles = ceil_div(s.across.outputs, (int64_t)blocks->across * SEGMENT);
    s.rows = ceil_div(s.down.outputs, 2);
    s.all_rows = ceil_div(kernel->space.dims[0], images) * s.x_tiles * s.rows;
    s.channel_tiles = ceil_div(kernel->space.dims[3], (int64_t)RUN * blocks->warps);
    s.peers = min_i64(max_i64(problem->hardware->multiprocessors * s.blocks_together / s.channel_tiles, 1), s.all_rows);
    return s;
}

static double estimate(const Problem *problem, const Blocks *blocks, const Squares *s)
{
    const double a_product = 7, least_turn = 40, least_ending = 80, latency = 3000; /* in clocks of one scheduler */
    const double operations = epilogue_needs(problem->kernel, MOST_TABLES).operations;
    const int64_t share = ceil_div(s->all_rows, s->peers), strips = ceil_div(share, s->rows) + (share % s->rows != 0);
    const double turn = least_turn + a_product * 4 * (double)(s->across.stride + s->down.taps);
    const double ending = least_ending + 2 * RUN * 2 * operations;
    const double of_block = (double)(share + strips * (s->open - 1)) * turn + (double)share * ending;
    const int64_t blocks_each = ceil_div(s->peers * s->channel_tiles, problem->hardware->multiprocessors);
    const double clocks = latency + of_block * fmax((double)(blocks_each * blocks->warps) / 4, 1.6);
    return LAUNCH_MICROSECONDS + overlapped(clocks_in_microseconds(problem, clocks), memory_microseconds(problem));
}

static void offer(const Problem *problem, Tactics *tactics)
{
    for (int i = 0; i < COUNT_OF(BLOCKS); i++) {
        const Squares s = lay_out(problem, &BLOCKS[i]);
        if (s.stages >= 2)
            add_tactic(tactics, i, estimate(problem, &BLOCKS[i], &s), "%d pixels of %d", SEGMENT * BLOCKS[i].across,
                       RUN * BLOCKS[i].warps);
    }
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Problem problem = draft_problem(draft);
    const Blocks *blocks = &BLOCKS[tactic->setting];
    const Squares s = lay_out(&problem, blocks);
    const Operand *x = &draft->kernel->operands[0];
    draft->template = "depthwise_tma.cu";
    draft->packing = PACKED_BY_TAP;
    draft->threads = 32 * blocks->warps;
    draft->blocks = s.peers * s.channel_tiles;
    define(draft, "SHARED_BYTES", draft->shared_bytes = (int)s.shared_bytes);
    define_type(draft, "In", x->type);
    text_format(&draft->constants, "#define IN_NAME \"%s\"\n", x->type == KILN_F16 ? "f16" : "bf16");
    define(draft, "X_TAPS", s.across.taps);
    define(draft, "Y_TAPS", s.down.taps);
    define(draft, "STRIDE", s.across.stride);
    define(draft, "WARPS", blocks->warps);
    define(draft, "ACROSS", blocks->across);
    define(draft, "PATCH_X", s.patch_x);
    define(draft, "STAGES", s.stages);
    define(draft, "BLOCKS_TOGETHER", s.blocks_together);
    TileSource image;
    find_tiles(draft->kernel, 0, &image);
    image.box_bytes = 16 * blocks->warps;
    image.box_rows = s.patch_x;
    image.box_layers = 2 * s.down.stride;
    image.box_images = SEGMENTS / blocks->across;
    add_tiles(draft, "image", x->buffer, x->access.offset, image);
    add_address(draft, "weights", PACKED_WEIGHTS, x->type, 0);
    add_index(draft, "zero", 0);
    add_index(draft, "images", x->shape.dims[0]);
    add_index(draft, "channels", x->shape.dims[3]);
    add_index(draft, "x_first", s.across.lower);
    add_index(draft, "y_first", s.down.lower);
    add_index(draft, "x_outputs", s.across.outputs);
    add_index(draft, "y_outputs", s.down.outputs);
    add_index(draft, "share", s.all_rows / s.peers);
    add_index(draft, "left_over", s.all_rows % s.peers);
    add_extent(draft, "channel_tiles", s.channel_tiles);
    add_extent(draft, "square_rows", s.rows);
    add_extent(draft, "x_tiles", s.x_tiles);
    write_epilogue(draft, RUN, MOST_TABLES);
}

const Family depthwise_tma_family = {"depthwise-tma", applies,      .wants_layout = depthwise_wants_layout,
                                     offer,           write_kernel, .schedule = "squares"};
