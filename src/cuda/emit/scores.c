#include "cuda/emit/scores.h"

const Operand *attention_part(const Kernel *kernel, AttentionPart part)
{
    const int which =
        (kernel->kind == KERNEL_SURVEY ? survey_operand : attention_operand)(&kernel->attr.attention, part);
    return which < 0 ? NULL : &kernel->operands[which];
}

/* Emits what it takes to spell the offset of element `index` among some axes of an operand. */
static const char *offset_among(Draft *draft, const Operand *operand, int first, int end, const char *index)
{
    const Operand part = merged_axes(operand, first, end);
    if (part.shape.rank == 1 && part.access.strides[0] == 1)
        return index;
    const char *name = arena_format(draft->arena, "%s%d_", index, (int)(operand - draft->kernel->operands));
    EMIT(draft, "    Index %s = %s;\n", name, index);
    return emit_offset(draft, &part, name);
}

/* Declares `name`, the address at which a part has the elements of `head` and `query`. */
static void emit_row(Draft *draft, const char *name, const Operand *operand, int query_axis, int key_axis)
{
    const char *head = offset_among(draft, operand, 0, query_axis, "head"),
               *query = offset_among(draft, operand, query_axis, key_axis, "query");
    EMIT(draft, "    const char *%s = %s + i64(%s + %s) * %d;\n", name,
         add_address(draft, NULL, operand->buffer, operand->type, operand->access.offset), head, query,
         dtype_size(operand->type));
}

/* The same for a part with the axes of the kernel's space, and returns how far apart the elements of that row lie. */
static int64_t emit_plain_row(Draft *draft, const char *name, const Operand *operand)
{
    const int last = (int)operand->shape.rank - 1;
    const Operand heads = {.shape = draft->kernel->space, .access = operand->access};
    Operand merged = merged_axes(&heads, 0, last - 1); /* a survey's operands are broadcast to its space */
    const char *number = arena_format(draft->arena, "%s_head", name);
    EMIT(draft, "    Index %s = head;\n", number);
    const char *head = emit_offset(draft, &merged, number);
    EMIT(draft, "    const char *%s = %s + i64(%s + query * %s) * %d;\n", name,
         add_address(draft, NULL, operand->buffer, operand->type, operand->access.offset), head,
         add_index(draft, NULL, operand->access.strides[last - 1]), dtype_size(operand->type));
    return operand->access.strides[last];
}

static const char *stride_text(Draft *draft, int64_t stride)
{
    return stride == 1 ? "1" : add_index(draft, NULL, stride);
}

static void emit_band(Draft *draft, const Operand *band)
{
    const AttentionForm *form = &draft->kernel->attr.attention;
    EMIT(draft, "DEVICE int2 band_of(const Arguments &args, Index head, Index query)\n{\n");
    const char *step = stride_text(draft, emit_plain_row(draft, "band", band));
    EMIT(draft, "    return {load<I32>(band, 0), load<I32>(band, %s)};\n}\n\n", step);
    add_number(draft, "outside", KILN_F32, (Scalar){.real = form->outside});
}

void emit_masks(Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    const AttentionForm *form = &kernel->attr.attention;
    const Operand *mask = attention_part(kernel, PART_MASK), *keep = attention_part(kernel, PART_KEEP),
                  *band = attention_part(kernel, PART_BAND);
    if (band)
        emit_band(draft, band);
    EMIT(draft, "struct Mask {\n    bool keeps;\n    float added;\n};\n\n"
                "DEVICE Mask mask_at(const Arguments &args, Index head, Index query, Index key)\n{\n"
                "    Mask mask = {true, -0.0F};\n");
    if (mask) {
        const char *step = stride_text(draft, emit_plain_row(draft, "masks", mask));
        EMIT(draft, "    mask.added = load<%s>(masks, key * %s);\n", type_name(mask->type), step);
    }
    if (keep) {
        const char *step = stride_text(draft, emit_plain_row(draft, "keeps", keep));
        EMIT(draft, "    mask.keeps = load<Bool>(keeps, key * %s);\n", step);
    }
    if (band)
        EMIT(draft,
             "    const int2 band = band_of(args, head, query);\n"
             "    if (key < band.x || key >= band.y)\n        mask = {%s, %sargs.outside};\n",
             form->drops_product ? "false" : "mask.keeps", form->drops_mask ? "" : "mask.added + ");
    EMIT(draft, "    return mask;\n}\n\n");
}

static void emit_biases(Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    const int64_t queries = from_last(&kernel->space, 1), keys = from_last(&kernel->operands[1].shape, 1);
    EMIT(draft, "DEVICE float bias_at(const Arguments &args, Index head, Index query, Index key)\n{\n"
                "    float sum = -0.0F;\n");
    for (int part = PART_BIAS; part <= PART_SECOND_BIAS; part++) {
        const Operand *bias = attention_part(kernel, part);
        if (!bias)
            continue;
        const int key_axis = axis_spanning(&bias->shape, keys);
        const char *row = part == PART_BIAS ? "first" : "second";
        emit_row(draft, row, bias, axis_spanning(&bias->shape, queries * keys), key_axis);
        const char *key = offset_among(draft, bias, key_axis, (int)bias->shape.rank, "key");
        EMIT(draft, "    sum += load<%s>(%s, %s);\n", type_name(bias->type), row, key);
    }
    EMIT(draft, "    return sum;\n}\n\n");
}

static void emit_sights(Draft *draft, const Operand *survey)
{
    define(draft, "HAS_SURVEY", survey != NULL);
    add_index(draft, "chunk_shift", chunk_shift(from_last(&draft->kernel->operands[1].shape, 1)));
    EMIT(draft, "struct alignas(16) Sight {\n    int first, end;\n    u32 seen, marked;\n};\n\n"
                "DEVICE Sight sight_of(const Arguments &args, Index head, Index query)\n{\n");
    if (survey) {
        emit_plain_row(draft, "sight", survey);
        EMIT(draft, "    return global<Sight>(sight);\n}\n\n");
    } else {
        EMIT(draft, "    return {0, int(args.keys), ~0U, %s};\n}\n\n",
             draft->kernel->attr.attention.parts & ((1 << PART_BIAS) - 1) ? "~0U" : "0");
    }
}

void emit_scores(Draft *draft)
{
    const Kernel *kernel = draft->kernel;
    const AttentionForm *form = &kernel->attr.attention;
    emit_masks(draft);
    emit_biases(draft);
    emit_sights(draft, attention_part(kernel, PART_SURVEY));
    add_number(draft, "scale", KILN_F32, (Scalar){.real = form->scale});
    EMIT(draft, "DEVICE float capped(const Arguments &args, float dot)\n{\n");
    if (form->cap != 0)
        EMIT(draft, "    return %s * %s(dot * args.scale);\n}\n\n",
             add_number(draft, "cap", KILN_F32, (Scalar){.real = form->cap}),
             kernel->operands[0].type == KILN_F32 ? "tanhf" : "scalar::quick_tanh");
    else
        EMIT(draft, "    return dot * args.scale;\n}\n\n");
    EMIT(draft, "DEVICE float masked_score(const Arguments &args, Index head, Index query, Index key, float dot)\n{\n"
                "    const Mask mask = mask_at(args, head, query, key);\n"
                "    const float product = capped(args, dot) + bias_at(args, head, query, key);\n"
                "    return __fadd_rn(mask.keeps ? product : 0, mask.added);\n}\n\n");
}
