/* Depthwise convolutions of 16-bit floats on tensor cores, on a GPU that has TMA. depthwise_tma.cu explains how. */
#include <math.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/tensor_cores.h"

enum { RUN = 8, WARPS = 4, SEGMENT = 8, SEGMENTS = 4, DEPTH = 8, MOST_TABLES = 2 };

static bool applies(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    if (!may_use_wgmma(problem) || !is_depthwise(kernel) || kernel->space.rank != 4 || depthwise_refusal(problem) ||
        type_refusal(problem))
        return false;
    const Operand *x = &kernel->operands[0];
    const Window across = window_along(kernel, 0), down = window_along(kernel, 1);
    return dtype_size(x->type) == 2 && aligned_channels(x) >= RUN && find_tiles(kernel, 0, &(TileSource){0}) &&
           across.stride == 1 && down.stride == 1 && across.dilation == 1 && down.dilation == 1 &&
           max_i64(across.taps, down.taps) < DEPTH && down.taps > 1;
}

typedef struct Squares {
    Window across, down;
    int64_t open, patch_x, stage_bytes, stages, shared_bytes, blocks_together;
    int64_t channel_tiles, peers;           /* the second are the blocks of each */
    int64_t x_tiles, rows, all_rows, share; /* of squares: in a strip, in all, and for a block */
} Squares;

/* Each strip that a block crosses costs a few turns more than its rows. */
static int64_t turns_for(const Squares *s, int64_t share)
{
    const int64_t strips = ceil_div(share, s->rows) + (share % s->rows && s->rows % share);
    return share + strips * (s->open - 1);
}

/* Even shares, or larger ones that cross fewer strips. */
static int64_t best_share(const Squares *s, int64_t most_blocks)
{
    const int64_t even = ceil_div(s->all_rows, most_blocks);
    int64_t aligned = even;
    if (even > s->rows)
        aligned = round_up(even, s->rows);
    while (aligned < s->rows && s->rows % aligned)
        aligned++;
    return turns_for(s, aligned) <= turns_for(s, even) ? aligned : even;
}

/* A tactic is how many segments lie side by side. */
static Squares lay_out(const Problem *problem, int64_t segments)
{
    enum { OTHER_REGISTERS = 32, LEAST_REGISTERS = 128, REGISTER_FILE = 512, MOST_STAGES = 8, RESERVED = 1024 };
    const Kernel *kernel = problem->kernel;
    Squares s = {window_along(kernel, 0), window_along(kernel, 1)};
    const int64_t images = SEGMENTS / segments, halves = ceil_div(s.across.taps + 1, DEPTH / 2);
    s.open = ceil_div(s.down.taps + 1, 2);
    s.patch_x = segments * SEGMENT - 2 + halves * DEPTH / 2;
    s.stage_bytes = round_up(images * 2 * s.patch_x * 16 * WARPS, 1024);
    const int64_t registers = 4 * halves * (s.down.taps + 1) + 16 * s.open +
                              (int64_t)RUN * epilogue_needs(kernel, MOST_TABLES).tables + OTHER_REGISTERS;
    s.blocks_together = REGISTER_FILE / max_i64(round_up(registers, 8), LEAST_REGISTERS);
    const int64_t sums_and_barriers = 2L * 4 * WARPS * 34 * 16 + 8L * MOST_STAGES;
    const int64_t room = problem->hardware->shared_bytes / s.blocks_together - RESERVED - sums_and_barriers;
    s.stages = min_i64(room / s.stage_bytes, MOST_STAGES);
    s.shared_bytes = s.stages * s.stage_bytes + sums_and_barriers;
    s.x_tiles = ceil_div(s.across.outputs, segments * SEGMENT);
    s.rows = ceil_div(s.down.outputs, 2);
    s.all_rows = ceil_div(kernel->space.dims[0], images) * s.x_tiles * s.rows;
    s.channel_tiles = ceil_div(kernel->space.dims[3], (int64_t)RUN * WARPS);
    s.share = best_share(&s, max_i64(problem->hardware->multiprocessors * s.blocks_together / s.channel_tiles, 1));
    s.peers = ceil_div(s.all_rows, s.share);
    return s;
}

