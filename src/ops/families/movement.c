/* Cutting, joining, padding and rearranging. */
#include <inttypes.h>

#include "ops/algebra.h"
#include "ops/indices.h"

static void lower_concat(Op *op)
{
    Prims pieces = {0};
    for (int i = 0; i < op->in_count; i++) {
        /* PyTorch lets a tensor of shape [0] join any other. */
        Prim *piece = op_input_of_rank(op, i, 1, MAX_MODEL_RANK);
        if (!shape_equal(&piece->shape, &SHAPE(0)) || (!pieces.count && i == op->in_count - 1))
            PUSH(op->arena, pieces, piece);
    }
    const int axis = normal_axis(op_required_int(op, "axis"), pieces.items[0]->shape.rank);
    op_output(op, 0, prim_concat(op->p, pieces.items, pieces.count, axis));
}

static void lower_split(Op *op)
{
    Prim *x = op->in[0];
    const int axis = normal_axis(node_int(op->node, "axis", 0), x->shape.rank), count = op->node->outputs.count;
    const int64_t extent = x->shape.dims[axis];
    const Ints sizes = op_ints(op, 1);
    if (sizes.count && sizes.count != count)
        raise_error(KILN_BAD_MODEL, "it has %d sizes for %d outputs", sizes.count, count);
    int64_t start = 0;
    for (int i = 0; i < count; i++) {
        const int64_t size = sizes.count ? sizes.items[i] : min_i64(ceil_div(extent, count), extent - start);
        op_output(op, i, prim_slice(op->p, x, axis, start, size, 1));
        start += size;
    }
    if (start != extent)
        raise_error(KILN_BAD_MODEL, "the sizes add up to %" PRId64 ", but the axis has %" PRId64, start, extent);
}

static int64_t slice_bound(int64_t index, int64_t extent, int64_t lowest, int64_t highest)
{
    return min_i64(max_i64(index < 0 ? index + extent : index, lowest), highest);
}

static void lower_slice(Op *op)
{
    Prim *x = op->in[0];
    const Ints starts = op_ints(op, 1), ends = op_ints(op, 2), axes = op_ints(op, 3), steps = op_ints(op, 4);
    if (ends.count != starts.count || (axes.count && axes.count != starts.count) ||
        (steps.count && steps.count != starts.count))
        raise_error(KILN_BAD_MODEL, "starts, ends, axes and steps differ in length");
    for (int i = 0; i < starts.count; i++) {
        const int axis = normal_axis(axes.count ? axes.items[i] : i, x->shape.rank);
        const int64_t extent = x->shape.dims[axis];
        const int64_t step = steps.count ? min_i64(max_i64(steps.items[i], -extent - 1), extent + 1) : 1;
        if (!step)
            raise_error(KILN_BAD_MODEL, "a step is zero");
        const int backward = step < 0;
        const int64_t start = slice_bound(starts.items[i], extent, 0, extent - backward);
        const int64_t end = slice_bound(ends.items[i], extent, -backward, extent - backward);
        const int64_t count = backward ? ceil_div(start - end, -step) : ceil_div(end - start, step);
        x = prim_slice(op->p, x, axis, start, max_i64(count, 0), step);
    }
    op_output(op, 0, x);
}

typedef enum PadMode { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP } PadMode;

static Prim *pad_from_itself(Program *p, Prim *x, int axis, int64_t before, int64_t after, PadMode mode)
{
    x = pad_axis(p, x, axis, min_i64(before, 0), min_i64(after, 0), prim_number(p, x->type, 0));
    before = max_i64(before, 0);
    const int64_t extent = x->shape.dims[axis], total = checked_add(checked_add(extent, before), max_i64(after, 0));
    const int64_t period = max_i64(1, mode == PAD_WRAP ? extent : 2 * extent - 2);
    Prim *index = counting(p, KILN_I64, total, 0, 1);
    if (mode == PAD_EDGE)
        return take(p, x, with_integer(p, SCALAR_MAX, with_integer(p, SCALAR_SUB, index, before), 0), axis);
    index = with_integer(p, SCALAR_REM, with_integer(p, SCALAR_ADD, index, period - before % period), period);
    if (mode == PAD_REFLECT)
        index = prim_binary(p, SCALAR_MIN, index, subtract_from(p, (double)period, index));
    return take(p, x, index, axis);
}

