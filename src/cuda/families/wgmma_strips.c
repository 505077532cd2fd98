/* Convolutions of stride 1 on Hopper that keep the weights of a few filters in shared memory, and read each pixel once
 * for all its taps. wgmma_strips.cu explains the terms. */
#include <math.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/gemm.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/tensor_cores.h"

enum { PIXELS = 64, ALIGNMENT = 16, MOST_TABLES = 4, MOST_GROUPS = 4, LEAST_STAGES = 2, NO_AXIS = -1 };
enum { X, Y, Z, IMAGE, ROLES };

/* ---- Walks: which axis of the tensors has each role ---- */

typedef struct Walk {
    const char *name;
    int dimensions, tile_x;
    int axes[ROLES];
} Walk;

static const Walk WALKS[] = {
    {"line", 1, 64, {1, NO_AXIS, NO_AXIS, 0}},
    {"line", 2, 64, {2, NO_AXIS, 1, 0}},
    {"square", 2, 8, {2, 1, NO_AXIS, 0}},
    {"batch", 2, 8, {2, 0, 1, NO_AXIS}}, /* eight pixels of each of eight images */
    {"square", 3, 8, {3, 2, 1, 0}},
};

static Window window_of(const Kernel *kernel, int axis)
{
    if (axis > 0)
        return window_along(kernel, (int)kernel->space.rank - 2 - axis);
    return (Window){.taps = 1, .stride = 1, .dilation = 1, .outputs = axis == NO_AXIS ? 1 : kernel->space.dims[0]};
}

static bool applies(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    if (!may_use_wgmma(problem) || kernel->kind != KERNEL_CONV || !is_gemm(problem) ||
        !is_packable(problem->plan, kernel) || window_refusal(kernel) || promotes_sums(problem))
        return false;
    for (int direction = 0; direction < 3; direction++)
        if (window_along(kernel, direction).stride > 1)
            return false;
    return true;
}

/* ---- Tactics ---- */

typedef struct Choice {
    int walk, filters, groups;
} Choice;

static int setting_of(Choice choice)
{
    return choice.walk << 16 | choice.filters << 8 | choice.groups;
}

static Choice choice_of(int setting)
{
    return (Choice){setting >> 16, setting >> 8 & 0xff, setting & 0xff};
}

typedef struct Strips {
    Choice choice;
    const Walk *walk;
    Window windows[ROLES];
    int64_t tile[2], patch[2], tiles_along[2]; /* along x and y */
    int64_t depth, slices, stages, stage_bytes, weight_bytes;
    int64_t column_tiles, peers; /* the second are the blocks of each column tile */
    int64_t strips, tiles;
} Strips;

static void fit_slices(const Gemm *gemm, Strips *s, int64_t depth)
{
    enum { BARRIER_BYTES = 2048, MOST_STAGES = 12 };
    s->depth = depth;
    s->slices = ceil_div(gemm->tap_bytes, depth);
    s->weight_bytes = s->slices * depth * gemm->taps * s->choice.filters;
    s->stage_bytes = round_up(s->patch[X] * s->patch[Y], 8) * depth;
    const int64_t room = gemm->problem.hardware->shared_bytes - BARRIER_BYTES - s->weight_bytes;
    s->stages = min_i64(room / s->stage_bytes / s->choice.groups, min_i64(MOST_STAGES, 4 * 128 / depth));
}

