/* Kernels that spare a trip through memory: group norms, gathers of rows, and epilogues with several stores. */
#include <math.h>

#include "kernels.h"

static Prim *swish(Program *p, Prim *x)
{
    return multiply(p, x, prim_unary(p, SCALAR_SIGMOID, x));
}

TEST(maps_that_repeat_loads_down_rows)
{
    const int groups[][2] = {{8, 1}, {4, 10}, {6, 4}, {5, 3}};
    for (int i = 0; i < COUNT_OF(groups); i++) {
        Program *p = begin_case("", "%d groups of %d", groups[i][0], groups[i][1]);
        const int64_t count = groups[i][0], size = groups[i][1], pixels = 131101 / count / size + 1;
        Prim *x = widen(p, random_input(p, KILN_F16, SHAPE(2, pixels, count, size)));
        x = subtract(p, x, random_input(p, KILN_F32, SHAPE(2, 1, count, 1)));
        x = multiply(p, x, random_weight(p, KILN_F32, SHAPE(count, size)));
        end_case(p, prim_cast(p, swish(p, x), KILN_F16), KILN_F16, KERNEL_MAP);
    }
    assert_cases_hold();
}

TEST(group_norms_in_clusters)
{
    FOR(pixels, 411, 1603) {
        FOR(size, 10, 17) {
            Program *p = begin_case("", "%d pixels in groups of %d", pixels, size);
            Prim *x = shift_by(p, widen(p, random_input(p, KILN_F16, SHAPE(1, pixels, 3, size))), 50);
            end_case(p, prim_cast(p, swish(p, standardized(p, x, 2 | 8)), KILN_F16), KILN_F16, KERNEL_REDUCE);
        }
    }
    Program *p = begin_case("", "the largest of 9001 in 64 bits");
    end_case(p, prim_reduce(p, SCALAR_MAX, random_input(p, KILN_I64, SHAPE(3, 9001)), 2), KILN_I64, KERNEL_REDUCE);
    assert_cases_hold();
}

static Prim *rolled(Program *p, Prim *x, int axis, int64_t by)
{
    Prim *pieces[] = {prim_slice(p, x, axis, by, x->shape.dims[axis] - by, 1), prim_slice(p, x, axis, 0, by, 1)};
    return prim_concat(p, pieces, 2, axis);
}

TEST(rows_that_are_rolled_and_padded)
{
    FOR(width, 17, 20, 96) {
        FOR(is_normalized, false, true) {
            Program *p = begin_case("", "rows of %d, normalized %d", width, is_normalized);
            Prim *x = random_input(p, KILN_F16, SHAPE(2, 9, 11, width));
            if (is_normalized)
                x = prim_cast(p, shift_by(p, standardized(p, widen(p, x), 8), 1), KILN_F16);
            x = pad_axis(p, rolled(p, x, 1, 4), 2, 1, 2, prim_number(p, KILN_F16, 0));
            expect_stores(1);
            end_case(p, x, KILN_F16, is_normalized ? KERNEL_REDUCE : KERNEL_MAP);
        }
    }
    assert_cases_hold();
}

static Prim *layer(Program *p, Shape rows, int64_t columns)
{
    Prim *weights = scale_by(p, random_weight(p, KILN_F16, SHAPE(from_last(&rows, 0), columns)), 0.125);
    return prim_matmul(p, random_input(p, KILN_F16, rows), weights, KILN_F16);
}

TEST(epilogues_with_several_stores)
{
    FOR(columns, 21, 72) {
        Program *p = begin_case("", "%d columns, and their activation", columns);
        Prim *y = layer(p, SHAPE(150, 64), columns);
        expect_stores(2);
        end_case(p, joined(p, y, swish(p, y), KILN_F16), KILN_F16, KERNEL_MATMUL);

        p = begin_case("", "%d columns as planes", columns);
        y = prim_move_axis(p, layer(p, SHAPE(2, 77, 64), columns), 2, 1);
        end_case(p, widen(p, y), KILN_F16, KERNEL_MATMUL);

        p = begin_case("", "%d columns back from windows", columns);
        y = reshape_to(p, layer(p, SHAPE(6, 25, 64), columns), SHAPE(2, 3, 5, 5, columns));
        y = reshape_to(p, prim_move_axis(p, y, 1, 2), SHAPE(10, 15, columns));
        end_case(p, add(p, y, random_input(p, KILN_F16, y->shape)), KILN_F16, KERNEL_MATMUL);
    }
    assert_cases_hold();
}

static Prim *projected(Program *p, Prim *x, int64_t columns)
{
    const int64_t depth = from_last(&x->shape, 0);
    Prim *weights = scale_by(p, random_weight(p, KILN_F16, SHAPE(depth, columns)), 1 / sqrt((double)depth));
    return prim_matmul(p, x, weights, KILN_F16);
}

