/* Matrix products and convolutions. */
#include <math.h>
#include <stdio.h>

#include "kernels.h"

typedef enum Epilogue { BARE, AFFINE, GELU, RESIDUAL } Epilogue;

static void product(const char *route, DType type, DType out, int m, int n, int k, Epilogue epilogue)
{
    Program *p = begin_case(route, "%s product %dx%dx%d to %s, epilogue %d", dtype_name(type), m, n, k, dtype_name(out),
                            epilogue);
    Prim *a = random_input(p, type, SHAPE(m, k)),
         *y = prim_matmul(p, a, random_weight(p, type, SHAPE(k, n)), dtype_is_float(type) ? wide_type(type) : KILN_I32);
    if (epilogue != BARE) {
        y = multiply(p, prim_cast(p, y, KILN_F32), scale_by(p, random_weight(p, KILN_F32, SHAPE(n)), 1 / sqrt(k)));
        y = add(p, y, random_weight(p, KILN_F32, SHAPE(n)));
    }
    if (epilogue == GELU)
        y = multiply(p, y, shift_by(p, prim_unary(p, SCALAR_ERF, scale_by(p, y, M_SQRT1_2)), 1));
    if (epilogue == RESIDUAL)
        y = add(p, y, widen(p, random_input(p, KILN_F16, SHAPE(m, n))));
    const bool is_loose = (type == KILN_E4M3 && out == KILN_F32) || (type == KILN_F32 && *route);
    end_case(p, narrowed(p, y, out),
             is_loose                                          ? KILN_F16
             : type == KILN_E4M3 && out == KILN_F16 && k > 256 ? KILN_BF16
                                                               : out,
             KERNEL_MATMUL);
}

TEST(products_with_every_tile)
{
    const char *const routes[] = {"-tile=64x64",   "-tile=128x64",  "-tile=256x64",        "-tile=64x128",
                                  "-tile=128x128", "-tile=192x128", "-tile=128x256",       "-tile=256x128",
                                  "-tile=256x160", "-tile=192x192", "-tile=128x64-shared", "-tile=128x128-shared"};
    for (int i = 0; i < COUNT_OF(routes); i++) {
        product(routes[i], KILN_F16, KILN_F16, 333, 264, 200, RESIDUAL);
        product(routes[i], KILN_E4M3, KILN_E4M3, 397, 1000, 136, GELU);
        product(routes[i], KILN_BF16, KILN_F32, 7, 5, 1300, AFFINE);
        product(routes[i], KILN_E4M3, KILN_F16, on_a_gpu(80000, 800), 16, 24,
                RESIDUAL); /* several tiles for each block */
    }
    assert_cases_hold();
}

TEST(ampere_products_with_every_tile)
{
    const char *const tiles[] = {"256x128", "128x128", "256x64", "128x64", "64x128", "64x64", "128x32", "32x64"};
    for (int i = 0; i < COUNT_OF(tiles); i++) {
        char route[64];
        snprintf(route, sizeof route, "-tensor-cores=ampere -tile=%s", tiles[i]);
        product(route, KILN_F16, KILN_F16, 333, 264, 600, RESIDUAL);
        product(route, i % 2 ? KILN_E4M3 : KILN_I8, KILN_F16, 397, 100, 100 + 60 * i, AFFINE);
    }
    assert_cases_hold();
}

TEST(small_products_that_split_their_depth)
{
    const char *const tiles[] = {"64x32", "128x64", "64x32/4", "64x64/2", "64x128/3", "128x128/4"};
    for (int i = 0; i < COUNT_OF(tiles); i++) {
        char route[64];
        snprintf(route, sizeof route, "-schedule=small -tile=%s", tiles[i]);
        product(route, KILN_F16, KILN_F16, 197, 136, 1530, RESIDUAL);
        product(route, KILN_I8, KILN_I32, 70, 45, 3072, BARE);
    }
    assert_cases_hold();
}

