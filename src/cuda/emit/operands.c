#include "cuda/emit/operands.h"

#include "plan/sharing.h"
#include "primitives/evaluate.h"

enum { ALIGNMENT = 16 };

/* ---- Layouts. The copy engine reads rows of the depth, aligned to 16 bytes. ---- */

bool is_packable(const Plan *plan, const Kernel *kernel)
{
    return (kernel->kind == KERNEL_CONV || kernel->operands[1].shape.rank == 2) &&
           operand_is_constant(plan, &kernel->operands[1]);
}

static int64_t padded_depth(const Operand *operand, int64_t depth)
{
    return round_up(depth, ALIGNMENT / dtype_size(operand->type));
}

static bool has_depth_last(const Kernel *kernel, int which)
{
    return !which || kernel->kind != KERNEL_MATMUL;
}

static void swap_last_two(int64_t *values, int64_t rank)
{
    const int64_t last = values[rank - 1];
    values[rank - 1] = values[rank - 2];
    values[rank - 2] = last;
}

/* With its depth last. */
static Operand as_rows(const Kernel *kernel, int which)
{
    Operand operand = kernel->operands[which];
    if (!has_depth_last(kernel, which)) {
        swap_last_two(operand.shape.dims, operand.shape.rank);
        swap_last_two(operand.access.strides, operand.shape.rank);
    }
    return operand;
}

/* The batch is split before its last axis that is longer than 1, which suits the heads of attention. */
static int inner_batch_axis(const Kernel *kernel)
{
    int axis = (int)kernel->operands[1].shape.rank - 2;
    while (axis > 0 && kernel->space.dims[--axis] == 1)
        continue;
    return axis;
}

static bool is_volume(const Kernel *kernel)
{
    return kernel->kind == KERNEL_CONV && kernel->space.rank > 4;
}

/* The axes that the copy engine walks outside the depth: a product's rows and batches, a convolution's filters and
 * taps, or the extents and the number of its images. Returns how many. */
static int split_axes(const Kernel *kernel, int which, const Operand *rows, Operand *parts)
{
    const int last = (int)rows->shape.rank - 1, batch_rank = (int)kernel->operands[1].shape.rank - 2;
    const int inner = inner_batch_axis(kernel);
    const int of_product[][2] = {{batch_rank, last}, {inner, batch_rank}, {0, inner}};
    const int of_filters[][2] = {{0, 1}, {1, last}, {0, 0}}, of_images[][2] = {{last - 1, last}, {1, last - 1}, {0, 1}};
    const int of_volumes[][2] = {{last - 1, last}, {last - 2, last - 1}, {1, last - 2}, {0, 1}};
    const int(*spans)[2] = kernel->kind != KERNEL_CONV ? of_product
                           : which                     ? of_filters
                           : is_volume(kernel)         ? of_volumes
                                                       : of_images;
    const int count = spans == of_volumes ? 4 : 3;
    for (int i = 0; i < count; i++)
        parts[i] = merged_axes(rows, spans[i][0], spans[i][1]);
    return count;
}

static bool describe_tiles(const Kernel *kernel, int which, const Operand *rows, TileSource *tiles)
{
    const int last = (int)rows->shape.rank - 1;
    const int64_t size = dtype_size(rows->type), depth = rows->shape.dims[last];
    Operand parts[4];
    const int count = split_axes(kernel, which, rows, parts);
    bool suits = (depth == 1 || rows->access.strides[last] == 1) && rows->access.offset * size % ALIGNMENT == 0;
    *tiles = (TileSource){rows->type, {depth}};
    for (int i = 0; i < count; i++) {
        const int64_t pitch = (parts[i].shape.rank ? parts[i].access.strides[0] : padded_depth(rows, depth)) * size;
        suits &= parts[i].shape.rank <= 1 && pitch > 0 && pitch % ALIGNMENT == 0;
        tiles->extents[i + 1] = shape_count(&parts[i].shape);
        tiles->pitches[i] = pitch;
    }
    return suits;
}

bool find_tiles(const Kernel *kernel, int which, TileSource *tiles)
{
    return describe_tiles(kernel, which, &kernel->operands[which], tiles);
}

int64_t inner_batches(const Kernel *kernel)
{
    const Shape *right = &kernel->operands[1].shape;
    return shape_span(right, inner_batch_axis(kernel), right->rank - 2);
}

