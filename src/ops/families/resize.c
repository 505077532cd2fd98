/* Resize. The sizes are known, so the taps and their weights are worked out here, as constants. */
#include <math.h>

#include "ops/window.h"

typedef enum Mode { NEAREST, LINEAR, CUBIC } Mode;
typedef enum Transform { HALF_PIXEL, SYMMETRIC, PYTORCH, CORNERS, ASYMMETRIC, CROP, HALF_PIXEL_NEAREST } Transform;

typedef struct Axis {
    int64_t in, out;
    double scale, start, end; /* the last two are the region of interest */
} Axis;

static Transform transform_of(const Op *op)
{
    static const char *const names[] = {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",   "align_corners",
                                        "asymmetric", "tf_crop_and_resize",   "tf_half_pixel_for_nn", NULL};
    return op_choice(op, "coordinate_transformation_mode", names);
}

static double source_of(Transform transform, const Axis *axis, double index)
{
    const double in = (double)axis->in, out = (double)axis->out, centred = (index + 0.5) / axis->scale - 0.5;
    switch (transform) {
    case SYMMETRIC:
        return in / 2 * (1 - out / (axis->scale * in)) + centred;
    case PYTORCH:
        return out > 1 ? centred : 0;
    case CORNERS:
        return out > 1 ? index * (in - 1) / (out - 1) : 0;
    case ASYMMETRIC:
        return index / axis->scale;
    case CROP:
        return (in - 1) * (axis->start + (axis->end - axis->start) * (out > 1 ? index / (out - 1) : 0.5));
    case HALF_PIXEL_NEAREST:
        return centred + 0.5;
    default:
        return centred;
    }
}

