/* INT8 layers whose sums are too large for FP32, by loops in integers. */
#include "base/resources.h"
#include "base/vector.h"
#include "cpu/costs.h"
#include "cpu/float_sums.h"
#include "cpu/steps.h"
#include "primitives/routines.h"

enum { BAND = 8 };

VECTORISED static int32_t dot_codes(const int16_t *a, const int16_t *b, int64_t count)
{
    uint32_t sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (uint32_t)(a[i] * b[i]);
    return (int32_t)sum;
}

/* In 16 bits, and with the depth last. */
static int16_t *widened(const Run *run, const Operand *operand, bool swaps)
{
    const Tensor codes = tensor_create(run->arena, KILN_I8, &operand->shape);
    Access place = access_dense(&operand->shape);
    if (swaps) {
        place.strides[0] = 1;
        place.strides[1] = operand->shape.dims[0];
    }
    copy_strided(codes.data, &place, run->addresses[operand->buffer], &operand->access, &operand->shape, 1);
    return tensor_convert(run->arena, &codes, KILN_I16).data;
}

static Status run_integers(const Task *task, const Run *run, Error *err)
{
    (void)err;
    const Kernel *kernel = task->kernel;
    const Shape *x_shape = &kernel->operands[0].shape, *w_shape = &kernel->operands[1].shape;
    const bool is_convolution = kernel->kind == KERNEL_CONV;
    const int16_t *x = widened(run, &kernel->operands[0], false),
                  *w = widened(run, &kernel->operands[1], !is_convolution);
    const int64_t columns = from_last(&kernel->space, 0), rows = shape_count(&kernel->space) / columns;
    const int64_t channels = from_last(x_shape, 0), taps = shape_count(w_shape) / columns / channels;
    const Tensor sums = tensor_create(run->arena, KILN_I32, &kernel->space);
#pragma omp parallel for if (with_threads(true))
    for (int64_t first = 0; first < rows; first += BAND) {
        for (int64_t tap = 0; tap < taps; tap++) {
            int64_t sources[BAND];
            for (int64_t i = 0; i < BAND; i++)
                sources[i] = first + i >= rows ? -1
                             : is_convolution ? convolution_source(&kernel->attr.conv, x_shape, w_shape, &kernel->space,
                                                                   first + i, tap)
                                              : first + i;
            for (int64_t column = 0; column < columns; column++)
                for (int64_t i = 0; i < BAND; i++)
                    if (sources[i] >= 0)
                        ((uint32_t *)sums.data)[(first + i) * columns + column] +=
                            dot_codes(x + sources[i] * channels, w + (column * taps + tap) * channels, channels);
        }
    }
    steps_run(task->steps, run, sums.data);
    return KILN_OK;
}

static bool applies(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    return (kernel->kind == KERNEL_CONV || kernel->kind == KERNEL_MATMUL) && multiplies_int8(kernel);
}

static const char *refuses(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    if (kernel->kind == KERNEL_CONV)
        return kernel->attr.conv.groups > 1 ? "it takes no groups" : NULL;
    return kernel->operands[1].shape.rank > 2 ? "it takes only one matrix on the right" : NULL;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, cpu_microseconds(problem, 0.08), "bands of %d", BAND);
}

static void write_task(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    draft->task->run = run_integers;
}

const Family cpu_integers_family = {"integers", applies, refuses, .offer = offer, .write = write_task};