static double estimate(const Problem *problem, const Squares *s)
{
    const double a_product = 9, least_turn = 40, least_ending = 80, latency = 6000; /* in clocks of one scheduler */
    const double operations = epilogue_needs(problem->kernel, MOST_TABLES).operations;
    const double turn = least_turn + a_product * 4 * (double)(s->down.taps + 1);
    const double ending = least_ending + 2 * RUN * 2 * operations;
    const double of_block = (double)turns_for(s, s->share) * turn + (double)s->share * ending;
    const int64_t blocks_each = ceil_div(s->peers * s->channel_tiles, problem->hardware->multiprocessors);
    const double clocks = latency + of_block * fmax((double)blocks_each, 1.6); /* a lone block waits on itself */
    return LAUNCH_MICROSECONDS + overlapped(clocks_in_microseconds(problem, clocks), memory_microseconds(problem));
}

static void offer(const Problem *problem, Tactics *tactics)
{
    for (int segments = SEGMENTS; segments; segments /= 2) {
        const Squares s = lay_out(problem, segments);
        add_tactic(tactics, segments, estimate(problem, &s), "%d pixels", SEGMENT * segments);
    }
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Problem problem = draft_problem(draft);
    const Squares s = lay_out(&problem, tactic->setting);
    const Operand *x = &draft->kernel->operands[0];
    draft->template = "depthwise_tma.cu";
    draft->packing = PACKED_BY_TAP;
    draft->threads = 32 * WARPS;
    draft->blocks = s.peers * s.channel_tiles;
    define(draft, "SHARED_BYTES", draft->shared_bytes = (int)s.shared_bytes);
    define_type(draft, "In", x->type);
    text_format(&draft->constants, "#define IN_NAME \"%s\"\n", x->type == KILN_F16 ? "f16" : "bf16");
    define(draft, "X_TAPS", s.across.taps);
    define(draft, "Y_TAPS", s.down.taps);
    define(draft, "ACROSS", tactic->setting);
    define(draft, "PATCH_X", s.patch_x);
    define(draft, "STAGES", s.stages);
    define(draft, "BLOCKS_TOGETHER", s.blocks_together);
    TileSource image;
    find_tiles(draft->kernel, 0, &image);
    image.box_bytes = 16 * WARPS;
    image.box_rows = s.patch_x;
    image.box_layers = 2;
    image.box_images = SEGMENTS / tactic->setting;
    add_tiles(draft, "image", x->buffer, x->access.offset, image);
    add_address(draft, "weights", PACKED_WEIGHTS, x->type, 0);
    add_address(draft, "pixels", x->buffer, x->type, x->access.offset);
    add_image_layout(draft, x);
    add_index(draft, "zero", 0);
    add_index(draft, "images", x->shape.dims[0]);
    add_index(draft, "channels", x->shape.dims[3]);
    add_index(draft, "x_first", s.across.lower);
    add_index(draft, "y_first", s.down.lower);
    add_index(draft, "x_outputs", s.across.outputs);
    add_index(draft, "y_outputs", s.down.outputs);
    add_index(draft, "share", s.share);
    add_index(draft, "all_rows", s.all_rows);
    add_extent(draft, "channel_tiles", s.channel_tiles);
    add_extent(draft, "square_rows", s.rows);
    add_extent(draft, "x_tiles", s.x_tiles);
    write_epilogue(draft, RUN, MOST_TABLES);
}

const Family depthwise_tma_family = {"depthwise-tma", applies,      .wants_layout = depthwise_wants_layout,
                                     offer,           write_kernel, .schedule = "squares"};
