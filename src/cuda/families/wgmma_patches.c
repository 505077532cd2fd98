/* Convolutions of few channels on Hopper, by patches of the image, with all the weights in shared memory. */
#include "cuda/emit/costs.h"
#include "cuda/emit/gemm.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/tensor_cores.h"

enum { SIDE = 8, STEP = 32, ALIGNMENT = 1024, MOST_SHARED = 224 << 10, MOST_FILTERS = 128, MOST_TABLES = 4 };
enum { MOST_GROUPS = 4 };

typedef struct Patches {
    Window across, down;
    int64_t pixel, row_bytes; /* the second is of a row of taps */
    int64_t pitch, rows, filters, weight_bytes, stage_bytes, count;
    int groups, stages;
} Patches;

/* A stem's taps have been folded into pixels that overlap, and are then read as they lie. */
static Patches lay_out(const Kernel *kernel, int most_groups)
{
    const Operand *x = &kernel->operands[0];
    const int64_t size = dtype_size(x->type), bytes = from_last(&x->shape, 0) * size,
                  stride = x->access.strides[2] * size;
    Patches p = {window_along(kernel, 0), window_along(kernel, 1), min_i64(bytes, stride)};
    p.row_bytes = p.across.taps * bytes;
    p.pitch = (SIDE - 1) * p.pixel + round_up(round_up(p.row_bytes, STEP), max_i64(p.pixel, 1));
    p.rows = (SIDE - 1) * p.down.stride + p.down.taps;
    p.filters = round_up(from_last(&kernel->space, 0), PACKED_GROUP);
    p.weight_bytes = p.down.taps * round_up(p.row_bytes, STEP) * p.filters;
    p.stage_bytes = round_up(p.pitch * p.rows, ALIGNMENT);
    p.count = x->shape.dims[0] * ceil_div(p.across.outputs, SIDE) * ceil_div(p.down.outputs, SIDE);
    const int64_t room = (MOST_SHARED - p.weight_bytes) / max_i64(p.stage_bytes, 1);
    p.groups = (int)min_i64(most_groups, room / 2);
    p.stages = p.groups < 2 ? 0 : p.groups * (int)min_i64(4, room / p.groups);
    return p;
}

static bool applies(const Problem *problem)
{
    enum { LONGEST_BOX = 256, MOST_STEPS = 64 };
    const Kernel *kernel = problem->kernel;
    if (!may_use_wgmma(problem) || kernel->kind != KERNEL_CONV || kernel->space.rank != 4 ||
        kernel->attr.conv.groups > 1 || kernel_has_phases(kernel) || !is_packable(problem->plan, kernel) ||
        window_refusal(kernel))
        return false;
    const Patches p = lay_out(kernel, MOST_GROUPS);
    const Operand *x = &kernel->operands[0];
    const bool overlaps = p.pixel * p.across.taps < p.row_bytes;
    const bool is_dense = x->access.strides[2] * dtype_size(x->type) == p.pixel;
    return (p.pixel == 16 ? is_dense && p.pitch / dtype_size(x->type) <= LONGEST_BOX
                          : p.pixel == 32 || p.pixel == 64 || p.pixel == 128) &&
           (!overlaps || (p.across.taps == 1 && !p.across.lower && !p.across.upper &&
                          (p.pixel == 16 || p.row_bytes % p.pixel == 0))) &&
           p.across.stride == 1 && p.across.dilation == 1 && p.down.dilation == 1 && p.filters <= MOST_FILTERS &&
           p.stages && p.rows <= LONGEST_BOX && p.down.taps * p.row_bytes <= (int64_t)MOST_STEPS * STEP &&
           x->shape.dims[1] > 1 && p.row_bytes * p.down.taps > p.pixel;
}

static void add_sources(Draft *draft, const Patches *p)
{
    const Operand *x = &draft->kernel->operands[0], w = right_operand(draft);
    const int64_t size = dtype_size(x->type), *dims = x->shape.dims, *strides = x->access.strides;
    const int64_t row_bytes = (dims[2] - 1) * p->pixel + dims[3] * size, y_pitch = strides[1] * size;
    TileSource image = {x->type,
                        {p->pixel / size, row_bytes / p->pixel, dims[1], dims[0]},
                        {strides[2] * size, y_pitch, max_i64(strides[0] * size, y_pitch)},
                        p->pixel,
                        p->pitch / p->pixel,
                        p->rows};
    if (p->pixel == 16) {
        image.extents[0] = row_bytes / size;
        image.extents[1] = image.box_rows = 1;
        image.pitches[0] = y_pitch;
        image.box_bytes = p->pitch;
        image.is_unswizzled = true;
    }
    const int64_t tap_row = shape_span(&w.shape, 2, 4), filter = tap_row * w.shape.dims[1] * size;
    add_tiles(draft, "left", x->buffer, x->access.offset, image);
    add_tiles(draft, "right", w.buffer, 0,
              (TileSource){w.type,
                           {tap_row, w.shape.dims[0], w.shape.dims[1], 1},
                           {filter, tap_row * size, filter},
                           STEP,
                           p->filters});
}

