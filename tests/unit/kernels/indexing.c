/* Gathers, scatters, scans, sorts and suppression. */
#include "kernels.h"

TEST(gathers_and_scatters_stay_inside)
{
    FOR(type, KILN_F32, KILN_I8, KILN_I64) {
        Program *p = begin_case("", "gather of %s", dtype_name(type));
        Prim *data = random_input(p, type, SHAPE(5, 6)),
             *offsets = scale_by(p, random_input(p, KILN_I64, SHAPE(50, 1)), 6);
        end_case(p, prim_gather(p, data, offsets, &SHAPE(50, 6), &(Access){0, {0, 1}}), KILN_I64, KERNEL_MAP);
        FOR(op, SCALAR_ADD, SCALAR_MAX, SCALAR_CAST) {
            p = begin_case("", "scatter of %s by %s", dtype_name(type), scalar_name(op));
            data = random_input(p, type, SHAPE(5));
            offsets = random_input(p, KILN_I64, SHAPE(700));
            Prim *updates = op == SCALAR_CAST ? prim_cast(p, offsets, type) : random_input(p, type, SHAPE(700));
            end_case(p, prim_scatter(p, op, data, offsets, updates), type, KERNEL_SCATTER);
        }
    }
    assert_cases_hold();
}

/* A third of the places are outside the image. */
static Prim *sampled(Program *p, DType type, int64_t channels, Coordinates coordinates)
{
    const Plane plane = {{5, 7}, {7 * channels, channels}, coordinates};
    Prim *image = random_input(p, type, SHAPE(2, 5, 7, channels)), *places[2];
    for (int axis = 0; axis < 2; axis++)
        places[axis] = scale_by(p, random_input(p, KILN_F32, SHAPE(2, 24, 3, 1)), coordinates == IN_PIXELS ? 4 : 1);
    return prim_sample(p, image, places[0], places[1], &SHAPE(2, 24, 3, channels),
                       &(Access){0, {35 * channels, 0, 0, 1}}, plane);
}

TEST(samples_alone_and_summed)
{
    FOR(channels, 1, 6, 16) {
        const DType type = channels == 1 ? KILN_F32 : KILN_F16;
        Program *p = begin_case("", "samples of %d channels", channels);
        end_case(p, sampled(p, type, channels, channels % 3), type, KERNEL_MAP);
    }
    FOR(axes, 1 << 2, 1 << 1 | 1 << 2) {
        Program *p = begin_case("", "samples summed over the axes %#x", axes);
        Prim *terms =
            multiply(p, sampled(p, KILN_F16, 16, BETWEEN_EDGES), random_input(p, KILN_F16, SHAPE(2, 24, 3, 1)));
        end_case(p, sum_over(p, terms, axes), KILN_F16, axes == 1 << 2 ? KERNEL_MAP : KERNEL_REDUCE);
    }
    assert_cases_hold();
}

TEST(scans_and_suppression)
{
    FOR(length, 2, 31, 3001) {
        FOR(type, KILN_F32, KILN_I64) {
            Program *p = begin_case("", "scan of %d %s", length, dtype_name(type));
            end_case(p, prim_scan(p, SCALAR_ADD, random_input(p, type, SHAPE(3, length))), type, KERNEL_SCAN);
        }
        Program *p = begin_case("", "suppression of %d", length);
        Prim *corners = random_input(p, KILN_F32, SHAPE(2, length, 2));
        Prim *boxes = prim_concat(p, (Prim *[]){corners, shift_by(p, corners, 1)}, 2, 2);
        end_case(p, prim_suppress(p, boxes, random_input(p, KILN_BOOL, SHAPE(2, length)), 0.3F, 40), KILN_BOOL,
                 KERNEL_SUPPRESS);
    }
    assert_cases_hold();
}

/* Half of the roots are NaN, and there are only 16 integers, so most cuts fall among equal elements. */
static void check_sort(DType type, int rows, int length, int count, bool descends, const char *family)
{
    Program *p = begin_case("-split-sorts=always", "%d of %d %s, %s", count, length, dtype_name(type),
                            descends ? "falling" : "rising");
    Prim *x = random_input(p, type, SHAPE(rows, length));
    if (type == KILN_F32)
        x = prim_select(p, prim_with_number(p, SCALAR_LESS, x, -1), x, prim_unary(p, SCALAR_SQRT, x));
    expect_gpu_family(family);
    end_case(p, first_in_order(p, x, count, descends), KILN_I64, KERNEL_ARGSORT);
}

TEST(sorts_and_selections)
{
    FOR(type, KILN_F32, KILN_F16, KILN_I64) {
        const bool descends = type != KILN_I64;
        check_sort(type, 3, 2, 2, descends, "select");
        check_sort(type, 3, 301, 301, descends, "select");
        check_sort(type, 2, 1001, 7, descends, "select");
        check_sort(type, 1, on_a_gpu(32001, 9001), 256, descends, "select");
        check_sort(type, on_a_gpu(3, 1), on_a_gpu(150001, 33001), 50, descends, "select");
    }
    check_sort(KILN_F32, 2, 1001, 300, false, "select");
    check_sort(KILN_F32, 2, on_a_gpu(40001, 4500), on_a_gpu(40001, 4500), true, "merge");
    check_sort(KILN_I8, 1, on_a_gpu(140001, 6200), 2500, false, "merge");
    assert_cases_hold();
}

int run_indexing_tests(void)
{
    const struct CMUnitTest indexing[] = {
        cmocka_unit_test(gathers_and_scatters_stay_inside),
        cmocka_unit_test(samples_alone_and_summed),
        cmocka_unit_test(sorts_and_selections),
        cmocka_unit_test(scans_and_suppression),
    };
    return cmocka_run_group_tests(indexing, NULL, NULL);
}
