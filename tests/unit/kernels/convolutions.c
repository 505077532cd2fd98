/* The families that are for some kind of convolution. products.c has the general ones. */
#include <math.h>

#include "kernels.h"
#include "ops/compose.h"

typedef struct Layer {
    Shape images, filters;
    Convolution steps;
} Layer;

static const Convolution SAME = {1, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}};

static Convolution in_groups(Convolution steps, int groups)
{
    steps.groups = groups;
    return steps;
}

/* With a bias and a residual. Integers must be exact. */
static void check_layer(const char *route, const char *family, DType type, const Layer *layer)
{
    Program *p = begin_case(route, "%s %s by %s", dtype_name(type), shape_text(&layer->images).chars,
                            shape_text(&layer->filters).chars);
    const DType sum = type == KILN_I8 ? KILN_I32 : KILN_F32, out = type == KILN_I8    ? sum
                                                                   : type == KILN_F16 ? type
                                                                                      : KILN_BF16;
    Prim *y =
        prim_conv(p, random_input(p, type, layer->images), random_weight(p, type, layer->filters), &layer->steps, sum);
    y = add(p, y, random_weight(p, sum, SHAPE(layer->filters.dims[0])));
    y = add(p, y, prim_cast(p, random_input(p, out, y->shape), sum));
    expect_gpu_family(family);
    end_case(p, prim_cast(p, y, out), out, KERNEL_CONV);
}

TEST(volumes_and_groups_on_hopper)
{
    const Layer layers[] = {
        {SHAPE(2, 5, 9, 7, 24), SHAPE(20, 2, 3, 3, 24), {1, {1, 2, 1}, {2, 1, 1}, {1, 0, 1}, {1, 1, 0}}},
        {SHAPE(1, 7, 6, 9, 72), SHAPE(70, 3, 3, 3, 72), {1, {2, 2, 2}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}}},
        {SHAPE(3, 4, 3, 5, 1), SHAPE(9, 3, 1, 2, 1), SAME},
        {SHAPE(2, 11, 9, 96), SHAPE(192, 3, 3, 16), {6, {2, 2}, {1, 1}, {1, 1}, {1, 1}}},
        {SHAPE(2, 11, 9, 48), SHAPE(192, 3, 3, 16), in_groups(SAME, 3)},
    };
    for (int i = 0; i < COUNT_OF(layers); i++) {
        const DType type = i % 2 ? KILN_I8 : KILN_F16;
        if (i % 3 == 1)
            check_layer("-schedule=small", "wgmma-small", type, &layers[i]);
        else
            check_layer("-schedule=resident", "wgmma-resident", type, &layers[i]);
    }
    assert_cases_hold();
}

TEST(dilated_convolutions_skip_their_padding)
{
    const Convolution spread = {1, {1, 1}, {24, 1}, {24, 0}, {50, 0}};
    check_layer("-tile=128x128-skip", "wgmma-persistent", KILN_F16,
                &(Layer){SHAPE(on_a_gpu(39, 2), 33, 31, 8), SHAPE(8, 3, 1, 8), spread});
    assert_cases_hold();
}

TEST(tiles_for_deep_convolutions)
{
    const Layer deep = {SHAPE(2, 9, 8, 320), SHAPE(200, 3, 3, 320), SAME};
    check_layer("-tile=128x96", "wgmma-persistent", KILN_F16, &deep);
    check_layer("-tile=128x160", "wgmma-persistent", KILN_F16, &deep);
    check_layer("-tile=128x64/5", "wgmma-small", KILN_F16, &deep);
    assert_cases_hold();
}

