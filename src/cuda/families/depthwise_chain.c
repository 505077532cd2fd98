/* A depthwise convolution and the 1x1 layers around it in one kernel. depthwise_chain.cu explains how. */
#include "cuda/emit/costs.h"
#include "cuda/emit/depthwise_layers.h"
#include "cuda/emit/ends.h"
#include "cuda/emit/epilogue.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/parts.h"
#include "cuda/emit/tensor_cores.h"

enum { SLICE_BYTES = 2 * SLICE, HIDDEN_RUN = 2, PROJECTED_SLOTS = 32, FEWEST_WARPS = 8, SCHEDULERS = 4 };
enum { FEWEST_OWN_PIXELS = 4, MOST_OWN_PIXELS = 8 }; /* hidden, of a lane in a row */

/* ---- Tiles ---- */

/* A tactic: a lane's outputs in a row, and a block's rows and warps. */
typedef struct Tile {
    int pixels, rows, warps;
} Tile;

static int setting_of(Tile tile)
{
    return tile.pixels << 16 | tile.rows << 8 | tile.warps;
}

static Tile tile_of(int setting)
{
    return (Tile){setting >> 16, setting >> 8 & 0xff, setting & 0xff};
}

static int64_t patch_width(const Chain *chain, int pixels)
{
    return (int64_t)LANES * pixels * chain->across.stride;
}

/* In outputs. A strip that spans the image may wrap round, from its right edge into the padding on its left. */
static int64_t strip_width(const Chain *chain, int pixels)
{
    const Window *across = &chain->across;
    const int64_t room = patch_width(chain, pixels), width = chain->width;
    const int64_t reach = (across->outputs - 1) * across->stride + across->taps;
    if (width - across->lower <= room && reach + across->lower <= room && across->outputs <= (int64_t)LANES * pixels)
        return across->outputs;
    return min_i64((room - across->taps) / across->stride + 1, (int64_t)LANES * pixels);
}

static int64_t projection_bytes(const Chain *chain)
{
    return chain->padded_outputs * chain->slices * SLICE_BYTES;
}

typedef struct Layout {
    int64_t strips, bands, slice_groups, blocks;
    int64_t slots, patch_rows;
    int64_t filtered, patch, shared_bytes; /* where those begin in shared memory, and its end */
} Layout;

static Layout lay_out(const Chain *chain, Tile tile)
{
    Layout layout = {ceil_div(chain->across.outputs, strip_width(chain, tile.pixels)),
                     ceil_div(chain->down.outputs, tile.rows),
                     chain->projects ? 1 : ceil_div(chain->slices, tile.warps)};
    layout.blocks = chain->images * layout.strips * layout.bands * layout.slice_groups;
    layout.slots = chain->projects ? round_up((int64_t)tile.rows * LANES * tile.pixels, PROJECTED_SLOTS) : 0;
    layout.patch_rows = (tile.rows - 1) * chain->down.stride + chain->down.taps;
    layout.filtered = projection_bytes(chain);
    layout.patch = layout.filtered + layout.slots * chain->slices * SLICE_BYTES;
    layout.shared_bytes =
        layout.patch + layout.patch_rows * patch_width(chain, tile.pixels) * (SLICE_BYTES * chain->steps + 16);
    return layout;
}

/* That a multiprocessor has registers for. Each of its schedulers has 512 for a lane. */
static int most_warps(const Chain *chain, int pixels)
{
    enum { OTHER_REGISTERS = 22, LEAST_REGISTERS = 80 };
    const int64_t own = pixels * chain->across.stride, read = own - chain->across.stride + chain->across.taps;
    const int64_t floats = chain->across.taps * chain->down.taps + read +
                           ceil_div(chain->down.taps, chain->down.stride) * pixels + chain->expansion.tables +
                           chain->depthwise.tables;
    const int64_t registers = HIDDEN_RUN * floats + (chain->expands ? 4 * chain->steps + own : 0) + OTHER_REGISTERS;
    return (int)(SCHEDULERS * (512 / max_i64(round_up(registers, 8), LEAST_REGISTERS)));
}

/* ---- Which chains it takes ---- */

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_DEPTHWISE_CHAIN;
}

/* A chain saves launches and trips to memory, but multiplies more slowly than the families for products, and each block
 * reads all the projection's weights. So small chains pay, and large ones with few inputs. These limits were measured
 * on an H200. */
static bool pays(const Problem *problem, const Chain *chain)
{
    enum { FEW_VALUES = 16 << 10, MOST_PROJECTION_BYTES = 72 << 10, NARROWEST = 12, LIGHT_TAPS = 9 };
    const bool assumes_large = problem->plan->assumes_large;
    const int64_t values = shape_span(&problem->kernel->operands[0].shape, 0, 3) * chain->hidden;
    const int64_t taps = chain->across.taps * chain->down.taps, strides = chain->across.stride * chain->down.stride;
    if (projection_bytes(chain) > MOST_PROJECTION_BYTES)
        return false;
    if (!assumes_large && values <= (int64_t)FEW_VALUES * problem->hardware->multiprocessors)
        return chain->inputs <= 128;
    if (taps > LIGHT_TAPS * strides && !(chain->expands && chain->projects))
        return false;
    return chain->inputs <= (chain->expands ? 80 : 48) && (assumes_large || chain->width >= NARROWEST);
}

