/* Attention, at any size and with each kind of mask. */
#include <math.h>

#include "kernels.h"
#include "primitives/attention.h"

typedef enum Mask { NO_MASK, BIAS, PADDING, CAUSAL_WITH_AN_EMPTY_ROW } Mask;

static void attention(DType type, int batch, int queries, int keys, int depth, int width, Mask mask)
{
    Program *p = begin_case("", "%s attention %d of %dx%d, heads %d and %d, mask %d", dtype_name(type), batch, queries,
                            keys, depth, width, mask);
    const Shape scores = SHAPE(batch, 3, queries, keys);
    Prim *in[5];
    in[0] = prim_move_axis(p, random_input(p, type, SHAPE(batch, queries, 3, depth)), 2, 1);
    in[1] = prim_move_axis(p, random_input(p, type, SHAPE(batch, keys, 3, depth)), 2, 1);
    in[2] = random_input(p, type, SHAPE(batch, 3, keys, width));
    in[3] = random_input(p, KILN_F32, SHAPE(3, queries, keys));
    in[4] = prim_broadcast(p, random_input(p, KILN_BOOL, SHAPE(batch, 1, 1, keys)), &scores);
    if (mask == PADDING)
        in[3] = prim_select(p, in[4], prim_number(p, KILN_F32, 0), prim_number(p, KILN_F32, dtype_lowest(KILN_F32)));
    if (mask == CAUSAL_WITH_AN_EMPTY_ROW)
        in[3] =
            keep_where(p, is_within(p, diagonal_numbers(p, &scores), -1e9, -1), prim_number(p, KILN_F32, 0), -INFINITY);
    in[3] = prim_broadcast(p, in[3], &scores);
    Prim *parts[PART_COUNT] = {mask != NO_MASK ? in[3] : NULL, mask == PADDING ? in[4] : NULL};
    const AttentionForm form = {(float)(1.5 / sqrt(depth)), .nan_rows_are_zero = mask == CAUSAL_WITH_AN_EMPTY_ROW};
    Prim *y = prim_attention(p, in[0], in[1], in[2], parts, form);
    end_case(p, prim_move_axis(p, narrowed(p, y, type), 1, 2), type, KERNEL_ATTENTION);
}

TEST(attention_at_any_length)
{
    FOR(type, KILN_F16, KILN_E4M3) {
        FOR(keys, 1, 17, 33, 64, 70, 96, 197, 530)
            attention(type, 2, keys == 530 || keys == 1 ? 70 : keys, keys, 64, 64, NO_MASK);
        attention(type, 200, 130, 5, 16, 16, NO_MASK); /* several heads for each block */
        FOR(queries, 100, 150, 197)
            attention(type, 100, queries, 110, 16, 16, NO_MASK); /* each size of team */
        attention(type, 200, 3, 120, 16, 16, NO_MASK);
    }
    assert_cases_hold();
}

TEST(attention_at_any_head_size)
{
    FOR(type, KILN_F16, KILN_BF16, KILN_E4M3, KILN_F32) {
        FOR(size, 8, 40, 72, 128, 200, 256)
            attention(type, 1, 75, 131, size, size, NO_MASK);
        attention(type, 1, 20, 45, 96, 24, NO_MASK);
        attention(type, 1, 20, 45, 7, 5, NO_MASK);
    }
    assert_cases_hold();
}

TEST(attention_with_masks)
{
    FOR(type, KILN_F16, KILN_E4M3, KILN_F32)
        FOR(mask, BIAS, PADDING, CAUSAL_WITH_AN_EMPTY_ROW)
            attention(type, 2, 141, 141, 32, 32, mask);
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