static Strips lay_out(const Gemm *gemm, Choice choice)
{
    Strips s = {choice, &WALKS[choice.walk]};
    for (int role = 0; role < ROLES; role++)
        s.windows[role] = window_of(gemm->problem.kernel, s.walk->axes[role]);
    for (int role = X; role <= Y; role++) {
        const Window *window = &s.windows[role];
        s.tile[role] = role == X ? s.walk->tile_x : PIXELS / s.walk->tile_x;
        s.patch[role] = s.tile[role] + (window->taps - 1) * window->dilation;
        s.tiles_along[role] = ceil_div(window->outputs, s.tile[role]);
    }
    fit_slices(gemm, &s, gemm->tap_bytes <= 32 ? 32 : round_up(gemm->tap_bytes, 64) % 128 ? 64 : 128);
    if (s.depth == 128 && s.stages <= LEAST_STAGES)
        fit_slices(gemm, &s, 64);
    s.strips = s.tiles_along[X] * s.tiles_along[Y] * s.windows[IMAGE].outputs;
    s.tiles = s.strips * s.windows[Z].outputs;
    s.column_tiles = ceil_div(gemm->columns, choice.filters);
    s.peers = min_i64(max_i64(gemm->problem.hardware->multiprocessors / s.column_tiles, 1), s.tiles);
    return s;
}

/* What a thread has left beside its sums and its epilogue's tensors. */
static int64_t spare_registers(const Gemm *gemm, const Strips *s)
{
    const int64_t filters = s->choice.filters;
    return registers_among(s->choice.groups) - s->windows[Z].taps * filters / 2 - filters / 4 * gemm->epilogue.tables -
           filters * gemm->epilogue.fetched_bytes / 8;
}

/* The narrower products at the ends of a strip need sums of their own. */
static bool trims(const Gemm *gemm, const Strips *s)
{
    return s->windows[Z].taps > 1 && spare_registers(gemm, s) >= s->choice.filters + 16;
}

static bool is_possible(const Gemm *gemm, const Strips *s)
{
    enum { LONGEST_BOX = 256, MOST_INSTRUCTIONS = 100, OTHER_REGISTERS = 44 };
    const Window *z = &s->windows[Z];
    const int64_t filters = s->choice.filters, groups = merged_groups(gemm->problem.kernel);
    return s->stages >= LEAST_STAGES && (z->taps == 1 || z->dilation == 1) && has_mma_width((int)(z->taps * filters)) &&
           max_i64(s->patch[X], s->patch[Y]) <= LONGEST_BOX &&
           gemm->taps / z->taps * s->depth / 32 <= MOST_INSTRUCTIONS &&
           (groups == 1 || gemm->columns / groups % filters == 0) && spare_registers(gemm, s) >= OTHER_REGISTERS;
}

static double estimate(const Gemm *gemm, const Strips *s)
{
    const double speed = 0.8, least_epilogue = 500, bytes_a_clock = 128; /* the last is shared memory's */
    const Problem *problem = &gemm->problem;
    const int64_t z_taps = s->windows[Z].taps, groups = s->choice.groups;
    const double width = (double)(z_taps * s->choice.filters), elements = PIXELS * s->choice.filters;
    const double depth = (double)(gemm->taps * s->slices * s->depth) / (double)z_taps;
    const double loaded = (double)(s->slices * s->stage_bytes);
    const double products =
        fmax(product_clocks(gemm, PIXELS * width, depth), ((PIXELS + width) * depth + loaded) / bytes_a_clock) / speed;
    const double epilogue = least_epilogue + epilogue_clocks(gemm, elements);
    /* Of a block: its outputs, and the planes at the ends of its strips. */
    const int64_t outputs = ceil_div(s->tiles, s->peers), busy = min_i64(groups, outputs);
    const double ends = (double)((z_taps - 1) * busy);
    const double turn = overlapped(products, (products + epilogue) / (double)busy);
    const double first_load = (double)s->weight_bytes / 60;
    const double clocks = first_load + ((double)outputs + ends * (trims(gemm, s) ? 0.6 : 0.9)) * turn + epilogue;
    const double read = (double)(s->peers * s->column_tiles) * ((double)outputs + ends) * loaded;
    return gemm_microseconds(gemm, clocks, overlapped(cache_microseconds(problem, read), memory_microseconds(problem)));
}

