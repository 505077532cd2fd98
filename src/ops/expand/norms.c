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

static void expand_embed_layer_norm(Expansion *e)
{
    enum { WORDS, SEGMENTS, WORD_TABLE, POSITION_TABLE, SEGMENT_TABLE, GAMMA, BETA, MASK, POSITIONS };
    Value *words = operand(e, WORDS), *positions = operand(e, POSITIONS);
    if (!positions)
        positions = emit_range(e, emit_extent(e, words, 1));
    Value *sum = EMIT(e, "Gather", required_operand(e, WORD_TABLE, "word_embedding"), words);
    sum = emit_add(e, sum, EMIT(e, "Gather", required_operand(e, POSITION_TABLE, "position_embedding"), positions));
    if (operand(e, SEGMENTS))
        sum = emit_add(
            e, sum, EMIT(e, "Gather", required_operand(e, SEGMENT_TABLE, "segment_embedding"), operand(e, SEGMENTS)));
    Value *y = EMIT(e, "LayerNormalization", sum, required_operand(e, GAMMA, "gamma"), operand(e, BETA));
    give(e, 0, with_epsilon(e, y, BERT_EPSILON));
    give(e, 2, sum);
    if (!node_output(e->node, 1))
        return;
    Value *is_word =
        operand(e, MASK) ? emit_with_number(e, "Equal", operand(e, MASK), 1) : EMIT(e, "Less", words, words);
    give(e, 1, with_int(e, EMIT(e, "ReduceSum", emit_cast(e, is_word, KILN_I32), INTS(e, 1)), "keepdims", 0));
    node_output(e->node, 1)->declared.has_rank = true;
    Shape *lengths = &node_output(e->node, 1)->declared.shape;
    if (lengths->rank != 1)
        *lengths = SHAPE(-1);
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
    {"SimplifiedLayerNormalization", 2, 2, " axis epsilon stash_type ", expand_rms_norm, RMS_NORM_OPSET,
     "Without the output for training.", .is_any_domain = true},
    {"SkipGroupNorm", 4, 5, " activation channels_last epsilon groups ", expand_group_norm, GROUP_NORM_OPSET},
    {"SkipLayerNormalization", 3, 5, " epsilon ", expand_skip_layer_norm},
    {"SkipSimplifiedLayerNormalization", 3, 4, " epsilon ", expand_skip_rms_norm, RMS_NORM_OPSET,
     "Without the two outputs for training."},
};

const VendorFamily vendor_norms = {"ONNX Runtime's norms", operators, COUNT_OF(operators)};
