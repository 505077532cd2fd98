/* Writes fused attention, for tensor cores or plain. */
#include "cuda/steps.h"

enum { QUERIES, KEYS, VALUES, BIAS, KEEP };
enum { PLAIN_QUERIES = 16, PLAIN_KEYS = 32 };

static bool is_aligned(const Operand *operand, int64_t elements)
{
    const int last = (int)operand->shape.rank - 1;
    bool aligned = operand->access.strides[last] == 1 && operand->access.offset % elements == 0 &&
                   operand->shape.dims[last] % elements == 0;
    for (int axis = 0; axis < last; axis++)
        aligned &= operand->access.strides[axis] >= 0 && operand->access.strides[axis] % elements == 0;
    return aligned && operand->access.strides[last - 1] < 1 << 22;
}

bool attention_wants_copy(const Plan *plan, const Kernel *kernel, int operand, const Route *route, Access *layout)
{
    (void)plan, (void)route;
    *layout = access_dense(&kernel->operands[operand].shape);
    return operand < BIAS && !is_aligned(&kernel->operands[operand], 8);
}

static void emit_rows(Draft *draft, int which, const char *name)
{
    const Operand *operand = &draft->kernel->operands[which];
    const int last = (int)operand->shape.rank - 1, size = dtype_size(operand->type);
    const Operand heads = merged_axes(operand, 0, last - 1);
    const char *pitch =
        add_index(draft, arena_format(draft->arena, "%s_pitch", name), operand->access.strides[last - 1] * size);
    add_index(draft, arena_format(draft->arena, "%s_step", name), operand->access.strides[last]);
    EMIT(draft, "DEVICE const char *%s_row(const Arguments &args, Index head, Index row)\n{\n", name);
    const char *offset = emit_offset(draft, &heads, "head");
    EMIT(draft, "    return %s + i64(%s) * %d + i64(row) * %s;\n}\n\n",
         add_address(draft, NULL, operand->buffer, operand->type, operand->access.offset), offset, size, pitch);
}

static void emit_masks(Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    EMIT(draft, "DEVICE float masked_score(const Arguments &args, Index head, Index query, Index key, float "
                "product)\n{\n    float score = __fmul_rn(product, args.scale);\n");
    for (int which = kernel->operand_count - 1; which >= BIAS; which--) {
        const Operand *mask = &kernel->operands[which];
        const int last = (int)mask->shape.rank - 1;
        const Operand heads = merged_axes(mask, 0, last - 1);
        EMIT(draft, "    {\n    Index which = head;\n    const Index at0 = query, at1 = key;\n");
        const char *of_head = emit_offset(draft, &heads, "which"),
                   *within = offset_text(draft, &(Axes){.prefix = "at"}, 0, 2, mask->access.strides + last - 1);
        EMIT(draft, "    const auto mask = load<%s>(%s, %s + %s);\n    score = %s;\n    }\n", type_name(mask->type),
             add_address(draft, NULL, mask->buffer, mask->type, mask->access.offset), of_head, within,
             which == KEEP ? "mask ? score : 0" : "score + mask");
    }
    EMIT(draft, "    return score;\n}\n\n");
}

/* As few steps as the registers allow, as even as they can be. The later variants are all the sizes. */
static int keys_in_step(const Gpu *gpu, int64_t keys, int64_t largest_head, int variant)
{
    const int on_hopper = largest_head <= 64 ? 104 : largest_head <= 192 ? 64 : 32;
    const int most = gpu->is_hopper ? on_hopper : largest_head <= 64 ? 80 : 32;
    const int64_t even = round_up(ceil_div(keys, ceil_div(keys, most)), 16);
    return (int)min_i64(most, variant ? round_up(most, 16) - 16L * (variant - 1) : even);
}

