/* The routine that sorts and selects. */
#include <math.h>
#include <omp.h>
#include <string.h>

#include "base/resources.h"
#include "primitives/routines.h"

enum { BLOCK = 256, MOST_INSERTED = 32, WORTH_THREADS = 1 << 16 };

typedef struct Ranked {
    uint64_t key;
    int64_t index;
} Ranked;

/* An unsigned number in the same order as the value. */
static uint64_t sort_key(Scalar value, bool is_float, bool is_signed)
{
    const uint64_t sign = UINT64_C(1) << 63, bits = value.integer;
    if (!is_float)
        return is_signed ? bits ^ sign : bits;
    const uint64_t key = (bits ^ -(uint64_t)(value.real < 0)) | (value.real < 0 ? 0 : sign);
    return isnan(value.real) ? UINT64_MAX : key;
}

/* Of equal keys, the left comes first. */
static void merge(Ranked *to, int64_t count, const Ranked *left, const Ranked *left_end, const Ranked *right,
                  const Ranked *right_end)
{
    const Ranked *end = to + count;
    while (to < end && left < left_end && right < right_end) {
        const bool takes_right = right->key < left->key;
        *to++ = *(takes_right ? right : left);
        right += takes_right;
        left += !takes_right;
    }
    memcpy(to, left < left_end ? left : right, (end - to) * sizeof *to);
}

/* A stable merge sort of `length` items in sorted runs, which puts only the first `count` in their places. */
static void sort_first(Ranked *items, Ranked *spare, int64_t length, int64_t run, int64_t count)
{
    Ranked *from = items, *to = spare;
    for (; run < length; run *= 2) {
        for (int64_t first = 0; first < length; first += 2 * run) {
            const int64_t middle = min_i64(first + run, length), end = min_i64(first + 2 * run, length);
            merge(to + first, min_i64(count, end - first), from + first, from + middle, from + middle, from + end);
        }
        Ranked *merged = to;
        to = from;
        from = merged;
    }
    if (from != items)
        memcpy(items, from, min_i64(count, length) * sizeof *items);
}

/* How many candidates gather before the worse ones are dropped. */
static int64_t room_for(const Sorting *sort)
{
    return sort->run ? sort->piece : min_i64(sort->piece, 2 * sort->count + 32);
}

/* Into `held` items in order, of which no more than `count` stay. It must beat the last of a full list. */
static int64_t insert(Ranked *items, int64_t held, int64_t count, Ranked item)
{
    int64_t at = min_i64(held, count - 1);
    for (; at > 0 && item.key < items[at - 1].key; at--)
        items[at] = items[at - 1];
    items[at] = item;
    return min_i64(held + 1, count);
}

/* Once the best have been found among the first elements, few of the later ones beat the last of them. */
static void sort_piece(const Sorting *sort, const Tensor *x, const char *row, int64_t first, int64_t end, Ranked *items,
                       int64_t *indices)
{
    const bool is_float = dtype_is_float(x->type), is_signed = x->type != KILN_U64;
    const uint64_t flip = sort->descends ? UINT64_MAX : 0;
    const int64_t room = room_for(sort);
    const bool inserts = sort->count <= MOST_INSERTED;
    int64_t held = 0;
    uint64_t bar = 0;
    bool has_bar = false;
    for (int64_t at = first; at < end; at += BLOCK) {
        Scalar values[BLOCK];
        const int64_t count = min_i64(BLOCK, end - at);
        dtype_convert(values, scalar_type(x->type), row + at * dtype_size(x->type), x->type, count, false);
        for (int64_t i = 0; i < count; i++) {
            const uint64_t key = sort_key(values[i], is_float, is_signed) ^ flip;
            if (has_bar && key >= bar)
                continue;
            if (inserts) {
                held = insert(items, held, sort->count, (Ranked){key, at + i});
                bar = items[held - 1].key;
                has_bar = held == sort->count;
                continue;
            }
            if (held == room) {
                sort_first(items, items + room, held, 1, sort->count);
                held = sort->count;
                bar = items[held - 1].key;
                has_bar = true;
            }
            items[held++] = (Ranked){key, at + i};
        }
    }
    if (!inserts)
        sort_first(items, items + room, held, max_i64(sort->run, 1), sort->count);
    for (int64_t i = 0; i < min_i64(held, sort->count); i++)
        indices[i] = items[i].index;
}

void routine_argsort(Arena *scratch, const PrimAttributes *attr, const Tensor *in, const Tensor *out)
{
    const Sorting *sort = &attr->sort;
    const int64_t total = shape_count(&in->shape), length = from_last(&in->shape, 0);
    const int64_t pieces = ceil_div(length, sort->piece), count = total / length * pieces, room = 2 * room_for(sort);
    const int threads = with_threads(total > WORTH_THREADS) ? (int)min_i64(omp_get_max_threads(), count) : 1;
    Ranked *items = NEW_ARRAY(scratch, Ranked, threads * room);
#pragma omp parallel for if (threads > 1)
    for (int thread = 0; thread < threads; thread++) {
        for (int64_t number = thread; number < count; number += threads) {
            const int64_t row = number / pieces, piece = number % pieces, first = piece * sort->piece;
            sort_piece(sort, in, (const char *)in->data + row * length * dtype_size(in->type), first,
                       min_i64(first + sort->piece, length), items + thread * room,
                       (int64_t *)out->data + row * from_last(&out->shape, 0) + piece * sort->count);
        }
    }
}
