/* Convolutions, and products by weights, on the processor's 8-bit instructions, through oneDNN.
 *
 * The library gets only what it sums exactly: unsigned bytes, with no padding, scale or zero point. So each code is
 * raised by 128, and the epilogue takes 128 times its column's weights off each sum. Two things would still go wrong.
 * Without VNNI, pairs of products are added in 16 bits, which saturate. And some of the library's kernels pass their
 * sums through FP32. Where either could happen, the bytes are split in two (cpu/bytes.h). */
#include <string.h>

#include "base/resources.h"
#include "cpu/bytes.h"
#include "cpu/costs.h"
#include "cpu/families/onednn_layer.h"
#include "cpu/float_sums.h"
#include "cpu/operands.h"
#include "cpu/steps.h"
#include "cpu/weight_sums.h"
#include "primitives/evaluate.h"

enum {
    BAND_POINTS = 1 << 14, /* get their epilogue together */
    OUTLIER_COST = 10,     /* of adding one by itself, in bytes that the library multiplies in that time */
    MOST_PADDING = 16,     /* times the size of the input and the result */
};

typedef struct ByteLayer {
    Layer *layer;
    LayerForm form;  /* whose input is padded */
    Access interior; /* where the operand lies in that */
    const int32_t *totals;
    bool splits;
    /* For outliers, if it splits: */
    const int8_t *weight_rows;  /* [taps, channels, columns] */
    Access windows;             /* over the result: where each pixel's first tap reads the input */
    int64_t taps, *tap_offsets; /* from there */
    size_t rest_at, sums_at, rest_sums_at, scratch_at;
} ByteLayer;

/* ---- Running ---- */

static void stage_input(const Task *task, const Run *run, uint8_t *bytes)
{
    const ByteLayer *state = task->state;
    const Operand *input = &task->kernel->operands[0];
    const int8_t *codes = (const int8_t *)run->addresses[input->buffer];
    const int64_t count = shape_count(&state->form.input);
    if (count == shape_count(&input->shape) && operand_is_in_order(input)) {
        bytes_from_codes(bytes, codes + input->access.offset, count);
        return;
    }
    memset(bytes, 0, count);
    copy_strided(bytes, &state->interior, codes, &input->access, &input->shape, 1);
    bytes_from_codes(bytes, (const int8_t *)bytes, count);
}

/* To the sums of one pixel of the result, for each byte under its taps. */
static void add_outliers(const ByteLayer *state, int32_t *sums, const uint8_t *rest, int base, int64_t pixel)
{
    const LayerForm *form = &state->form;
    const int64_t channels = from_last(&form->input, 0), columns = from_last(&form->output, 0);
    const uint8_t *window = rest + access_offset(&state->windows, &form->output, pixel * columns);
    for (int64_t tap = 0; tap < state->taps; tap++)
        bytes_add_outliers(sums, columns, window + state->tap_offsets[tap], channels, base,
                           state->weight_rows + tap * channels * columns);
}

static Status run_layer(const Task *task, const Run *run, Error *err)
{
    (void)err;
    const ByteLayer *state = task->state;
    const int64_t count = shape_count(&state->form.input);
    uint8_t *bytes = (uint8_t *)run->scratch, *rest = bytes + state->rest_at;
    int32_t *sums = (int32_t *)(run->scratch + state->sums_at), *rest_sums = NULL;
    char *scratch = run->scratch + state->scratch_at;
    stage_input(task, run, bytes);
    ByteSplit split = {0};
    if (state->splits)
        split = bytes_split(bytes, rest, count);
    layer_run(state->layer, run->arena, &(LayerData){bytes, sums, scratch});
    if (split.outliers * OUTLIER_COST > count) {
        rest_sums = (int32_t *)(run->scratch + state->rest_sums_at);
        layer_run(state->layer, run->arena, &(LayerData){rest, rest_sums, scratch});
        split = (ByteSplit){0};
    }
    const int64_t columns = from_last(&state->form.output, 0), rows = shape_count(&state->form.output) / columns;
    const int64_t band = ceil_div(BAND_POINTS, columns);
#pragma omp parallel for if (with_threads(rows > band))
    for (int64_t first = 0; first < rows; first += band) {
        const int64_t end = min_i64(rows, first + band);
        for (int64_t row = first; row < end; row++) {
            int32_t *row_sums = sums + row * columns;
            add_multiples(row_sums, state->totals, split.base - BYTE_OF_ZERO, columns);
            if (rest_sums)
                add_multiples(row_sums, rest_sums + row * columns, 1, columns);
            if (split.outliers)
                add_outliers(state, row_sums, rest, split.base, row);
        }
        steps_run_range(task->steps, run, sums + first * columns, first * columns, end * columns);
    }
    return KILN_OK;
}

/* ---- Choosing ---- */

static bool applies(const Problem *problem)
{
    return is_layer(problem) && multiplies_int8(problem->kernel);
}

static bool has_too_much_padding(const Kernel *kernel)
{
    const LayerForm form = layer_form(kernel);
    double padded = (double)form.input.dims[0] * (double)from_last(&form.input, 0);
    for (int i = 0; i < form.input.rank - 2; i++)
        padded *= (double)(form.input.dims[i + 1] + form.conv.pads_before[i] + form.conv.pads_after[i]);
    return padded > MOST_PADDING * (double)(shape_count(&form.input) + shape_count(&form.output));
}

