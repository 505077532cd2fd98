/* Reading images at places that data decides. Images have their channels last here, and places are FP32 or wider. */
#include <math.h>

#include "ops/indices.h"
#include "ops/window.h"

/* Where to read along one axis, and how much each reading counts. An index outside the axis reads as zero. */
typedef struct AxisTaps {
    int count;
    Prim *indices[4]; /* whole numbers, in floats */
    Prim *weights[4]; /* null for 1 */
} AxisTaps;

static AxisTaps linear_taps(Program *p, Prim *place)
{
    Prim *low = prim_unary(p, SCALAR_FLOOR, place), *fraction = subtract(p, place, low);
    return (AxisTaps){2, {low, shift_by(p, low, 1)}, {subtract_from(p, 1, fraction), fraction}};
}

static AxisTaps cubic_taps(Program *p, Prim *place)
{
    const double a = -0.75;
    Prim *low = prim_unary(p, SCALAR_FLOOR, place), *fraction = subtract(p, place, low);
    AxisTaps taps = {4};
    for (int i = 0; i < 4; i++) {
        Prim *d = i < 2 ? shift_by(p, fraction, 1 - i) : subtract_from(p, i - 1, fraction);
        Prim *near = shift_by(p, multiply(p, multiply(p, shift_by(p, scale_by(p, d, a + 2), -a - 3), d), d), 1);
        Prim *far = shift_by(p, multiply(p, shift_by(p, multiply(p, shift_by(p, d, -5), d), 8), d), -4);
        taps.indices[i] = shift_by(p, low, i - 1);
        taps.weights[i] = i == 1 || i == 2 ? near : scale_by(p, far, a);
    }
    return taps;
}

typedef struct Sampler {
    Prim *image; /* [N, spatial..., C] */
    AxisTaps axes[MAX_SPATIAL_RANK];
    int64_t channels; /* how many neighbouring ones are read at each place: they make a last axis */
    ScalarOp combine; /* ADD, or MAX */
} Sampler;

/* Every combination of the taps of the axes from `axis` on. */
static Prim *sample_from(Program *p, const Sampler *sampler, int axis, Prim *offsets, Prim *weight)
{
    const Shape *shape = &sampler->image->shape;
    if (axis == shape->rank - 2) {
        const int last = (int)offsets->shape.rank;
        const Shape space = shape_insert(offsets->shape, last, sampler->channels);
        Access across = {0};
        across.strides[last] = 1;
        Prim *values = widen(p, prim_gather(p, sampler->image, unsqueeze(p, offsets, last), &space, &across));
        if (!weight)
            return values;
        values = dtype_is_float(values->type) ? values : prim_cast(p, values, weight->type);
        return multiply(p, values, unsqueeze(p, prim_cast(p, weight, values->type), (int)weight->shape.rank));
    }
    const AxisTaps *taps = &sampler->axes[axis];
    Prim *result = NULL;
    for (int i = 0; i < taps->count; i++) {
        Prim *steps = with_integer(p, SCALAR_MUL, prim_cast(p, taps->indices[i], KILN_I64),
                                   shape_span(shape, axis + 2, shape->rank));
        steps = keep_where(p, is_within(p, taps->indices[i], 0, (double)shape->dims[axis + 1] - 1), steps, -0x1p52);
        Prim *term = sample_from(p, sampler, axis + 1, add(p, offsets, steps),
                                 weight ? multiply(p, weight, taps->weights[i]) : taps->weights[i]);
        result = result ? prim_binary(p, sampler->combine, result, term) : term;
    }
    return result;
}

static Prim *image_offsets(Program *p, const Prim *image, Prim *numbers)
{
    return with_integer(p, SCALAR_MUL, prim_cast(p, numbers, KILN_I64),
                        shape_span(&image->shape, 1, image->shape.rank));
}

/* The usual case is one primitive: bilinear, in an image of [N, height, width, C]. */
static bool is_plane(const Prim *image, const Prim *places)
{
    return image->shape.rank == 4 && wide_type(image->type) == KILN_F32 && places->type == KILN_F32;
}