static bool suits_window(const Window *window)
{
    enum { MOST_TAPS = 5 };
    return window->taps <= MOST_TAPS && window->stride <= min_i64(window->taps, 2) && window->dilation == 1;
}

static const char *refuses(const Problem *problem)
{
    enum { MOST_STEPS = 16 };
    const Chain chain = read_chain(problem->kernel);
    const Operand *x = &problem->kernel->operands[0];
    if (type_refusal(problem))
        return type_refusal(problem);
    if (dtype_size(x->type) != 2)
        return "it is only for 16-bit floats";
    if (!route_is(problem->route, KNOB_DEPTHWISE, "own"))
        return "the route leaves depthwise convolutions to the others";
    if (x->access.strides[3] != 1 || aligned_channels(x) < 8 || chain.hidden % HIDDEN_RUN)
        return "its channels are not aligned";
    if (!suits_window(&chain.across) || !suits_window(&chain.down))
        return "its window is large or dilated, or its stride is long";
    if (chain.expansion.depends_on_place || (chain.projects && chain.depthwise.depends_on_place))
        return "its hidden layers read other tensors";
    const Tile least = {FEWEST_OWN_PIXELS / (int)chain.across.stride, 1, 1};
    if (chain.steps > MOST_STEPS || most_warps(&chain, least.pixels) < FEWEST_WARPS ||
        lay_out(&chain, least).shared_bytes > problem->hardware->shared_bytes)
        return "its layers are too large for a multiprocessor";
    if (!pays(problem, &chain) && !route_is(problem->route, KNOB_JOIN_DEPTHWISE, "always"))
        return "the layers are quicker apart";
    return NULL;
}

/* ---- Tactics ---- */

/* The instructions of a warp that slides down one slice. */
static double slice_instructions(const Chain *chain, Tile tile, const Layout *layout)
{
    const double expanding =
        chain->expands ? 2.4 * (double)chain->steps + HIDDEN_RUN * chain->expansion.instructions : 0;
    const double a_patch_row = 14 + (double)(tile.pixels * chain->across.stride) * (1 + expanding);
    const double a_value = (double)(chain->across.taps * chain->down.taps) + chain->depthwise.instructions;
    const double a_row = tile.pixels * (HIDDEN_RUN * a_value + (chain->projects ? 1 : 7));
    return 70 + (double)layout->patch_rows * a_patch_row + tile.rows * a_row;
}

/* A warp by itself issues in a smaller share of the clocks than a busy scheduler does. */
static double estimate(const Problem *problem, const Chain *chain, Tile tile, const Layout *layout)
{
    enum { RESERVED = 1024 };
    const double latency = 2700, issue_share = 0.49, lone_share = 0.37, set_up = 2.5; /* the last is in microseconds */
    const int64_t slices = chain->projects ? chain->slices : tile.warps;
    const int64_t pieces = layout->slots / PROJECTED_SLOTS * chain->padded_outputs / LANES / chain->output_run;
    const double a_slice = slice_instructions(chain, tile, layout);
    const double a_piece = chain->output_run * (23 + 3.2 * (double)chain->slices);
    const int64_t patch_bytes = layout->patch_rows * patch_width(chain, tile.pixels) * SLICE_BYTES * chain->steps;
    const double copying = (double)(projection_bytes(chain) + patch_bytes) / 32;
    const double a_block = copying + (double)slices * a_slice + (double)pieces * a_piece;
    const double a_warp = copying / tile.warps + (double)ceil_div(slices, tile.warps) * a_slice +
                          (double)ceil_div(pieces, tile.warps) * a_piece;
    const int64_t blocks = ceil_div(layout->blocks, problem->hardware->multiprocessors);
    const int64_t together = min_i64(most_warps(chain, tile.pixels) / tile.warps,
                                     (problem->hardware->shared_bytes + RESERVED) / (layout->shared_bytes + RESERVED));
    const double clocks = overlapped((double)blocks * a_block / SCHEDULERS / issue_share,
                                     (double)ceil_div(blocks, together) * (latency + a_warp / lone_share));
    return LAUNCH_MICROSECONDS + set_up +
           overlapped(clocks_in_microseconds(problem, clocks), memory_microseconds(problem));
}

