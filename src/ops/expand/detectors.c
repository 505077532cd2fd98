/* The deformable layers of exported detectors, as TensorRT's and MMCV's plug-ins define them. */
#include "ops/expand/expansion.h"

enum { DEFORM_CONV_OPSET = 19 };

/* ---- Deformable convolution ---- */

/* A height and a width, twice over. One number stands for both, and MMDeploy writes each of its paddings twice. */
static Shape pair_attribute(const Expansion *e, const char *name, int64_t fallback)
{
    const Attribute *list = node_attribute(e->node, name, ATTRIBUTE_INTS);
    const bool is_doubled =
        list && list->count == 4 && list->ints[0] == list->ints[1] && list->ints[2] == list->ints[3];
    if (list && list->count != 1 && list->count != 2 && !is_doubled)
        raise_error(KILN_BAD_MODEL, "its attribute %s must have two numbers", name);
    const int64_t height = list ? list->ints[0] : node_int(e->node, name, fallback);
    const int64_t width = list ? list->ints[list->count - 1] : height;
    return SHAPE(height, width, height, width);
}

static void give_deform_conv(Expansion *e, Value *y)
{
    const Node *node = e->node;
    const Shape strides = pair_attribute(e, "stride", 1), pads = pair_attribute(e, "padding", 0);
    const Shape dilations = pair_attribute(e, "dilation", 1);
    with_ints(e, y, "strides", strides.dims, 2);
    with_ints(e, y, "pads", pads.dims, 4);
    with_ints(e, y, "dilations", dilations.dims, 2);
    with_int(e, y, "group", node_int(node, "group", node_int(node, "groups", 1)));
    with_int(e, y, "offset_group", node_int(node, "deformable_group", node_int(node, "deform_groups", 1)));
    give(e, 0, y);
}

static void expand_deform_conv(Expansion *e)
{
    enum { X, OFFSETS, WEIGHTS, BIAS };
    give_deform_conv(e,
                     EMIT(e, "DeformConv", operand(e, X), operand(e, WEIGHTS), operand(e, OFFSETS), operand(e, BIAS)));
}

static void expand_modulated_deform_conv(Expansion *e)
{
    enum { X, OFFSETS, MASK, WEIGHTS, BIAS };
    give_deform_conv(e, EMIT(e, "DeformConv", operand(e, X), operand(e, WEIGHTS), operand(e, OFFSETS), operand(e, BIAS),
                             operand(e, MASK)));
}

/* ---- Multi-scale deformable attention ---- */

/* The two pixels on either side of each point, along one axis of its level. They make a new last axis. */
typedef struct Neighbours {
    Value *indices, *weights; /* a pixel outside has an index inside, and no weight */
} Neighbours;

static Neighbours neighbours(Expansion *e, Value *fractions, Value *extents)
{
    Value *last = INTS(e, -1), *extent = emit_cast(e, EMIT(e, "Reshape", extents, INTS(e, -1, 1, 1)), KILN_F32);
    Value *place = EMIT(e, "Mul", EMIT(e, "Unsqueeze", fractions, last), extent);
    place = emit_with_number(e, "Sub", place, 0.5);
    Value *pixels = emit_add(e, EMIT(e, "Floor", place), emit_cast(e, INTS(e, 0, 1), KILN_F32));
    Value *zero = emit_number(e, KILN_F32, 0), *one = emit_number(e, KILN_F32, 1);
    Value *weights = EMIT(e, "Sub", one, EMIT(e, "Abs", EMIT(e, "Sub", place, pixels)));
    Value *is_inside = EMIT(e, "LessOrEqual", zero, pixels);
    is_inside = EMIT(e, "And", is_inside, EMIT(e, "Less", pixels, extent));
    Value *indices = emit_cast(e, EMIT(e, "Where", is_inside, pixels, zero), KILN_I64);
    return (Neighbours){indices, EMIT(e, "Where", is_inside, weights, zero)};
}

/* Values are [batch, pixels of all levels, heads, size], and points [batch, queries, heads, levels, points, 2].
 * All levels are read by one Gather, so that the sampling and its sum become one kernel. */
