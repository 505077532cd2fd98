#include "cuda/emit/gemm.h"

#include "cuda/emit/costs.h"
#include "cuda/emit/operands.h"
#include "cuda/emit/tensor_cores.h"

bool is_gemm(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    return kernel->kind == KERNEL_MATMUL ||
           (kernel->kind == KERNEL_CONV && (!is_depthwise(kernel) || depthwise_refusal(problem)));
}

const char *gemm_refusal(const Problem *problem)
{
    return type_refusal(problem) ? type_refusal(problem) : gemm_shape_refusal(problem);
}

const char *gemm_shape_refusal(const Problem *problem)
{
    enum { DEEPEST_INT8 = 1 << 17 };
    const Kernel *kernel = problem->kernel;
    const Shape *right = &kernel->operands[1].shape;
    const bool is_convolution = kernel->kind == KERNEL_CONV;
    const int64_t depth = is_convolution ? shape_span(right, 1, right->rank) : from_last(right, 1);
    if (is_convolution && kernel->attr.conv.groups > 1 && !is_packable(problem->plan, kernel))
        return "a convolution with groups needs constant weights";
    if (shape_count(&kernel->space) / from_last(&kernel->space, 0) >= INT32_MAX / 2)
        return "it has over a billion rows";
    if (!shape_count(&kernel->operands[0].shape))
        return "an operand is empty";
    if (kernel->operands[0].type == KILN_I8 && depth >= DEEPEST_INT8)
        return "it is so deep that its sums could overflow 32 bits";
    return NULL;
}

Gemm gemm_of(const Problem *problem, int most_tables)
{
    const Kernel *kernel = problem->kernel;
    const Operand *left = &kernel->operands[0];
    const Shape *right = &kernel->operands[1].shape;
    const bool is_convolution = kernel->kind == KERNEL_CONV;
    const int64_t batch_rank = is_convolution ? 0 : right->rank - 2;
    const Shape sums = kernel_sums(kernel);
    return (Gemm){*problem,
                  shape_span(right, 0, batch_rank),
                  shape_span(&sums, batch_rank, sums.rank - 1),
                  from_last(&sums, 0),
                  is_convolution ? shape_span(right, 1, right->rank - 1) : 1,
                  from_last(&left->shape, 0) * dtype_size(left->type) / merged_groups(kernel),
                  epilogue_needs(kernel, most_tables),
                  kernel_stored_bytes(kernel),
                  memory_microseconds(problem)};
}

int64_t tile_count(const Gemm *gemm, const Tile *tile)
{
    return gemm->batches * ceil_div(gemm->rows, tile->rows) * ceil_div(gemm->columns, tile->columns);
}

double product_clocks(const Gemm *gemm, double elements, double depth_bytes)
{
    const Hardware *hardware = gemm->problem.hardware;
    const DType type = gemm->problem.kernel->operands[0].type;
    const double rate = product_rate(gemm->problem.kernel, gemm->problem.route, &hardware->rates);
    return 2 * elements * depth_bytes / dtype_size(type) / (rate / hardware->hertz / hardware->multiprocessors);
}

double epilogue_clocks(const Gemm *gemm, double elements)
{
    const double an_operation = 0.015, a_byte_stored = 0.063;
    return elements * (an_operation * gemm->epilogue.operations + a_byte_stored * gemm->stored_bytes);
}

double gemm_microseconds(const Gemm *gemm, double clocks, double traffic)
{
    const double set_up = 1.5;
    return LAUNCH_MICROSECONDS + set_up + overlapped(clocks_in_microseconds(&gemm->problem, clocks), traffic);
}

void add_gemm(Draft *draft, const Gemm *gemm, const Tile *tile, int64_t steps)
{
    draft->packing = is_packable(draft->plan, draft->kernel) ? PACKED_BY_ROW : NOT_PACKED;
    define(draft, "IS_PERMUTED", draft->packing == PACKED_BY_ROW);
    text_format(&draft->constants, "#define IS_CONVOLUTION %d\n", draft->kernel->kind == KERNEL_CONV);
    add_index(draft, "rows", gemm->rows);
    add_index(draft, "columns", gemm->columns);
    add_index(draft, "steps", steps);
    add_mirror(draft, tile_count(gemm, tile));
    add_extent(draft, "row_tiles", ceil_div(gemm->rows, tile->rows));
    add_extent(draft, "column_tiles", ceil_div(gemm->columns, tile->columns));
}
