/* A direct depthwise convolution. Each row of the result gets its epilogue while it is still in the cache. */
#include "base/resources.h"
#include "base/vector.h"
#include "cpu/costs.h"
#include "cpu/float_sums.h"
#include "cpu/operands.h"
#include "cpu/steps.h"
#include "primitives/evaluate.h"

enum { LANES = 16, PIXELS = 4 };

typedef float Lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));

typedef struct Row {
    const float *input, *weights; /* at the first row of taps that falls inside the image */
    int64_t tap_rows, tap_columns, channels;
    int64_t input_row_step, width, out_width, stride, dilation, pad;
} Row;

/* `pixels` neighbours of one group of channels, whose taps from `first` to `end` all fall inside. */
INLINED void convolve_lanes(const Row *row, float *out, int64_t x, int64_t c, int64_t first, int64_t end, int pixels)
{
    Lanes sums[PIXELS] = {0};
    for (int64_t i = 0; i < row->tap_rows; i++) {
        for (int64_t j = first; j < end; j++) {
            const Lanes weight = *(const Lanes *)(row->weights + (i * row->tap_columns + j) * row->channels + c);
            const float *in = row->input + i * row->input_row_step +
                              (x * row->stride + j * row->dilation - row->pad) * row->channels + c;
            for (int k = 0; k < pixels; k++)
                sums[k] += weight * *(const Lanes *)(in + k * row->stride * row->channels);
        }
    }
    for (int k = 0; k < pixels; k++)
        *(Lanes *)(out + (x + k) * row->channels + c) = sums[k];
}

static int64_t first_inside(int64_t start, int64_t dilation)
{
    return start < 0 ? ceil_div(-start, dilation) : 0;
}

static int64_t end_inside(int64_t start, int64_t dilation, int64_t extent, int64_t taps)
{
    return start + (taps - 1) * dilation < extent ? taps : max_i64(0, ceil_div(extent - start, dilation));
}

VECTORISED static void convolve_row(const Row *row, float *out)
{
    for (int64_t x = 0, pixels; x < row->out_width; x += pixels) {
        const int64_t start = x * row->stride - row->pad, taps = row->tap_columns;
        const int64_t first = first_inside(start, row->dilation),
                      end = end_inside(start, row->dilation, row->width, taps);
        const bool is_interior = start >= 0 && x + PIXELS <= row->out_width &&
                                 start + (PIXELS - 1) * row->stride + (taps - 1) * row->dilation < row->width;
        pixels = is_interior ? PIXELS : 1;
        for (int64_t c = 0; c < row->channels; c += LANES) {
            /* The last group overlaps the one before, rather than run past the end. */
            if (is_interior)
                convolve_lanes(row, out, x, min_i64(c, row->channels - LANES), 0, taps, PIXELS);
            else
                convolve_lanes(row, out, x, min_i64(c, row->channels - LANES), first, end, 1);
        }
    }
}

static Status run_depthwise(const Task *task, const Run *run, Error *err)
{
    (void)err;
    const Kernel *kernel = task->kernel;
    const Convolution *conv = &kernel->attr.conv;
    const int64_t *in = kernel->operands[0].shape.dims, *taps = kernel->operands[1].shape.dims,
                  *out = kernel->space.dims;
    const float *input = operand_floats(run, &kernel->operands[0], (float *)run->scratch), *weights = task->state;
    const int64_t channels = in[3], row_size = out[2] * channels;
#pragma omp parallel for if (with_threads(true))
    for (int64_t y = 0; y < out[0] * out[1]; y++) {
        const int64_t start = y % out[1] * conv->strides[0] - conv->pads_before[0], dilation = conv->dilations[0];
        const int64_t first = first_inside(start, dilation);
        const Row row = {input + (y / out[1] * in[1] + start + first * dilation) * in[2] * channels,
                         weights + first * taps[2] * channels,
                         end_inside(start, dilation, in[1], taps[1]) - first,
                         taps[2],
                         channels,
                         dilation * in[2] * channels,
                         in[2],
                         out[2],
                         conv->strides[1],
                         conv->dilations[1],
                         conv->pads_before[1]};
        float *sums = (float *)thread_scratch(run);
        convolve_row(&row, sums);
        steps_run_range(task->steps, run, sums, y * row_size, (y + 1) * row_size);
    }
    return KILN_OK;
}

static bool applies(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    const Shape *filters = &kernel->operands[1].shape;
    return kernel->kind == KERNEL_CONV && kernel->attr.conv.groups > 1 &&
           filters->dims[0] == kernel->attr.conv.groups && from_last(filters, 0) == 1 &&
           route_is(problem->route, KNOB_DEPTHWISE, "own");
}

static const char *refuses(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    if (kernel->space.rank != 4)
        return "it takes only 2-D images";
    if (kernel->attr.conv.groups < LANES)
        return "it needs 16 channels or more";
    if (!operand_is_constant(problem->plan, &kernel->operands[1]))
        return "its filters are not constant";
    return float_sums_refusal(problem);
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, cpu_microseconds(problem, 0.3), "%s", float_sums_name(problem->kernel));
}

static void write_task(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    Task *task = draft->task;
    const Kernel *kernel = task->kernel = with_float_sums(draft->arena, task->kernel);
    const Operand *filters = &kernel->operands[1];
    const int64_t channels = kernel->attr.conv.groups;
    const int64_t *dims = filters->shape.dims, *strides = filters->access.strides;
    const Operand by_tap = {filters->buffer,
                            filters->type,
                            SHAPE(dims[1], dims[2], channels),
                            {filters->access.offset, {strides[1], strides[2], strides[0]}}};
    const Tensor whole = constant_evaluate(draft->arena, draft->plan->buffers.items[filters->buffer].constant);
    task->state = (void *)as_floats(whole.data, &by_tap, arena_alloc(draft->arena, operand_room(&by_tap), 1));
    task->run = run_depthwise;
    task->packs_weights = true;
    task->scratch_bytes = operand_room(&kernel->operands[0]);
    task->thread_bytes = kernel->space.dims[2] * channels * sizeof(float);
}

const Family cpu_depthwise_family = {"depthwise", applies, refuses, .offer = offer, .write = write_task};
