#include "onnx/nbits.h"

#include <string.h>

#include "graph/rewrite.h"

enum { X, CODES, SCALES, ZERO_POINTS, ORDER, BIAS };

/* Each of `columns` rows of `packed` has fields of `bits`, the first in the low bits. The result is transposed. If it
 * is signed, the middle of the fields' range becomes zero. */
static Tensor unpacked(Arena *arena, const Tensor *packed, int bits, int64_t rows, int64_t columns, bool is_signed)
{
    const DType bytes = is_signed ? KILN_I8 : KILN_U8, nibbles = is_signed ? KILN_I4 : KILN_U4;
    const Tensor result = tensor_create(arena, bits == 8 ? bytes : nibbles, &SHAPE(rows, columns));
    const int64_t pitch = shape_count(&packed->shape) / columns;
    const int mask = (1 << bits) - 1, middle = is_signed ? 1 << (bits - 1) : 0;
    for (int64_t column = 0; column < columns; column++) {
        for (int64_t row = 0; row < rows; row++) {
            const int byte = ((const uint8_t *)packed->data)[column * pitch + row * bits / 8];
            ((uint8_t *)result.data)[row * columns + column] = (byte >> row * bits % 8 & mask) - middle;
        }
    }
    return result;
}

static bool holds(const Tensor *packed, int64_t rows, int64_t columns, int64_t bits)
{
    return packed && packed->type == KILN_U8 && shape_count(&packed->shape) / columns >= ceil_div(rows * bits, 8);
}

bool expand_nbits(Model *model, Graph *graph, Node *node)
{
    const int64_t depth = node_int(node, "K", 0), width = node_int(node, "N", 0), bits = node_int(node, "bits", 4),
                  block = node_int(node, "block_size", 0);
    if (strcmp(node->op_type, "MatMulNBits") != 0 || !node_input(node, X) || node_input(node, ORDER) ||
        min_i64(min_i64(depth, width), block) < 1 || max_i64(max_i64(depth, width), block) > INT32_MAX ||
        (bits != 2 && bits != 4 && bits != 8))
        return false;
    const int64_t blocks = ceil_div(depth, block);
    const Tensor *scales = node_constant(node, SCALES), *zero_points = node_constant(node, ZERO_POINTS);
    if (!holds(node_constant(node, CODES), depth, width, bits) || !scales ||
        shape_count(&scales->shape) != blocks * width ||
        (node_input(node, ZERO_POINTS) && !holds(zero_points, blocks, width, bits)))
        return false;
    Tensor parts[3] = {unpacked(model->arena, node_constant(node, CODES), (int)bits, depth, width, !zero_points),
                       tensor_create(model->arena, scales->type, &SHAPE(blocks, width))};
    if (zero_points)
        parts[2] = unpacked(model->arena, zero_points, (int)bits, blocks, width, false);
    const int count = zero_points ? 3 : 2;
    copy_strided(parts[1].data, &(Access){0, {width, 1}}, scales->data, &(Access){0, {1, blocks}}, &parts[1].shape,
                 dtype_size(scales->type));
    Value *inputs[3], *bias = node_input(node, BIAS);
    for (int i = 0; i < count; i++)
        inputs[i] = graph_add_initializer(model, graph, node->inputs.items[CODES]->name, &parts[i]);
    Value *weights = graph_add_operation(model, graph, node, "DequantizeLinear", inputs[0]->name, inputs, count);
    node_set_int(model, weights->producer, "axis", 0);
    node_set_int(model, weights->producer, "block_size", block);
    node->inputs.items[1] = bias ? bias : weights;
    if (bias)
        node->inputs.items[X] =
            graph_add_operation(model, graph, node, "MatMul", node->name, (Value *[]){node_input(node, X), weights}, 2);
    node->op_type = bias ? "Add" : "MatMul";
    node->inputs.count = 2;
    node->attributes.count = 0;
    return true;
}