/* That a thread needs for its sums and its epilogue. */
static int64_t registers_needed(const Kernel *kernel, int64_t filters)
{
    const EpilogueNeeds needs = epilogue_needs(kernel, MOST_TABLES);
    const int64_t run = longest_run(kernel, (int)filters, MOST_TABLES);
    return filters * (4 + needs.fetched_bytes) / 8 + run * needs.tables + 24;
}

static double estimate(const Problem *problem, const Patches *p)
{
    const Gemm gemm = gemm_of(problem, MOST_TABLES);
    const double speed = 0.7, least_epilogue = 1530, elements = (double)p->filters * SIDE * SIDE;
    const double products =
        product_clocks(&gemm, elements, (double)(p->down.taps * round_up(p->row_bytes, STEP / 2))) / speed;
    const double epilogue = least_epilogue + epilogue_clocks(&gemm, elements);
    const double patches = (double)ceil_div(p->count, problem->hardware->multiprocessors);
    const double clocks = (patches - 1) * overlapped(products, 0.56 * epilogue / p->groups) + products + epilogue;
    return gemm_microseconds(&gemm, clocks, memory_microseconds(problem));
}

/* A tactic is a number of warpgroups, up to as many as have registers enough. */
static void offer(const Problem *problem, Tactics *tactics)
{
    const Patches most = lay_out(problem->kernel, MOST_GROUPS);
    const bool is_crowded =
        most.groups > 2 && registers_needed(problem->kernel, most.filters) > registers_among(most.groups);
    for (int groups = most.groups - is_crowded; groups >= 2; groups--) {
        const Patches p = lay_out(problem->kernel, groups);
        add_tactic(tactics, groups, estimate(problem, &p), "%d warpgroups", groups);
    }
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Kernel *kernel = draft->kernel;
    const Patches p = lay_out(kernel, tactic->setting);
    const EpilogueNeeds needs = epilogue_needs(kernel, MOST_TABLES);
    const int run = longest_run(kernel, (int)p.filters, MOST_TABLES);
    const int64_t registers = registers_needed(kernel, p.filters);
    draft->template = "wgmma_patches.cu";
    draft->packing = PACKED_BY_ROW;
    draft->threads = 128 * (p.groups + 1);
    draft->blocks = min_i64(p.count, draft->hardware->multiprocessors);
    draft->shared_bytes = (int)(p.weight_bytes + p.stages * p.stage_bytes + MOST_TABLES * p.filters * 4 + 512);
    define(draft, "SHARED_BYTES", draft->shared_bytes);
    define(draft, "PIXEL", p.pixel);
    define(draft, "ROW_STEPS", ceil_div(p.row_bytes, STEP));
    define(draft, "Y_TAPS", p.down.taps);
    define(draft, "Y_STRIDE", p.down.stride);
    define(draft, "PATCH_PITCH", p.pitch);
    define(draft, "PATCH_ROWS", p.rows);
    define(draft, "GROUPS", p.groups);
    define(draft, "REGISTERS", registers_among(p.groups));
    define(draft, "STAGES", p.stages);
    define_type(draft, "In", kernel->operands[0].type);
    define_mma(draft, kernel->operands[0].type, (int)p.filters);
    define(draft, "HOLDS_TABLES", registers + (p.filters / 4 - run) * needs.tables + 8 <= registers_among(p.groups));
    add_sources(draft, &p);
    add_residual(draft, 3, SIDE, (int)p.filters);
    add_index(draft, "patches", p.count);
    add_mirror(draft, p.count);
    add_index(draft, "width", p.across.outputs);
    add_index(draft, "height", p.down.outputs);
    add_index(draft, "columns", from_last(&kernel->space, 0));
    add_index(draft, "x_first", p.across.lower);
    add_index(draft, "y_first", p.down.lower);
    add_extent(draft, "x_patches", ceil_div(p.across.outputs, SIDE));
    add_extent(draft, "y_patches", ceil_div(p.down.outputs, SIDE));
    write_epilogue(draft, run, MOST_TABLES);
}

const Family wgmma_patches_family = {"wgmma-patches", applies,      gemm_refusal,         product_wants_layout,
                                     offer,           write_kernel, .schedule = "patches"};