/* The image is the first axis of `space`, and the channels are its last, or with `parts` its last two. */
static Prim *sample_planes(Program *p, Prim *image, Prim *const *places, Shape space, int64_t parts,
                           Coordinates coordinates)
{
    const int64_t *dims = image->shape.dims, last = space.rank - 1;
    const Plane plane = {{dims[1], dims[2]}, {dims[2] * dims[3], dims[3]}, coordinates};
    Access access = {0, {shape_span(&image->shape, 1, 4)}};
    access.strides[last - 1] = parts > 1 ? dims[3] / parts : 0;
    access.strides[last] = 1;
    Prim *y = unsqueeze(p, places[0], (int)last);
    return prim_sample(p, image, y, unsqueeze(p, places[1], (int)last), &space, &access, plane);
}

/* ---- GridSample and AffineGrid ---- */

typedef enum Border { ZEROS, REPEAT, REFLECT } Border;

static Prim *bring_inside(Program *p, Prim *place, double extent, Border border, bool aligns_corners)
{
    const double low = aligns_corners ? 0 : -0.5, span = aligns_corners ? extent - 1 : extent;
    if (border == REFLECT && span > 0) {
        Prim *folded = prim_with_number(p, SCALAR_REM, prim_unary(p, SCALAR_ABS, shift_by(p, place, -low)), 2 * span);
        place = shift_by(p, prim_binary(p, SCALAR_MIN, folded, subtract_from(p, 2 * span, folded)), low);
    }
    return border == ZEROS ? place : clamp(p, place, 0, extent - 1);
}

static Prim *in_pixels(Program *p, Prim *coordinate, double extent, bool aligns_corners)
{
    Prim *place = scale_by(p, shift_by(p, coordinate, 1), (aligns_corners ? extent - 1 : extent) / 2);
    return shift_by(p, place, aligns_corners ? 0 : -0.5);
}

static void lower_grid_sample(Op *op)
{
    static const char *const modes[] = {"linear", "nearest", "cubic", NULL};
    static const char *const borders[] = {"zeros", "border", "reflection", NULL};
    enum { LINEAR, NEAREST, CUBIC };
    Program *p = op->p;
    Prim *x = op_input_of_rank(op, 0, 3, MAX_IMAGE_RANK);
    const int last = (int)x->shape.rank - 1, mode = op_choice(op, "mode", modes);
    const Border border = op_choice(op, "padding_mode", borders);
    const bool aligns = node_int(op->node, "align_corners", 0);
    Prim *grid = widen(p, expect_float(op_input_of_rank(op, 1, last + 1, last + 1), "grid"));
    expect_shape(grid, "grid", shape_with(shape_with(grid->shape, 0, x->shape.dims[0]), last, last - 1));
    Sampler sampler = {channels_last(p, x), .channels = x->shape.dims[1], .combine = SCALAR_ADD};
    if (mode == LINEAR && is_plane(x, grid)) {
        Prim *places[2];
        for (int i = 0; i < 2; i++) {
            const double extent = (double)x->shape.dims[i + 2];
            places[i] = pick(p, grid, last, 1 - i);
            if (border != ZEROS)
                places[i] = bring_inside(p, in_pixels(p, places[i], extent, aligns), extent, border, aligns);
        }
        const Coordinates coordinates = border != ZEROS ? IN_PIXELS : aligns ? BETWEEN_CENTRES : BETWEEN_EDGES;
        const Shape space = checked_shape(shape_with(grid->shape, last, sampler.channels));
        op_output(op, 0, channels_first(p, sample_planes(p, sampler.image, places, space, 1, coordinates)));
        return;
    }
    for (int i = 0; i < last - 1; i++) {
        const double extent = (double)x->shape.dims[i + 2];
        Prim *place = in_pixels(p, pick(p, grid, last, last - 2 - i), extent, aligns);
        AxisTaps *taps = &sampler.axes[i];
        if (mode == CUBIC) {
            *taps = cubic_taps(p, place);
            for (int tap = 0; tap < taps->count; tap++)
                taps->indices[tap] = bring_inside(p, taps->indices[tap], extent, border, aligns);
        } else {
            place = bring_inside(p, place, extent, border, aligns);
            *taps = mode == LINEAR ? linear_taps(p, place) : (AxisTaps){1, {prim_unary(p, SCALAR_ROUND, place)}};
        }
    }
    Prim *y = sample_from(p, &sampler, 0, image_offsets(p, x, index_along(p, x->shape.dims[0], 0, last)), NULL);
    op_output(op, 0, channels_first(p, prim_cast(p, y, x->type)));
}