TEST(products_whose_weights_stay)
{
    const char *const tiles[] = {"64x128", "128x128", "128x64", "192x128"};
    for (int i = 0; i < COUNT_OF(tiles); i++) {
        char route[64];
        snprintf(route, sizeof route, "-schedule=resident -tile=%s", tiles[i]);
        const Epilogue epilogue = i == 3 ? AFFINE : RESIDUAL;
        product(route, KILN_F16, KILN_F16, 333, 104, 520, epilogue);
        product(route, KILN_I8, KILN_F16, on_a_gpu(140000, 400), 72, 8 + 130 * (i % 2), epilogue); /* the ring wraps */
    }
    assert_cases_hold();
}

TEST(products_of_awkward_sizes)
{
    FOR(type, KILN_F16, KILN_BF16, KILN_E4M3, KILN_F32) {
        product("", type, KILN_F32, 1, 1, 1, BARE);
        product("", type, KILN_F16, 65, 33, 17, GELU);
        product("", type, KILN_F16, 130, 257, 515, RESIDUAL);
    }
    product("", KILN_I8, KILN_I32, 70, 45, 300, BARE);
    product("", KILN_I8, KILN_I32, 11, 9, 40000, BARE); /* too deep for sums in FP32 */
    product("", KILN_I8, KILN_F16, 200, 128, 256, AFFINE);
    product("", KILN_F64, KILN_F64, 70, 45, 30, BARE);
    product("", KILN_U32, KILN_I32, 9, 3, 30, BARE);
    product("-tf32=on", KILN_F32, KILN_F32, 70, 45, 300, AFFINE);
    product("-fp8-sums=promoted", KILN_E4M3, KILN_F32, 150, 136, 2100, AFFINE);
    product("-tensor-cores=off", KILN_E4M3, KILN_BF16, 70, 45, 300, GELU);
    assert_cases_hold();
}

/* Held to FP32's limit, which one TF32 product would miss twenty times over. */
TEST(products_of_split_fp32)
{
    FOR(depth, 3, 77, 1500) {
        Program *p = begin_case("-split-fp32=always", "split product of depth %d", depth);
        Prim *a = random_input(p, KILN_F32, SHAPE(70, depth));
        end_case(p, prim_matmul(p, a, random_weight(p, KILN_F32, SHAPE(depth, 45)), KILN_F32), KILN_F32, KERNEL_MATMUL);
    }
    Program *p = begin_case("-split-fp32=always", "split convolution");
    const Convolution steps = {1, {2, 1}, {1, 1}, {1, 1}, {1, 0}};
    Prim *image = random_input(p, KILN_F32, SHAPE(2, 13, 9, 3));
    end_case(p, prim_conv(p, image, random_weight(p, KILN_F32, SHAPE(20, 3, 3, 3)), &steps, KILN_F32), KILN_F32,
             KERNEL_CONV);
    assert_cases_hold();
}

TEST(products_of_two_activations)
{
    FOR(type, KILN_F16, KILN_E4M3, KILN_F32) {
        FOR(length, 197, 64) {
            Program *p = begin_case("", "%s heads of length %d", dtype_name(type), length);
            Prim *q = prim_move_axis(p, random_input(p, type, SHAPE(2, length, 3, 32)), 2, 1);
            Prim *k = prim_move_axis(p, random_input(p, type, SHAPE(2, length, 3, 32)), 1, 3);
            end_case(p, prim_matmul(p, q, k, KILN_F16), KILN_F16, KERNEL_MATMUL);

            p = begin_case("", "%s weights of length %d by shared values", dtype_name(type), length);
            Prim *weights = random_input(p, type, SHAPE(2, 3, 50, length)),
                 *v = random_input(p, type, SHAPE(3, length, 24));
            end_case(p, prim_move_axis(p, matrix_product(p, weights, v, KILN_F16), 1, 2), KILN_F16, KERNEL_MATMUL);
        }
    }
    assert_cases_hold();
}