static Prim *layer_norm(Program *p, Prim *x)
{
    const Shape columns = SHAPE(from_last(&x->shape, 0));
    Prim *y = multiply(p, standardized(p, widen(p, x), 2), random_weight(p, KILN_F32, columns));
    return prim_cast(p, add(p, y, random_weight(p, KILN_F32, columns)), KILN_F16);
}

/* In the second case, the product under test both reads and leaves moments. */
TEST(norms_folded_into_products)
{
    FOR(width, 96, on_a_gpu(768, 256)) {
        Program *p = begin_case("", "a norm of %d before a layer", width);
        Prim *x = shift_by(p, layer(p, SHAPE(on_a_gpu(20011, 203), 64), width), 2);
        end_case(p, projected(p, layer_norm(p, x), 72), KILN_F16, KERNEL_MATMUL);

        p = begin_case("", "a norm of %d that is a residual too", width);
        Prim *norm = layer_norm(p, layer(p, SHAPE(203, 64), width));
        x = add(p, projected(p, prim_unary(p, SCALAR_TANH, projected(p, norm, 256)), width), norm);
        test_earlier_kernel(1);
        end_case(p, projected(p, layer_norm(p, x), 40), KILN_F16, KERNEL_MATMUL);
    }
    Program *p = begin_case("-join-products=always", "norms on both sides of a chain");
    Prim *norm = layer_norm(p, layer(p, SHAPE(203, 64), 96));
    Prim *x = add(p, projected(p, prim_unary(p, SCALAR_TANH, projected(p, norm, 256)), 96), norm);
    end_case(p, projected(p, layer_norm(p, x), 40), KILN_F16, KERNEL_CHAIN);
    assert_cases_hold();
}

TEST(moments_of_long_spans)
{
    const char *routes[] = {"", "-tile=128x256", "-tile=192x128", "-schedule=resident", "-tile=128x64-shared"};
    FOR(width, 320, 640) {
        for (int i = 0; i < COUNT_OF(routes); i++) {
            Program *p = begin_case(routes[i], "2,101 rows of %d before a norm", width);
            Prim *x = shift_by(p, layer(p, SHAPE(2101, 32), width), 1);
            test_earlier_kernel(1);
            end_case(p, projected(p, layer_norm(p, x), 8), KILN_F16, KERNEL_MATMUL);
        }
    }
    Program *p = begin_case("-join-products=always", "2,101 rows from a chain before a norm");
    Prim *x = projected(p, prim_unary(p, SCALAR_TANH, layer(p, SHAPE(2101, 16), 256)), 256);
    end_case(p, projected(p, layer_norm(p, x), 8), KILN_F16, KERNEL_CHAIN);
    assert_cases_hold();
}

TEST(rows_that_are_not_aligned)
{
    const char *routes[] = {"-tile=128x128", "-tile=128x256", "-schedule=resident", "-schedule=small -tile=64x32"};
    for (int i = 0; i < COUNT_OF(routes); i++) {
        Program *p = begin_case(routes[i], "80 columns of 85");
        Prim *pieces[] = {random_input(p, KILN_F32, SHAPE(333, 5)),
                          widen(p, prim_unary(p, SCALAR_SIGMOID, layer(p, SHAPE(333, 64), 80)))};
        end_case(p, prim_concat(p, pieces, 2, 1), KILN_F16, KERNEL_MATMUL);

        p = begin_case(routes[i], "%d columns with a residual", 301 + i);
        Prim *y = layer(p, SHAPE(333, 64), 301 + i);
        end_case(p, add(p, y, random_input(p, KILN_F16, y->shape)), KILN_F16, KERNEL_MATMUL);

        p = begin_case(routes[i], "%d columns after a norm", 37 + i);
        y = layer_norm(p, shift_by(p, layer(p, SHAPE(203, 32), 64), 1));
        end_case(p, projected(p, y, 37 + i), KILN_F16, KERNEL_MATMUL);

        p = begin_case(routes[i], "batches of %d keys", 197 + i);
        Prim *keys = prim_move_axis(p, random_input(p, KILN_F16, SHAPE(3, 197 + i, 64)), 1, 2);
        end_case(p, prim_matmul(p, random_input(p, KILN_F16, SHAPE(3, 75, 64)), keys, KILN_F16), KILN_F16,
                 KERNEL_MATMUL);
    }
    assert_cases_hold();
}

int run_movement_tests(void)
{
    const struct CMUnitTest movement[] = {
        cmocka_unit_test(maps_that_repeat_loads_down_rows), cmocka_unit_test(group_norms_in_clusters),
        cmocka_unit_test(rows_that_are_rolled_and_padded),  cmocka_unit_test(epilogues_with_several_stores),
        cmocka_unit_test(norms_folded_into_products),       cmocka_unit_test(moments_of_long_spans),
        cmocka_unit_test(rows_that_are_not_aligned),
    };
    return cmocka_run_group_tests(movement, NULL, NULL);
}
