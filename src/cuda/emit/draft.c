#include "cuda/emit/draft.h"

#include <inttypes.h>
#include <string.h>

Problem draft_problem(const Draft *draft)
{
    return (Problem){draft->hardware, draft->route, draft->plan, draft->kernel};
}

Draft draft_create(Arena *arena, const Problem *problem, bool has_wide_indices, bool is_sketch)
{
    Draft draft = {arena,           problem->hardware, problem->route, problem->plan,
                   problem->kernel, has_wide_indices,  is_sketch};
    draft.constants = piece_create(&draft);
    draft.members = piece_create(&draft);
    draft.functions = piece_create(&draft);
    draft.arguments = text_create(arena);
    return draft;
}

Text piece_create(const Draft *draft)
{
    return draft->is_sketch ? text_create_digest(draft->arena) : text_create(draft->arena);
}

const char *spell(const Draft *draft, const char *format, ...)
{
    Text text = piece_create(draft);
    va_list arguments;
    va_start(arguments, format);
    text_format_list(&text, format, arguments);
    va_end(arguments);
    return text.chars;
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
    static const char padding[64];
    text_append(&draft->arguments, padding, -draft->arguments.length & (alignment - 1));
    text_append(&draft->arguments, bytes, size);
    if (draft->is_sketch) { /* the digest of the members up to this one stands for its spelling */
        text_format(&draft->members, "%s %s", type, name ? name : "");
        return arena_copy(draft->arena, draft->members.chars, draft->members.length + 1);
    }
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

void add_mirror(Draft *draft, int64_t count)
{
    add_index(draft, "mirror", draft->kernel->goes_backward ? count - 1 : 0);
}

const char *add_number(Draft *draft, const char *name, DType type, Scalar value)
{
    const bool is_single = dtype_is_float(type) && type != KILN_F64;
    const float single = is_single ? (float)value.real : 0;
    const size_t size = is_single ? sizeof single : (size_t)dtype_size(type);
    return add_argument(draft, spell(draft, "Held<%s>", type_name(type)), name,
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
    Text text = piece_create(draft);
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
