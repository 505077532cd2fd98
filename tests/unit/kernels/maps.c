/* Maps, transpositions and reductions, alone and fused. */
#include <math.h>

#include "kernels.h"

/* ---- Maps and reductions ---- */

TEST(every_scalar_operation)
{
    FOR(type, KILN_F32, KILN_F16, KILN_F64, KILN_I8, KILN_U16, KILN_I64) {
        Program *p = begin_case("-approximate=off", "operations on %s", dtype_name(type));
        Prim *a = random_input(p, type, SHAPE(37, 3)), *b = random_input(p, type, SHAPE(3));
        Prims results = {0};
        for (ScalarOp op = SCALAR_NEGATE; op < SCALAR_SELECT; op++) {
            const bool needs_float = op >= SCALAR_FLOOR && op <= SCALAR_ATANH,
                       needs_bits = op == SCALAR_NOT || (op >= SCALAR_AND && op <= SCALAR_SHIFT_RIGHT);
            if (dtype_is_float(type) ? needs_bits : needs_float)
                continue;
            Prim *result =
                prim_cast(p, scalar_operand_count(op) == 1 ? prim_unary(p, op, a) : prim_binary(p, op, a, b), type);
            result = dtype_is_float(type) ? clamp(p, result, -10, 10) : result;
            PUSH(p->arena, results, result);
        }
        end_case(p, prim_concat(p, results.items, results.count, 1), type, KERNEL_MAP);
    }
    assert_cases_hold();
}

TEST(large_maps_of_odd_rows)
{
    FOR(type, KILN_F16, KILN_I8) {
        Program *p = begin_case("", "%s rows of 85, one piece of them transposed", dtype_name(type));
        Prim *pieces[] = {random_input(p, type, SHAPE(3, 4400, 44)),
                          prim_move_axis(p, random_input(p, type, SHAPE(3, 41, 4400)), 1, 2)};
        for (int i = 0; i < 2; i++)
            pieces[i] = add(p, prim_cast(p, pieces[i], KILN_F32), random_weight(p, KILN_F32, SHAPE(44 - 3 * i)));
        end_case(p, prim_concat(p, pieces, 2, 2), KILN_F32, KERNEL_MAP);
    }
    assert_cases_hold();
}

TEST(transpositions_by_tiles)
{
    const Shape shapes[] = {SHAPE(3, 517, 331), SHAPE(1, 1040, 784), SHAPE(5, 24, 5002)};
    FOR(type, KILN_I8, KILN_F16, KILN_F64) {
        for (int i = 0; i < COUNT_OF(shapes); i++) {
            Program *p = begin_case("", "%s%s transposed, plus a bias", dtype_name(type), shape_text(&shapes[i]).chars);
            Prim *y = prim_move_axis(p, random_input(p, type, shapes[i]), 1, 2);
            y = add(p, y, random_weight(p, type, SHAPE(shapes[i].dims[1])));
            expect_gpu_family("transpose");
            end_case(p, y, type, KERNEL_MAP);
        }
    }
    Program *p = begin_case("", "two types transposed over a middle axis, beside one that is not");
    Prim *a = prim_move_axis(p, random_input(p, KILN_F32, SHAPE(200, 7, 9, 68)), 0, 3);
    Prim *b = prim_move_axis(p, random_input(p, KILN_F16, SHAPE(200, 7, 9, 68)), 0, 3);
    Prim *y = multiply(p, add(p, a, widen(p, b)), random_input(p, KILN_F32, a->shape));
    expect_gpu_family("transpose");
    end_case(p, narrowed(p, y, KILN_F16), KILN_F16, KERNEL_MAP);
    assert_cases_hold();
}

TEST(casts_round_exactly)
{
    FOR(type, KILN_F16, KILN_BF16, KILN_E4M3, KILN_E5M2, KILN_I4, KILN_U8, KILN_I32, KILN_I64, KILN_BOOL) {
        FOR(op, SCALAR_CAST_STRICT, SCALAR_CAST_SATURATE) {
            Program *p = begin_case("", "%s to %s", scalar_name(op), dtype_name(type));
            Prim *powers = prim_unary(p, SCALAR_ROUND, scale_by(p, random_weight(p, KILN_F32, SHAPE(4000)), 9));
            Prim *x = multiply(p, random_input(p, KILN_F32, SHAPE(4000)),
                               prim_binary(p, SCALAR_POW, prim_number(p, KILN_F32, 2), powers));
            end_case(p, prim_cast(p, prim_cast_by(p, op, x, type), KILN_F64), KILN_I64, KERNEL_MAP);
        }
    }
    FOR(length, 4000, 4002, 4001) {
        Program *p = begin_case("", "%d halves to int8, and back", length);
        Prim *halves = scale_by(p, prim_cast(p, random_input(p, KILN_I8, SHAPE(length)), KILN_F32), 20.5);
        end_case(p, narrowed(p, prim_unary(p, SCALAR_ROUND, halves), KILN_I8), KILN_I64, KERNEL_MAP);
    }
    assert_cases_hold();
}

