/* Depthwise convolutions of any window, in one or two dimensions. */
#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"
#include "cuda/emit/operands.h"

enum { THREADS = 128 };

static bool applies(const Problem *problem)
{
    return is_depthwise(problem->kernel);
}

/* Wide windows leave registers for few channels. */
static int run_length(const Operand *x, const Window *window)
{
    return (int)min_i64(aligned_channels(x), window->taps > 7 ? 2 : dtype_size(x->type) > 2 ? 4 : 8);
}

/* A tactic is how many neighbouring pixels a thread computes. Long strides leave them little to share. */
static void offer(const Problem *problem, Tactics *tactics)
{
    const Kernel *kernel = problem->kernel;
    const Window across = window_along(kernel, 0), down = window_along(kernel, 1);
    const int run = run_length(&kernel->operands[0], &across);
    const double rows = clocks_in_microseconds(problem, 1200 * (double)down.taps); /* each waits for its loads */
    const int most = across.stride > 2 ? 1 : (across.taps > 7 ? 16 : 4) / (int)across.stride;
    for (int pixels = most; pixels > most / 8; pixels /= 2) {
        const int64_t threads = shape_count(&kernel->space) / across.outputs / run * ceil_div(across.outputs, pixels);
        const int64_t span = (pixels - 1) * across.stride + across.taps;
        const int64_t instructions = 60 + down.taps * ((span + across.taps) * (4 + run) + across.taps * pixels * run);
        const double work = issue_microseconds(problem, (double)threads, 1.8 * (double)instructions);
        add_tactic(tactics, pixels, LAUNCH_MICROSECONDS + rows + overlapped(work, memory_microseconds(problem)),
                   "%d pixels", pixels);
    }
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const int pixels = tactic->setting;
    const Kernel *kernel = draft->kernel;
    const Operand *x = &kernel->operands[0];
    const Window across = window_along(kernel, 0), down = window_along(kernel, 1);
    const int run = run_length(x, &across);
    const int64_t channels = from_last(&x->shape, 0), spans = ceil_div(across.outputs, pixels);
    const int64_t threads = x->shape.dims[0] * down.outputs * spans * channels / run;
    draft->template = "depthwise.cu";
    draft->threads = THREADS;
    draft->blocks = ceil_div(threads, THREADS);
    add_mirror(draft, draft->blocks);
    draft->packing = PACKED_BY_TAP;
    define_type(draft, "In", x->type);
    define(draft, "PIXELS", pixels);
    define(draft, "X_TAPS", across.taps);
    define(draft, "X_STRIDE", across.stride);
    define(draft, "X_DILATION", across.dilation);
    add_address(draft, "image", x->buffer, x->type, x->access.offset);
    add_address(draft, "weights", PACKED_WEIGHTS, x->type, 0);
    add_index(draft, "threads", threads);
    add_index(draft, "channels", channels);
    add_image_layout(draft, x);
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
}

const Family depthwise_family = {"depthwise", applies, depthwise_refusal, depthwise_wants_layout, offer, write_kernel};
