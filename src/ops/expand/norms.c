/* ONNX Runtime's normalizations, with the sums before them. */
#include "ops/expand/expansion.h"

enum { GROUP_NORM_OPSET = 21, RMS_NORM_OPSET = 23 };

static const float BERT_EPSILON = 1e-12F;

static Value *with_epsilon(Expansion *e, Value *norm, float fallback)
{
    return with_float(e, norm, "epsilon", node_float(e->node, "epsilon", fallback));
}

static void expand_skip_layer_norm(Expansion *e)
{
    enum { X, SKIP, GAMMA, BETA, BIAS };
    /* The bias comes first, where it joins the product that made x. */
    Value *sum = emit_add(e, emit_add(e, operand(e, X), operand(e, BIAS)), operand(e, SKIP));
    Value *y = with_epsilon(e, EMIT(e, "LayerNormalization", sum, operand(e, GAMMA), operand(e, BETA)), BERT_EPSILON);
    give(e, 0, y);
    if (node_output(e->node, 1) || node_output(e->node, 2)) {
        give(e, 1, further_output(e, y));
        give(e, 2, further_output(e, y));
    }
    give(e, 3, sum);
}

static void expand_skip_rms_norm(Expansion *e)
{
    enum { X, SKIP, GAMMA, BIAS };
    Value *sum = emit_add(e, emit_add(e, operand(e, X), operand(e, BIAS)), operand(e, SKIP));
    give(e, 0, with_epsilon(e, EMIT(e, "RMSNormalization", sum, operand(e, GAMMA)), BERT_EPSILON));
    give(e, 3, sum);
}

static void expand_rms_norm(Expansion *e)
{
    Value *y = EMIT(e, "RMSNormalization", operand(e, 0), operand(e, 1));
    give(e, 0, with_attributes(e, y, " axis epsilon stash_type "));
}

enum { WORDS, SEGMENTS, WORD_TABLE, POSITION_TABLE, SEGMENT_TABLE, GAMMA_OF_EMBEDDING, BETA_OF_EMBEDDING, WORD_MASK };

/* How many words each sequence has; zero if there is no mask. */
static void give_lengths(Expansion *e)
{
    Value *output = node_output(e->node, 1), *mask = operand(e, WORD_MASK);
    if (!output)
        return;
    Value *is_word =
        mask ? emit_with_number(e, "Equal", mask, 1) : EMIT(e, "Less", operand(e, WORDS), operand(e, WORDS));
    give(e, 1, with_int(e, EMIT(e, "ReduceSum", emit_cast(e, is_word, KILN_I32), INTS(e, 1)), "keepdims", 0));
    if (!output->declared.has_rank) /* which tells Attention what kind of mask it is */
        output->declared = (DeclaredShape){true, SHAPE(-1)};
}

/* Gives the floats of a table's rows, or of the whole input if `rows` is null. */
typedef Value *TableReader(Expansion *e, int index, Value *rows);

static void embed(Expansion *e, TableReader *read, Value *positions)
{
    if (!positions)
        positions = emit_range(e, emit_extent(e, operand(e, WORDS), 1));
    Value *sum = read(e, WORD_TABLE, operand(e, WORDS));
    sum = emit_add(e, sum, read(e, POSITION_TABLE, positions));
    if (operand(e, SEGMENTS))
        sum = emit_add(e, sum, read(e, SEGMENT_TABLE, operand(e, SEGMENTS)));
    Value *gamma = read(e, GAMMA_OF_EMBEDDING, NULL), *beta = read(e, BETA_OF_EMBEDDING, NULL);
    give(e, 0, with_epsilon(e, EMIT(e, "LayerNormalization", sum, gamma, beta), BERT_EPSILON));
    give_lengths(e);
    give(e, 2, sum);
}

static Value *read_stored(Expansion *e, int index, Value *rows)
{
    Value *table = required_operand(e, index, "of embeddings or of the norm's weights");
    return rows ? EMIT(e, "Gather", table, rows) : table;
}

/* After the mask come the five scales, and then the five zero points. */
static Value *read_quantized(Expansion *e, int index, Value *rows)
{
    Value *scale = required_operand(e, index + 6, "of a scale");
    return EMIT(e, "DequantizeLinear", read_stored(e, index, rows), scale, operand(e, index + 11));
}

static void expand_embed_layer_norm(Expansion *e)
{
    embed(e, read_stored, operand(e, WORD_MASK + 1));
}

static void expand_quantized_embed_layer_norm(Expansion *e)
{
    embed(e, read_quantized, NULL);
}

static void expand_group_norm(Expansion *e)
{
    enum { X, GAMMA, BETA, SKIP, BIAS };
    const bool has_channels_last = node_int(e->node, "channels_last", 1);
    Value *x = operand(e, X), *skip = operand(e, SKIP);
    if (!has_channels_last && skip)
        raise_error(KILN_UNSUPPORTED, "with a skip it needs channels_last=1");
    if (skip) {
        /* A skip of [N, C] or [N, 1, 1, C] serves every pixel. */
        Value *middle = with_int(e, with_int(e, EMIT(e, "Shape", skip), "start", 1), "end", -1);
        middle = emit_slice(e, CONCAT(e, 0, middle, INTS(e, 1, 1)), 0, INTS(e, 0), INTS(e, 2));
        skip = emit_reshape(e, skip, CONCAT(e, 0, emit_extent(e, skip, 0), middle, emit_extent(e, skip, -1)));
        x = emit_add(e, emit_add(e, x, operand(e, BIAS)), skip);
        give(e, 1, x);
    }
    Value *y = emit_cast(e, has_channels_last ? TRANSPOSE(e, x, 0, 3, 1, 2) : x, operand(e, GAMMA)->type);
    y = with_epsilon(e, EMIT(e, "GroupNormalization", y, operand(e, GAMMA), operand(e, BETA)), 1e-5F);
    with_int(e, y, "num_groups", count_attribute(e, "groups"));
    if (node_int(e->node, "activation", 0))
        y = EMIT(e, "Mul", y, EMIT(e, "Sigmoid", y));
    y = emit_cast(e, y, x->type);
    give(e, 0, has_channels_last ? TRANSPOSE(e, y, 0, 2, 3, 1) : y);
}

static const Vendor operators[] = {
    {"EmbedLayerNormalization", 1, 9, " epsilon mask_index_type ", expand_embed_layer_norm},
    {"GroupNorm", 3, 3, " activation channels_last epsilon groups ", expand_group_norm, GROUP_NORM_OPSET},
    {"QEmbedLayerNormalization", 1, 18, " epsilon ", expand_quantized_embed_layer_norm},
    {"SimplifiedLayerNormalization", 2, 2, " axis epsilon stash_type ", expand_rms_norm, RMS_NORM_OPSET,
     "Without the output for training.", .is_any_domain = true},
    {"SkipGroupNorm", 4, 5, " activation channels_last epsilon groups ", expand_group_norm, GROUP_NORM_OPSET},
    {"SkipLayerNormalization", 3, 5, " epsilon ", expand_skip_layer_norm},
    {"SkipSimplifiedLayerNormalization", 3, 4, " epsilon ", expand_skip_rms_norm, RMS_NORM_OPSET,
     "Without the two outputs for training."},
};

const VendorFamily vendor_norms = {"ONNX Runtime's norms", operators, COUNT_OF(operators)};
