/* Pooling, with the channels last. */
#include "ops/indices.h"
#include "ops/window.h"

typedef enum Pooling { MAX_POOL, AVERAGE_POOL, LP_POOL } Pooling;

static Prim *identity_of(Program *p, ScalarOp by, DType type)
{
    const Scalar identity = scalar_identity(by, type);
    return dtype_is_float(type) ? prim_number(p, type, identity.real) : prim_integer(p, type, identity.integer);
}

/* A few taps are combined as a map, which fuses with its neighbours more freely than a reduction. */
static Prim *pool_axis(Program *p, ScalarOp by, Prim *x, int axis, const Window *window, int i)
{
    enum { FEW_TAPS = 15 };
    Prim *taps = window_slide(p, x, axis, window, i, identity_of(p, by, x->type));
    if (window->taps.dims[i] > FEW_TAPS)
        return squeeze(p, prim_reduce(p, by, taps, 1U << (axis + 1)), axis + 1);
    x = pick(p, taps, axis + 1, 0);
    for (int tap = 1; tap < window->taps.dims[i]; tap++)
        x = prim_binary(p, by, x, pick(p, taps, axis + 1, tap));
    return x;
}

/* The image is padded once, and read once. */
static Prim *pool_at_once(Program *p, ScalarOp by, Prim *x, const Window *window)
{
    const int rank = (int)window->in.rank;
    for (int i = 0; i < rank; i++)
        x = window_pad(p, x, i + 1, window, i, identity_of(p, by, x->type));
    Prim *result = NULL;
    for (int64_t number = 0; number < shape_count(&window->taps); number++) {
        Prim *tap = x;
        for (int i = 0; i < rank; i++) {
            const int64_t at = number / shape_span(&window->taps, i + 1, rank) % window->taps.dims[i];
            tap = prim_slice(p, tap, i + 1, at * window->steps.dilations[i], window->out.dims[i],
                             window->steps.strides[i]);
        }
        result = result ? prim_binary(p, by, result, tap) : tap;
    }
    return result;
}

/* Large windows go an axis at a time, which takes fewer taps. */
static Prim *pool(Program *p, ScalarOp by, Prim *x, const Window *window)
{
    enum { SMALL_WINDOW = 9 };
    if (shape_count(&window->taps) <= SMALL_WINDOW)
        return pool_at_once(p, by, x, window);
    for (int i = 0; i < window->in.rank; i++)
        x = pool_axis(p, by, x, i + 1, window, i);
    return x;
}

static Prim *tap_counts(const Op *op, const Window *window, DType type)
{
    Program *p = op->p;
    Window counted = *window;
    const int64_t axes_that_count_pads = node_int(op->node, "count_include_pad", 0) ? window->in.rank : 0;
    for (int i = 0; i < axes_that_count_pads; i++) {
        const int64_t padded = window->in.dims[i] + window->steps.pads_before[i] + window->steps.pads_after[i];
        if (window->steps.dilations[i] > 1 &&
            (window->out.dims[i] - 1) * window->steps.strides[i] + window_span(window, i) > padded)
            raise_error(KILN_UNSUPPORTED,
                        "with ceil_mode a dilated window hangs over the padding, and ONNX's tests and ONNX Runtime "
                        "disagree on whether that counts; write the pads out, or set count_include_pad=0");
        counted.in.dims[i] = padded;
        counted.steps.pads_before[i] = 0;
    }
    const Shape shape = shape_around(1, counted.in, 1);
    return pool(p, SCALAR_ADD, prim_fill(p, type, &shape, 1), &counted);
}

/* Row-major or column-major places in the whole input, channels last. */
static Prim *places(Program *p, const Shape *shape, bool by_columns)
{
    Prim *all = counting(p, KILN_I64, shape_count(shape), 0, 1);
    Shape stored = *shape;
    int order[MAX_RANK] = {0, 1};
    for (int axis = 2; axis < shape->rank; axis++) {
        order[axis] = by_columns ? (int)shape->rank + 1 - axis : axis;
        stored.dims[axis] = shape->dims[order[axis]];
    }
    return channels_last(p, prim_transpose(p, reshape_to(p, all, stored), order));
}