bool product_wants_layout(const Problem *problem, int operand, Access *layout)
{
    const Kernel *kernel = problem->kernel;
    Operand rows = as_rows(kernel, operand);
    if ((operand == 1 && is_packable(problem->plan, kernel)) ||
        describe_tiles(kernel, operand, &rows, &(TileSource){0}))
        return false;
    const int last = (int)rows.shape.rank - 1;
    rows.shape.dims[last] = padded_depth(&rows, rows.shape.dims[last]);
    *layout = access_dense(&rows.shape);
    if (!has_depth_last(kernel, operand))
        swap_last_two(layout->strides, rows.shape.rank);
    return true;
}

/* ---- Packed weights ---- */

int64_t merged_groups(const Kernel *convolution)
{
    const Operand *weights = &convolution->operands[1];
    const int64_t groups = convolution->kind == KERNEL_CONV ? convolution->attr.conv.groups : 1;
    const int64_t filters = weights->shape.dims[0] / groups,
                  bytes = from_last(&weights->shape, 0) * dtype_size(weights->type);
    int64_t joined = 1;
    while (joined < groups && (groups % joined || joined * filters % PACKED_GROUP || joined * bytes % ALIGNMENT))
        joined++;
    return groups / joined;
}

static int64_t groups_joined(const Kernel *kernel)
{
    return kernel->kind == KERNEL_CONV ? kernel->attr.conv.groups / merged_groups(kernel) : 1;
}

Operand right_operand(const Draft *draft)
{
    const Operand rows = as_rows(draft->kernel, 1);
    if (!draft->packing)
        return rows;
    Shape shape = rows.shape;
    shape.dims[0] = round_up(shape.dims[0], PACKED_GROUP);
    shape.dims[shape.rank - 1] = padded_depth(&rows, from_last(&shape, 0) * groups_joined(draft->kernel));
    return (Operand){PACKED_WEIGHTS, rows.type, shape, access_dense(&shape)};
}

/* In each span of four runs, row 8j + 2q + e holds column 2j + e of run q, so that a thread's sums are neighbours. */
static Tensor pack_by_row(Arena *arena, const Draft *draft, const void *whole)
{
    const Kernel *kernel = draft->kernel;
    const Operand layout = right_operand(draft);
    const int64_t pitch = shape_span(&layout.shape, 1, layout.shape.rank), joined = groups_joined(kernel);
    const int64_t groups = kernel->kind == KERNEL_CONV ? kernel->attr.conv.groups : 1;
    const int size = dtype_size(layout.type);
    const Tensor rows = tensor_create(arena, layout.type, &layout.shape),
                 packed = tensor_create(arena, layout.type, &layout.shape);
    Operand group = as_rows(kernel, 1);
    const int64_t filters = group.shape.dims[0] /= groups;
    for (int64_t i = 0; i < groups; i++, group.access.offset += filters * group.access.strides[0]) {
        Access place = layout.access;
        place.offset = i * filters * pitch + i % joined * from_last(&group.shape, 0);
        copy_strided(rows.data, &place, whole, &group.access, &group.shape, size);
    }
    const int64_t run = max_i64(draft->run, 2), span = 4 * run; /* runs of two are the tensor cores' own order */
    const Shape blocks = SHAPE(layout.shape.dims[0] / span, run / 2, 4, 2 * pitch);
    copy_strided(packed.data, &(Access){0, {span * pitch, 8 * pitch, 2 * pitch, 1}}, rows.data,
                 &(Access){0, {span * pitch, 2 * pitch, run * pitch, 1}}, &blocks, size);
    return packed;
}

static Tensor pack_by_tap(Arena *arena, const Operand *weights, const void *whole)
{
    const Tensor packed = tensor_create(arena, weights->type, &weights->shape);
    Access place = access_dense(&weights->shape);
    for (int axis = 0; axis < weights->shape.rank; axis++)
        place.strides[axis] = axis ? place.strides[axis] * weights->shape.dims[0] : 1;
    copy_strided(packed.data, &place, whole, &weights->access, &weights->shape, dtype_size(weights->type));
    return packed;
}