TEST(convolutions)
{
    const struct {
        int channels, filters, groups, taps, stride, dilation, pad;
    } cases[] = {{3, 20, 1, 3, 2, 1, 1},   {24, 24, 24, 3, 1, 1, 1}, {40, 40, 40, 5, 2, 2, 3},
                 {12, 18, 3, 2, 1, 3, 0},  {7, 7, 7, 9, 3, 1, 4},    {64, 64, 16, 3, 2, 1, 1},
                 {96, 192, 3, 3, 1, 1, 1}, {10, 20, 10, 3, 1, 1, 1}, {70, 66, 1, 3, 1, 1, 2}};
    FOR(type, KILN_F32, KILN_F16, KILN_I8) {
        for (int i = 0; i < COUNT_OF(cases); i++) {
            Program *p = begin_case("", "%s convolution %d", dtype_name(type), i);
            const int stride = cases[i].stride, gap = cases[i].dilation, pad = cases[i].pad;
            Prim *x = prim_move_axis(p, random_input(p, type, SHAPE(2, cases[i].channels, 13, 19)), 1, 3);
            Prim *w = random_weight(
                p, type, SHAPE(cases[i].filters, cases[i].taps, cases[i].taps, cases[i].channels / cases[i].groups));
            const DType sum = type == KILN_I8 ? KILN_I32 : type;
            Prim *y =
                prim_conv(p, x, w, &(Convolution){cases[i].groups, {stride, 1}, {1, gap}, {pad, 0}, {1, pad}}, sum);
            end_case(p, prim_with_number(p, SCALAR_MAX, add(p, y, random_weight(p, sum, SHAPE(cases[i].filters))), 0),
                     sum, KERNEL_CONV);
        }
    }
    assert_cases_hold();
}

static void dense_convolution(const char *route, DType type, Shape images, Shape filters, Convolution steps,
                              bool is_constant)
{
    Program *p = begin_case(route, "%s convolution of %s by %s", dtype_name(type), shape_text(&images).chars,
                            shape_text(&filters).chars);
    const DType sum = type == KILN_I8 ? KILN_I32 : KILN_F32,
                out = type == KILN_E4M3 || type == KILN_F32 ? KILN_BF16 : type;
    Prim *x = random_input(p, type, images), *w = (is_constant ? random_weight : random_input)(p, type, filters);
    Prim *y = prim_conv(p, x, w, &steps, sum);
    if (type == KILN_I8)
        end_case(p, y, sum, KERNEL_CONV);
    else
        end_case(p, narrowed(p, add(p, y, random_input(p, sum, y->shape)), out), out, KERNEL_CONV);
}

