/* Matrix products and convolutions of any window on the tensor cores of every GPU, with mma.sync. */
#include "cuda/emit/costs.h"
#include "cuda/emit/gemm.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/steps.h"

enum { PIECE = 16, RUN = 8, MOST_TABLES = 4 };

static const Tile TILES[] = {
    {"256x128", 256, 128, 0.81, .warp_rows = 64, 64}, {"128x128", 128, 128, 0.85, .warp_rows = 64, 64},
    {"256x64", 256, 64, 0.77, .warp_rows = 64, 64},   {"128x64", 128, 64, 0.8, .warp_rows = 32, 64},
    {"64x128", 64, 128, 0.82, .warp_rows = 32, 64},   {"64x64", 64, 64, 0.69, .warp_rows = 32, 32},
    {"128x32", 128, 32, 0.52, .warp_rows = 32, 32},   {"32x64", 32, 64, 0.51, .warp_rows = 16, 32},
};

/* Whether FP32 operands are each taken as two TF32 halves, which needs three products. */
static bool splits_operands(const Problem *problem)
{
    const Route *route = problem->route;
    if (problem->kernel->operands[0].type != KILN_F32 || !problem->hardware->has_bf16 ||
        route_is(route, KNOB_TF32, "on") || route_is(route, KNOB_TENSOR_CORES, "off"))
        return false;
    return route_is(route, KNOB_SPLIT_FP32, "always") ||
           (route_is(route, KNOB_SPLIT_FP32, "mixed") && problem->plan->has_narrow_products);
}

static const char *refuses(const Problem *problem)
{
    return splits_operands(problem) ? gemm_shape_refusal(problem) : gemm_refusal(problem);
}

static Gemm grouped_gemm(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    Gemm gemm = gemm_of(problem, MOST_TABLES);
    if (kernel->kind == KERNEL_CONV) {
        gemm.batches = merged_groups(kernel);
        gemm.columns /= gemm.batches;
    }
    return gemm;
}

/* Hopper's rate is that of wgmma. Its mma.sync reaches under half of that, and takes FP8 through FP16. */
static double share_of_rate(const Problem *problem)
{
    const Rates *rates = &problem->hardware->rates;
    const double of_type = splits_operands(problem) ? rates->tf32 / 3 / rates->fp32 : 1;
    if (!problem->hardware->has_wgmma)
        return of_type;
    return of_type * (problem->kernel->operands[0].type == KILN_E4M3 ? 0.243 : 0.455);
}

static double estimate(const Gemm *gemm, const Tile *tile)
{
    const double least_epilogue = 258, least_a_byte = 4.3; /* in clocks */
    const Problem *problem = &gemm->problem;
    const double elements = tile->rows * tile->columns, depth = (double)(gemm->taps * round_up(gemm->tap_bytes, PIECE));
    const double products = product_clocks(gemm, elements, depth) / tile->speed / share_of_rate(problem);
    const double epilogue = least_epilogue + 0.9 * epilogue_clocks(gemm, elements);
    const double waves = (double)ceil_div(tile_count(gemm, tile), problem->hardware->multiprocessors);
    return gemm_microseconds(gemm, overlapped(waves * (products + epilogue), least_a_byte * depth),
                             1.12 * memory_microseconds(problem));
}

static void offer(const Problem *problem, Tactics *tactics)
{
    const Gemm gemm = grouped_gemm(problem);
    for (int i = 0; i < COUNT_OF(TILES); i++)
        if (!splits_operands(problem) || TILES[i].warp_rows < 64) /* the halves need registers too */
            add_tactic(tactics, i, estimate(&gemm, &TILES[i]), "%s", TILES[i].name);
}

/* ---- Where the operands lie ---- */

static void emit_matrix_rows(Draft *draft, const char *head, const Operand *rows, int batch_rank)
{
    const Operand batches = merged_axes(rows, 0, batch_rank),
                  within = merged_axes(rows, batch_rank, (int)rows->shape.rank - 1);
    EMIT(draft, "DEVICE %s(const Arguments &args, Index batch, Index row)\n{\n", head);
    const char *first = emit_offset(draft, &batches, "batch"), *second = emit_offset(draft, &within, "row");
    EMIT(draft, "    return {%s + %s};\n}\n\n", first, second);
}

#define LEFT_TAP "DEVICE Place left_tap(const Arguments &args, Index tap)\n{\n"
#define RIGHT_TAP "DEVICE Index right_tap(const Arguments &args, Index tap)\n{\n"
#define IS_INSIDE "DEVICE bool is_inside(const Arguments &args, const Place &row, const Place &tap)\n{\n"

static void emit_matrices(Draft *draft, const Operand *right)
{
    const int batch_rank = (int)right->shape.rank - 2;
    EMIT(draft, "struct Place {\n    Index offset;\n};\n\n");
    emit_matrix_rows(draft, "Place left_row", &draft->kernel->operands[0], batch_rank);
    emit_matrix_rows(draft, "Index right_row", right, batch_rank);
    EMIT(draft, LEFT_TAP "    return {};\n}\n\n" RIGHT_TAP "    return 0;\n}\n\n" IS_INSIDE "    return true;\n}\n\n");
}

