#include "cpu/integers.h"

#include <stdlib.h>
#include <string.h>

#include "base/resources.h"
#include "base/vector.h"
#include "cpu/steps.h"
#include "primitives/blocks.h"
#include "primitives/evaluate.h"
#include "primitives/routines.h"

enum { LARGEST_CODE = 128, LARGEST_EXACT = 1 << 24 };

/* The largest sum of one column's, or one filter's, magnitudes. */
static int64_t heaviest_weights(Arena *arena, const Plan *plan, const Kernel *kernel, int64_t depth)
{
    const Operand *weights = &kernel->operands[1];
    const int64_t count = shape_count(&weights->shape), columns = from_last(&kernel->space, 0);
    Arena *scratch = arena_create(arena);
    const Tensor whole = constant_evaluate(scratch, plan->buffers.items[weights->buffer].constant);
    const Access dense = access_dense(&weights->shape);
    int8_t *codes = NEW_ARRAY(scratch, int8_t, count);
    int64_t *sums = NEW_ARRAY(scratch, int64_t, columns), heaviest = 0;
    copy_strided(codes, &dense, whole.data, &weights->access, &weights->shape, 1);
    const int64_t run = kernel->kind == KERNEL_CONV ? depth : columns;
    for (int64_t row = 0; row < count / run; row++)
        for (int64_t i = 0; i < run; i++)
            sums[kernel->kind == KERNEL_CONV ? row : i] += abs(codes[row * run + i]);
    for (int64_t i = 0; i < columns; i++)
        heaviest = max_i64(heaviest, sums[i]);
    arena_destroy(scratch);
    return heaviest;
}

static bool stays_exact(Arena *arena, const Plan *plan, const Kernel *kernel)
{
    const Operand *weights = &kernel->operands[1];
    const int64_t depth = kernel->kind == KERNEL_CONV ? shape_span(&weights->shape, 1, weights->shape.rank)
                                                      : from_last(&weights->shape, 1);
    return depth <= LARGEST_EXACT / LARGEST_CODE / LARGEST_CODE ||
           (operand_is_constant(plan, weights) &&
            heaviest_weights(arena, plan, kernel, depth) <= LARGEST_EXACT / LARGEST_CODE);
}

const Kernel *with_float_sums(Arena *arena, const Plan *plan, const Kernel *kernel)
{
    if (!kernel->steps.count || !kernel->operand_count || kernel->operands[0].type != KILN_I8 ||
        kernel_result(kernel)->type != KILN_I32 || !stays_exact(arena, plan, kernel))
        return NULL;
    Kernel *result = arena_copy(arena, kernel, sizeof *kernel);
    memset(&result->steps, 0, sizeof result->steps);
    PUSH(arena, result->steps, (Step){STEP_RESULT, KILN_F32});
    for (int i = 0; i < kernel->steps.count; i++) {
        Step step = kernel->steps.items[i];
        for (int j = 0; j < step.in_count; j++)
            step.in[j]++;
        PUSH(arena, result->steps,
             step.kind == STEP_RESULT ? (Step){STEP_SCALAR, KILN_I32, SCALAR_CAST, .in_count = 1} : step);
    }
    return result;
}

/* ---- Sums too large for that ---- */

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
    steps_run(task->steps, run, tensor_convert(run->arena, &sums, held_type(KILN_I32)).data);
    return KILN_OK;
}

void prepare_integers(Task *task)
{
    const Kernel *kernel = task->kernel;
    const bool is_layer = kernel->kind == KERNEL_CONV
                              ? kernel->attr.conv.groups == 1
                              : kernel->kind == KERNEL_MATMUL && kernel->operands[1].shape.rank == 2;
    if (is_layer && kernel->operands[0].type == KILN_I8 && kernel_result(kernel)->type == KILN_I32)
        task->run = run_integers;
}