static const char *refuses(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    if (!layers_take_int8())
        return "it needs an x86-64 processor";
    if (layer_refusal(kernel))
        return layer_refusal(kernel);
    if (!operand_is_constant(problem->plan, &kernel->operands[1]))
        return "it takes only constant weights";
    if (kernel->kind == KERNEL_CONV && kernel->attr.conv.groups > 1)
        return "it takes no groups";
    if (has_too_much_padding(kernel))
        return "the padding is far larger than the image";
    if (contraction_depth(kernel) > LARGEST_EXACT / LARGEST_CODE / LARGEST_PART &&
        heaviest_weights(problem).one_sign > LARGEST_EXACT / LARGEST_PART)
        return "its sums could pass 2^24, where oneDNN's are no longer exact";
    return NULL;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, cpu_microseconds(problem, 2), "bytes");
}

/* ---- Preparing ---- */

static void move_padding_into_input(ByteLayer *state, const Operand *input)
{
    Convolution *conv = &state->form.conv;
    Shape *padded = &state->form.input;
    for (int i = 0; i < padded->rank - 2; i++)
        padded->dims[i + 1] += conv->pads_before[i] + conv->pads_after[i];
    const bool is_padded = shape_count(padded) > shape_count(&input->shape);
    state->interior = access_dense(is_padded ? padded : &input->shape);
    for (int i = 0; i < padded->rank - 2; i++) {
        state->interior.offset += conv->pads_before[i] * state->interior.strides[i + 1];
        conv->pads_before[i] = conv->pads_after[i] = 0;
    }
}

static void locate_taps(Arena *arena, ByteLayer *state)
{
    const LayerForm *form = &state->form;
    const Access pixels = access_dense(&form->input);
    const int64_t channels = from_last(&form->input, 0);
    Access taps = {0};
    state->windows.strides[0] = pixels.strides[0];
    for (int i = 0; i < form->input.rank - 2; i++) {
        state->windows.strides[i + 1] = pixels.strides[i + 1] * form->conv.strides[i];
        taps.strides[i + 1] = pixels.strides[i + 1] * form->conv.dilations[i];
    }
    state->taps = shape_span(&form->filters.shape, 1, form->filters.shape.rank - 1);
    state->tap_offsets = NEW_ARRAY(arena, int64_t, state->taps);
    for (int64_t tap = 0; tap < state->taps; tap++)
        state->tap_offsets[tap] = access_offset(&taps, &form->filters.shape, tap * channels);
}

static const int8_t *shared_weight_rows(const Draft *draft, const Operand *filters)
{
    static const char purpose[] = "weight rows";
    Shared *shared =
        share(draft->arena, draft->sharing, hash_bytes(purpose, sizeof purpose, operand_key(draft->plan, filters)));
    Arena *scratch = begin_filling(draft->arena, shared);
    if (!scratch)
        return shared->contents;
    const Tensor whole = constant_evaluate(scratch, draft->plan->buffers.items[filters->buffer].constant);
    Access filters_last = access_dense(&filters->shape);
    for (int axis = 1; axis < filters->shape.rank; axis++)
        filters_last.strides[axis] *= filters->shape.dims[0];
    filters_last.strides[0] = 1;
    int8_t *rows = NEW_ARRAY(shared->arena, int8_t, shape_count(&filters->shape));
    copy_strided(rows, &filters_last, whole.data, &filters->access, &filters->shape, 1);
    tensor_drop_pages(&whole);
    shared->contents = rows;
    arena_destroy(scratch);
    return rows;
}

/* It leaves the task without `run` if the library has no code for it after all. */
static void write_task(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    Task *task = draft->task;
    ByteLayer *state = task->state = NEW(draft->arena, ByteLayer);
    state->form = layer_form(task->kernel);
    state->form.is_int8 = true;
    move_padding_into_input(state, &task->kernel->operands[0]);
    state->layer = layer_create(draft, &state->form);
    if (!state->layer)
        return;
    const WeightSums *weights = shared_weight_sums(draft);
    state->totals = weights->totals;
    state->splits = layer_may_saturate(state->layer) || weights->heaviest.one_sign > LARGEST_EXACT / UINT8_MAX;
    if (state->splits) {
        state->weight_rows = shared_weight_rows(draft, &state->form.filters);
        locate_taps(draft->arena, state);
    }
    layer_pack_weights(draft, state->layer, &state->form.filters);
    const size_t input_bytes = round_up(shape_count(&state->form.input), BUFFER_ALIGNMENT),
                 sums_bytes = round_up(shape_count(&state->form.output), BUFFER_ALIGNMENT) * sizeof(int32_t);
    state->rest_at = input_bytes;
    state->sums_at = state->rest_at + (state->splits ? input_bytes : 0);
    state->rest_sums_at = state->sums_at + sums_bytes;
    state->scratch_at = state->rest_sums_at + (state->splits ? sums_bytes : 0);
    task->scratch_bytes = state->scratch_at + layer_scratch_bytes(state->layer);
    task->run = run_layer;
}

const Family cpu_onednn_int8_family = {"onednn-int8", applies, refuses, .offer = offer, .write = write_task};