/* Declares the coordinates `index * steps - before`, and returns their Place. */
static void emit_place(Draft *draft, const char *index, const int64_t *steps, const int64_t *before, const char *start)
{
    const Operand *x = &draft->kernel->operands[0];
    const int last = (int)x->shape.rank - 1;
    Text list = text_create(draft->arena);
    for (int axis = 1; axis < last; axis++) {
        const char *step = add_index(draft, NULL, steps[axis - 1]);
        EMIT(draft, "    const Index x%d = %s%d * %s - %s;\n", axis, index, axis, step,
             before ? add_index(draft, NULL, before[axis - 1]) : "0");
        text_format(&list, ", x%d", axis);
    }
    EMIT(draft, "    return {%s + %s%s};\n}\n\n", start,
         offset_text(draft, &(Axes){.prefix = "x"}, 1, last, x->access.strides), list.chars);
}

static void emit_windows(Draft *draft, const Gemm *gemm, const Operand *right)
{
    const Kernel *kernel = draft->kernel;
    const Convolution *conv = &kernel->attr.conv;
    const Operand *x = &kernel->operands[0], taps = merged_axes(right, 1, (int)right->shape.rank - 1);
    const int last = (int)x->shape.rank - 1;
    EMIT(draft, "struct Place {\n    Index offset, at[%d];\n};\n\n", last - 1);
    EMIT(draft, "DEVICE Place left_row(const Arguments &args, Index batch, Index row)\n{\n");
    emit_indices(draft, &(Axes){kernel_sums(kernel), "pixel"}, 0, last, "row");
    const char *group_pitch = add_index(draft, NULL, x->shape.dims[last] / gemm->batches);
    emit_place(draft, "pixel", conv->strides, conv->pads_before,
               arena_format(draft->arena, "batch * %s + pixel0 * %s", group_pitch,
                            add_index(draft, NULL, x->access.strides[0])));
    EMIT(draft, LEFT_TAP);
    emit_indices(draft, &(Axes){right->shape, "tap"}, 1, last, "tap");
    emit_place(draft, "tap", conv->dilations, NULL, "0");
    EMIT(draft, IS_INSIDE "    return true");
    for (int axis = 1; axis < last; axis++)
        EMIT(draft, " & is_below(row.at[%d] + tap.at[%d], %s)", axis - 1, axis - 1,
             add_index(draft, NULL, x->shape.dims[axis]));
    EMIT(draft, ";\n}\n\nDEVICE Index right_row(const Arguments &args, Index batch, Index row)\n{\n");
    EMIT(draft, "    return (batch * args.columns + row) * %s;\n}\n\n" RIGHT_TAP,
         add_index(draft, NULL, right->access.strides[0]));
    const char *offset = emit_offset(draft, &taps, "tap");
    EMIT(draft, "    return %s;\n}\n\n", offset);
}

static void add_gathered_operands(Draft *draft, const Gemm *gemm)
{
    const Operand *left = &draft->kernel->operands[0], right = right_operand(draft);
    const int64_t tap_pieces = ceil_div(gemm->tap_bytes, PIECE);
    add_address(draft, "left", left->buffer, left->type, left->access.offset);
    add_address(draft, "right", right.buffer, right.type, right.access.offset);
    add_index(draft, "right_rows", draft->packing ? round_up(gemm->columns, PACKED_GROUP) : gemm->columns);
    add_index(draft, "tap_bytes", gemm->tap_bytes);
    add_index(draft, "all_pieces", gemm->taps * tap_pieces);
    add_extent(draft, "tap_pieces", tap_pieces);
    if (draft->kernel->kind == KERNEL_CONV)
        emit_windows(draft, gemm, &right);
    else
        emit_matrices(draft, &right);
}

/* ---- The kernel ---- */

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Problem problem = draft_problem(draft);
    const Gemm gemm = grouped_gemm(&problem);
    const Tile tile = TILES[tactic->setting];
    const int64_t bytes = gemm.taps * round_up(gemm.tap_bytes, PIECE);
    const int sums = tile.warp_rows * tile.warp_columns / 32, sides = tile.rows + tile.columns;
    const int depth = sides <= 192 && bytes >= 1024 ? 128 : 64;
    const int table_bytes = MOST_TABLES * tile.columns * (int)sizeof(float);
    const int wanted = bytes <= 2L * depth ? 2 : bytes < 512 || sides * depth > 24 << 10 || sides == 192 ? 3 : 4;
    const int stages = (int)min_i64(wanted, (draft->hardware->shared_bytes - table_bytes) / (sides * depth));
    draft->template = "mma.cu";
    draft->threads = tile.rows * tile.columns / sums;
    draft->blocks = tile_count(&gemm, &tile);
    draft->shared_bytes = stages * sides * depth + table_bytes;
    define(draft, "SHARED_BYTES", draft->shared_bytes);
    define(draft, "BLOCKS_TOGETHER", sums > 64 ? 256 / draft->threads : (sums > 32 ? 3 : 4) - (depth > 64));
    define(draft, "STAGES", stages);
    define(draft, "DEPTH", depth);
    define(draft, "BLOCK_M", tile.rows);
    define(draft, "BLOCK_N", tile.columns);
    define(draft, "WARP_M", tile.warp_rows);
    define(draft, "WARP_N", tile.warp_columns);
    define(draft, "PREFETCHES", sums * gemm.epilogue.fetched_bytes <= 128);
    define(draft, "REREADS", gemm.taps > 1 && gemm.tap_bytes <= 64);
    if (splits_operands(&problem))
        text_format(&draft->constants, "struct SplitF32;\nusing In = SplitF32;\n");
    else
        define_type(draft, "In", draft->kernel->operands[0].type);
    add_gemm(draft, &gemm, &tile, ceil_div(bytes, depth));
    add_gathered_operands(draft, &gemm);
    write_epilogue(draft, RUN, MOST_TABLES);
}

const Family mma_family = {"mma", is_gemm, refuses, product_wants_layout, offer, write_kernel, .takes_pairs = true};