static void lower_affine_grid(Op *op)
{
    Program *p = op->p;
    const Shape size = op_shape(op, 1);
    const int rank = (int)size.rank - 2;
    if (rank != 2 && rank != 3)
        raise_error(KILN_BAD_MODEL, "size is %s, but must have 4 or 5 extents", shape_text(&size).chars);
    Prim *theta =
        widen(p, expect_float(expect_shape(op->in[0], "theta", SHAPE(size.dims[0], rank, rank + 1)), "theta"));
    for (int i = 0; i < rank; i++)
        theta = unsqueeze(p, theta, 1);
    Prim *grid = pick(p, theta, rank + 2, rank);
    for (int i = 0; i < rank; i++) {
        const double extent = (double)size.dims[i + 2], aligns = node_int(op->node, "align_corners", 0) != 0;
        Prim *index = shift_by(p, counting(p, theta->type, size.dims[i + 2], i + 1, rank + 2), (1 - extent) / 2);
        grid =
            add(p, grid,
                multiply(p, scale_by(p, index, 2 / fmax(extent - aligns, 1)), pick(p, theta, rank + 2, rank - 1 - i)));
    }
    op_output(op, 0, prim_cast(p, grid, op->in[0]->type));
}

/* ---- Regions. The space is [regions, rows, columns, samples down, samples across]. ---- */

enum { REGION_RANK = 5 };

static Prim *region_column(Program *p, Prim *regions, int column)
{
    return along_axis(p, pick(p, regions, 1, column), 0, REGION_RANK);
}

/* The largest of some counts, which decides a shape. */
static int64_t most_samples(Op *op, Prim *counts)
{
    const double most =
        tensor_get(op_value(op, prim_reduce(op->p, SCALAR_MAX, counts, axes_between(0, REGION_RANK))), 0);
    if (!(most < 1 << 16))
        raise_error(KILN_BAD_DATA, "a region is not finite, or is far larger than any image");
    return (int64_t)fmax(most, 1);
}

static Prim *pool_samples(Op *op, ScalarOp by, Prim *samples)
{
    return squeeze(op->p, squeeze(op->p, prim_reduce(op->p, by, samples, 1U << 3 | 1U << 4), 4), 3);
}

static void lower_roi_align(Op *op)
{
    static const char *const modes[] = {"avg", "max", NULL}, *const transforms[] = {"half_pixel", "output_half_pixel",
                                                                                    NULL};
    Program *p = op->p;
    Prim *x = expect_float(op_input_of_rank(op, 0, 4, 4), "X"), *images = op_input_of_rank(op, 2, 1, 1);
    Prim *regions = widen(p, expect_float(expect_shape(op->in[1], "rois", SHAPE(images->shape.dims[0], 4)), "rois"));
    const bool takes_max = op_choice(op, "mode", modes),
               is_centred = !op_choice(op, "coordinate_transformation_mode", transforms);
    const int64_t bins[] = {op_count(op, "output_height", 1), op_count(op, "output_width", 1)};
    const int64_t ratio = node_int(op->node, "sampling_ratio", 0);
    regions = shift_by(p, scale_by(p, regions, node_float(op->node, "spatial_scale", 1)), is_centred ? -0.5 : 0);
    Sampler sampler = {channels_last(p, x), .channels = x->shape.dims[1],
                       .combine = takes_max ? SCALAR_MAX : SCALAR_ADD};
    Prim *weight = prim_number(p, regions->type, 1), *is_sample = prim_number(p, KILN_BOOL, true);
    for (int i = 0; i < 2; i++) {
        const double extent = (double)x->shape.dims[i + 2];
        Prim *start = region_column(p, regions, 1 - i), *size = subtract(p, region_column(p, regions, 3 - i), start);
        size = prim_with_number(p, SCALAR_DIV, is_centred ? size : prim_with_number(p, SCALAR_MAX, size, 1),
                                (double)bins[i]);
        Prim *count = ratio > 0 ? prim_number(p, size->type, (double)ratio) : prim_unary(p, SCALAR_CEIL, size);
        Prim *sample = counting(p, size->type, ratio > 0 ? ratio : most_samples(op, count), 3 + i, REGION_RANK);
        is_sample = prim_binary(p, SCALAR_AND, is_sample, prim_binary(p, SCALAR_LESS, sample, count));
        count = prim_with_number(p, SCALAR_MAX, count, 1);
        Prim *place = add(p, start, multiply(p, counting(p, size->type, bins[i], 1 + i, REGION_RANK), size));
        place = add(p, place, divide(p, multiply(p, shift_by(p, sample, 0.5), size), count));
        weight = keep_where(p, is_within(p, place, -1, extent), takes_max ? weight : divide(p, weight, count), 0);
        sampler.axes[i] = linear_taps(p, clamp(p, place, 0, extent - 1));
    }
    images = op_checked_range(op, images, x->shape.dims[0]);
    Prim *samples = sample_from(p, &sampler, 0, image_offsets(p, x, along_axis(p, images, 0, REGION_RANK)), weight);
    samples = keep_where(p, unsqueeze(p, is_sample, REGION_RANK), samples, takes_max ? -INFINITY : 0);
    Prim *y = pool_samples(op, sampler.combine, samples);
    y = prim_select(p, prim_with_number(p, SCALAR_EQUAL, y, -INFINITY), prim_number(p, y->type, 0), y);
    op_output(op, 0, channels_first(p, prim_cast(p, y, x->type)));
}