/* With as many warpgroups as fit, and with two. False if neither does. */
static bool offer_filters(const Gemm *gemm, Tactics *tactics, int walk, int filters)
{
    bool has_offered = false;
    for (int groups = MOST_GROUPS; groups >= 2; groups--) {
        const Strips s = lay_out(gemm, (Choice){walk, filters, groups});
        if (!is_possible(gemm, &s) || (has_offered && groups > 2))
            continue;
        add_tactic(tactics, setting_of(s.choice), estimate(gemm, &s), "%s of %d, %d groups", s.walk->name, filters,
                   groups);
        has_offered = true;
    }
    return has_offered;
}

/* Fewer than 32 filters make a narrow product, so they are offered only where more are of no use or do not fit. */
static void offer(const Problem *problem, Tactics *tactics)
{
    const Gemm gemm = gemm_of(problem, MOST_TABLES);
    int most_filters = 64;
    while (most_filters > 8 && most_filters / 2 >= gemm.columns)
        most_filters /= 2;
    for (int walk = 0; walk < COUNT_OF(WALKS); walk++) {
        if (WALKS[walk].dimensions != problem->kernel->space.rank - 2)
            continue;
        for (int filters = most_filters; filters >= min_i64(most_filters, 16); filters /= 2)
            if (offer_filters(&gemm, tactics, walk, filters) && filters <= 32)
                break;
    }
}

/* ---- The kernel ---- */

/* A tensor with its axes in the order of their roles. False if the copy engine cannot read it. */
static bool describe_by_role(const Strips *s, const Operand *tensor, TileSource *tiles)
{
    const int64_t size = dtype_size(tensor->type), last = tensor->shape.rank - 1;
    bool suits = tensor->access.strides[last] == 1 && size <= 4 && tensor->access.offset * size % ALIGNMENT == 0;
    *tiles = (TileSource){tensor->type, {tensor->shape.dims[last]}};
    for (int role = 0; role < ROLES; role++) {
        const int axis = s->walk->axes[role];
        const int64_t extent = axis == NO_AXIS ? 1 : tensor->shape.dims[axis];
        const int64_t pitch =
            extent == 1 ? round_up(tensor->shape.dims[last] * size, ALIGNMENT) : tensor->access.strides[axis] * size;
        suits &= pitch > 0 && pitch % ALIGNMENT == 0;
        tiles->extents[role + 1] = extent;
        tiles->pitches[role] = pitch;
    }
    return suits;
}

static void add_image(Draft *draft, const Strips *s)
{
    const Operand *x = &draft->kernel->operands[0];
    TileSource tiles;
    describe_by_role(s, x, &tiles);
    tiles.box_bytes = s->depth;
    tiles.box_rows = s->patch[X];
    tiles.box_layers = s->patch[Y];
    add_tiles(draft, "left", x->buffer, x->access.offset, tiles);
    add_index(draft, "planes", (int64_t)tiles.extents[Z + 1]);
}

/* The first whole tensor that the epilogue reads, if the copy engine can fetch it. */
static bool add_residual_by_role(Draft *draft, const Strips *s)
{
    const Kernel *kernel = draft->kernel;
    if (kernel_has_phases(kernel))
        return false;
    for (const Step *step = kernel->steps.items; step < kernel_store(kernel); step++) {
        const int box_bytes = s->choice.filters * dtype_size(step->type);
        TileSource tiles;
        if (step->kind != STEP_LOAD || step_is_column_vector(kernel, step) || box_bytes % ALIGNMENT ||
            !describe_by_role(s, &(Operand){step->buffer, step->type, kernel->space, step->access}, &tiles))
            continue;
        tiles.is_unswizzled = true;
        tiles.box_bytes = box_bytes;
        tiles.box_rows = s->tile[X];
        tiles.box_layers = s->tile[Y];
        add_tiles(draft, "residual", step->buffer, step->access.offset, tiles);
        return true;
    }
    return false;
}

/* How many of the result's rows lie between neighbours along a role. */
static int64_t rows_along(const Kernel *kernel, const Strips *s, int role)
{
    int64_t rows = 1;
    for (int axis = (int)kernel->space.rank - 2; axis > max_i64(s->walk->axes[role], 0); axis--)
        rows *= window_of(kernel, axis).outputs;
    return rows;
}

