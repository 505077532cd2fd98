/* A first convolution with its max pooling, on Hopper. The pass pool-sums makes only those that this can run. */
#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/tensor_cores.h"

enum { PIXEL_BYTES = 16, STEP_BYTES = 32, LONGEST_BOX_BYTES = 2048, MOST_TABLES = 4, RUN = 2 };

/* A tactic, named as its pixels by its warpgroups. The first suits any size. */
typedef struct Strip {
    int pixels, groups;
} Strip;

static const Strip STRIPS[] = {{64, 2}, {64, 3}, {120, 2}, {88, 2}, {32, 3}};

typedef struct Layout {
    int64_t row_steps, pitch, strips, band_rows, bands, all_bands;
    int64_t longest_walk; /* of a warpgroup, in rows of the convolution */
} Layout;

/* Each band begins with a row that the one above has too, so bands are as long as will fill the GPU evenly. */
static Layout lay_out(const Problem *problem, const Strip *strip)
{
    enum { MOST_BANDS = 64 };
    const Kernel *kernel = problem->kernel;
    const int64_t *dims = kernel->space.dims, overlap = kernel->attr.conv.pool.taps - 2;
    const int64_t walkers = (int64_t)problem->hardware->multiprocessors * strip->groups;
    Layout best = {ceil_div(2 * from_last(&kernel->operands[0].shape, 0), STEP_BYTES), .longest_walk = INT64_MAX};
    best.pitch = (strip->pixels - 1L) * PIXEL_BYTES + best.row_steps * STEP_BYTES;
    best.strips = ceil_div(dims[2], strip->pixels / 2 - overlap);
    for (int64_t bands = 1; bands <= min_i64(dims[1], MOST_BANDS); bands++) {
        Layout next = best;
        next.band_rows = ceil_div(dims[1], bands);
        next.bands = ceil_div(dims[1], next.band_rows);
        next.all_bands = dims[0] * next.strips * next.bands;
        next.longest_walk = ceil_div(next.all_bands, walkers) * (2 * next.band_rows + overlap);
        if (next.longest_walk < best.longest_walk)
            best = next;
    }
    return best;
}

static bool applies(const Problem *problem)
{
    return kernel_pools(problem->kernel);
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const double least_row = 250, a_pixel = 4.5, set_up = 1.5; /* clocks, clocks and microseconds */
    const int64_t y_taps = window_along(problem->kernel, 1).taps;
    for (int i = 0; i < COUNT_OF(STRIPS); i++) {
        const Strip *strip = &STRIPS[i];
        const Layout layout = lay_out(problem, strip);
        const int64_t steps = y_taps * layout.row_steps, registers = 4 * steps + strip->pixels + 36;
        if (layout.pitch > LONGEST_BOX_BYTES || registers > registers_among(strip->groups))
            continue;
        const double products = (double)(steps * strip->pixels) / 2;
        const double row = overlapped(strip->groups * products, products + least_row + a_pixel * strip->pixels);
        const double busy = clocks_in_microseconds(problem, (double)layout.longest_walk * row);
        add_tactic(tactics, i, LAUNCH_MICROSECONDS + set_up + overlapped(busy, memory_microseconds(problem)), "%dx%d",
                   strip->pixels, strip->groups)
            ->is_general = i == 0;
    }
}

static void add_image(Draft *draft, const Layout *layout, int64_t stage_rows)
{
    const Operand *x = &draft->kernel->operands[0];
    const int64_t *dims = x->shape.dims, row_pitch = 2 * x->access.strides[1];
    const int64_t row_bytes = (dims[2] - 1) * PIXEL_BYTES + 2 * dims[3];
    const int64_t image_pitch = max_i64(2 * x->access.strides[0], row_pitch);
    add_tiles(draft, "image", x->buffer, x->access.offset / 4,
              (TileSource){KILN_U64,
                           {ceil_div(row_bytes, 8), dims[1], dims[0], 1},
                           {row_pitch, image_pitch, image_pitch},
                           layout->pitch,
                           stage_rows,
                           .is_unswizzled = true});
}

static void add_sizes(Draft *draft, const Layout *layout)
{
    const Kernel *kernel = draft->kernel;
    const Pool *pool = &kernel->attr.conv.pool;
    const Shape places = kernel_sums(kernel);
    add_index(draft, "all_bands", layout->all_bands);
    add_mirror(draft, layout->all_bands);
    add_extent(draft, "strips", layout->strips);
    add_extent(draft, "bands", layout->bands);
    add_index(draft, "band_rows", layout->band_rows);
    add_index(draft, "height", kernel->space.dims[1]);
    add_index(draft, "width", kernel->space.dims[2]);
    add_index(draft, "columns", kernel->space.dims[3]);
    add_index(draft, "y_places", places.dims[1]);
    add_index(draft, "x_places", places.dims[2]);
    add_index(draft, "y_before", pool->before[0]);
    add_index(draft, "x_before", pool->before[1]);
    add_index(draft, "y_first", window_along(kernel, 1).lower);
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    enum { STAGES_AHEAD = 5 };
    const Kernel *kernel = draft->kernel;
    const Problem problem = draft_problem(draft);
    const Strip *strip = &STRIPS[tactic->setting];
    const Layout layout = lay_out(&problem, strip);
    const Window down = window_along(kernel, 1);
    const int64_t stages = ceil_div(down.taps, down.stride) + STAGES_AHEAD;
    draft->template = "wgmma_pooled.cu";
    draft->packing = PACKED_BY_ROW; /* which for runs of two leaves the filters in their order */
    draft->threads = 128 * (strip->groups + 1);
    draft->blocks = min_i64(layout.all_bands, draft->hardware->multiprocessors);
    draft->shared_bytes = (int)(strip->groups * stages * (round_up(down.stride * layout.pitch, 128) + 16));
    define(draft, "SHARED_BYTES", draft->shared_bytes);
    define(draft, "PIXELS", strip->pixels);
    define(draft, "ROW_STEPS", layout.row_steps);
    define(draft, "Y_TAPS", down.taps);
    define(draft, "Y_STRIDE", down.stride);
    define(draft, "POOL_TAPS", kernel->attr.conv.pool.taps);
    define(draft, "PADS_RIGHT", kernel->attr.conv.pool.after[1] > 0);
    define(draft, "PITCH", layout.pitch);
    define(draft, "GROUPS", strip->groups);
    define(draft, "REGISTERS", registers_among(strip->groups));
    define(draft, "STAGES", stages);
    text_format(&draft->constants, "#define MMA_SUM \"+f\"\n");
    emit_mma(draft, "filter_mma", kernel->operands[0].type, strip->pixels, LEFT_IN_REGISTERS);
    add_image(draft, &layout, down.stride);
    const Operand weights = right_operand(draft);
    add_address(draft, "weights", weights.buffer, weights.type, 0);
    add_index(draft, "tap_words", from_last(&weights.shape, 0) / 2);
    add_sizes(draft, &layout);
    write_epilogue(draft, RUN, MOST_TABLES);
}

const Family wgmma_pooled_family = {"wgmma-pooled", applies, .offer = offer, .write = write_kernel, .takes_pool = true};
