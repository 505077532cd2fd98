/* The forms of attention and its survey, and their plain routines. */
#include "primitives/attention.h"

#include <math.h>

#include "base/resources.h"
#include "primitives/routines.h"

int chunk_shift(int64_t keys)
{
    int shift = 0;
    while (keys > INT64_C(32) << shift)
        shift++;
    return shift;
}

int survey_operand(const AttentionForm *form, AttentionPart part)
{
    return form->parts >> part & 1 ? __builtin_popcount(form->parts & ((1U << part) - 1)) : -1;
}

int attention_operand(const AttentionForm *form, AttentionPart part)
{
    return form->parts >> part & 1 ? 3 + survey_operand(form, part) : -1;
}

int axis_spanning(const Shape *shape, int64_t count)
{
    for (int axis = (int)shape->rank - 1; axis >= 0; axis--)
        if (shape_span(shape, axis, shape->rank) == count)
            return axis;
    return -1;
}

bool divides_like_scores(const Shape *shape, const Shape *scores)
{
    const int64_t keys = from_last(scores, 0);
    return shape_count(shape) == shape_count(scores) && axis_spanning(shape, keys) >= 0 &&
           axis_spanning(shape, from_last(scores, 1) * keys) >= 0;
}

/* ---- The masks of one query ---- */

typedef struct RowMasks {
    const AttentionForm *form;
    const float *mask; /* these three may be null */
    const uint8_t *keep;
    const int32_t *band;
    int64_t mask_step, keep_step;
} RowMasks;

static bool is_inside(const RowMasks *row, int64_t key)
{
    return !row->band || (key >= row->band[0] && key < row->band[1]);
}

static bool keeps_product(const RowMasks *row, int64_t key)
{
    return (!row->keep || row->keep[key * row->keep_step]) && (is_inside(row, key) || !row->form->drops_product);
}

static float added_to(const RowMasks *row, int64_t key)
{
    const float mask = row->mask ? row->mask[key * row->mask_step] : 0;
    return is_inside(row, key) ? mask : (row->form->drops_mask ? 0 : mask) + row->form->outside;
}

/* Where a tensor, which may be broadcast, has its row for that row of `space`. */
static const void *row_of(const Tensor *tensor, const Shape *space, int64_t row)
{
    if (!tensor->data)
        return NULL;
    const Access dense = access_dense(&tensor->shape); /* whose stride is 0 along an extent of 1 */
    return (const char *)tensor->data +
           access_offset(&dense, space, row * from_last(space, 0)) * dtype_size(tensor->type);
}

static RowMasks masks_of_row(const AttentionForm *form, const Tensor *parts, const Shape *space, int64_t row)
{
    const Tensor *mask = &parts[PART_MASK], *keep = &parts[PART_KEEP];
    return (RowMasks){form,
                      row_of(mask, space, row),
                      row_of(keep, space, row),
                      row_of(&parts[PART_BAND], space, row),
                      mask->data && from_last(&mask->shape, 0) > 1,
                      keep->data && from_last(&keep->shape, 0) > 1};
}

/* Sorts the operands by their parts, with floats in FP32. */
static void find_parts(Arena *scratch, const AttentionForm *form, const Tensor *in, Tensor *parts)
{
    for (int part = 0; part < PART_COUNT; part++) {
        parts[part] = form->parts >> part & 1 ? *in++ : (Tensor){0};
        if (parts[part].data && dtype_is_float(parts[part].type) && parts[part].type != KILN_F32)
            parts[part] = tensor_convert(scratch, &parts[part], KILN_F32);
    }
}

/* ---- The survey ---- */

static uint32_t chunks_between(int64_t first, int64_t end, int shift)
{
    return (uint32_t)((UINT64_C(2) << ((end - 1) >> shift)) - (UINT64_C(1) << (first >> shift)));
}

