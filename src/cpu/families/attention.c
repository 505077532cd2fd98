/* Attention, with the scores of one band of queries at a time. */
#include <string.h>

#include "cpu/bands.h"
#include "cpu/costs.h"
#include "cpu/steps.h"
#include "cpu/vectors.h"

enum { QUERIES, KEYS, VALUES, BIAS, KEEP };

static void mask_row(const Kernel *kernel, const Run *run, float *scores, int64_t row, float *room)
{
    const int64_t keys = from_last(&kernel->operands[KEYS].shape, 1);
    for (int which = kernel->operand_count - 1; which >= BIAS; which--) {
        const Operand *mask = &kernel->operands[which];
        convert_row(room, row_address(run, mask, row), mask->type, stride_from_last(mask, 0), keys);
        if (which == BIAS) {
            vector_apply(SCALAR_ADD, scores, (const void *[]){scores, room, NULL}, keys);
        } else {
            for (int64_t key = 0; key < keys; key++)
                scores[key] = room[key] != 0 ? scores[key] : 0;
        }
    }
}

static bool attend_band(const Task *task, const Run *run, int64_t first_row, int64_t count)
{
    const Kernel *kernel = task->kernel;
    const Operand *operands = kernel->operands;
    const int64_t keys = from_last(&operands[KEYS].shape, 1), depth = from_last(&operands[KEYS].shape, 0);
    const int64_t width = from_last(&kernel->space, 0), first_key = first_row / from_last(&kernel->space, 1) * keys;
    float *sums = (float *)thread_scratch(run), *scores = sums + count * width, *room = scores + count * keys;
    const Matrix q = rows_of(run, &operands[QUERIES], first_row, count, &room);
    Matrix k = rows_of(run, &operands[KEYS], first_key, keys, &room);
    const Matrix v = rows_of(run, &operands[VALUES], first_key, keys, &room);
    k.transposed = k.transposed == 'N' ? 'T' : 'N';
    if (!multiply_matrices(scores, q, k, count, keys, depth, kernel->attr.attention.scale))
        return false;
    for (int64_t row = 0; row < count; row++) {
        mask_row(kernel, run, scores + row * keys, first_row + row, room);
        if (!vector_softmax(scores + row * keys, keys) && kernel->attr.attention.nan_rows_are_zero)
            memset(scores + row * keys, 0, keys * sizeof *scores);
    }
    const bool succeeded = multiply_matrices(sums, (Matrix){scores, 'N', keys}, v, count, width, keys, 1);
    steps_run_range(task->steps, run, sums, first_row * width, (first_row + count) * width);
    return succeeded;
}

static Status run_attention(const Task *task, const Run *run, Error *err)
{
    return run_bands(task, run, attend_band, err);
}

static bool applies(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_ATTENTION;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, cpu_microseconds(problem, 0.4), "bands of %d", BAND);
}

static void write_task(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    Task *task = draft->task;
    const Shape *keys = &task->kernel->operands[KEYS].shape;
    const int64_t length = from_last(keys, 1), widths = from_last(keys, 0) + from_last(&task->kernel->space, 0);
    task->thread_bytes = (BAND * (widths + length) + length * (widths + 1)) * sizeof(float);
    task->run = run_attention;
}

const Family cpu_attention_family = {"attention", applies, .offer = offer, .write = write_task};