TEST(convolutions_on_tensor_cores)
{
    const Convolution same = {1, {1, 1}, {1, 1}, {1, 1}, {1, 1}}, uneven = {1, {2, 3}, {3, 2}, {4, 0}, {1, 5}};
    FOR(type, KILN_F16, KILN_BF16, KILN_E4M3, KILN_I8, KILN_F32) {
        const char *route = type == KILN_F32 ? "-tf32=on" : "";
        FOR(channels, 1, 12, 32, 96, 136)
            dense_convolution(route, type, SHAPE(3, 11, 14, channels), SHAPE(41, 3, 3, channels), same, true);
        dense_convolution(route, type, SHAPE(5, 17, 23, 24), SHAPE(16, 2, 5, 24), uneven, true);
        dense_convolution(route, type, SHAPE(2, 9, 9, 5), SHAPE(7, 3, 2, 5), uneven, false);
        dense_convolution(route, type, SHAPE(2, 301, 20), SHAPE(9, 7, 20), (Convolution){1, {2}, {3}, {9}, {2}}, true);
        dense_convolution(route, type, SHAPE(70, 1, 1, 16), SHAPE(8, 3, 3, 16), same, true);
    }
    FOR(type, KILN_F16, KILN_I8) {
        const Convolution solid = {1, {1, 2, 1}, {2, 1, 1}, {1, 0, 1}, {1, 1, 0}};
        dense_convolution("", type, SHAPE(2, 5, 9, 7, 24), SHAPE(20, 2, 3, 3, 24), solid, true);
        dense_convolution("", type, SHAPE(2, 30, 16), SHAPE(16, 5, 1), (Convolution){16, {1}, {2}, {3}, {4}}, true);
    }
    dense_convolution("", KILN_I8, SHAPE(1, 4, 5, 5000), SHAPE(3, 3, 3, 5000), same, true);
    /* Just within what the copy engine can walk, and just past it. */
    FOR(pad, 128, 129)
        dense_convolution("", KILN_F16, SHAPE(1, 400, 8), SHAPE(8, 2, 8), (Convolution){1, {1}, {255}, {pad}, {127}},
                          true);
    FOR(stride, 8, 9)
        dense_convolution("", KILN_F16, SHAPE(2, 40, 41, 8), SHAPE(8, 3, 3, 8),
                          (Convolution){1, {stride, stride}, {1, 1}, {1, 1}, {1, 1}}, true);
    const char *tiles[] = {"-tile=64x64",   "-tile=128x64",  "-tile=256x64",  "-tile=64x128",
                           "-tile=128x128", "-tile=192x128", "-tile=128x256", "-tile=256x128"};
    for (int i = 0; i < COUNT_OF(tiles); i++)
        FOR(channels, 8, 40)
            dense_convolution(tiles[i], KILN_F16, SHAPE(3, 25, 21, channels), SHAPE(72, 3, 3, channels), same, true);
    dense_convolution("", KILN_F16, SHAPE(9, 97, 101, 4), SHAPE(8, 3, 3, 4), same, true); /* several tiles a block */
    assert_cases_hold();
}

TEST(convolutions_by_patches_and_in_parts)
{
    const Convolution same = {1, {1, 1}, {1, 1}, {1, 1}, {1, 1}}, tall = {1, {2, 1}, {1, 1}, {3, 2}, {0, 1}};
    const Convolution halving = {1, {2, 2}, {1, 1}, {3, 3}, {3, 3}};
    FOR(type, KILN_F16, KILN_I8) {
        FOR(bytes, 16, 32, 64, 128) {
            const int channels = bytes / dtype_size(type);
            dense_convolution("-schedule=patches", type, SHAPE(3, 11, 21, channels), SHAPE(bytes - 7, 3, 3, channels),
                              same, true);
            dense_convolution("-schedule=patches", type, SHAPE(2, 19, 9, channels), SHAPE(8, 4, 2, channels), tall,
                              true);
        }
        dense_convolution("-schedule=patches", type, SHAPE(2, 37, 45, 3), SHAPE(64, 7, 7, 3), halving, true);
        dense_convolution("-schedule=patches", type, SHAPE(45, 64, 64, 12), SHAPE(8, 3, 3, 12), same,
                          true); /* the ring wraps */
        dense_convolution("-schedule=small -tile=64x64/2", type, SHAPE(1, 9, 7, 250), SHAPE(40, 3, 3, 250), same, true);
        dense_convolution("-schedule=small -tile=64x128/3", type, SHAPE(1, 9, 7, 64), SHAPE(40, 3, 3, 64), same, true);
    }
    assert_cases_hold();
}

/* A residual of bytes and a result of bytes go 16 at a time, with the weights in another order. */
static void bytes_throughout(const char *route, Shape images, int filters, int taps)
{
    Program *p = begin_case(route, "%s to %d bytes, by %d taps", shape_text(&images).chars, filters, taps);
    Prim *x = random_input(p, KILN_I8, images),
         *w = random_weight(p, KILN_I8, SHAPE(filters, taps, taps, images.dims[3]));
    Prim *y =
        prim_conv(p, x, w, &(Convolution){1, {1, 1}, {1, 1}, {taps / 2, taps / 2}, {taps / 2, taps / 2}}, KILN_I32);
    end_case(p, add(p, prim_cast(p, y, KILN_I8), random_input(p, KILN_I8, y->shape)), KILN_I8,
             taps > 1 ? KERNEL_CONV : KERNEL_MATMUL);
}

