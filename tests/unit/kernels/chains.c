/* Two products in one kernel. */
#include <math.h>

#include "kernels.h"

static Prim *layer(Program *p, Prim *x, int width)
{
    const int64_t depth = x->shape.dims[1];
    const bool is_float = dtype_is_float(x->type);
    Prim *y = prim_matmul(p, x, random_weight(p, x->type, SHAPE(depth, width)), is_float ? KILN_F32 : KILN_I32);
    Prim *scales = scale_by(p, random_weight(p, KILN_F32, SHAPE(width)), (is_float ? 1 : 0.25) / sqrt((double)depth));
    return add(p, multiply(p, prim_cast(p, y, KILN_F32), scales), random_weight(p, KILN_F32, SHAPE(width)));
}

static Program *begin_chain(const char *what, DType type, int rows, int depth, int between, int columns)
{
    return begin_case("-join-products=always", "%s %s of %d rows, %d to %d to %d", dtype_name(type), what, rows, depth,
                      between, columns);
}

static void mlp(DType type, int rows, int depth, int between, int columns)
{
    Program *p = begin_chain("MLP", type, rows, depth, between, columns);
    Prim *hidden = layer(p, random_input(p, type, SHAPE(rows, depth)), between);
    hidden = multiply(p, hidden, shift_by(p, prim_unary(p, SCALAR_ERF, scale_by(p, hidden, M_SQRT1_2)), 1));
    Prim *y = layer(p, narrowed(p, hidden, type), columns);
    y = add(p, y, widen(p, random_input(p, KILN_F16, SHAPE(rows, columns))));
    end_case(p, narrowed(p, y, KILN_F16), dtype_size(type) == 1 ? type : KILN_BF16, KERNEL_CHAIN);
}

static Prim *whole_sums(Program *p, Prim *x, int width)
{
    Prim *weights = random_weight(p, x->type, SHAPE(x->shape.dims[1], width));
    if (dtype_is_float(x->type))
        weights = prim_unary(p, SCALAR_ROUND, scale_by(p, weights, 3));
    return prim_cast(p, prim_matmul(p, x, weights, x->type == KILN_I8 ? KILN_I32 : KILN_F32), KILN_F32);
}

static Prim *rounded_to(Program *p, Prim *x, DType type)
{
    return narrowed(p, prim_unary(p, SCALAR_ROUND, x), type);
}

/* Its sums are small whole numbers, so that every type gives them exactly. The tensor between is a result too. */
static void bottleneck(DType type, int rows, int depth, int between, int columns)
{
    Program *p = begin_chain("bottleneck", type, rows, depth, between, columns);
    Prim *x = prim_cast(p, random_input(p, KILN_I8, SHAPE(rows, depth)), type);
    Prim *residual = prim_cast(p, random_input(p, KILN_I8, SHAPE(rows, between)), KILN_F32);
    Prim *wide = rounded_to(p, add(p, scale_by(p, whole_sums(p, x, between), 1.0 / 16), residual), type);
    Prim *narrow = rounded_to(p, scale_by(p, whole_sums(p, wide, columns), 1.0 / 64), type);
    end_case(p, joined(p, wide, narrow, type), type, KERNEL_CHAIN);
}

TEST(chains_that_keep_the_tensor_between)
{
    mlp(KILN_F16, 333, 96, 384, 96);
    mlp(KILN_F16, on_a_gpu(30011, 1301), 192, 768, 192); /* the weights go through a ring */
    mlp(KILN_BF16, 65, 24, 64, 13);
    mlp(KILN_E4M3, 200, 128, 256, 64);
    assert_cases_hold();
}

TEST(chains_that_also_store_the_tensor_between)
{
    bottleneck(KILN_I8, on_a_gpu(60001, 1001), 64, 256, 64);
    bottleneck(KILN_I8, 130, 128, 512, 128);
    bottleneck(KILN_I8, 707, 256, 1024, 256);
    bottleneck(KILN_F16, 707, 128, 512, 256);
    assert_cases_hold();
}

int run_chains_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chains_that_keep_the_tensor_between),
        cmocka_unit_test(chains_that_also_store_the_tensor_between),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