static void expand_deformable_attention(Expansion *e)
{
    enum { VALUES, LEVEL_SHAPES, LEVEL_STARTS, POINTS, WEIGHTS };
    Value *values = operand(e, VALUES), *points = emit_cast(e, operand(e, POINTS), KILN_F32);
    Value *shapes = emit_cast(e, operand(e, LEVEL_SHAPES), KILN_I64), *widths = emit_pick(e, shapes, 1, 1);
    const Neighbours x = neighbours(e, emit_pick(e, points, 5, 0), widths);
    Value *heights = emit_pick(e, shapes, 1, 0);
    const Neighbours y = neighbours(e, emit_pick(e, points, 5, 1), heights);

    /* From here on the axes are [batch, queries, heads, levels, points, 2 rows, 2 columns]. */
    Value *as_rows = INTS(e, 6), *as_columns = INTS(e, 5), *by_level = INTS(e, -1, 1, 1, 1);
    Value *row = EMIT(e, "Unsqueeze", y.indices, as_rows);
    Value *pixel = EMIT(e, "Mul", row, EMIT(e, "Reshape", widths, by_level));
    pixel = emit_add(e, pixel, EMIT(e, "Unsqueeze", x.indices, as_columns));
    pixel = emit_add(e, pixel, EMIT(e, "Reshape", emit_cast(e, operand(e, LEVEL_STARTS), KILN_I64), by_level));
    Value *image = EMIT(e, "Reshape", emit_range(e, emit_extent(e, values, 0)), INTS(e, -1, 1, 1, 1, 1, 1, 1));
    pixel = emit_add(e, pixel, EMIT(e, "Mul", image, emit_extent(e, values, 1)));
    Value *heads = emit_extent(e, values, 2), *head = EMIT(e, "Reshape", emit_range(e, heads), INTS(e, -1, 1, 1, 1, 1));
    Value *table = with_int(e, EMIT(e, "Flatten", values), "axis", 3);
    Value *read = emit_cast(e, EMIT(e, "Gather", table, emit_add(e, EMIT(e, "Mul", pixel, heads), head)), KILN_F32);

    Value *weight = EMIT(e, "Unsqueeze", emit_cast(e, operand(e, WEIGHTS), KILN_F32), INTS(e, 5, 6));
    weight = EMIT(e, "Mul", weight, EMIT(e, "Unsqueeze", y.weights, as_rows));
    weight = EMIT(e, "Mul", weight, EMIT(e, "Unsqueeze", x.weights, as_columns));
    Value *terms = EMIT(e, "Mul", read, EMIT(e, "Unsqueeze", weight, INTS(e, 7)));
    Value *sums = with_int(e, EMIT(e, "ReduceSum", terms, INTS(e, 3, 4, 5, 6)), "keepdims", 0);
    give(e, 0, emit_cast(e, sums, values->type));
}

#define PLUGIN_ATTRIBUTES " plugin_namespace plugin_version "
#define DEFORM_ATTRIBUTES \
    PLUGIN_ATTRIBUTES "bias deform_groups deformable_group dilation group groups im2col_step padding stride "

static const Vendor operators[] = {
    {"MMCVDeformConv2d", 3, 4, DEFORM_ATTRIBUTES, expand_deform_conv, DEFORM_CONV_OPSET, .is_any_domain = true},
    {"MMCVModulatedDeformConv2d", 4, 5, DEFORM_ATTRIBUTES, expand_modulated_deform_conv, DEFORM_CONV_OPSET,
     .is_any_domain = true},
    {"ModulatedDeformConv2d", 4, 5, DEFORM_ATTRIBUTES, expand_modulated_deform_conv, DEFORM_CONV_OPSET,
     .is_any_domain = true},
    {"MultiscaleDeformableAttnPlugin_TRT", 5, 5, PLUGIN_ATTRIBUTES, expand_deformable_attention, .is_any_domain = true},
};

const VendorFamily vendor_detectors = {"Deformable plug-ins", operators, COUNT_OF(operators)};
