/* Which writer a kernel gets, and the text that results. */
#include "cuda/emit/operands.h"

bool uses_tensor_cores(const Plan *plan, const Kernel *kernel, const Route *route)
{
    const DType type = kernel->operands[0].type;
    const bool is_narrow_float = type == KILN_F16 || type == KILN_BF16 || type == KILN_E4M3;
    if (route_is(route, KNOB_TENSOR_CORES, "off"))
        return false;
    if (kernel->kind == KERNEL_ATTENTION)
        return is_narrow_float && from_last(&kernel->operands[0].shape, 0) % 8 == 0 &&
               from_last(&kernel->space, 0) % 8 == 0;
    const bool is_convolution = kernel->kind == KERNEL_CONV;
    if (is_convolution ? kernel->attr.conv.groups > 1 && !is_packable(plan, kernel) : kernel->kind != KERNEL_MATMUL)
        return false;
    const Shape *right = &kernel->operands[1].shape;
    const int64_t depth = is_convolution ? shape_span(right, 1, right->rank) : from_last(right, 1);
    return shape_count(&kernel->space) / from_last(&kernel->space, 0) < INT32_MAX / 2 &&
           shape_count(&kernel->operands[0].shape) > 0 &&
           (is_narrow_float || (type == KILN_I8 && depth < 1 << 17) ||
            (type == KILN_F32 && route_is(route, KNOB_TF32, "on")));
}

bool gpu_wants_copy(const Plan *plan, const Kernel *kernel, int operand, const Route *route, Access *layout)
{
    if (is_depthwise(plan, kernel, route))
        return depthwise_wants_copy(plan, kernel, operand, route, layout);
    return uses_tensor_cores(plan, kernel, route) &&
           (kernel->kind == KERNEL_ATTENTION ? attention_wants_copy : contraction_wants_copy)(plan, kernel, operand,
                                                                                              route, layout);
}

/* With room to run a tile past the end. */
static bool needs_wide_indices(const Plan *plan, const Kernel *kernel)
{
    int64_t largest = max_i64(shape_count(&kernel->space), plan->buffers.items[kernel_target(kernel)].count);
    for (int i = 0; i < kernel->operand_count; i++)
        largest = max_i64(largest, plan->buffers.items[kernel->operands[i].buffer].count);
    for (int i = 0; i < kernel->steps.count; i++)
        if (step_touches_memory(&kernel->steps.items[i]))
            largest = max_i64(largest, plan->buffers.items[kernel->steps.items[i].buffer].count);
    return largest > INT32_MAX - (1 << 20);
}

static Draft blank_draft(Arena *arena, const Gpu *gpu, const Plan *plan, const Kernel *kernel)
{
    return (Draft){arena,
                   gpu,
                   plan,
                   kernel,
                   needs_wide_indices(plan, kernel),
                   text_create(arena),
                   text_create(arena),
                   text_create(arena),
                   .arguments = text_create(arena)};
}

/* The order in which Hopper's templates take turns to offer a variant: H for blocks that stay, R for those whose
 * weights stay too, S for small ones, P for patches, and A for Ampere's. */
static const char *hopper_turns(const Draft *draft)
{
    enum { FEW_BYTES = 64, UNIT_TILE = 128, PATCH = 8 };
    const Kernel *kernel = draft->kernel;
    const Route *route = draft->gpu->route;
    const Operand *left = &kernel->operands[0];
    const int64_t columns = from_last(&kernel->space, 0), rows = shape_count(&kernel->space) / columns;
    const bool has_patches = suits_patches(draft->plan, kernel);
    if (!route_is(route, KNOB_SCHEDULE, "auto"))
        return route_is(route, KNOB_SCHEDULE, "small")                    ? "SSSSSSSSSSSS"
               : route_is(route, KNOB_SCHEDULE, "patches") && has_patches ? "P"
               : route_is(route, KNOB_SCHEDULE, "resident")               ? "RRRRHHHHHHHH"
                                                                          : "HHHHHHHH";
    if (!route_is(route, KNOB_TILE, "auto"))
        return "HHHHHHHH";
    if (ceil_div(rows, UNIT_TILE) * ceil_div(columns, UNIT_TILE) <= draft->gpu->multiprocessors)
        return has_patches ? "SSPHSHSSSSSSHHHHHH" : "SSHSHSSSSSSHHHHHH";
    const int64_t *dims = kernel->space.dims;
    if (has_patches && 5 * dims[1] * dims[2] >= 4 * round_up(dims[1], PATCH) * round_up(dims[2], PATCH))
        return "PRHPRHRHASHAHSAHHHAA";
    if (has_patches)
        return "HRPHRHRHSAHAHSHHAAA";
    const bool is_shallow = from_last(&left->shape, 0) * dtype_size(left->type) < FEW_BYTES;
    return is_shallow && kernel->kind == KERNEL_CONV ? "AAHRASHAHHHSHHHAA" : "HRHRRHHHSARSHAHHSAAA";
}