static Sight sight_of(const RowMasks *row, int32_t keys)
{
    const int shift = chunk_shift(keys);
    if (row->band && !row->mask && !row->keep && row->band[0] < row->band[1] && row->form->outside <= -HIDING_GAP)
        return (Sight){row->band[0], row->band[1], chunks_between(row->band[0], row->band[1], shift)};
    float highest = -INFINITY;
    for (int32_t key = 0; key < keys; key++)
        highest = fmaxf(highest, added_to(row, key));
    Sight sight = {keys, 0};
    for (int32_t key = 0; key < keys; key++) {
        const float added = added_to(row, key);
        if (added == -INFINITY || highest - added >= HIDING_GAP)
            continue;
        sight.first = sight.end ? sight.first : key;
        sight.end = key + 1;
        sight.seen |= 1U << (key >> shift);
    }
    for (int32_t key = sight.first; key < sight.end; key++)
        if (added_to(row, key) != 0 || !keeps_product(row, key))
            sight.marked |= 1U << (key >> shift);
    return sight;
}

void routine_survey(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    enum { WORTH_THREADS = 1 << 16 };
    const AttentionForm *form = &attr->attention;
    const int64_t rows = shape_count(&out->shape) / SIGHT_WORDS;
    Tensor parts[PART_COUNT];
    find_parts(scratch, form, in, parts);
#pragma omp parallel for if (with_threads(rows * form->keys > WORTH_THREADS))
    for (int64_t row = 0; row < rows; row++) {
        const RowMasks masks = masks_of_row(form, parts, &out->shape, row);
        ((Sight *)out->data)[row] = sight_of(&masks, (int32_t)form->keys);
    }
}

/* ---- Attention, which ignores the survey and so can test what trusts it ---- */

static void softmax_in_place(double *scores, int64_t count, int zero_rows)
{
    double highest = -INFINITY, sum = 0;
    bool is_hidden = true;
    for (int64_t i = 0; i < count; i++) {
        highest = fmax(highest, scores[i]);
        is_hidden &= scores[i] == -INFINITY;
    }
    for (int64_t i = 0; i < count; i++)
        sum += scores[i] = exp(scores[i] - highest);
    const bool is_zero = zero_rows == ZERO_NAN_ROWS ? isnan(sum) : zero_rows == ZERO_HIDDEN_ROWS && is_hidden;
    for (int64_t i = 0; i < count; i++)
        scores[i] = is_zero ? 0 : scores[i] / sum;
}

static double product_of(const AttentionForm *form, const Tensor *parts, double dot, int64_t at)
{
    double product = form->cap != 0 ? form->cap * tanh(form->scale * dot) : form->scale * dot;
    for (int part = PART_BIAS; part <= PART_SECOND_BIAS; part++)
        if (parts[part].data)
            product += ((const float *)parts[part].data)[at];
    return product;
}

void routine_attention(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    const AttentionForm *form = &attr->attention;
    const double *q = tensor_convert(scratch, &in[0], KILN_F64).data,
                 *k = tensor_convert(scratch, &in[1], KILN_F64).data,
                 *v = tensor_convert(scratch, &in[2], KILN_F64).data;
    const int64_t queries = from_last(&in[0].shape, 1), depth = from_last(&in[0].shape, 0),
                  keys = from_last(&in[1].shape, 1);
    const int64_t width = from_last(&out->shape, 0), rows = shape_count(&out->shape) / width;
    double *scores = NEW_ARRAY(scratch, double, keys), *sums = NEW_ARRAY(scratch, double, rows *width);
    Tensor parts[PART_COUNT];
    find_parts(scratch, form, in + 3, parts);
    for (int64_t row = 0; row < rows; row++) {
        const RowMasks masks = masks_of_row(form, parts, &out->shape, row);
        const int64_t first_key = row / queries * keys;
        for (int64_t j = 0; j < keys; j++) {
            double dot = 0;
            for (int64_t d = 0; d < depth; d++)
                dot += q[row * depth + d] * k[(first_key + j) * depth + d];
            scores[j] = keeps_product(&masks, j) ? product_of(form, parts, dot, row * keys + j) : 0;
            if (added_to(&masks, j) != 0)
                scores[j] = (float)(scores[j] + added_to(&masks, j));
        }
        softmax_in_place(scores, keys, form->zero_rows);
        for (int64_t j = 0; j < keys; j++)
            for (int64_t e = 0; e < width; e++)
                sums[row * width + e] += scores[j] * v[(first_key + j) * width + e];
    }
    dtype_convert(out->data, out->type, sums, KILN_F64, rows * width, false);
}