static bool shape_for_tensor_cores(Draft *draft, int variant, int64_t depth, int64_t width)
{
    enum { TILE = 128, PANEL = 128, HALF_OF_SHARED = 113 << 10 };
    const Kernel *kernel = draft->kernel;
    const DType type = kernel->operands[QUERIES].type, half = type == KILN_BF16 ? KILN_BF16 : KILN_F16;
    const int64_t keys = keys_in_step(draft->gpu, from_last(&kernel->operands[KEYS].shape, 1), max_i64(depth, width),
                                      variant),
                  size = dtype_size(type);
    const int64_t depth_panels = ceil_div(depth * size, PANEL), width_panels = ceil_div(2 * width, PANEL);
    const int64_t values = round_up(keys, 16);
    draft->template = "attention.cu";
    draft->threads = 256;
    draft->shared_bytes = (int)(2 * PANEL * (depth_panels * (TILE + keys) + width_panels * values) +
                                (size == 1 ? values * width_panels * 64 : 16));
    const int together = draft->shared_bytes <= HALF_OF_SHARED && width_panels == 1 ? 2 : 1;
    const int64_t tiles = ceil_div(from_last(&kernel->space, 1), TILE),
                  items = shape_span(&kernel->space, 0, kernel->space.rank - 2) * tiles;
    draft->blocks = min_i64(items, (int64_t)together * draft->gpu->multiprocessors);
    bool is_wide = true;
    for (int which = QUERIES; which <= VALUES; which++)
        is_wide &= is_aligned(&kernel->operands[which], 16 / size);
    define(draft, "COPY", is_wide ? 16 : 8);
    define(draft, "BLOCKS_TOGETHER", together);
    define(draft, "HAS_MASK", kernel->operand_count > BIAS || !(kernel->attr.attention.scale > 0));
    define_type(draft, "Half", half);
    text_format(&draft->constants, "#define IS_HOPPER %d\n", draft->gpu->is_hopper);
    define_mma(draft, type, (int)keys);
    text_format(&draft->constants, "#define HALF_KIND \"%s\"\n", mma_kind(half));
    add_index(draft, "items", items);
    add_extent(draft, "query_tiles", tiles);
    write_epilogue(draft, 8, 0);
    return keys > 0;
}

static bool shape_plainly(Draft *draft, int variant, int64_t depth, int64_t width)
{
    const Shape *space = &draft->kernel->space;
    const int64_t tiles = ceil_div(from_last(space, 1), PLAIN_QUERIES);
    draft->template = "plain_attention.cu";
    draft->threads = 128;
    draft->shared_bytes = (int)((PLAIN_QUERIES + PLAIN_KEYS) * (max_i64(depth, width) | 1) * sizeof(float));
    draft->blocks = shape_span(space, 0, space->rank - 2) * tiles;
    add_extent(draft, "query_tiles", tiles);
    write_epilogue(draft, 1, 0);
    return variant == 0;
}

bool write_attention(Draft *draft, int variant)
{
    const Kernel *kernel = draft->kernel;
    const Shape *keys = &kernel->operands[KEYS].shape;
    const int64_t depth = from_last(keys, 0), width = from_last(&kernel->space, 0);
    /* Other GPUs may have only 99 KB of shared memory. */
    const bool has_tensor_cores = (draft->gpu->is_hopper || max_i64(depth, width) <= 128) &&
                                  uses_tensor_cores(draft->plan, kernel, draft->gpu->route);
    /* What fits one plain tile would leave nearly all of a tensor-core tile empty. */
    const bool is_tiny = from_last(&kernel->space, 1) <= PLAIN_QUERIES && from_last(keys, 1) <= PLAIN_KEYS;
    const bool is_plain = !has_tensor_cores || (is_tiny && variant == 0);
    if (!(is_plain ? shape_plainly(draft, variant, depth, width)
                   : shape_for_tensor_cores(draft, variant - is_tiny, depth, width)))
        return false;
    define_type(draft, "In", kernel->operands[QUERIES].type);
    define(draft, "DEPTH", depth);
    define(draft, "WIDTH", width);
    define(draft, "NAN_ROWS_ARE_ZERO", kernel->attr.attention.nan_rows_are_zero);
    define(draft, "SHARED_BYTES", draft->shared_bytes);
    add_index(draft, "queries", from_last(&kernel->space, 1));
    add_index(draft, "keys", from_last(keys, 1));
    add_number(draft, "scale", KILN_F32, (Scalar){.real = kernel->attr.attention.scale});
    emit_rows(draft, QUERIES, "query");
    emit_rows(draft, KEYS, "key");
    emit_rows(draft, VALUES, "value");
    emit_masks(draft);
    return true;
}
