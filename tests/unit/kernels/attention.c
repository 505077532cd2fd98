/* Attention, at any size and with each kind of mask. */
#include "primitives/attention.h"

#include <math.h>

#include "kernels.h"

enum { HEADS = 3 };

typedef struct Sizes {
    int batch, queries, keys, depth, width;
} Sizes;

typedef enum Mask {
    NO_MASK,
    STORED,         /* any floats, which no survey has seen */
    PADDING,        /* on the right, on the left, and of a whole sequence */
    HOLES,          /* which replace the score */
    CAUSAL,         /* with a first row that sees nothing */
    SLIDING,        /* and padding, so that some rows are masked throughout, by the lowest float */
    ADDED_BAND,     /* of -10,000, which hides nothing for sure */
    SINKS,          /* the first keys and a window, with nothing between them */
    CAPPED,         /* and causal */
    RISING,         /* no mask, but later keys are much longer, so that the largest score keeps growing */
    TABLE,          /* a bias for each head, and padding */
    ROW_AND_COLUMN, /* two biases, over keys that are a square */
} Mask;

static Prim *place_along(Program *p, const Shape *shape, int axis)
{
    return prim_cast(p, prim_iota(p, shape, axis), KILN_F32);
}

static Prim *hidden_unless(Program *p, Prim *sees, double hidden)
{
    return keep_where(p, sees, prim_number(p, KILN_F32, 0), hidden);
}

/* Sequences that end early, start late, and are empty, in turn. It depends on an input, as padding does. */
static Prim *is_no_padding(Program *p, const Shape *scores)
{
    const double keys = (double)from_last(scores, 0);
    Prim *zero = scale_by(p, random_input(p, KILN_F32, SHAPE(1)), 0);
    Prim *kind = prim_with_number(p, SCALAR_REM, place_along(p, scores, 0), 3);
    Prim *key = subtract(p, add(p, place_along(p, scores, 3), zero), scale_by(p, multiply(p, kind, kind), 0.55 * keys));
    return is_within(p, key, 0, 0.4 * keys);
}

/* The keys from `first` to `last` after each query's own. */
static Prim *band_of(Program *p, const Shape *scores, double first, double last)
{
    const Shape rows = SHAPE(from_last(scores, 1), 2);
    Prim *bounds =
        add(p, place_along(p, &rows, 0), shift_by(p, scale_by(p, place_along(p, &rows, 1), last + 1 - first), first));
    bounds = prim_with_number(p, SCALAR_MIN, prim_with_number(p, SCALAR_MAX, bounds, 0), (double)from_last(scores, 0));
    return prim_broadcast(p, prim_cast(p, bounds, KILN_I32), &SHAPE(scores->dims[0], HEADS, rows.dims[0], 2));
}

static void add_parts(Program *p, Mask mask, const Shape *scores, Prim **parts, AttentionForm *form)
{
    const int64_t batch = scores->dims[0], queries = scores->dims[2], keys = scores->dims[3],
                  side = llround(sqrt((double)keys));
    const double lowest = dtype_lowest(KILN_F32);
    if (mask == PADDING || mask == SLIDING || mask == ADDED_BAND || mask == TABLE)
        parts[PART_MASK] = hidden_unless(p, is_no_padding(p, scores), lowest);
    switch (mask) {
    case STORED:
        parts[PART_MASK] = prim_broadcast(p, random_input(p, KILN_F32, SHAPE(HEADS, queries, keys)), scores);
        return;
    case HOLES:
        parts[PART_KEEP] = prim_broadcast(p, random_input(p, KILN_BOOL, SHAPE(batch, 1, 1, keys)), scores);
        parts[PART_MASK] = hidden_unless(p, parts[PART_KEEP], -1e9);
        break;
    case CAUSAL:
    case CAPPED:
        parts[PART_BAND] = band_of(p, scores, -1e5, -1);
        *form = (AttentionForm){form->scale, mask == CAPPED ? 3 : 0, -INFINITY,
                                .zero_rows = mask == CAPPED ? ZERO_HIDDEN_ROWS : ZERO_NAN_ROWS};
        break;
    case SLIDING:
        parts[PART_BAND] = band_of(p, scores, -40, 3);
        *form = (AttentionForm){form->scale, .outside = (float)lowest, .drops_product = true, .drops_mask = true};
        break;
    case ADDED_BAND:
        parts[PART_BAND] = band_of(p, scores, -1e5, 0);
        form->outside = -1e4F;
        break;
    case SINKS:
        parts[PART_MASK] =
            hidden_unless(p,
                          prim_binary(p, SCALAR_OR, is_within(p, place_along(p, scores, 3), 0, 3),
                                      is_within(p, prim_cast(p, diagonal_numbers(p, scores), KILN_F32),
                                                (double)(keys - queries) - 20, (double)(keys - queries))),
                          -65504);
        break;
    case TABLE:
        parts[PART_BIAS] = prim_broadcast(p, random_input(p, KILN_F16, SHAPE(HEADS, queries, keys)), scores);
        break;
    case ROW_AND_COLUMN:
        for (int i = 0; i < 2; i++)
            parts[PART_BIAS + i] =
                prim_broadcast(p, random_input(p, KILN_F16, SHAPE(batch * HEADS, queries, i ? 1 : side, i ? side : 1)),
                               &SHAPE(batch * HEADS, queries, side, side));
        return;
    case PADDING:
        break;
    default:
        return;
    }
    parts[PART_SURVEY] = prim_survey(p, parts, *form, scores);
}