static void add_walk(Draft *draft, const Strips *s)
{
    const Window *z = &s->windows[Z];
    const bool is_backward = draft->kernel->goes_backward;
    const int64_t workers = s->peers * s->choice.groups;
    add_extent(draft, "column_tiles", s->column_tiles);
    add_index(draft, "peers", s->peers);
    add_index(draft, "tiles", s->tiles);
    add_index(draft, "share", s->tiles / workers);
    add_index(draft, "left_over", s->tiles % workers);
    add_mirror(draft, s->strips);
    add_index(draft, "plane_mirror", is_backward ? z->outputs + z->taps - 2 : 0);
    add_index(draft, "output_mirror", is_backward ? z->outputs - 1 : 0);
    add_index(draft, "slot_mirror", is_backward ? 0 : z->taps - 1);
    add_extent(draft, "x_tiles", s->tiles_along[X]);
    add_extent(draft, "y_tiles", s->tiles_along[Y]);
    add_index(draft, "x_outputs", s->windows[X].outputs);
    add_index(draft, "y_outputs", s->windows[Y].outputs);
    add_extent(draft, "z_outputs", z->outputs);
    add_index(draft, "x_first", s->windows[X].lower);
    add_index(draft, "y_first", s->windows[Y].lower);
    add_index(draft, "z_first", z->lower);
    add_index(draft, "y_rows", rows_along(draft->kernel, s, Y));
    add_index(draft, "z_rows", rows_along(draft->kernel, s, Z));
    add_index(draft, "image_rows", rows_along(draft->kernel, s, IMAGE));
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Problem problem = draft_problem(draft);
    const Gemm gemm = gemm_of(&problem, MOST_TABLES);
    const Strips s = lay_out(&gemm, choice_of(tactic->setting));
    const DType type = draft->kernel->operands[0].type;
    const int filters = s.choice.filters, groups = s.choice.groups;
    draft->template = "wgmma_strips.cu";
    draft->packing = PACKED_BY_ROW;
    draft->threads = 128 * (groups + 1);
    draft->blocks = s.peers * s.column_tiles;
    draft->shared_bytes = draft->hardware->shared_bytes; /* whatever its depth, since layers share the code */
    define(draft, "TILE_X", s.tile[X]);
    define(draft, "TILE_Y", s.tile[Y]);
    define(draft, "PATCH_X", s.patch[X]);
    define(draft, "PATCH_Y", s.patch[Y]);
    define(draft, "X_TAPS", s.windows[X].taps);
    define(draft, "Y_TAPS", s.windows[Y].taps);
    define(draft, "Z_TAPS", s.windows[Z].taps);
    define(draft, "X_DILATION", s.windows[X].dilation);
    define(draft, "Y_DILATION", s.windows[Y].dilation);
    define(draft, "FILTERS", filters);
    define(draft, "DEPTH", s.depth);
    define(draft, "GROUPS", groups);
    define(draft, "TRIMS", trims(&gemm, &s));
    define(draft, "REGISTERS", registers_among(groups));
    define(draft, "STAGES", s.stages);
    define_type(draft, "In", type);
    define_mma(draft, type, (int)s.windows[Z].taps * filters);
    add_image(draft, &s);
    add_right_tiles(draft, (int)s.depth, filters);
    text_format(&draft->constants, "#define HAS_RESIDUAL %d\n", add_residual_by_role(draft, &s));
    add_walk(draft, &s);
    add_index(draft, "slices", s.slices);
    add_index(draft, "channels", gemm.tap_bytes / dtype_size(type));
    add_index(draft, "columns", gemm.columns);
    add_extent(draft, "group_filters", gemm.columns / merged_groups(draft->kernel));
    write_epilogue(draft, (int)min_i64(filters / 4, longest_run(draft->kernel, filters, MOST_TABLES)), MOST_TABLES);
}

const Family wgmma_strips_family = {"wgmma-strips", applies,      gemm_refusal,        product_wants_layout,
                                    offer,          write_kernel, .schedule = "strips"};
