#include "cuda/draft.h"

#include <inttypes.h>
#include <string.h>

#include "cuda/operands.h"

/* ---- Choosing a writer ---- */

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

/* On Hopper both templates compete, and each one's variants keep their order. */
static bool write_contraction(Draft *draft, int variant)
{
    enum { FEW_BYTES = 64 };
    const Kernel *kernel = draft->kernel;
    const Route *route = draft->gpu->route;
    if (is_depthwise(draft->plan, kernel, route))
        return write_depthwise(draft, variant);
    if (!uses_tensor_cores(draft->plan, kernel, route))
        return write_plain_contraction(draft, variant);
    if (!draft->gpu->is_hopper || (kernel->kind == KERNEL_CONV && !has_copyable_windows(kernel)))
        return write_ampere_contraction(draft, variant);
    if (route_is(route, KNOB_TENSOR_CORES, "hopper") || !route_is(route, KNOB_TILE, "auto"))
        return write_hopper_contraction(draft, variant);
    const Operand *left = &kernel->operands[0];
    const bool is_shallow = from_last(&left->shape, 0) * dtype_size(left->type) < FEW_BYTES;
    const char *turns = is_shallow && kernel->kind == KERNEL_CONV ? "AAHAHAHAHHHHAAAH" : "HHAHAHHAHHAHAAAA";
    if (variant >= (int)strlen(turns))
        return false;
    int earlier = 0;
    for (int i = 0; i < variant; i++)
        earlier += turns[i] == turns[variant];
    return (turns[variant] == 'H' ? write_hopper_contraction : write_ampere_contraction)(draft, earlier);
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
    *draft = (Draft){arena,
                     gpu,
                     plan,
                     kernel,
                     needs_wide_indices(plan, kernel),
                     text_create(arena),
                     text_create(arena),
                     text_create(arena),
                     .arguments = text_create(arena)};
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

/* ---- Constants and arguments ---- */

void define(Draft *draft, const char *name, int64_t value)
{
    text_format(&draft->constants, "constexpr int %s = %" PRId64 ";\n", name, value);
}

const char *type_name(DType type)
{
    static const char *const names[] = {
        [KILN_F32] = "F32", [KILN_U8] = "U8",   [KILN_I8] = "I8",     [KILN_U16] = "U16",   [KILN_I16] = "I16",
        [KILN_I32] = "I32", [KILN_I64] = "I64", [KILN_BOOL] = "Bool", [KILN_F16] = "F16",   [KILN_F64] = "F64",
        [KILN_U32] = "U32", [KILN_U64] = "U64", [KILN_BF16] = "BF16", [KILN_E4M3] = "E4M3", [KILN_E5M2] = "E5M2",
        [KILN_U4] = "U4",   [KILN_I4] = "I4"};
    return names[type];
}

void define_type(Draft *draft, const char *name, DType type)
{
    text_format(&draft->constants, "using %s = %s;\n", name, type_name(type));
}

static const char *add_argument(Draft *draft, const char *type, const char *name, const void *bytes, size_t size,
                                size_t alignment)
{
    while (draft->arguments.length % alignment)
        text_append(&draft->arguments, "", 1);
    text_append(&draft->arguments, bytes, size);
    name = name ? name : arena_format(draft->arena, "a%d", draft->argument_count++);
    text_format(&draft->members, "    %s %s;\n", type, name);
    return arena_format(draft->arena, "args.%s", name);
}

const char *add_index(Draft *draft, const char *name, int64_t value)
{
    const size_t size = draft->has_wide_indices ? 8 : 4;
    return add_argument(draft, "Index", name, &value, size, size);
}

/* Granlund and Montgomery's division by an invariant integer, for dividends below 2^31. */
const char *add_extent(Draft *draft, const char *name, int64_t size)
{
    if (draft->has_wide_indices)
        return add_argument(draft, "Extent", name, (int64_t[]){size, 0}, 16, 8);
    const uint32_t shift = size > 1 ? 64 - __builtin_clzll(size - 1) : 0;
    const uint32_t extent[] = {size, (((UINT64_C(1) << shift) - size) << 32) / size + 1, shift};
    return add_argument(draft, "Extent", name, extent, sizeof extent, 4);
}

const char *add_number(Draft *draft, const char *name, DType type, Scalar value)
{
    const bool is_single = dtype_is_float(type) && type != KILN_F64;
    const float single = is_single ? (float)value.real : 0;
    const size_t size = is_single ? sizeof single : (size_t)dtype_size(type);
    return add_argument(draft, arena_format(draft->arena, "Held<%s>", type_name(type)), name,
                        is_single ? (void *)&single : (void *)&value, size, size);
}

const char *add_address(Draft *draft, const char *name, int buffer, DType type, int64_t offset)
{
    const char *spelling = add_argument(draft, "char *", name, &(void *){NULL}, sizeof(void *), sizeof(void *));
    PUSH(draft->arena, draft->references,
         (Reference){draft->arguments.length - sizeof(void *), buffer, offset * dtype_size(type)});
    return spelling;
}

void add_tiles(Draft *draft, const char *name, int buffer, int64_t offset, TileSource tiles)
{
    static const char room[128];
    add_argument(draft, "TensorMap", name, room, sizeof room, 64);
    PUSH(draft->arena, draft->references,
         (Reference){draft->arguments.length - sizeof room, buffer, offset * dtype_size(tiles.type),
                     arena_copy(draft->arena, &tiles, sizeof tiles)});
}

/* ---- Indices ---- */

void emit_indices(Draft *draft, Axes *axes, int first, int end, const char *from)
{
    for (int axis = end - 1; axis > first; axis--) {
        if (!axes->extents[axis])
            axes->extents[axis] = add_extent(draft, NULL, axes->shape.dims[axis]);
        EMIT(draft, "    const Index %s%d = peel(%s, %s);\n", axes->prefix, axis, from, axes->extents[axis]);
    }
    if (first < end)
        EMIT(draft, "    const Index %s%d = %s;\n", axes->prefix, first, from);
}

const char *offset_text(Draft *draft, const Axes *axes, int first, int end, const int64_t *strides)
{
    Text text = text_create(draft->arena);
    for (int axis = first; axis < end; axis++)
        if (strides[axis])
            text_format(&text, "%s%s%d * %s", text.length ? " + " : "", axes->prefix, axis,
                        add_index(draft, NULL, strides[axis]));
    return text.length ? text.chars : "0";
}

Operand merged_axes(const Operand *operand, int first, int end)
{
    Operand part = {operand->buffer, operand->type, {end - first}};
    memcpy(part.shape.dims, operand->shape.dims + first, (end - first) * sizeof(int64_t));
    memcpy(part.access.strides, operand->access.strides + first, (end - first) * sizeof(int64_t));
    access_coalesce(&part.shape, (Access *[]){&part.access}, 1);
    return part;
}

const char *emit_offset(Draft *draft, const Operand *part, const char *from)
{
    Axes axes = {part->shape, from};
    emit_indices(draft, &axes, 0, (int)part->shape.rank, from);
    return offset_text(draft, &axes, 0, (int)part->shape.rank, part->access.strides);
}