/* In every other batch, the heads share their keys. */
static void attention(DType type, Sizes n, Mask mask)
{
    Program *p = begin_case(type == KILN_F32 && n.width % 16 ? "-tf32=on" : "",
                            "%s attention %d of %dx%d, heads %d and %d, mask %d", dtype_name(type), n.batch, n.queries,
                            n.keys, n.depth, n.width, mask);
    const bool is_tf32 = type == KILN_F32 && n.width % 16;
    Prim *q = prim_move_axis(p, random_input(p, type, SHAPE(n.batch, n.queries, HEADS, n.depth)), 2, 1);
    Prim *k = prim_move_axis(p, random_input(p, type, SHAPE(n.batch, n.keys, n.batch % 2 ? HEADS : 1, n.depth)), 2, 1);
    if (mask == RISING)
        k = narrowed(p, multiply(p, prim_cast(p, k, KILN_F32), scale_by(p, place_along(p, &k->shape, 2), 0.03)), type);
    Prim *v = random_input(p, type, SHAPE(n.batch, HEADS, n.keys, n.width));
    Prim *parts[PART_COUNT] = {0};
    AttentionForm form = {(float)(1.5 / sqrt(n.depth))};
    add_parts(p, mask, &SHAPE(n.batch, HEADS, n.queries, n.keys), parts, &form);
    Prim *y = prim_attention(p, q, prim_broadcast(p, k, &SHAPE(n.batch, HEADS, n.keys, n.depth)), v, parts, form);
    end_case(p, prim_move_axis(p, narrowed(p, y, type), 1, 2), is_tf32 ? KILN_F16 : type, KERNEL_ATTENTION);
}

TEST(attention_at_any_length)
{
    FOR(type, KILN_F16, KILN_E4M3) {
        FOR(keys, 1, 17, 33, 64, 70, 96, 197, 530)
            attention(type, (Sizes){2, keys == 530 || keys == 1 ? 70 : keys, keys, 64, 64}, NO_MASK);
        attention(type, (Sizes){200, 130, 5, 16, 16}, NO_MASK); /* several heads for each block */
        FOR(queries, 100, 150, 197)
            attention(type, (Sizes){on_a_gpu(100, 3), queries, 110, 16, 16}, NO_MASK); /* each size of team */
        attention(type, (Sizes){on_a_gpu(200, 3), 3, 120, 16, 16}, NO_MASK);
    }
    assert_cases_hold();
}

TEST(attention_at_any_head_size)
{
    FOR(type, KILN_F16, KILN_BF16, KILN_E4M3, KILN_F32) {
        FOR(size, 8, 36, 72, 128, 200, 256)
            attention(type, (Sizes){1, 75, 131, size, size}, NO_MASK);
        attention(type, (Sizes){1, 20, 45, 96, 24}, NO_MASK);
        attention(type, (Sizes){1, 20, 45, 7, 5}, NO_MASK);
    }
    assert_cases_hold();
}

TEST(attention_with_masks)
{
    for (Mask mask = STORED; mask <= TABLE; mask++) {
        attention(KILN_F16, (Sizes){on_a_gpu(30, 3), 141, 301 + (int)mask % 2, 32, 32}, mask);
        attention(mask % 2 ? KILN_E4M3 : KILN_F32, (Sizes){3, 70, 141, 16, mask % 4 ? 24 : 16}, mask);
    }
    attention(KILN_F16, (Sizes){on_a_gpu(24, 1), 530, 530, 16, 16}, CAUSAL);
    attention(KILN_F16, (Sizes){1, 70, 900, 16, 16}, RISING);
    attention(KILN_F16, (Sizes){1, 70, 900, 16, 16}, SINKS);
    FOR(side, 7, 14, 16)
        attention(KILN_F16, (Sizes){2, 70, side * side, 32, 32}, ROW_AND_COLUMN);
    assert_cases_hold();
}

int run_attention_tests(void)
{
    const struct CMUnitTest attention[] = {
        cmocka_unit_test(attention_at_any_length),
        cmocka_unit_test(attention_at_any_head_size),
        cmocka_unit_test(attention_with_masks),
    };
    return cmocka_run_group_tests(attention, NULL, NULL);
}