static bool write_contraction(Draft *draft, int variant)
{
    const Kernel *kernel = draft->kernel;
    const Route *route = draft->gpu->route;
    if (is_depthwise(draft->plan, kernel, route))
        return write_depthwise(draft, variant);
    if (!uses_tensor_cores(draft->plan, kernel, route))
        return write_plain_contraction(draft, variant);
    if (!draft->gpu->is_hopper || (kernel->kind == KERNEL_CONV && !has_copyable_windows(kernel)))
        return write_ampere_contraction(draft, variant);
    /* A template that has run out of variants writes nothing, and misses its turn. */
    const char *turns = hopper_turns(draft);
    for (int turn = 0; turns[turn]; turn++) {
        Writer *const writer = turns[turn] == 'H'   ? write_hopper_contraction
                               : turns[turn] == 'S' ? write_hopper_small
                               : turns[turn] == 'R' ? write_hopper_resident
                               : turns[turn] == 'P' ? write_patches
                                                    : write_ampere_contraction;
        int earlier = 0;
        for (int i = 0; i < turn; i++)
            earlier += turns[i] == turns[turn];
        *draft = blank_draft(draft->arena, draft->gpu, draft->plan, kernel);
        if (writer(draft, earlier) && !variant--)
            return true;
    }
    return false;
}

bool ends_by_quantizing(const Kernel *kernel)
{
    const Step *store = kernel_store(kernel), *cast = store - 1, *round = store - 2;
    const int last = kernel->steps.count - 1;
    return store->type == KILN_I8 && last > 2 && store->in[0] == last - 1 && cast->kind == STEP_SCALAR &&
           cast->op == SCALAR_CAST_SATURATE && cast->in[0] == last - 2 && round->kind == STEP_SCALAR &&
           round->op == SCALAR_ROUND && round->type == KILN_F32;
}

/* The result must be a narrow float, or be quantized, and nothing else may jump where a value crosses a threshold. */
static bool may_approximate(const Kernel *kernel, const Route *route)
{
    /* A map is bound by memory, so it may as well be exact. */
    if (!kernel->steps.count || kernel->kind == KERNEL_MAP || route_is(route, KNOB_APPROXIMATE, "off"))
        return false;
    bool is_smooth = dtype_size(kernel_store(kernel)->type) <= 2;
    const Step *end = kernel->steps.items + kernel->steps.count - (ends_by_quantizing(kernel) ? 3 : 0);
    for (const Step *step = kernel->steps.items; step < end; step++) {
        const bool is_from_float = step->in_count && dtype_is_float(kernel->steps.items[step->in[0]].type);
        const bool jumps =
            step->op == SCALAR_FLOOR || step->op == SCALAR_CEIL || step->op == SCALAR_ROUND || step->op == SCALAR_REM;
        is_smooth &= !is_from_float || (dtype_is_float(step->type) && !jumps);
    }
    return is_smooth;
}

bool draft_kernel(Arena *arena, const Gpu *gpu, const Plan *plan, const Kernel *kernel, int variant, Draft *draft)
{
    *draft = blank_draft(arena, gpu, plan, kernel);
    switch (kernel->kind) {
    case KERNEL_MAP:
        return write_map(draft, variant);
    case KERNEL_REDUCE:
        return write_reduce(draft, variant);
    case KERNEL_MATMUL:
    case KERNEL_CONV:
        return write_contraction(draft, variant);
    case KERNEL_ATTENTION:
        return write_attention(draft, variant);
    default:
        return write_whole(draft, variant);
    }
}

const char *draft_text(const Draft *draft)
{
    return arena_format(
        draft->arena,
        "using Index = %s;\nconstexpr bool APPROXIMATE = %d, STORES_INT8 = %d;\n#include \"scalar.cuh\"\n\n%s\nstruct "
        "Arguments {\n%s};\n\n%s\n#include \"%s\"\n",
        draft->has_wide_indices ? "long long" : "int", may_approximate(draft->kernel, draft->gpu->route),
        draft->kernel->steps.count && ends_by_quantizing(draft->kernel), draft->constants.chars, draft->members.chars,
        draft->functions.chars, draft->template);
}