static void offer_bands(const Problem *problem, const Chain *chain, Tile tile, Tactics *tactics)
{
    static const int MOST_ROWS[] = {1, 2, 4, 5, 7, 10, 14, 28};
    for (int i = 0; i < COUNT_OF(MOST_ROWS); i++) {
        tile.rows = (int)ceil_div(chain->down.outputs, ceil_div(chain->down.outputs, MOST_ROWS[i]));
        const Layout layout = lay_out(chain, tile);
        if (layout.shared_bytes <= problem->hardware->shared_bytes && tactic_is_wanted(tactics, setting_of(tile)))
            add_tactic(tactics, setting_of(tile), estimate(problem, chain, tile, &layout), "%dx%d, %d warps", tile.rows,
                       LANES * tile.pixels, tile.warps);
    }
}

/* The warps share the slices evenly, in as few rounds as their registers allow, or in a few more. */
static void offer(const Problem *problem, Tactics *tactics)
{
    enum { MORE_ROUNDS = 3 };
    const Chain chain = read_chain(problem->kernel);
    for (int own = FEWEST_OWN_PIXELS; own <= MOST_OWN_PIXELS; own *= 2) {
        const int pixels = own / (int)chain.across.stride, most = most_warps(&chain, pixels);
        if (most < FEWEST_WARPS)
            continue;
        const int64_t fewest = ceil_div(chain.slices, most);
        for (int more = 1; more <= MORE_ROUNDS; more++)
            offer_bands(problem, &chain, (Tile){pixels, 0, (int)ceil_div(chain.slices, fewest * more)}, tactics);
    }
}

/* ---- The kernel ---- */

static void add_image(Draft *draft, const Chain *chain)
{
    const Operand *x = &draft->kernel->operands[0];
    define_type(draft, "In", x->type);
    define(draft, "X_TAPS", chain->across.taps);
    define(draft, "Y_TAPS", chain->down.taps);
    define(draft, "X_STRIDE", chain->across.stride);
    define(draft, "Y_STRIDE", chain->down.stride);
    add_address(draft, "image", x->buffer, x->type, x->access.offset);
    add_image_layout(draft, x);
    add_index(draft, "x_first", chain->across.lower);
    add_index(draft, "y_first", chain->down.lower);
    add_index(draft, "x_outputs", chain->across.outputs);
    add_index(draft, "y_outputs", chain->down.outputs);
}

static void add_tiling(Draft *draft, const Chain *chain, Tile tile)
{
    const Layout layout = lay_out(chain, tile);
    draft->threads = 32 * tile.warps;
    draft->blocks = layout.blocks;
    draft->shared_bytes = (int)layout.shared_bytes;
    draft->varies_shared_bytes = true;
    define(draft, "PIXELS", tile.pixels);
    define(draft, "MOST_THREADS", 32L * most_warps(chain, tile.pixels));
    add_mirror(draft, layout.blocks);
    add_extent(draft, "slice_groups", layout.slice_groups);
    add_extent(draft, "strips", layout.strips);
    add_extent(draft, "bands", layout.bands);
    add_index(draft, "strip_width", strip_width(chain, tile.pixels));
    add_index(draft, "band_rows", tile.rows);
    add_number(draft, "warps", KILN_I32, (Scalar){.integer = tile.warps});
    add_number(draft, "slots", KILN_I32, (Scalar){.integer = layout.slots});
    add_number(draft, "filtered", KILN_I32, (Scalar){.integer = layout.filtered});
    add_number(draft, "patch", KILN_I32, (Scalar){.integer = layout.patch});
}

static void write_layer(Draft *draft, const Chain *chain, const Layer *layer, const char *name)
{
    const bool is_hidden = layer != &chain->projection, hands_on = layer->part + 1 < draft->kernel->parts.count;
    Draft part = begin_part(draft, kernel_part(draft->arena, draft->kernel, layer->part));
    part.hands_on = hands_on;
    if (is_hidden)
        take_bias(&part, MOST_TABLES);
    if (hands_on)
        take_clamp(&part);
    write_epilogue(&part, is_hidden ? HIDDEN_RUN : chain->output_run, MOST_TABLES);
    end_part(draft, &part, name);
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Chain chain = read_chain(draft->kernel);
    draft->template = "depthwise_chain.cu";
    text_format(&draft->constants, "#define EXPANDS %d\n#define PROJECTS %d\n", chain.expands, chain.projects);
    define(draft, "INPUTS", chain.inputs);
    define(draft, "HIDDEN", chain.hidden);
    define(draft, "OUTPUTS", chain.outputs);
    define(draft, "OUTPUT_RUN", chain.output_run);
    add_image(draft, &chain);
    add_chain_weights(draft, &chain);
    add_tiling(draft, &chain, tile_of(tactic->setting));
    if (chain.expands)
        write_layer(draft, &chain, &chain.expansion, "expansion");
    write_layer(draft, &chain, &chain.depthwise, "depthwise");
    if (chain.projects)
        write_layer(draft, &chain, &chain.projection, "projection");
}

const Family depthwise_chain_family = {"depthwise-chain", applies, refuses, .offer = offer, .write = write_kernel};