static void lower_pad(Op *op)
{
    static const char *const modes[] = {"constant", "reflect", "edge", "wrap", NULL};
    Program *p = op->p;
    Prim *x = op->in[0];
    const PadMode mode = op_choice(op, "mode", modes);
    const Ints pads = op_ints(op, 1), axes = op_ints(op, 3);
    const int count = op_input(op, 3) ? axes.count : (int)x->shape.rank;
    if (pads.count != 2 * count)
        raise_error(KILN_BAD_MODEL, "it has %d pads for %d axes", pads.count, count);
    const bool has_fill = op_input(op, 2) && shape_count(&op->in[2]->shape);
    Prim *fill = has_fill ? op_scalar(op, 2) : prim_number(p, x->type, 0);
    for (int i = 0; i < count; i++) {
        const int axis = normal_axis(axes.count ? axes.items[i] : i, x->shape.rank);
        const int64_t before = pads.items[i], after = pads.items[count + i];
        x = mode == PAD_CONSTANT ? pad_axis(p, x, axis, before, after, fill)
                                 : pad_from_itself(p, x, axis, before, after, mode);
    }
    op_output(op, 0, x);
}

static void lower_center_crop_pad(Op *op)
{
    Prim *x = op->in[0];
    const Ints axes = op_attribute_ints(op, "axes");
    const Shape wanted = op_shape(op, 1);
    if (wanted.rank != (axes.count ? axes.count : x->shape.rank))
        raise_error(KILN_BAD_MODEL, "the shape %s does not have one extent for each axis", shape_text(&wanted).chars);
    for (int i = 0; i < wanted.rank; i++) {
        const int axis = normal_axis(axes.count ? axes.items[i] : i, x->shape.rank);
        const int64_t change = wanted.dims[i] - x->shape.dims[axis];
        x = pad_axis(op->p, x, axis, change / 2, change - change / 2, prim_number(op->p, x->type, 0));
    }
    op_output(op, 0, x);
}

static void lower_tile(Op *op)
{
    Prim *x = op->in[0];
    const Shape repeats = op_shape(op, 1);
    if (repeats.rank != x->shape.rank)
        raise_error(KILN_BAD_MODEL, "it has %d repeats for rank %d", (int)repeats.rank, (int)x->shape.rank);
    for (int axis = 0; axis < repeats.rank; axis++) {
        const Shape apart = shape_insert(x->shape, axis, repeats.dims[axis]);
        const Shape joined = shape_with(x->shape, axis, checked_mul(x->shape.dims[axis], repeats.dims[axis]));
        x = reshape_to(op->p, prim_broadcast(op->p, unsqueeze(op->p, x, axis), &apart), joined);
    }
    op_output(op, 0, x);
}

static bool has_channels_outermost(const Op *op)
{
    static const char *const modes[] = {"DCR", "CRD", NULL};
    return op_choice(op, "mode", modes);
}

static void lower_depth_to_space(Op *op)
{
    Prim *x = op_input_of_rank(op, 0, 4, 4);
    const int64_t size = op_count(op, "blocksize", 0), n = x->shape.dims[0], h = x->shape.dims[2], w = x->shape.dims[3];
    const int64_t c = divide_evenly(x->shape.dims[1], "the channels", size * size, "blocksize squared");
    if (has_channels_outermost(op))
        x = prim_transpose(op->p, reshape_to(op->p, x, SHAPE(n, c, size, size, h, w)), (int[]){0, 1, 4, 2, 5, 3});
    else
        x = prim_transpose(op->p, reshape_to(op->p, x, SHAPE(n, size, size, c, h, w)), (int[]){0, 3, 4, 1, 5, 2});
    op_output(op, 0, reshape_to(op->p, x, SHAPE(n, c, h * size, w * size)));
}