TEST(long_runs_of_bytes)
{
    const char *const routes[] = {"-tile=256x64", "-tile=192x128", "-tile=128x256", "-schedule=small -tile=64x64/2"};
    for (int i = 0; i < COUNT_OF(routes); i++) {
        bytes_throughout(routes[i], SHAPE(2, 19, 13, 256), 320, 1 + i % 2 * 2);
        product(routes[i], KILN_E4M3, KILN_E4M3, 397, 192, 256, GELU);
    }
    FOR(filters, 64, 128)
        bytes_throughout("-schedule=patches", SHAPE(3, 11, 21, 32), filters, 3);
    FOR(length, 48, 12, 6) {
        Program *p = begin_case("", "the largest of three rows of %d bytes", length);
        Prim *y = random_input(p, KILN_I8, SHAPE(70, length));
        for (int i = 0; i < 2; i++)
            y = prim_binary(p, SCALAR_MAX, y, random_input(p, KILN_I8, SHAPE(70, length)));
        end_case(p, y, KILN_I8, KERNEL_MAP);
    }
    assert_cases_hold();
}

/* The GPU halves the scale and the bias ahead, unless their result has another use. */
static void quantized_swish(const char *route, int taps, bool has_residual, bool reuses_input)
{
    Program *p = begin_case(route, "swish by %d taps, residual %d, input reused %d", taps, has_residual, reuses_input);
    const Convolution same = {1, {1, 1}, {1, 1}, {taps / 2, taps / 2}, {taps / 2, taps / 2}};
    Prim *sums = prim_conv(p, random_input(p, KILN_I8, SHAPE(2, 19, 13, 64)),
                           random_weight(p, KILN_I8, SHAPE(64, taps, taps, 64)), &same, KILN_I32);
    Prim *x =
        multiply(p, prim_cast(p, sums, KILN_F32), scale_by(p, random_weight(p, KILN_F32, SHAPE(64)), 0.01 / taps));
    x = add(p, x, random_weight(p, KILN_F32, SHAPE(64)));
    Prim *y = multiply(p, x, prim_unary(p, SCALAR_SIGMOID, x));
    if (has_residual)
        y = add(p, y, prim_cast(p, random_input(p, KILN_I8, y->shape), KILN_F32));
    y = reuses_input ? add(p, y, x) : y;
    end_case(p, narrowed(p, prim_unary(p, SCALAR_ROUND, scale_by(p, y, 10)), KILN_I8), WITHIN_ONE,
             taps > 1 ? KERNEL_CONV : KERNEL_MATMUL);
}

TEST(swish_before_a_quantizer)
{
    quantized_swish("", 1, false, false);
    quantized_swish("-schedule=resident", 1, false, true);
    quantized_swish("-schedule=patches", 3, true, false);
    quantized_swish("-tensor-cores=ampere", 3, true, false);
    assert_cases_hold();
}

int run_products_tests(void)
{
    const struct CMUnitTest products[] = {
        cmocka_unit_test(products_with_every_tile),
        cmocka_unit_test(ampere_products_with_every_tile),
        cmocka_unit_test(small_products_that_split_their_depth),
        cmocka_unit_test(products_whose_weights_stay),
        cmocka_unit_test(products_of_awkward_sizes),
        cmocka_unit_test(products_of_split_fp32),
        cmocka_unit_test(products_of_two_activations),
        cmocka_unit_test(convolutions),
        cmocka_unit_test(convolutions_on_tensor_cores),
        cmocka_unit_test(convolutions_by_patches_and_in_parts),
        cmocka_unit_test(long_runs_of_bytes),
        cmocka_unit_test(swish_before_a_quantizer),
    };
    return cmocka_run_group_tests(products, NULL, NULL);
}
