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

TEST(scans_sorts_and_suppression)
{
    FOR(length, 2, 31, 3001) {
        FOR(type, KILN_F32, KILN_I64) {
            Program *p = begin_case("", "scan of %d %s", length, dtype_name(type));
            end_case(p, prim_scan(p, SCALAR_ADD, random_input(p, type, SHAPE(3, length))), type, KERNEL_SCAN);
            p = begin_case("", "sort of %d %s", length, dtype_name(type));
            Prim *x = random_input(p, type, SHAPE(3, length));
            end_case(p, prim_argsort(p, type == KILN_F32 ? prim_unary(p, SCALAR_SQRT, x) : x, length > 2), KILN_I64,
                     KERNEL_ARGSORT);
        }
        Program *p = begin_case("", "suppression of %d", length);
        Prim *corners = random_input(p, KILN_F32, SHAPE(2, length, 2));
        Prim *boxes = prim_concat(p, (Prim *[]){corners, shift_by(p, corners, 1)}, 2, 2);
        end_case(p, prim_suppress(p, boxes, random_input(p, KILN_BOOL, SHAPE(2, length)), 0.3F, 40), KILN_BOOL,
                 KERNEL_SUPPRESS);
    }
    assert_cases_hold();
}

int run_indexing_tests(void)
{
    const struct CMUnitTest indexing[] = {
        cmocka_unit_test(gathers_and_scatters_stay_inside),
        cmocka_unit_test(scans_sorts_and_suppression),
    };
    return cmocka_run_group_tests(indexing, NULL, NULL);
}
