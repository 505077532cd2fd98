/* Writes depthwise convolutions, which tensor cores cannot speed up. */
#include "cuda/emit/epilogue.h"
#include "cuda/emit/operands.h"
#include "plan/sharing.h"

enum { THREADS = 128, MOST_TAPS = 15, LONGEST_SPAN = 24 };

bool is_depthwise(const Plan *plan, const Kernel *kernel, const Route *route)
{
    if (kernel->kind != KERNEL_CONV || kernel->space.rank > 4 || !operand_is_constant(plan, &kernel->operands[1]))
        return false;
    const Operand *x = &kernel->operands[0];
    const int64_t groups = kernel->attr.conv.groups;
    const Window window = window_along(kernel, 0);
    return route_is(route, KNOB_DEPTHWISE, "own") && groups > 1 && groups == from_last(&kernel->space, 0) &&
           groups == from_last(&x->shape, 0) &&
           (x->type == KILN_I8 || (dtype_is_float(x->type) && x->type != KILN_F64)) && window.taps <= MOST_TAPS &&
           (window.taps - 1) * window.dilation < LONGEST_SPAN;
}

bool depthwise_wants_copy(const Plan *plan, const Kernel *kernel, int operand, const Route *route, Access *layout)
{
    (void)plan, (void)route;
    *layout = access_dense(&kernel->operands[0].shape);
    return !operand && kernel->operands[0].access.strides[kernel->space.rank - 1] != 1;
}

/* As many channels as every pixel is aligned to. */
static int run_length(const Operand *x, const Window *window)
{
    int64_t offsets =
        x->access.offset | from_last(&x->shape, 0) | (dtype_size(x->type) > 2 || window->taps > 7 ? 4 : 8);
    for (int axis = 0; axis < x->shape.rank - 1; axis++)
        offsets |= x->access.strides[axis];
    return 1 << __builtin_ctzll(offsets);
}

bool write_depthwise(Draft *draft, int variant)
{
    static const int choices[] = {4, 2, 1};
    const Kernel *kernel = draft->kernel;
    const Operand *x = &kernel->operands[0];
    const Window across = window_along(kernel, 0), down = window_along(kernel, 1);
    const int rank = (int)x->shape.rank, run = run_length(x, &across);
    variant += across.stride > 2 ? 2 : across.stride > 1;
    if (variant >= COUNT_OF(choices))
        return false;
    const int64_t channels = from_last(&x->shape, 0), spans = ceil_div(across.outputs, choices[variant]);
    const int64_t threads = x->shape.dims[0] * down.outputs * spans * channels / run;
    draft->template = "depthwise.cu";
    draft->tactic = arena_format(draft->arena, "%d pixels", choices[variant]);
    draft->threads = THREADS;
    draft->blocks = ceil_div(threads, THREADS);
    add_mirror(draft, draft->blocks);
    draft->packing = PACKED_BY_TAP;
    define_type(draft, "In", x->type);
    define(draft, "PIXELS", choices[variant]);
    define(draft, "X_TAPS", across.taps);
    define(draft, "X_STRIDE", across.stride);
    define(draft, "X_DILATION", across.dilation);
    add_address(draft, "image", x->buffer, x->type, x->access.offset);
    add_address(draft, "weights", PACKED_WEIGHTS, x->type, 0);
    add_index(draft, "threads", threads);
    add_index(draft, "channels", channels);
    add_index(draft, "width", from_last(&x->shape, 1));
    add_index(draft, "height", rank == 4 ? x->shape.dims[1] : 1);
    add_index(draft, "x_pitch", x->access.strides[rank - 2]);
    add_index(draft, "y_pitch", x->access.strides[1]);
    add_index(draft, "image_pitch", x->access.strides[0]);
    add_index(draft, "x_outputs", across.outputs);
    add_index(draft, "x_first", across.lower);
    add_index(draft, "y_first", down.lower);
    add_index(draft, "y_taps", down.taps);
    add_index(draft, "y_stride", down.stride);
    add_index(draft, "y_dilation", down.dilation);
    add_extent(draft, "runs", channels / run);
    add_extent(draft, "spans", spans);
    add_extent(draft, "y_outputs", down.outputs);
    write_epilogue(draft, run, 0);
    return true;
}