/* The last axis first, so that the earliest of equal elements wins. */
static Prim *places_of_maxima(const Op *op, Prim *x, const Window *window)
{
    Program *p = op->p;
    const int64_t nowhere = INT64_C(1) << 62;
    Prim *at = places(p, &op->in[0]->shape, node_int(op->node, "storage_order", 0));
    for (int i = (int)window->in.rank - 1; i >= 0; i--) {
        const uint32_t taps = 1U << (i + 2);
        Prim *values = window_slide(p, x, i + 1, window, i, identity_of(p, SCALAR_MAX, x->type));
        Prim *best = prim_reduce(p, SCALAR_MAX, values, taps);
        Prim *wins =
            prim_binary(p, SCALAR_OR, prim_binary(p, SCALAR_EQUAL, values, best), prim_unary(p, SCALAR_IS_NAN, values));
        at = window_slide(p, at, i + 1, window, i, prim_integer(p, KILN_I64, nowhere));
        at = squeeze(p, prim_reduce(p, SCALAR_MIN, keep_where(p, wins, at, (double)nowhere), taps), i + 2);
        x = squeeze(p, best, i + 2);
    }
    return at;
}

static void lower_pool(Op *op)
{
    Program *p = op->p;
    Prim *x = op_input_of_rank(op, 0, 3, MAX_IMAGE_RANK), *y;
    const Window window = window_read(op, spatial_axes(x), read_kernel_shape(op, x->shape.rank - 2));
    const double order = (double)node_int(op->node, "p", 2);
    x = channels_last(p, x);
    if (op->variant == MAX_POOL)
        y = pool(p, SCALAR_MAX, x, &window);
    else if (op->variant == AVERAGE_POOL)
        y = divide(p, pool(p, SCALAR_ADD, widen(p, x), &window), tap_counts(op, &window, wide_type(x->type)));
    else
        y = power(p, pool(p, SCALAR_ADD, power(p, prim_unary(p, SCALAR_ABS, widen(p, x)), order), &window), 1 / order);
    op_output(op, 0, channels_first(p, prim_cast(p, y, x->type)));
    if (op_wants_output(op, 1))
        op_output(op, 1, channels_first(p, places_of_maxima(op, x, &window)));
}

static void lower_global_pool(Op *op)
{
    Program *p = op->p;
    Prim *x = channels_last(p, widen(p, op_input_of_rank(op, 0, 2, MAX_MODEL_RANK)));
    const uint32_t axes = axes_between(1, x->shape.rank - 1);
    const double order = (double)node_int(op->node, "p", 2);
    if (op->variant == MAX_POOL)
        x = prim_reduce(p, SCALAR_MAX, x, axes);
    else if (op->variant == AVERAGE_POOL)
        x = mean_over(p, x, axes);
    else
        x = power(p, sum_over(p, power(p, prim_unary(p, SCALAR_ABS, x), order), axes), 1 / order);
    op_output(op, 0, channels_first(p, prim_cast(p, x, op->in[0]->type)));
}

static void lower_max_unpool(Op *op)
{
    Program *p = op->p;
    Prim *x = op_input_of_rank(op, 0, 3, MAX_IMAGE_RANK);
    const Window window = window_attributes(op, spatial_axes(x), read_kernel_shape(op, x->shape.rank - 2));
    Shape shape = x->shape;
    for (int i = 0; i < window.in.rank; i++)
        shape = shape_with(shape, i + 2,
                           checked_mul(window.in.dims[i] - 1, window.steps.strides[i]) + window.taps.dims[i] -
                               window.steps.pads_before[i] - window.steps.pads_after[i]);
    if (op_input(op, 2))
        shape = op_shape(op, 2);
    Prim *offsets = op_checked_range(op, op->in[1], shape_count(&shape));
    op_output(op, 0, prim_scatter(p, SCALAR_CAST, prim_fill(p, x->type, &shape, 0), offsets, x));
}

static const Operator operators[] = {
    {"AveragePool", 1, 1, 1, lower_pool, .variant = AVERAGE_POOL, .bf16_since = 22,
     .note = "As in PyTorch, what ceil_mode adds is never counted. With dilations and count_include_pad too, it is "
             "refused."},
    {"GlobalAveragePool", 1, 1, 1, lower_global_pool, .variant = AVERAGE_POOL, .traits = OP_AVERAGES, .bf16_since = 22},
    {"GlobalLpPool", 1, 1, 1, lower_global_pool, .variant = LP_POOL, .bf16_since = 22},
    {"GlobalMaxPool", 1, 1, 1, lower_global_pool, .variant = MAX_POOL, .bf16_since = 22},
    {"LpPool", 1, 1, 1, lower_pool, .variant = LP_POOL, .bf16_since = 22},
    {"MaxPool", 1, 1, 2, lower_pool, type_then_indices, MAX_POOL, .traits = OP_KEEPS_CODES | OP_READS_CODES_FREELY,
     .bf16_since = 22},
    {"MaxUnpool", 2, 3, 1, lower_max_unpool, .bf16_since = 22},
};

const OperatorFamily pooling_family = {"Pooling", operators, COUNT_OF(operators)};
