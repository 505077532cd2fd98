/* Attention, with the scores of one band of queries at a time. */
#include <math.h>
#include <string.h>

#include "cpu/bands.h"
#include "cpu/costs.h"
#include "cpu/steps.h"
#include "cpu/vectors.h"
#include "primitives/attention.h"

enum { QUERIES, KEYS, VALUES };

typedef struct KeyRange {
    int64_t first, end;
} KeyRange;

static const Operand *part_of(const Kernel *kernel, AttentionPart part)
{
    const int which = attention_operand(&kernel->attr.attention, part);
    return which < 0 ? NULL : &kernel->operands[which];
}

static int32_t word_of(const Run *run, const Operand *operand, int64_t row, int word)
{
    return ((const int32_t *)row_address(run, operand, row))[word * stride_from_last(operand, 0)];
}

/* The keys that any of these queries sees, and one at least. */
static KeyRange keys_in_sight(const Kernel *kernel, const Run *run, int64_t first_row, int64_t count)
{
    const int64_t keys = from_last(&kernel->operands[KEYS].shape, 1);
    const Operand *survey = part_of(kernel, PART_SURVEY);
    if (!survey)
        return (KeyRange){0, keys};
    KeyRange range = {keys, 0};
    for (int64_t row = first_row; row < first_row + count; row++) {
        range.first = min_i64(range.first, word_of(run, survey, row, 0));
        range.end = max_i64(range.end, word_of(run, survey, row, 1));
    }
    return range.first < range.end ? range : (KeyRange){0, 1};
}

/* What an operand has for all the keys of one query. A bias may have several of its own rows there. */
static float *read_keys(const Run *run, const Operand *operand, int64_t row, int64_t keys, float *room)
{
    const int64_t length = from_last(&operand->shape, 0), pieces = keys / length;
    for (int64_t piece = 0; piece < pieces; piece++)
        convert_row(room + piece * length, row_address(run, operand, row * pieces + piece), operand->type,
                    stride_from_last(operand, 0), length);
    return room;
}

static void add_to(float *scores, const float *terms, int64_t count)
{
    vector_apply(SCALAR_ADD, scores, (const void *[]){scores, terms, NULL}, count);
}

/* `scores` are those of `range`, and `room` has space for all keys. */
static void mask_row(const Kernel *kernel, const Run *run, float *scores, int64_t row, KeyRange range, float *room)
{
    const AttentionForm *form = &kernel->attr.attention;
    const Operand *mask = part_of(kernel, PART_MASK), *keep = part_of(kernel, PART_KEEP),
                  *band = part_of(kernel, PART_BAND);
    const int64_t keys = from_last(&kernel->operands[KEYS].shape, 1), count = range.end - range.first;
    if (form->cap != 0) {
        vector_apply(SCALAR_TANH, scores, (const void *[]){scores, NULL, NULL}, count);
        for (int64_t i = 0; i < count; i++)
            scores[i] *= form->cap;
    }
    for (int part = PART_BIAS; part <= PART_SECOND_BIAS; part++)
        if (part_of(kernel, part))
            add_to(scores, read_keys(run, part_of(kernel, part), row, keys, room) + range.first, count);
    if (keep) {
        const float *keeps = read_keys(run, keep, row, keys, room) + range.first;
        for (int64_t i = 0; i < count; i++)
            scores[i] = keeps[i] != 0 ? scores[i] : 0;
    }
    if (!mask && !band)
        return;
    if (mask)
        read_keys(run, mask, row, keys, room);
    else
        vector_fill(room + range.first, 0, count);
    if (band) {
        const int64_t first = word_of(run, band, row, 0), end = word_of(run, band, row, 1);
        for (int64_t key = range.first; key < range.end; key++) {
            if (key >= first && key < end)
                continue;
            room[key] = (form->drops_mask ? 0 : room[key]) + form->outside;
            scores[key - range.first] = form->drops_product ? 0 : scores[key - range.first];
        }
    }
    add_to(scores, room + range.first, count);
}

static void weigh_row(float *scores, int64_t count, int zero_rows)
{
    int64_t hidden = 0;
    while (hidden < count && scores[hidden] == -INFINITY)
        hidden++;
    const bool is_nan = !vector_softmax(scores, count);
    if (zero_rows == ZERO_NAN_ROWS ? is_nan : zero_rows == ZERO_HIDDEN_ROWS && hidden == count)
        memset(scores, 0, count * sizeof *scores);
}

static bool attend_band(const Task *task, const Run *run, int64_t first_row, int64_t count)
{
    const Kernel *kernel = task->kernel;
    const Operand *operands = kernel->operands;
    const KeyRange range = keys_in_sight(kernel, run, first_row, count);
    const int64_t keys = range.end - range.first, depth = from_last(&operands[KEYS].shape, 0);
    const int64_t width = from_last(&kernel->space, 0), head = first_row / from_last(&kernel->space, 1);
    const int64_t first_key = head * from_last(&operands[KEYS].shape, 1) + range.first;
    float *sums = (float *)thread_scratch(run), *scores = sums + count * width, *room = scores + count * keys;
    const Matrix q = rows_of(run, &operands[QUERIES], first_row, count, &room);
    Matrix k = rows_of(run, &operands[KEYS], first_key, keys, &room);
    const Matrix v = rows_of(run, &operands[VALUES], first_key, keys, &room);
    k.transposed = k.transposed == 'N' ? 'T' : 'N';
    if (!multiply_matrices(scores, q, k, count, keys, depth, kernel->attr.attention.scale))
        return false;
    for (int64_t row = 0; row < count; row++) {
        mask_row(kernel, run, scores + row * keys, first_row + row, range, room);
        weigh_row(scores + row * keys, keys, kernel->attr.attention.zero_rows);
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
