#include "cuda/emit/scores.h"

#include <inttypes.h>

static const char *const PART_NAMES[PART_COUNT] = {"MASK", "KEEP", "BAND", "BIAS", "SECOND_BIAS", "SURVEY"};
static const char *const PART_TYPES[PART_COUNT] = {"Masks", "Keeps", "Bands", "Biases", "SecondBiases", "Sights"};

const Operand *attention_part(const Kernel *kernel, AttentionPart part)
{
    const AttentionForm *form = &kernel->attr.attention;
    const int which = kernel->kind == KERNEL_SURVEY ? survey_operand(form, part) : attention_operand(form, part);
    return which < 0 ? NULL : &kernel->operands[which];
}

static int64_t key_count(const Kernel *kernel)
{
    return kernel->kind == KERNEL_SURVEY ? kernel->attr.attention.keys : from_last(&kernel->operands[1].shape, 1);
}

/* A part's axes, in three groups. */
typedef struct PartAxes {
    Operand heads, queries, keys;
} PartAxes;

static PartAxes axes_of(const Kernel *kernel, AttentionPart part)
{
    Operand operand = *attention_part(kernel, part);
    const int rank = (int)operand.shape.rank;
    int query_axis = rank - 2, key_axis = rank - 1;
    if (part == PART_BIAS || part == PART_SECOND_BIAS) {
        query_axis = axis_spanning(&operand.shape, from_last(&kernel->space, 1) * key_count(kernel));
        key_axis = axis_spanning(&operand.shape, key_count(kernel));
    } else {
        for (int axis = 0; axis < key_axis; axis++) /* those of a survey are broadcast */
            operand.shape.dims[axis] = kernel->space.dims[axis];
    }
    return (PartAxes){merged_axes(&operand, 0, query_axis), merged_axes(&operand, query_axis, key_axis),
                      merged_axes(&operand, key_axis, rank)};
}

/* Whether an even key and the next lie side by side, and can be loaded together. */
static bool lies_in_pairs(const Operand *operand, const PartAxes *axes)
{
    const int inner = (int)axes->keys.shape.rank - 1;
    if (inner < 0 || axes->keys.access.strides[inner] != 1 || axes->keys.shape.dims[inner] % 2 ||
        operand->access.offset % 2)
        return false;
    int odd_strides = 0;
    for (int axis = 0; axis < operand->shape.rank; axis++)
        odd_strides += operand->access.strides[axis] % 2 != 0;
    return odd_strides == 1;
}

static bool repeats_in_pairs(const PartAxes *axes)
{
    const int inner = (int)axes->keys.shape.rank - 1;
    return inner >= 0 && !axes->keys.access.strides[inner] && axes->keys.shape.dims[inner] % 2 == 0;
}

static bool has_whole_tiles(const Kernel *kernel, int64_t tile_keys)
{
    return tile_keys && attention_part(kernel, PART_BIAS) && key_count(kernel) % tile_keys == 0;
}

/* Each lane's keys lie a multiple of 8 apart, and must not carry into the next row of a window sooner than the others'.
 */
static bool adds_up(const Operand *keys, int64_t tile_keys)
{
    const int64_t side = keys->shape.dims[1];
    return keys->shape.rank == 1 ||
           (keys->shape.rank == 2 && side % 8 == 0 && (tile_keys % side == 0 || side % tile_keys == 0));
}

static void emit_key_offset(Draft *draft, const Operand *keys, bool fixes_windows)
{
    EMIT(draft, "    static DEVICE Index offset(const Arguments &args, Index key)\n    {\n    Index sum = 0;\n");
    for (int axis = (int)keys->shape.rank - 1; axis >= 0; axis--) {
        const int64_t extent = keys->shape.dims[axis], stride = keys->access.strides[axis];
        if (!axis)
            EMIT(draft, "    const Index i0 = key;\n");
        else if (fixes_windows)
            EMIT(draft, "    const Index i%d = u32(key) %% %" PRId64 ";\n    key = u32(key) / %" PRId64 ";\n", axis,
                 extent, extent);
        else
            EMIT(draft, "    const Index i%d = peel(key, %s);\n", axis, add_extent(draft, NULL, extent));
        if (stride)
            EMIT(draft, "    sum += i%d * %s;\n", axis, stride == 1 ? "1" : add_index(draft, NULL, stride));
    }
    EMIT(draft, "    return sum;\n    }\n");
}

static void emit_part(Draft *draft, AttentionPart part, int64_t tile_keys)
{
    const Operand *operand = attention_part(draft->kernel, part);
    define(draft, arena_format(draft->arena, "HAS_%s", PART_NAMES[part]), operand != NULL);
    if (!operand) {
        EMIT(draft, "using %s = void;\n", PART_TYPES[part]);
        return;
    }
    const PartAxes axes = axes_of(draft->kernel, part);
    EMIT(draft,
         "struct %s {\n    using Type = %s;\n    static constexpr bool LIES_IN_PAIRS = %d, REPEATS_IN_PAIRS = %d, "
         "ADDS_UP = %d;\n",
         PART_TYPES[part], type_name(operand->type), lies_in_pairs(operand, &axes), repeats_in_pairs(&axes),
         has_whole_tiles(draft->kernel, tile_keys) && adds_up(&axes.keys, tile_keys));
    EMIT(draft, "    static DEVICE const char *row(const Arguments &args, Index head, Index query)\n    {\n");
    const char *head = emit_offset(draft, &axes.heads, "head"), *query = emit_offset(draft, &axes.queries, "query");
    EMIT(draft, "    return %s + i64(%s + %s) * SIZE<Type>;\n    }\n",
         add_address(draft, NULL, operand->buffer, operand->type, operand->access.offset), head, query);
    emit_key_offset(draft, &axes.keys, tile_keys > 0);
    EMIT(draft, "};\n\n");
}

void emit_scores(Draft *draft, int64_t tile_keys)
{
    const Kernel *kernel = draft->kernel;
    const AttentionForm *form = &kernel->attr.attention;
    for (int part = 0; part < PART_COUNT; part++)
        emit_part(draft, part, tile_keys);
    define(draft, "HAS_WHOLE_TILES", has_whole_tiles(kernel, tile_keys));
    define(draft, "ZEROES_HIDDEN_ROWS", form->zero_rows == ZERO_HIDDEN_ROWS);
    define(draft, "ZEROES_NAN_ROWS", form->zero_rows == ZERO_NAN_ROWS);
    define(draft, "HAS_CAP", form->cap != 0);
    define(draft, "ROUNDS_CAP", dtype_size(kernel->operands[0].type) <= 2);
    define(draft, "BAND_DROPS_PRODUCT", form->drops_product);
    define(draft, "BAND_DROPS_MASK", form->drops_mask);
    add_index(draft, "keys", key_count(kernel));
    add_index(draft, "chunk_shift", chunk_shift(key_count(kernel)));
    add_number(draft, "scale", KILN_F32, (Scalar){.real = form->scale});
    add_number(draft, "cap", KILN_F32, (Scalar){.real = form->cap});
    add_number(draft, "outside", KILN_F32, (Scalar){.real = form->outside});
    EMIT(draft, "#include \"scores.cuh\"\n\n");
}