TEST(convolutions_by_strips)
{
    const Layer layers[] = {
        {SHAPE(2, 21, 70, 96), SHAPE(32, 3, 3, 96), SAME},
        {SHAPE(9, 12, 13, 64), SHAPE(72, 3, 3, 64), SAME},
        {SHAPE(1, 33, 131, 40), SHAPE(3, 3, 3, 40), SAME},
        {SHAPE(3, 9, 67, 16), SHAPE(13, 5, 2, 16), {1, {1, 1}, {1, 3}, {4, 0}, {3, 2}}},
        {SHAPE(2, 19, 21, 32), SHAPE(40, 3, 3, 32), {1, {1, 1}, {2, 3}, {2, 1}, {0, 3}}},
        {SHAPE(3, 211, 32), SHAPE(32, 11, 32), {1, {1}, {5}, {25}, {25}}},
        {SHAPE(2, 7, 11, 19, 32), SHAPE(24, 3, 3, 3, 32), SAME},
        {SHAPE(1, 6, 9, 10, 1), SHAPE(32, 2, 3, 1, 1), SAME},
        {SHAPE(8, 7, 7, 128), SHAPE(128, 3, 3, 4), in_groups(SAME, 32)},
    };
    for (int i = 0; i < COUNT_OF(layers); i++) {
        const DType types[] = {KILN_F16, KILN_I8, KILN_F16, KILN_E4M3, KILN_BF16, KILN_I8, KILN_F16};
        check_layer("-schedule=strips", "wgmma-strips", types[i % COUNT_OF(types)], &layers[i]);
    }
    /* Long strips, in which the rings wrap. */
    check_layer("-schedule=strips", "wgmma-strips", KILN_F16,
                &(Layer){SHAPE(3, on_a_gpu(601, 31), 70, 8), SHAPE(8, 3, 3, 8), SAME});
    check_layer("-schedule=strips -tf32=on", "wgmma-strips", KILN_F32, &layers[2]);
    assert_cases_hold();
}

TEST(depthwise_convolutions_that_slide)
{
    const Layer layers[] = {
        {SHAPE(2, 23, 19, 24), SHAPE(24, 3, 3, 1), in_groups(SAME, 24)},
        {SHAPE(3, 15, 13, 34), SHAPE(34, 7, 7, 1), {34, {1, 1}, {1, 1}, {3, 3}, {3, 3}}},
        {SHAPE(2, 21, 22, 12), SHAPE(12, 5, 5, 1), {12, {2, 2}, {1, 1}, {1, 2}, {2, 1}}},
        {SHAPE(2, 18, 17, 7), SHAPE(7, 3, 3, 1), {7, {2, 1}, {1, 3}, {0, 3}, {1, 4}}},
        {SHAPE(1, 29, 11, 16), SHAPE(16, 4, 2, 1), {16, {1, 2}, {3, 1}, {11, 0}, {12, 1}}},
    };
    for (int i = 0; i < COUNT_OF(layers); i++)
        check_layer("-schedule=sliding", "depthwise-sliding",
                    i == 2   ? KILN_I8
                    : i == 3 ? KILN_F32
                             : KILN_F16,
                    &layers[i]);
    assert_cases_hold();
}

TEST(depthwise_convolutions_on_tensor_cores)
{
    const Layer layers[] = {
        {SHAPE(3, on_a_gpu(215, 15), 61, 40), SHAPE(40, 7, 7, 1), {40, {1, 1}, {1, 1}, {3, 3}, {3, 3}}},
        {SHAPE(7, 9, 7, 128), SHAPE(128, 5, 4, 1), {128, {1, 1}, {1, 1}, {6, 0}, {1, 3}}},
        {SHAPE(3, 21, 29, 24), SHAPE(24, 2, 6, 1), {24, {1, 1}, {1, 1}, {1, 2}, {2, 1}}},
        {SHAPE(2, 13, 15, 56), SHAPE(56, 3, 3, 1), in_groups(SAME, 56)},
    };
    for (int i = 0; i < COUNT_OF(layers); i++)
        check_layer("-schedule=squares", "depthwise-tma", i == 1 ? KILN_BF16 : KILN_F16, &layers[i]);
    assert_cases_hold();
}