Tensor pack_weights(Arena *arena, const Draft *draft)
{
    if (draft->packing == PACKED_BY_FAMILY)
        return draft->pack(arena, draft);
    const Operand *weights = &draft->kernel->operands[1];
    const Tensor whole = constant_evaluate(arena, draft->plan->buffers.items[weights->buffer].constant);
    const Tensor packed = draft->packing == PACKED_BY_TAP ? pack_by_tap(arena, weights, whole.data)
                                                          : pack_by_row(arena, draft, whole.data);
    tensor_drop_pages(&whole);
    return packed;
}

uint64_t packed_key(const Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    uint64_t key = hash_number(kernel->kind == KERNEL_CONV ? kernel->attr.conv.groups : 0,
                               operand_key(draft->plan, &kernel->operands[1]) + draft->packing);
    if (draft->packing == PACKED_BY_FAMILY)
        for (int i = 2; i < kernel->operand_count; i++)
            key = hash_number(operand_key(draft->plan, &kernel->operands[i]), key);
    return draft->packing == PACKED_BY_ROW ? hash_number(draft->run, key) : key;
}

/* ---- Windows ---- */

Window window_along(const Kernel *kernel, int direction)
{
    const Convolution *conv = &kernel->attr.conv;
    const int64_t axis = kernel->space.rank - 3 - direction;
    if (axis < 0)
        return (Window){.taps = 1, .stride = 1, .dilation = 1, .outputs = 1};
    const int64_t taps = kernel->operands[1].shape.dims[axis + 1], dilation = conv->dilations[axis];
    return (Window){taps,
                    conv->strides[axis],
                    dilation,
                    kernel_sums(kernel).dims[axis + 1],
                    -conv->pads_before[axis],
                    conv->pads_after[axis] - (taps - 1) * dilation};
}

static int window_count(const Kernel *kernel)
{
    return is_volume(kernel) ? 3 : 2;
}

const char *window_refusal(const Kernel *kernel)
{
    enum { LONGEST_STRIDE = 8 };
    if (kernel->kind != KERNEL_CONV)
        return NULL;
    if (kernel->space.rank > 5)
        return "the convolution has more than three dimensions";
    const int64_t reach = is_volume(kernel) ? 16 : 128; /* each axis gets 5 bits, or 8 */
    for (int direction = 0; direction < window_count(kernel); direction++) {
        const Window window = window_along(kernel, direction);
        if (window.stride > LONGEST_STRIDE || (window.taps - 1) * window.dilation >= 2 * reach ||
            window.lower < -reach || window.upper < -reach || window.upper >= reach)
            return "the convolution's stride, window or padding is too large for TMA";
    }
    return NULL;
}

const char *depthwise_refusal(const Problem *problem)
{
    enum { LONGEST_SPAN = 64 };
    const Kernel *kernel = problem->kernel;
    const DType type = kernel->operands[0].type;
    const Window window = window_along(kernel, 0);
    if (!route_is(problem->route, KNOB_DEPTHWISE, "own"))
        return "the route leaves depthwise convolutions to the others";
    if (kernel->space.rank > 4)
        return "it has more than two dimensions";
    if (!operand_is_constant(problem->plan, &kernel->operands[1]))
        return "its weights are not constant";
    if (type != KILN_I8 && (!dtype_is_float(type) || type == KILN_F64))
        return "it does not multiply this type";
    if ((window.taps - 1) * window.dilation >= LONGEST_SPAN)
        return "its window is over 64 pixels wide";
    return NULL;
}

bool depthwise_wants_layout(const Problem *problem, int operand, Access *layout)
{
    const Operand *x = &problem->kernel->operands[0];
    *layout = access_dense(&x->shape);
    return !operand && x->access.strides[x->shape.rank - 1] != 1;
}

int64_t aligned_channels(const Operand *image)
{
    int64_t offsets = image->access.offset | from_last(&image->shape, 0);
    for (int axis = 0; axis < image->shape.rank - 1; axis++)
        offsets |= image->access.strides[axis];
    return offsets & -offsets;
}

void add_image_layout(Draft *draft, const Operand *x)
{
    const int64_t rank = x->shape.rank;
    add_index(draft, "width", from_last(&x->shape, 1));
    add_index(draft, "height", rank == 4 ? x->shape.dims[1] : 1);
    add_index(draft, "x_pitch", x->access.strides[rank - 2]);
    add_index(draft, "y_pitch", x->access.strides[1]);
    add_index(draft, "image_pitch", x->access.strides[0]);
}