TEST(norms_of_any_length)
{
    FOR(length, 2, 7, 64, 197, 768, 1024, 5000, 70001) {
        FOR(type, KILN_F32, KILN_E4M3) {
            Program *p = begin_case("", "norm of %d to %s", length, dtype_name(type));
            Prim *x = widen(p, random_input(p, KILN_F16, SHAPE(3, 3, length))),
                 *centred = subtract(p, x, mean_over(p, x, 4));
            Prim *y =
                divide(p, centred,
                       prim_unary(p, SCALAR_SQRT, shift_by(p, mean_over(p, multiply(p, centred, centred), 4), 1e-3)));
            end_case(p, narrowed(p, multiply(p, y, random_weight(p, KILN_F32, SHAPE(length))), type), type,
                     KERNEL_REDUCE);
        }
    }
    assert_cases_hold();
}

TEST(reductions_over_any_axes)
{
    FOR(axes, 1, 2, 3, 4, 5, 6, 7) {
        FOR(type, KILN_F32, KILN_I64) {
            Program *p = begin_case("", "%s over axes %d", dtype_name(type), axes);
            Prim *x = random_input(p, type, SHAPE(5, 300, 36));
            end_case(p,
                     sum_over(p, prim_unary(p, SCALAR_ABS, subtract(p, x, prim_reduce(p, SCALAR_MAX, x, axes))), axes),
                     type, KERNEL_REDUCE);
        }
    }
    FOR(length, 9000, 7919) {
        Program *p = begin_case("", "a few rows of %d, in pieces", length);
        end_case(p, prim_reduce(p, SCALAR_ADD, random_input(p, KILN_F16, SHAPE(2, length, 24)), 2), KILN_F16,
                 KERNEL_REDUCE);
    }
    FOR(axis, 0, 1, 2) {
        Program *p = begin_case("", "softmax along %d", axis);
        end_case(p, softmax(p, random_input(p, KILN_BF16, SHAPE(9, 70, 21)), axis), KILN_BF16, KERNEL_REDUCE);
    }
    assert_cases_hold();
}

/* ---- Several stores ---- */

TEST(residuals_with_their_norms)
{
    FOR(length, 3, 36, 197, 768, 5000, 70001) {
        FOR(type, KILN_F32, KILN_F16) {
            Program *p = begin_case("", "%s sum and norm of %d", dtype_name(type), length);
            Prim *sum = add(p, random_input(p, type, SHAPE(7, length)), random_input(p, type, SHAPE(length)));
            Prim *norm = prim_cast(p, standardized(p, widen(p, sum), 2), type);
            expect_stores(2);
            end_case(p, joined(p, norm, sum, type), type, KERNEL_REDUCE);
        }
    }
    assert_cases_hold();
}

TEST(norms_that_also_store_codes_or_means)
{
    FOR(length, 50, 768) {
        Program *p = begin_case("", "norm of %d, and its codes", length);
        Prim *x = widen(p, random_input(p, KILN_F16, SHAPE(9, length)));
        Prim *norm = prim_cast(p, standardized(p, x, 2), KILN_F16);
        Prim *codes = narrowed(p, prim_unary(p, SCALAR_ROUND, scale_by(p, widen(p, norm), 20)), KILN_I8);
        /* Read twice, so that each is stored. */
        Prim *highest = prim_binary(p, SCALAR_MAX, codes, prim_slice(p, codes, 0, 8, 9, -1));
        Prim *sums = add(p, norm, prim_slice(p, norm, 0, 8, 9, -1));
        expect_stores(2);
        end_case(p, joined(p, highest, scale_by(p, sums, 20), KILN_F32), WITHIN_ONE, KERNEL_REDUCE);

        FOR(axes, 1, 2) {
            p = begin_case("", "norm over axes %d of 40 by %d, and its means", axes, length);
            x = random_input(p, KILN_F32, SHAPE(40, length));
            Prim *mean = mean_over(p, x, axes);
            expect_stores(2);
            end_case(p, joined(p, standardized(p, x, axes), mean, KILN_F32), KILN_F32, KERNEL_REDUCE);
        }
    }
    assert_cases_hold();
}