static void lower_max_roi_pool(Op *op)
{
    Program *p = op->p;
    Prim *x = expect_float(op_input_of_rank(op, 0, 4, 4), "X"), *regions = widen(p, op_input_of_rank(op, 1, 2, 2));
    expect_shape(regions, "rois", shape_with(regions->shape, 1, 5));
    int64_t bins[2];
    read_per_axis(op, "pooled_shape", 2, 1, bins);
    Prim *corners =
        prim_unary(p, SCALAR_FLOOR, shift_by(p, scale_by(p, regions, node_float(op->node, "spatial_scale", 1)), 0.5));
    Sampler sampler = {channels_last(p, x), .channels = x->shape.dims[1]};
    Prim *is_sample = prim_number(p, KILN_BOOL, true);
    for (int i = 0; i < 2; i++) {
        const double extent = (double)x->shape.dims[i + 2];
        Prim *start = region_column(p, corners, 2 - i), *bin = counting(p, start->type, bins[i], 1 + i, REGION_RANK);
        Prim *size =
            prim_with_number(p, SCALAR_MAX, shift_by(p, subtract(p, region_column(p, corners, 4 - i), start), 1), 1);
        size = prim_with_number(p, SCALAR_DIV, size, (double)bins[i]);
        Prim *low = clamp(p, add(p, start, prim_unary(p, SCALAR_FLOOR, multiply(p, bin, size))), 0, extent);
        Prim *end =
            clamp(p, add(p, start, prim_unary(p, SCALAR_CEIL, multiply(p, shift_by(p, bin, 1), size))), 0, extent);
        Prim *place = add(p, low, counting(p, low->type, most_samples(op, subtract(p, end, low)), 3 + i, REGION_RANK));
        is_sample = prim_binary(p, SCALAR_AND, is_sample, prim_binary(p, SCALAR_LESS, place, end));
        sampler.axes[i] = (AxisTaps){1, {place}};
    }
    Prim *images = op_checked_range(op, prim_cast(p, region_column(p, regions, 0), KILN_I64), x->shape.dims[0]);
    Prim *samples = sample_from(p, &sampler, 0, image_offsets(p, x, images), NULL);
    is_sample = unsqueeze(p, is_sample, REGION_RANK);
    Prim *y = pool_samples(op, SCALAR_MAX, keep_where(p, is_sample, samples, -INFINITY));
    op_output(op, 0,
              channels_first(p, prim_cast(p, keep_where(p, pool_samples(op, SCALAR_MAX, is_sample), y, 0), x->type)));
}

/* ---- DeformConv: the columns are sampled in the space [N, places, taps, offset groups], and multiplied ---- */

