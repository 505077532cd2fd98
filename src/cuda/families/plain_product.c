/* Products and convolutions in any type, without tensor cores. */
#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"

enum { THREADS = 256, TILE = 64, STEP = 16 };
enum { TILED, DIRECT };

typedef struct Sizes {
    int64_t batches, rows, columns, depth;
} Sizes;

/* A convolution's groups are the batch, a row is a pixel of its result, and the depth runs through taps and channels.
 */
static Sizes sizes_of(const Kernel *kernel)
{
    const Shape *a = &kernel->operands[0].shape, *b = &kernel->operands[1].shape;
    if (kernel->kind == KERNEL_MATMUL)
        return (Sizes){shape_span(b, 0, b->rank - 2), shape_span(a, b->rank - 2, a->rank - 1), from_last(b, 0),
                       from_last(b, 1)};
    const int64_t groups = kernel->attr.conv.groups;
    const Shape sums = kernel_sums(kernel);
    return (Sizes){groups, shape_span(&sums, 0, a->rank - 1), b->dims[0] / groups, shape_span(b, 1, a->rank)};
}

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_MATMUL || problem->kernel->kind == KERNEL_CONV;
}

/* Either a block takes a tile through shared memory, or each thread sums one element by itself. */
static void offer(const Problem *problem, Tactics *tactics)
{
    const double load_clocks = 800;
    const Sizes sizes = sizes_of(problem->kernel);
    const double tiles = (double)(sizes.batches * ceil_div(sizes.rows, TILE) * ceil_div(sizes.columns, TILE));
    const double steps = (double)ceil_div(sizes.depth, STEP), depth = (double)sizes.depth;
    const double tiled = overlapped(issue_microseconds(problem, tiles * THREADS, 200 + 600 * steps),
                                    clocks_in_microseconds(problem, 3.5 * load_clocks * steps));
    const double direct =
        overlapped(issue_microseconds(problem, (double)shape_count(&problem->kernel->space), 30 + 100 * depth),
                   clocks_in_microseconds(problem, load_clocks / 4 * depth));
    add_tactic(tactics, TILED, LAUNCH_MICROSECONDS + overlapped(tiled, memory_microseconds(problem)), "tiled");
    add_tactic(tactics, DIRECT, LAUNCH_MICROSECONDS + overlapped(direct, memory_microseconds(problem)), "direct");
}

#define LEFT "DEVICE Held<Sum> left(const Arguments &args, Index batch, Index row, Index k)\n{\n"
#define RIGHT "DEVICE Held<Sum> right(const Arguments &args, Index batch, Index k, Index column)\n{\n"

static const char *emit_part(Draft *draft, const Operand *operand, int first, int end, const char *from)
{
    const Operand part = merged_axes(operand, first, end);
    return emit_offset(draft, &part, from);
}

static void emit_load(Draft *draft, const Operand *operand, const char *condition, const char *first,
                      const char *second, const char *third)
{
    EMIT(draft, "    return %s ? load<%s>(%s, %s + %s + %s) : 0;\n}\n\n", condition, type_name(operand->type),
         add_address(draft, NULL, operand->buffer, operand->type, operand->access.offset), first, second, third);
}

static void emit_matrices(Draft *draft)
{
    const Operand *a = &draft->kernel->operands[0], *b = &draft->kernel->operands[1];
    const int batch_rank = (int)b->shape.rank - 2;
    for (const Operand *operand = a; operand <= b; operand++) {
        const int last = (int)operand->shape.rank - 1;
        EMIT(draft, operand == a ? LEFT : RIGHT);
        const char *batch = emit_part(draft, operand, 0, batch_rank, "batch");
        const char *down = emit_part(draft, operand, batch_rank, last, operand == a ? "row" : "k");
        emit_load(draft, operand, "true", batch, down,
                  emit_part(draft, operand, last, last + 1, operand == a ? "k" : "column"));
    }
    define(draft, "RIGHT_IS_ROWS", b->access.strides[batch_rank + 1] == 1);
}

static void emit_convolution(Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    const Convolution *conv = &kernel->attr.conv;
    const Operand *x = &kernel->operands[0], *w = &kernel->operands[1];
    const int last = (int)x->shape.rank - 1;
    Axes pixel = {kernel_sums(kernel), "pixel"}, tap = {w->shape, "tap"};
    Text inside = text_create(draft->arena);
    EMIT(draft, LEFT);
    emit_indices(draft, &pixel, 0, last, "row");
    emit_indices(draft, &tap, 1, last + 1, "k");
    EMIT(draft, "    const Index x0 = pixel0, x%d = batch * %s + tap%d;\n", last,
         add_index(draft, NULL, w->shape.dims[last]), last);
    for (int axis = 1; axis < last; axis++) {
        const char *stride = add_index(draft, NULL, conv->strides[axis - 1]),
                   *dilation = add_index(draft, NULL, conv->dilations[axis - 1]);
        EMIT(draft, "    const Index x%d = pixel%d * %s + tap%d * %s - %s;\n", axis, axis, stride, axis, dilation,
             add_index(draft, NULL, conv->pads_before[axis - 1]));
        text_format(&inside, "%sx%d >= 0 && x%d < %s", axis > 1 ? " && " : "", axis, axis,
                    add_index(draft, NULL, x->shape.dims[axis]));
    }
    emit_load(draft, x, inside.chars, offset_text(draft, &(Axes){.prefix = "x"}, 0, last + 1, x->access.strides), "0",
              "0");
    EMIT(draft, RIGHT "    column += batch * args.columns;\n");
    const char *filter = emit_part(draft, w, 0, 1, "column");
    emit_load(draft, w, "true", filter, emit_part(draft, w, 1, last + 1, "k"), "0");
    define(draft, "RIGHT_IS_ROWS", false);
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const bool is_conv = draft->kernel->kind == KERNEL_CONV, is_direct = tactic->setting == DIRECT;
    const Sizes sizes = sizes_of(draft->kernel);
    write_epilogue(draft, 1, 0);
    if (is_conv)
        emit_convolution(draft);
    else
        emit_matrices(draft);
    const int64_t tile = is_direct ? 1 : TILE, row_tiles = ceil_div(sizes.rows, tile),
                  column_tiles = ceil_div(sizes.columns, tile);
    draft->template = "plain_product.cu";
    draft->threads = THREADS;
    draft->blocks = ceil_div(sizes.batches * row_tiles * column_tiles, is_direct ? draft->threads : 1);
    define(draft, "IS_DIRECT", is_direct);
    add_index(draft, "rows", sizes.rows);
    add_index(draft, "columns", sizes.columns);
    add_index(draft, "depth", sizes.depth);
    add_extent(draft, "batches", sizes.batches);
    add_extent(draft, "row_tiles", row_tiles);
    add_extent(draft, "column_tiles", column_tiles);
    EMIT(
        draft,
        "DEVICE void conclude(const Arguments &args, Index batch, Index row, Index column, Held<Sum> sum)\n{\n    %s;\n"
        "    finish(args, row, column, {sum}, {}, fetch(args, row, column));\n}\n",
        is_conv ? "column += batch * args.columns" : "row += batch * args.rows");
}

const Family plain_product_family = {"plain-product", applies, .offer = offer, .write = write_kernel};