static void add_windows(Draft *draft, int depth)
{
    for (int direction = 0; direction < window_count(draft->kernel); direction++) {
        const Window window = window_along(draft->kernel, direction);
        const char axis = "xyz"[direction];
        add_extent(draft, arena_format(draft->arena, "%c_taps", axis), window.taps);
        add_index(draft, arena_format(draft->arena, "%c_stride", axis), window.stride);
        add_index(draft, arena_format(draft->arena, "%c_dilation", axis), window.dilation);
        add_index(draft, arena_format(draft->arena, "%c_first", axis), window.lower);
        add_extent(draft, arena_format(draft->arena, "%c_outputs", axis), window.outputs);
    }
    const Operand *x = &draft->kernel->operands[0];
    const int64_t groups = merged_groups(draft->kernel), channels = from_last(&x->shape, 0) / groups;
    text_format(&draft->constants, "#define IS_VOLUME %d\n#define HAS_GROUPS %d\n", is_volume(draft->kernel),
                groups > 1);
    add_index(draft, "channels", channels);
    add_extent(draft, "tap_steps", ceil_div(channels * dtype_size(x->type), depth));
    if (groups > 1)
        add_extent(draft, "group_filters", from_last(&draft->kernel->space, 0) / groups);
}

/* ---- Arguments ---- */

static void add_operand(Draft *draft, const char *name, int which, int depth, int box_rows)
{
    const Kernel *kernel = draft->kernel;
    const Operand rows = which ? right_operand(draft) : kernel->operands[0];
    TileSource tiles = {0};
    describe_tiles(kernel, which, &rows, &tiles);
    tiles.box_bytes = depth;
    tiles.box_rows = box_rows;
    if (kernel->kind == KERNEL_CONV && !which)
        for (int direction = 0; direction < window_count(kernel); direction++)
            tiles.windows[direction] = window_along(kernel, direction);
    add_tiles(draft, name, rows.buffer, rows.access.offset, tiles);
}

void add_right_tiles(Draft *draft, int depth, int columns)
{
    add_operand(draft, "right", 1, depth, columns);
}

void add_tile_sources(Draft *draft, int depth, int rows, int columns)
{
    const Kernel *kernel = draft->kernel;
    add_operand(draft, "left", 0, depth, rows);
    add_right_tiles(draft, depth, columns);
    if (kernel->kind == KERNEL_CONV)
        add_windows(draft, depth);
    else
        add_extent(draft, "inner_batches", inner_batches(kernel));
}

static bool describe_residual(const Kernel *kernel, const Step *step, int axes, TileSource *tiles)
{
    const int last = (int)kernel->space.rank - 1;
    const int64_t size = dtype_size(step->type);
    Operand rows = {step->buffer, step->type, kernel->space, step->access};
    rows.shape.rank = last;
    rows = axes == 1 ? merged_axes(&rows, 0, last) : rows;
    bool suits = step->kind == STEP_LOAD && rows.shape.rank == axes && step->access.strides[last] == 1 && size <= 4 &&
                 step->access.offset * size % ALIGNMENT == 0;
    *tiles = (TileSource){step->type, {kernel->space.dims[last]}, .is_unswizzled = true};
    if (!suits)
        return false;
    for (int i = 0; i < 3; i++) {
        const int64_t axis = max_i64(axes - 1 - i, 0), pitch = rows.access.strides[axis] * size;
        suits &= pitch > 0 && pitch % ALIGNMENT == 0;
        tiles->extents[i + 1] = i < axes ? rows.shape.dims[axis] : 1;
        tiles->pitches[i] = pitch;
    }
    return suits;
}

const Step *find_residual(const Kernel *kernel, int axes, TileSource *tiles)
{
    for (const Step *step = kernel->steps.items; step < kernel_store(kernel); step++)
        if (describe_residual(kernel, step, axes, tiles))
            return step;
    return NULL;
}

void add_residual(Draft *draft, int axes, int rows, int columns)
{
    TileSource tiles = {0};
    const Step *step = rows && !kernel_has_phases(draft->kernel) ? find_residual(draft->kernel, axes, &tiles) : NULL;
    text_format(&draft->constants, "#define HAS_RESIDUAL %d\n", step != NULL);
    if (!step)
        return;
    tiles.box_bytes = columns * dtype_size(step->type);
    tiles.box_rows = rows;
    tiles.box_layers = axes > 1 ? rows : 1;
    add_tiles(draft, "residual", step->buffer, step->access.offset, tiles);
}