static void lower_space_to_depth(Op *op)
{
    Prim *x = op_input_of_rank(op, 0, 4, 4);
    const int64_t size = op_count(op, "blocksize", 0), n = x->shape.dims[0], c = x->shape.dims[1];
    const int64_t h = divide_evenly(x->shape.dims[2], "the height", size, "blocksize");
    const int64_t w = divide_evenly(x->shape.dims[3], "the width", size, "blocksize");
    x = reshape_to(op->p, x, SHAPE(n, c, h, size, w, size));
    x = prim_transpose(op->p, x, has_channels_outermost(op) ? (int[]){0, 1, 3, 5, 2, 4} : (int[]){0, 3, 5, 1, 2, 4});
    op_output(op, 0, reshape_to(op->p, x, SHAPE(n, c * size * size, h, w)));
}

static void lower_trilu(Op *op)
{
    Program *p = op->p;
    Prim *x = op_input_of_rank(op, 0, 2, MAX_MODEL_RANK), *diagonals = diagonal_numbers(p, &x->shape);
    Prim *k = op_input(op, 1) ? op_scalar(op, 1) : prim_integer(p, KILN_I64, 0);
    const bool is_upper = node_int(op->node, "upper", 1);
    op_output(
        op, 0,
        keep_where(p, prim_binary(p, SCALAR_LESS_EQUAL, is_upper ? k : diagonals, is_upper ? diagonals : k), x, 0));
}

static void lower_reverse_sequence(Op *op)
{
    Program *p = op->p;
    Prim *x = op_input_of_rank(op, 0, 2, MAX_MODEL_RANK);
    const int batch = normal_axis(node_int(op->node, "batch_axis", 1), 2);
    const int time = normal_axis(node_int(op->node, "time_axis", 0), 2);
    Prim *lengths = expect_shape(op->in[1], "sequence_lens", SHAPE(x->shape.dims[batch]));
    lengths = along_axis(p, op_checked_range(op, lengths, x->shape.dims[time] + 1), batch, x->shape.rank);
    Prim *index = index_along(p, x->shape.dims[time], time, x->shape.rank);
    Prim *mirrored = shift_by(p, subtract(p, lengths, index), -1);
    index = prim_select(p, prim_binary(p, SCALAR_LESS, index, lengths), mirrored, index);
    op_output(op, 0, take_along(p, x, prim_broadcast(p, index, &x->shape), time));
}

static const Operator operators[] = {
    {"CenterCropPad", 2, 2, 1, lower_center_crop_pad},
    {"Concat", 1, MANY, 1, lower_concat, .traits = OP_PASSES_EXTREMES | OP_READS_CODES_FREELY},
    {"DepthToSpace", 1, 1, 1, lower_depth_to_space},
    {"Pad", 2, 4, 1, lower_pad, .traits = OP_PICKS},
    {"ReverseSequence", 2, 2, 1, lower_reverse_sequence, .bf16_since = NOT_YET},
    {"Slice", 3, 5, 1, lower_slice, .traits = OP_PICKS | OP_KEEPS_CODES},
    {"SpaceToDepth", 1, 1, 1, lower_space_to_depth},
    {"Split", 1, 2, MANY, lower_split, .traits = OP_PICKS | OP_KEEPS_CODES},
    {"Tile", 2, 2, 1, lower_tile, .traits = OP_PICKS},
    {"Trilu", 1, 2, 1, lower_trilu, .traits = OP_PASSES_EXTREMES},
};

const OperatorFamily movement_family = {"Cutting, joining and padding", operators, COUNT_OF(operators)};