/* With a few pixels that are not finite, in single channels. */
static void check_spoiled_layer(const char *route, const char *family, double rare, const Layer *layer)
{
    Program *p = begin_case(route, "some %g in %s by %s", rare, shape_text(&layer->images).chars,
                            shape_text(&layer->filters).chars);
    Prim *x = prim_cast(p, random_input(p, KILN_F16, layer->images), KILN_F32);
    x = prim_cast(p, keep_where(p, is_within(p, x, -9, 2.8), x, rare), KILN_F16);
    expect_gpu_family(family);
    end_case(p, prim_conv(p, x, random_weight(p, KILN_F16, layer->filters), &layer->steps, KILN_F32), KILN_F16,
             KERNEL_CONV);
}

TEST(what_is_not_finite_stays_in_its_windows)
{
    const Layer wide = {SHAPE(3, 15, 21, 40), SHAPE(40, 7, 7, 1), {40, {1, 1}, {1, 1}, {3, 3}, {3, 3}}};
    const Layer narrow = {SHAPE(2, 13, 15, 24), SHAPE(24, 2, 3, 1), {24, {1, 1}, {1, 1}, {0, 2}, {1, 0}}};
    check_spoiled_layer("-schedule=squares", "depthwise-tma", NAN, &wide);
    check_spoiled_layer("-schedule=squares", "depthwise-tma", INFINITY, &narrow);
    check_spoiled_layer("-schedule=sliding", "depthwise-sliding", NAN, &narrow);
    check_spoiled_layer("-schedule=strips", "wgmma-strips", NAN,
                        &(Layer){SHAPE(2, 9, 21, 24), SHAPE(8, 3, 3, 24), SAME});
    assert_cases_hold();
}

TEST(depthwise_convolutions_of_wide_windows)
{
    const Layer layers[] = {
        {SHAPE(2, 14, 37, 6), SHAPE(6, 13, 31, 1), {6, {1, 1}, {1, 1}, {6, 15}, {6, 15}}},
        {SHAPE(2, 101, 20), SHAPE(20, 31, 1), {20, {1}, {1}, {30}, {0}}},
        {SHAPE(2, 101, 20), SHAPE(20, 9, 1), {20, {2}, {4}, {7}, {16}}},
    };
    for (int i = 0; i < COUNT_OF(layers); i++)
        check_layer("", "depthwise", i == 2 ? KILN_I8 : KILN_F16, &layers[i]);
    assert_cases_hold();
}

TEST(first_layers_of_few_channels)
{
    const Layer layers[] = {
        {SHAPE(2, 7, 53, 1), SHAPE(16, 2, 10, 1), {1, {1, 5}, {1, 1}, {0, 3}, {1, 1}}},
        {SHAPE(2, 5, 9, 11, 1), SHAPE(8, 3, 3, 3, 1), SAME},
        {SHAPE(1, 4, 13, 15, 3), SHAPE(8, 3, 5, 7, 3), {1, {1, 2, 2}, {1, 1, 1}, {1, 2, 3}, {1, 2, 3}}},
    };
    for (int i = 0; i < COUNT_OF(layers); i++)
        check_layer("", NULL, KILN_F16, &layers[i]);
    assert_cases_hold();
}

/* On a GPU this becomes a convolution with phases, whose residual and result are those of the large image. */
static void convolve_doubled(const char *route, int filters)
{
    Program *p = begin_case(route, "a doubled image by %d filters", filters);
    Prim *x = prim_broadcast(p, random_input(p, KILN_F16, SHAPE(2, 13, 1, 11, 1, 40)), &SHAPE(2, 13, 2, 11, 2, 40));
    Prim *y = prim_conv(p, prim_reshape(p, x, &SHAPE(2, 26, 22, 40)),
                        random_weight(p, KILN_F16, SHAPE(filters, 3, 3, 40)), &SAME, KILN_F32);
    y = add(p, add(p, y, random_weight(p, KILN_F32, SHAPE(filters))), widen(p, random_input(p, KILN_F16, y->shape)));
    end_case(p, prim_cast(p, y, KILN_F16), KILN_F16, KERNEL_CONV);
}