/* The result may have two axes for the one. They are joined last, so that one view serves all the axes. */
static Prim *nearest(Op *op, Prim *x, int at, const Axis *axis)
{
    static const char *const names[] = {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil", NULL};
    const int rounding = op_choice(op, "nearest_mode", names);
    const Transform transform = transform_of(op);
    /* With a whole factor the indices usually form a grid, which needs no gather. */
    const Shape shape = axis->out % axis->in || x->shape.rank >= MAX_MODEL_RANK ? SHAPE(axis->out)
                                                                                : SHAPE(axis->in, axis->out / axis->in);
    Tensor indices = program_table(op->p, KILN_I64, &shape);
    for (int64_t i = 0; i < axis->out; i++) {
        /* In FP32, as other runtimes have it, a source that should be whole is whole. */
        const double source = (float)source_of(transform, axis, (double)i);
        const double rounded[] = {ceil(source - 0.5), floor(source + 0.5), floor(source), ceil(source)};
        tensor_set(&indices, i, fmin(fmax(rounded[rounding], 0), (double)axis->in - 1));
    }
    return take(op->p, x, prim_constant(op->p, &indices), at);
}

static double filter_weight(Mode mode, double distance, double a)
{
    if (mode == LINEAR)
        return fmax(0, 1 - distance);
    if (distance <= 1)
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
    return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

/* Both are [taps, outputs]. */
typedef struct Filter {
    Prim *indices, *weights;
} Filter;

static Filter filter_of(Op *op, const Axis *axis, Mode mode, DType type)
{
    Program *p = op->p;
    const Transform transform = transform_of(op);
    const double sharpness = node_int(op->node, "antialias", 0) ? fmin(axis->scale, 1) : 1;
    const double a = node_float(op->node, "cubic_coeff_a", -0.75F);
    const bool excludes_outside = node_int(op->node, "exclude_outside", 0);
    const int64_t reach = (int64_t)ceil((mode == CUBIC ? 2 : 1) / sharpness), taps = 2 * reach;
    const Shape shape = checked_shape(SHAPE(taps, axis->out));
    Tensor indices = program_table(op->p, KILN_I64, &shape), weights = program_table(op->p, KILN_F64, &shape);
    for (int64_t i = 0; i < axis->out; i++) {
        const double source = source_of(transform, axis, (double)i);
        double *weight = (double *)weights.data + i, total = 0;
        for (int64_t tap = 0; tap < taps; tap++) {
            const double index = floor(source) + (double)(tap + 1 - reach),
                         inside = fmin(fmax(index, 0), (double)axis->in - 1);
            tensor_set(&indices, tap * axis->out + i, inside);
            if (index == inside || !excludes_outside)
                total += weight[tap * axis->out] = filter_weight(mode, fabs(index - source) * sharpness, a);
        }
        if (total == 0)
            continue;
        for (int64_t tap = 0; tap < taps; tap++)
            weight[tap * axis->out] /= total;
    }
    return (Filter){prim_constant(p, &indices), prim_cast(p, prim_constant(p, &weights), type)};
}

/* Adds a weighted tap to the sum so far, which may be null. */
static Prim *add_tap(Program *p, Prim *sum, Prim *values, const Filter *filter, int64_t tap, int at)
{
    Prim *term = multiply(p, values, along_axis(p, pick(p, filter->weights, 0, tap), at, values->shape.rank));
    return sum ? add(p, sum, term) : term;
}

static Prim *interpolate(Op *op, Prim *x, int at, const Axis *axis, Mode mode)
{
    Program *p = op->p;
    const Filter filter = filter_of(op, axis, mode, x->type);
    Prim *y = NULL;
    for (int64_t tap = 0; tap < filter.indices->shape.dims[0]; tap++)
        y = add_tap(p, y, take(p, x, pick(p, filter.indices, 0, tap), at), &filter, tap, at);
    return y;
}

/* Going an axis at a time stores an image that is only widened. That pays only if it is far smaller than the result,
 * and the channels are too few to share the work of finding four pixels. */
static bool enlarges_at_once(const Axis *axes, int rank, Mode mode)
{
    enum { MUCH_TALLER = 8, MANY_CHANNELS = 16 };
    bool does = rank == 4 && mode == LINEAR && (axes[2].scale < MUCH_TALLER || axes[1].in >= MANY_CHANNELS);
    for (int at = 0; at < rank; at++) {
        does = does && axes[at].start == 0 && axes[at].end == 1;
        does = does && (at < 2 ? axes[at].scale == 1 : axes[at].scale > 1 && axes[at].in > 1);
    }
    return does;
}

/* Of an image with its channels last. */
static Prim *enlarge_at_once(Op *op, Prim *x, const Axis *height, const Axis *width)
{
    Program *p = op->p;
    const Filter down = filter_of(op, height, LINEAR, x->type), across = filter_of(op, width, LINEAR, x->type);
    const Shape shape = checked_shape(SHAPE(x->shape.dims[0], height->out, width->out, x->shape.dims[3]));
    const Access dense = access_dense(&x->shape), within = {0, {dense.strides[0], 0, 0, dense.strides[3]}};
    Prim *y = NULL;
    for (int i = 0; i < 2; i++) {
        Prim *rows = along_axis(p, with_integer(p, SCALAR_MUL, pick(p, down.indices, 0, i), dense.strides[1]), 0, 3);
        Prim *row = NULL;
        for (int j = 0; j < 2; j++) {
            Prim *columns = with_integer(p, SCALAR_MUL, pick(p, across.indices, 0, j), dense.strides[2]);
            Prim *offsets = add(p, rows, along_axis(p, columns, 1, 3));
            row = add_tap(p, row, prim_gather(p, x, offsets, &shape, &within), &across, j, 2);
        }
        y = add_tap(p, y, row, &down, i, 1);
    }
    return y;
}

static Prim *extrapolate(Op *op, Prim *y, int at, const Axis *axis)
{
    Tensor is_inside = program_table(op->p, KILN_BOOL, &SHAPE(axis->out));
    for (int64_t i = 0; i < axis->out; i++) {
        const double source = (float)source_of(CROP, axis, (double)i);
        tensor_set(&is_inside, i, source >= 0 && source <= (double)axis->in - 1);
    }
    return keep_where(op->p, along_axis(op->p, prim_constant(op->p, &is_inside), at, y->shape.rank), y,
                      node_float(op->node, "extrapolation_value", 0));
}

/* An input that is missing or empty gives null. */
static const Tensor *list_of(Op *op, int index, const char *name, int64_t count)
{
    if (!op_input(op, index) || !shape_count(&op->in[index]->shape))
        return NULL;
    return op_value(op, expect_shape(op->in[index], name, SHAPE(count)));
}

static void read_axes(Op *op, Axis *axes)
{
    static const char *const policies[] = {"stretch", "not_larger", "not_smaller", NULL};
    const Shape *shape = &op->in[0]->shape;
    const Ints named = op_attribute_ints(op, "axes");
    const int count = named.count ? named.count : (int)shape->rank,
              policy = op_choice(op, "keep_aspect_ratio_policy", policies);
    const Tensor *region = transform_of(op) == CROP ? list_of(op, 1, "roi", 2 * (int64_t)count) : NULL;
    const Tensor *sizes = list_of(op, 3, "sizes", count), *scales = sizes ? NULL : list_of(op, 2, "scales", count);
    if (!sizes && !scales)
        raise_error(KILN_BAD_MODEL, "it has neither scales nor sizes");
    Axis *chosen[MAX_RANK];
    axes_mask(named, shape->rank);
    for (int at = 0; at < shape->rank; at++)
        axes[at] = (Axis){shape->dims[at], shape->dims[at], 1, 0, 1};
    double common = NAN;
    for (int i = 0; i < count; i++) {
        Axis *axis = chosen[i] = &axes[named.count ? normal_axis(named.items[i], shape->rank) : i];
        axis->scale = sizes ? tensor_get(sizes, i) / (double)axis->in : tensor_get(scales, i);
        axis->start = region ? tensor_get(region, i) : 0;
        axis->end = region ? tensor_get(region, count + i) : 1;
        common = policy == 1 ? fmin(common, axis->scale) : fmax(common, axis->scale);
    }
    for (int i = 0; i < count; i++) {
        Axis *axis = chosen[i];
        double out = sizes ? tensor_get(sizes, i) : floorf((float)axis->in * (float)axis->scale);
        if (sizes && policy)
            out = floor((axis->scale = common) * (double)axis->in + 0.5);
        if (!(out >= 0 && out <= INT32_MAX) || (out > 0 && !axis->in))
            raise_error(KILN_BAD_MODEL, "an axis of %s cannot be resized to %g", shape_text(shape).chars, out);
        axis->out = (int64_t)out;
    }
}

static Prim *resize_each_axis(Op *op, Prim *x, const Axis *axes, Mode mode, bool has_channels_last)
{
    Program *p = op->p;
    const int rank = (int)x->shape.rank;
    Shape shape = x->shape;
    for (int at = rank - 1; at >= 0; at--) {
        const Axis *axis = &axes[!has_channels_last || at == 0 ? at : at % (rank - 1) + 1];
        shape = shape_with(shape, at, axis->out);
        if (!axis->out)
            x = prim_slice(p, x, at, 0, 0, 1);
        else if (axis->scale != 1 || axis->start != 0 || axis->end != 1)
            x = mode == NEAREST || axis->in == 1 ? nearest(op, x, at, axis) : interpolate(op, x, at, axis, mode);
        if (axis->start != 0 || axis->end != 1)
            x = extrapolate(op, reshape_to(p, x, shape), at, axis);
    }
    return reshape_to(p, x, shape);
}

static void lower_resize(Op *op)
{
    static const char *const modes[] = {"nearest", "linear", "cubic", NULL};
    Program *p = op->p;
    const Mode mode = op_choice(op, "mode", modes);
    const int rank = (int)op->in[0]->shape.rank;
    Axis axes[MAX_RANK];
    read_axes(op, axes);
    /* Images come from convolutions, and go to them, with their channels last. An odd number of channels, such
     * as a segmenter's classes, would be interpolated one at a time that way. */
    const bool is_image = rank >= 4 && axes[1].scale == 1 && (mode == NEAREST || axes[1].in % 2 == 0);
    Prim *x = is_image ? channels_last(p, op->in[0]) : op->in[0];
    if (mode != NEAREST)
        x = dtype_is_float(x->type) ? widen(p, x) : prim_cast(p, x, KILN_F32);
    if (is_image && shape_count(&x->shape) && enlarges_at_once(axes, rank, mode))
        x = enlarge_at_once(op, x, &axes[2], &axes[3]);
    else
        x = resize_each_axis(op, x, axes, mode, is_image);
    if (mode != NEAREST && !dtype_is_float(op->in[0]->type))
        x = prim_unary(p, SCALAR_ROUND, x);
    x = prim_cast(p, x, op->in[0]->type);
    op_output(op, 0, is_image ? channels_first(p, x) : x);
}

static const Operator operators[] = {
    {"Resize", 1, 4, 1, lower_resize, .traits = OP_KEEPS_CODES | OP_READS_CODES_FREELY,
     .own_types = INPUT_BIT(1) | INPUT_BIT(2),
     .note = "Also as Upsample. Interpolated integers are rounded to the nearest."},
};

const OperatorFamily resize_family = {"Resizing", operators, COUNT_OF(operators)};