TEST(rotary_embeddings)
{
    FOR(half, 3, 20, 64) {
        FOR(is_interleaved, false, true) {
            Program *p = begin_case("", "rotation of %d pairs, interleaved %d", half, is_interleaved);
            const Shape shape = SHAPE(2, 3, 37, 2L * half),
                        pairs = is_interleaved ? SHAPE(2, 3, 37, half, 2) : SHAPE(2, 3, 37, 2, half);
            const int axis = 3 + is_interleaved;
            Prim *x = prim_move_axis(p, random_input(p, KILN_F16, SHAPE(2, 37, 3, 2L * half)), 2, 1);
            Prim *apart = prim_reshape(p, x, &pairs);
            Prim *turned[] = {prim_unary(p, SCALAR_NEGATE, prim_slice(p, apart, axis, 1, 1, 1)),
                              prim_slice(p, apart, axis, 0, 1, 1)};
            Prim *y = multiply(p, prim_reshape(p, prim_concat(p, turned, 2, axis), &shape),
                               random_input(p, KILN_F16, SHAPE(37, 2L * half)));
            expect_stores(2);
            end_case(p, add(p, multiply(p, x, random_input(p, KILN_F16, SHAPE(37, 2L * half))), y), KILN_F16,
                     KERNEL_MAP);
        }
    }
    assert_cases_hold();
}

TEST(concatenations_in_one_launch)
{
    const int widths[][4] = {{1, 2, 3, 1}, {16, 48, 5, 11}, {1024, 8, 8, 4000}};
    FOR(type, KILN_F16, KILN_I8, KILN_I64) {
        for (int i = 0; i < COUNT_OF(widths); i++) {
            Program *p = begin_case("", "%s pieces, the first of %d", dtype_name(type), widths[i][0]);
            Prim *pieces[4];
            for (int j = 0; j < 4; j++)
                pieces[j] = j == 2 ? prim_fill(p, type, &SHAPE(33, widths[i][j]), 3)
                                   : random_input(p, type, SHAPE(33, widths[i][j]));
            pieces[1] = prim_unary(p, SCALAR_NEGATE, pieces[1]);
            expect_stores(4);
            end_case(p, prim_concat(p, pieces, 4, 1), KILN_I64, KERNEL_MAP);
        }
    }
    assert_cases_hold();
}

/* Channels are last, so threads take runs of rows. The longer ones have both moments taken in pieces. */
TEST(norms_of_channels_and_groups)
{
    FOR(pixels, 9, 301, 4608, 4099) {
        FOR(channels, 6, 40) {
            FOR(group, 1, 2) {
                Program *p = begin_case("", "%d pixels of %d channels, in groups of %d", pixels, channels, group);
                Prim *x = widen(p, random_input(p, KILN_F16, SHAPE(3, pixels, channels / group, group)));
                end_case(p, prim_cast(p, standardized(p, x, 2 | 8), KILN_F16), KILN_F16, KERNEL_REDUCE);
            }
        }
    }
    FOR(type, KILN_F32, KILN_F16, KILN_I8) {
        FOR(pixels, 5, 49, 1100) {
            Program *p = begin_case("", "the largest %s of %d pixels", dtype_name(type), pixels);
            end_case(p, prim_reduce(p, SCALAR_MAX, random_input(p, type, SHAPE(3, pixels, 88)), 2), KILN_I64,
                     KERNEL_REDUCE);
        }
    }
    assert_cases_hold();
}

int run_maps_tests(void)
{
    const struct CMUnitTest maps[] = {
        cmocka_unit_test(every_scalar_operation),
        cmocka_unit_test(large_maps_of_odd_rows),
        cmocka_unit_test(transpositions_by_tiles),
        cmocka_unit_test(casts_round_exactly),
        cmocka_unit_test(norms_of_any_length),
        cmocka_unit_test(reductions_over_any_axes),
        cmocka_unit_test(residuals_with_their_norms),
        cmocka_unit_test(norms_that_also_store_codes_or_means),
        cmocka_unit_test(rotary_embeddings),
        cmocka_unit_test(concatenations_in_one_launch),
        cmocka_unit_test(norms_of_channels_and_groups),
    };
    return cmocka_run_group_tests(maps, NULL, NULL);
}
