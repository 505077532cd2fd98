#include "cuda/operands.h"

#include "primitives/evaluate.h"

enum { ALIGNMENT = 16, PACKED_GROUP = 32 };

/* ---- Layouts. The copy engine reads rows of the depth, aligned to 16 bytes. ---- */

static bool is_packable(const Plan *plan, const Kernel *kernel)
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
    return !which || kernel->kind == KERNEL_CONV;
}

/* With its depth last. */
static Operand as_rows(const Kernel *kernel, int which)
{
    Operand operand = kernel->operands[which];
    for (int i = 0, last = (int)operand.shape.rank - 1; !has_depth_last(kernel, which) && i < 2; i++) {
        operand.shape.dims[last - i] = kernel->operands[which].shape.dims[last - 1 + i];
        operand.access.strides[last - i] = kernel->operands[which].access.strides[last - 1 + i];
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

/* The three axes that the copy engine walks outside the depth: a product's rows and batches, a convolution's filters
 * and taps, or the width, height and number of its images. */
static void split_axes(const Kernel *kernel, int which, const Operand *rows, Operand *parts)
{
    const int last = (int)rows->shape.rank - 1, batch_rank = (int)kernel->operands[1].shape.rank - 2;
    const int inner = inner_batch_axis(kernel);
    const int of_product[][2] = {{batch_rank, last}, {inner, batch_rank}, {0, inner}};
    const int of_filters[][2] = {{0, 1}, {1, last}, {0, 0}}, of_images[][2] = {{last - 1, last}, {1, last - 1}, {0, 1}};
    const int(*spans)[2] = kernel->kind != KERNEL_CONV ? of_product : which ? of_filters : of_images;
    for (int i = 0; i < 3; i++)
        parts[i] = merged_axes(rows, spans[i][0], spans[i][1]);
}

static bool describe_tiles(const Kernel *kernel, int which, const Operand *rows, TileSource *tiles)
{
    const int last = (int)rows->shape.rank - 1;
    const int64_t size = dtype_size(rows->type), depth = rows->shape.dims[last];
    Operand parts[3];
    split_axes(kernel, which, rows, parts);
    bool suits = (depth == 1 || rows->access.strides[last] == 1) && rows->access.offset * size % ALIGNMENT == 0;
    *tiles = (TileSource){rows->type, {depth}};
    for (int i = 0; i < COUNT_OF(parts); i++) {
        const int64_t pitch = (parts[i].shape.rank ? parts[i].access.strides[0] : padded_depth(rows, depth)) * size;
        suits &= parts[i].shape.rank <= 1 && pitch > 0 && pitch % ALIGNMENT == 0;
        tiles->extents[i + 1] = shape_count(&parts[i].shape);
        tiles->pitches[i] = pitch;
    }
    return suits;
}

bool contraction_wants_copy(const Plan *plan, const Kernel *kernel, int operand, const Route *route, Access *layout)
{
    (void)route;
    Operand rows = as_rows(kernel, operand);
    if ((operand == 1 && is_packable(plan, kernel)) || describe_tiles(kernel, operand, &rows, &(TileSource){0}))
        return false;
    const int last = (int)rows.shape.rank - 1;
    rows.shape.dims[last] = padded_depth(&rows, rows.shape.dims[last]);
    const Access dense = access_dense(&rows.shape);
    *layout = dense;
    for (int i = 0; !has_depth_last(kernel, operand) && i < 2; i++)
        layout->strides[last - i] = dense.strides[last - 1 + i];
    return true;
}

/* ---- Packed weights ---- */

static Operand packed_layout(const Kernel *kernel)
{
    const Operand rows = as_rows(kernel, 1);
    Shape shape = rows.shape;
    shape.dims[0] = round_up(shape.dims[0], PACKED_GROUP);
    shape.dims[shape.rank - 1] = padded_depth(&rows, from_last(&shape, 0));
    return (Operand){PACKED_WEIGHTS, rows.type, shape, access_dense(&shape)};
}

/* In each group of 32 rows, row 8j + 2q + e holds column 8q + 2j + e, so that a thread's sums are neighbours. */
Tensor pack_weights(Arena *arena, const Plan *plan, const Kernel *kernel)
{
    const Operand weights = as_rows(kernel, 1), layout = packed_layout(kernel);
    const int64_t pitch = shape_span(&layout.shape, 1, layout.shape.rank);
    const int size = dtype_size(weights.type);
    const Tensor whole = constant_evaluate(arena, plan->buffers.items[weights.buffer].constant);
    const Tensor rows = tensor_create(arena, weights.type, &layout.shape),
                 packed = tensor_create(arena, weights.type, &layout.shape);
    copy_strided(rows.data, &layout.access, whole.data, &weights.access, &weights.shape, size);
    tensor_drop_pages(&whole);
    const Shape groups = SHAPE(layout.shape.dims[0] / PACKED_GROUP, 4, 4, 2 * pitch);
    copy_strided(packed.data, &(Access){0, {32 * pitch, 8 * pitch, 2 * pitch, 1}}, rows.data,
                 &(Access){0, {32 * pitch, 2 * pitch, 8 * pitch, 1}}, &groups, size);
    return packed;
}

/* ---- Windows ---- */

/* Along the width (0) or the height (1). A convolution in one dimension has a height of 1. */
static Window window_along(const Kernel *kernel, int direction)
{
    const Convolution *conv = &kernel->attr.conv;
    const int64_t axis = kernel->space.rank - 3 - direction;
    if (axis < 0)
        return (Window){.taps = 1, .stride = 1, .dilation = 1, .outputs = 1};
    const int64_t taps = kernel->operands[1].shape.dims[axis + 1], dilation = conv->dilations[axis];
    return (Window){taps,
                    conv->strides[axis],
                    dilation,
                    kernel->space.dims[axis + 1],
                    -conv->pads_before[axis],
                    conv->pads_after[axis] - (taps - 1) * dilation};
}

bool has_copyable_windows(const Kernel *convolution)
{
    enum { LONGEST_STRIDE = 8 };
    bool fits = convolution->attr.conv.groups == 1 && convolution->space.rank <= 4 &&
                shape_count(&convolution->operands[0].shape) > 0;
    for (int direction = 0; fits && direction < 2; direction++) {
        const Window window = window_along(convolution, direction);
        fits = window.stride <= LONGEST_STRIDE && (window.taps - 1) * window.dilation <= UINT8_MAX &&
               window.lower >= INT8_MIN && window.upper >= INT8_MIN && window.upper <= INT8_MAX;
    }
    return fits;
}

static void add_windows(Draft *draft)
{
    for (int direction = 0; direction < 2; direction++) {
        const Window window = window_along(draft->kernel, direction);
        const char axis = "xy"[direction];
        add_index(draft, arena_format(draft->arena, "%c_taps", axis), window.taps);
        add_index(draft, arena_format(draft->arena, "%c_stride", axis), window.stride);
        add_index(draft, arena_format(draft->arena, "%c_dilation", axis), window.dilation);
        add_index(draft, arena_format(draft->arena, "%c_first", axis), window.lower);
        add_extent(draft, arena_format(draft->arena, "%c_outputs", axis), window.outputs);
    }
    add_index(draft, "channels", from_last(&draft->kernel->operands[0].shape, 0));
}

/* ---- Arguments ---- */

static void add_operand(Draft *draft, const char *name, int which, int depth, int box_rows)
{
    const Kernel *kernel = draft->kernel;
    const Operand rows = which && draft->packs_weights ? packed_layout(kernel) : as_rows(kernel, which);
    TileSource tiles;
    describe_tiles(kernel, which, &rows, &tiles);
    tiles.box_bytes = depth;
    tiles.box_rows = box_rows;
    for (int direction = 0; kernel->kind == KERNEL_CONV && !which && direction < 2; direction++)
        tiles.windows[direction] = window_along(kernel, direction);
    add_tiles(draft, name, rows.buffer, rows.access.offset, tiles);
}

void add_operands(Draft *draft, int depth, int rows, int columns)
{
    const Kernel *kernel = draft->kernel;
    const Shape *right = &kernel->operands[1].shape;
    draft->packs_weights = is_packable(draft->plan, kernel);
    define(draft, "IS_PERMUTED", draft->packs_weights);
    text_format(&draft->constants, "#define IS_CONVOLUTION %d\n", kernel->kind == KERNEL_CONV);
    add_operand(draft, "left", 0, depth, rows);
    add_operand(draft, "right", 1, depth, columns);
    if (kernel->kind == KERNEL_CONV)
        add_windows(draft);
    else
        add_extent(draft, "inner_batches", shape_span(right, inner_batch_axis(kernel), right->rank - 2));
}