TEST(convolutions_with_phases)
{
    convolve_doubled("-schedule=persistent", 24);
    convolve_doubled("-schedule=strips", 8);
    convolve_doubled("-schedule=small -tile=64x64/2", 40);
    convolve_doubled("-tensor-cores=ampere", 24);
    assert_cases_hold();
}

static Prim *max_pooled(Program *p, Prim *x, int taps, int before, int after)
{
    for (int axis = 1; axis <= 2; axis++)
        x = pad_axis(p, x, axis, before, after, prim_number(p, x->type, -INFINITY));
    const int64_t height = (x->shape.dims[1] - taps) / 2 + 1, width = (x->shape.dims[2] - taps) / 2 + 1;
    Prim *highest = NULL;
    for (int tap = 0; tap < taps * taps; tap++) {
        Prim *pixels = prim_slice(p, prim_slice(p, x, 1, tap / taps, height, 2), 2, tap % taps, width, 2);
        highest = highest ? prim_binary(p, SCALAR_MAX, highest, pixels) : pixels;
    }
    return highest;
}

/* There is no ReLU, so padding that won would show. */
static void check_pooled(const char *route, DType type, const Layer *layer, int taps, int before, int after)
{
    Program *p = begin_case(route, "%s %s by %s, pooled by %d from -%d to %d", dtype_name(type),
                            shape_text(&layer->images).chars, shape_text(&layer->filters).chars, taps, before, after);
    Prim *y = prim_conv(p, random_input(p, type, layer->images), random_weight(p, type, layer->filters), &layer->steps,
                        KILN_F32);
    y = prim_cast(p, add(p, y, random_weight(p, KILN_F32, SHAPE(layer->filters.dims[0]))), type);
    expect_gpu_family("wgmma-pooled");
    end_case(p, max_pooled(p, y, taps, before, after), type, KERNEL_CONV);
}

TEST(first_layers_that_pool)
{
    const Convolution halving = {1, {2, 2}, {1, 1}, {3, 3}, {3, 3}}, unpadded = {1, {2, 2}, {1, 1}};
    const Layer resnet = {SHAPE(on_a_gpu(9, 1), on_a_gpu(224, 24), 250, 3), SHAPE(64, 7, 7, 3), halving};
    check_pooled("-tile=120x2", KILN_F16, &resnet, 3, 1, 1);
    check_pooled("-tile=64x3", KILN_F16, &resnet, 3, 0, 1);
    check_pooled("", KILN_F16, &(Layer){SHAPE(on_a_gpu(700, 2), 21, 17, 3), SHAPE(8, 7, 7, 3), halving}, 3, 1, 1);
    check_pooled("", KILN_BF16, &(Layer){SHAPE(2, 61, 135, 1), SHAPE(23, 3, 3, 1), unpadded}, 3, 0, 0);
    check_pooled("", KILN_F16, &(Layer){SHAPE(3, 31, 70, 3), SHAPE(32, 3, 3, 3), SAME}, 2, 0, 0);
    check_pooled("", KILN_F16, &(Layer){SHAPE(1, 5, 9, 4), SHAPE(40, 5, 5, 4), halving}, 2, 0, 1);
    assert_cases_hold();
}

int run_convolutions_tests(void)
{
    const struct CMUnitTest convolutions[] = {
        cmocka_unit_test(volumes_and_groups_on_hopper),
        cmocka_unit_test(dilated_convolutions_skip_their_padding),
        cmocka_unit_test(tiles_for_deep_convolutions),
        cmocka_unit_test(convolutions_by_strips),
        cmocka_unit_test(first_layers_of_few_channels),
        cmocka_unit_test(first_layers_that_pool),
        cmocka_unit_test(convolutions_with_phases),
        cmocka_unit_test(depthwise_convolutions_that_slide),
        cmocka_unit_test(depthwise_convolutions_on_tensor_cores),
        cmocka_unit_test(what_is_not_finite_stays_in_its_windows),
        cmocka_unit_test(depthwise_convolutions_of_wide_windows),
    };
    return cmocka_run_group_tests(convolutions, NULL, NULL);
}
