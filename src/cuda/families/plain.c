/* Writes the kernels that have one form for every GPU: the plain contraction, and those without steps. */
#include "cuda/emit/epilogue.h"
#include "cuda/emit/steps.h"

typedef struct Sizes {
    int64_t batches, rows, columns, depth;
} Sizes;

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

static Sizes emit_matrices(Draft *draft)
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
    return (Sizes){shape_span(&b->shape, 0, batch_rank), shape_span(&a->shape, batch_rank, a->shape.rank - 1),
                   from_last(&b->shape, 0), from_last(&b->shape, 1)};
}

/* The groups are the batch, a row is a pixel of the result, and the depth runs through taps and channels. */
static Sizes emit_convolution(Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    const Convolution *conv = &kernel->attr.conv;
    const Operand *x = &kernel->operands[0], *w = &kernel->operands[1];
    const int last = (int)x->shape.rank - 1;
    const Sizes sizes = {conv->groups, shape_span(&kernel->space, 0, last), w->shape.dims[0] / conv->groups,
                         shape_span(&w->shape, 1, last + 1)};
    Axes pixel = {kernel->space, "pixel"}, tap = {w->shape, "tap"};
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
    return sizes;
}

bool write_plain_contraction(Draft *draft, int variant)
{
    enum { TILE = 64, FEW_COLUMNS = 4, SHALLOW = 512 };
    const bool is_conv = draft->kernel->kind == KERNEL_CONV;
    if (variant > 1)
        return false;
    write_epilogue(draft, 1, 0);
    const Sizes sizes = is_conv ? emit_convolution(draft) : emit_matrices(draft);
    const bool is_direct = (sizes.columns <= FEW_COLUMNS && sizes.depth <= SHALLOW) != variant;
    const int64_t tile = is_direct ? 1 : TILE, row_tiles = ceil_div(sizes.rows, tile),
                  column_tiles = ceil_div(sizes.columns, tile);
    draft->template = "plain_contraction.cu";
    draft->threads = 256;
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
    return true;
}

bool write_whole(Draft *draft, int variant)
{
    static const char *const templates[] = {[KERNEL_SCAN] = "scan.cu",
                                            [KERNEL_SCATTER] = "scatter.cu",
                                            [KERNEL_ARGSORT] = "argsort.cu",
                                            [KERNEL_SUPPRESS] = "suppress.cu"};
    const Kernel *kernel = draft->kernel;
    const Operand *first = &kernel->operands[0], *last = &kernel->operands[kernel->operand_count - 1];
    const bool scatters = kernel->kind == KERNEL_SCATTER;
    const int64_t length = scatters ? shape_count(&first->shape) : from_last(&kernel->space, 0);
    draft->template = templates[kernel->kind];
    define(draft, "THREADS", draft->threads = kernel->kind == KERNEL_ARGSORT ? 1024 : 256);
    draft->blocks = scatters ? ceil_div(length, draft->threads) : shape_count(&kernel->space) / length;
    define_type(draft, "T", last->type);
    add_address(draft, "first", first->buffer, first->type, 0);
    add_address(draft, "second", last->buffer, last->type, 0);
    add_address(draft, "result", kernel->result.buffer, kernel->result.type, 0);
    add_index(draft, "length", length);
    if (scatters || kernel->kind == KERNEL_SCAN)
        text_format(&draft->constants, "#define COMBINE %s\n",
                    kernel->attr.op == SCALAR_CAST ? "scalar::replace" : scalar_function(draft, kernel->attr.op));
    if (scatters) {
        define(draft, "REPLACES", kernel->attr.op == SCALAR_CAST);
        add_index(draft, "room", shape_count(&kernel->space));
    } else if (kernel->kind == KERNEL_SCAN) {
        add_number(draft, "identity", last->type, scalar_identity(kernel->attr.op, last->type));
    } else if (kernel->kind == KERNEL_ARGSORT) {
        define(draft, "DESCENDS", kernel->attr.descending);
    } else {
        add_index(draft, "limit", min_i64(kernel->attr.suppress.limit, length));
        add_number(draft, "overlap", KILN_F32, (Scalar){.real = kernel->attr.suppress.overlap});
    }
    return variant == 0;
}