/* Along one axis of a window, where each of a grid's elements lies, in row-major order. */
static Prim *window_coordinate(Program *p, DType type, const Shape *grid, int i, int64_t step, int axis)
{
    Prim *index = reshape_to(p, prim_iota(p, grid, i), SHAPE(shape_count(grid)));
    return along_axis(p, prim_cast(p, with_integer(p, SCALAR_MUL, index, step), type), axis, 4);
}

static void lower_deform_conv(Op *op)
{
    Program *p = op->p;
    Prim *x = expect_float(op->in[0], "X"), *w = op->in[1];
    const Window window = convolution_window(op, x, w);
    const int64_t batch = x->shape.dims[0], rank = window.in.rank, parts = op_count(op, "offset_group", 1);
    const int64_t places = shape_count(&window.out), taps = shape_count(&window.taps), groups = window.steps.groups;
    const int64_t filters = w->shape.dims[0], depth = taps * w->shape.dims[1];
    Prim *shifts = reshape_to(p, widen(p, op->in[2]), SHAPE(batch, parts, taps, rank, places));
    Sampler sampler = {channels_last(p, x),
                       .channels = divide_evenly(x->shape.dims[1], "the channels", parts, "offset_group"),
                       .combine = SCALAR_ADD};
    const int order[] = {0, 3, 2, 1};
    Prim *moved[MAX_SPATIAL_RANK] = {0};
    for (int i = 0; i < rank; i++) {
        Prim *place = add(p, window_coordinate(p, shifts->type, &window.out, i, window.steps.strides[i], 1),
                          window_coordinate(p, shifts->type, &window.taps, i, window.steps.dilations[i], 2));
        place = shift_by(p, place, (double)-window.steps.pads_before[i]);
        moved[i] = add(p, place, prim_transpose(p, pick(p, shifts, 3, i), order));
        sampler.axes[i] = linear_taps(p, moved[i]);
    }
    Prim *mask = op_input(op, 4)
                     ? prim_transpose(p, reshape_to(p, widen(p, op->in[4]), SHAPE(batch, parts, taps, places)), order)
                     : NULL;
    Prim *columns;
    if (is_plane(x, shifts)) {
        const Shape space = checked_shape(SHAPE(batch, places, taps, parts, sampler.channels));
        columns = widen(p, sample_planes(p, sampler.image, moved, space, parts, IN_PIXELS));
        columns = mask ? multiply(p, columns, unsqueeze(p, mask, 4)) : columns;
    } else {
        Prim *starts = with_integer(p, SCALAR_MUL, index_along(p, parts, 3, 4), sampler.channels);
        columns = sample_from(p, &sampler, 0, add(p, image_offsets(p, x, index_along(p, batch, 0, 4)), starts), mask);
    }
    columns = reshape_to(p, prim_cast(p, columns, x->type), SHAPE(batch * places, taps, groups, w->shape.dims[1]));
    columns = reshape_to(p, prim_move_axis(p, columns, 2, 0), SHAPE(groups, batch * places, depth));
    w = swap_last_axes(
        p, reshape_to(p, channels_last(p, prim_cast(p, w, x->type)), SHAPE(groups, filters / groups, depth)));
    Prim *y = reshape_to(p, prim_move_axis(p, matrix_product(p, columns, w, wide_type(x->type)), 0, 1),
                         shape_around(batch, window.out, filters));
    if (op_input(op, 3))
        y = add(p, y, widen(p, expect_shape(op->in[3], "the bias", SHAPE(filters))));
    op_output(op, 0, channels_first(p, prim_cast(p, y, x->type)));
}

static const Operator operators[] = {
    {"AffineGrid", 2, 2, 1, lower_affine_grid},
    {"DeformConv", 3, 5, 1, lower_deform_conv, .coordinates = 2, .bf16_since = 22},
    {"GridSample", 2, 2, 1, lower_grid_sample, .traits = OP_BOUNDED, .coordinates = 1, .own_types = INPUT_BIT(1),
     .bf16_since = 22},
    {"MaxRoiPool", 2, 2, 1, lower_max_roi_pool, .coordinates = 1, .bf16_since = 22},
    {"RoiAlign", 3, 3, 1, lower_roi_align, .traits = OP_BOUNDED, .coordinates = 1, .bf16_since = 22},
};

const OperatorFamily sampling_family = {"Sampling", operators, COUNT_OF(operators)};
