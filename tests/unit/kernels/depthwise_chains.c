/* A depthwise convolution in one kernel with the 1x1 layers around it. */
#include <math.h>

#include "kernels.h"
#include "ops/compose.h"

typedef struct Block {
    Shape images;
    int hidden, outputs; /* zero where there is no expansion, or no projection */
    int taps[2];
    Convolution steps;
} Block;

static const Convolution SAME = {0, {1, 1}, {1, 1}, {1, 1}, {1, 1}}, HALVING = {0, {2, 2}, {1, 1}, {1, 1}, {1, 1}};

static Program *begin_block(const char *what, DType type, const Block *block)
{
    return begin_case("-join-depthwise=always", "%s %s block of %s to %d to %d, %d by %d", dtype_name(type), what,
                      shape_text(&block->images).chars, block->hidden, block->outputs, block->taps[0], block->taps[1]);
}

static Prim *weights_for(Program *p, const Prim *x, Shape shape, int64_t depth)
{
    return narrowed(p, scale_by(p, random_weight(p, KILN_F32, shape), 1 / sqrt((double)depth)), x->type);
}

/* In BF16 a scale comes first, so that the sums cannot start from the bias. */
static Prim *biased(Program *p, Prim *sums, DType type)
{
    const Shape columns = SHAPE(from_last(&sums->shape, 0));
    if (type == KILN_BF16)
        sums = multiply(p, sums, random_weight(p, KILN_F32, columns));
    return add(p, sums, random_weight(p, KILN_F32, columns));
}

static Prim *pointwise(Program *p, Prim *x, int width)
{
    const int64_t depth = from_last(&x->shape, 0);
    return biased(p, prim_matmul(p, x, weights_for(p, x, SHAPE(depth, width), depth), KILN_F32), x->type);
}

static Prim *depthwise(Program *p, Prim *x, const Block *block)
{
    Convolution steps = block->steps;
    steps.groups = from_last(&x->shape, 0);
    const Shape filters = SHAPE(steps.groups, block->taps[0], block->taps[1], 1);
    return biased(p, prim_conv(p, x, weights_for(p, x, filters, shape_span(&filters, 1, 3)), &steps, KILN_F32),
                  x->type);
}

/* It is not zero at zero, so padding that went through it would show. It also makes infinities finite. */
static Prim *activated(Program *p, Prim *x, DType type)
{
    return narrowed(p, prim_with_number(p, SCALAR_MIN, prim_with_number(p, SCALAR_MAX, x, 0.25), 2), type);
}

static Prim *layers(Program *p, Prim *x, const Block *block)
{
    Prim *hidden = block->hidden ? activated(p, pointwise(p, x, block->hidden), x->type) : x;
    Prim *y = activated(p, depthwise(p, hidden, block), x->type);
    return block->outputs ? pointwise(p, y, block->outputs) : widen(p, y);
}

/* With a residual. */
static void check_block(DType type, const Block *block)
{
    Program *p = begin_block("whole", type, block);
    Prim *y = layers(p, random_input(p, type, block->images), block);
    y = add(p, y, widen(p, random_input(p, type, y->shape)));
    if (type == KILN_F16)
        expect_gpu_kernels(1);
    end_case(p, narrowed(p, y, type), type, KERNEL_DEPTHWISE_CHAIN);
}

static void check_blocks(const Block *blocks, int count)
{
    for (int i = 0; i < count; i++)
        check_block(i == 1 ? KILN_BF16 : KILN_F16, &blocks[i]);
    assert_cases_hold();
}

TEST(inverted_residual_blocks)
{
    const Block blocks[] = {
        {SHAPE(on_a_gpu(5, 1), 33, 59, 24), 144, 24, {3, 3}, SAME},
        {SHAPE(2, 37, 62, 16), 96, 13, {3, 3}, HALVING},
        {SHAPE(3, 14, 14, 64), 392, 24, {3, 3}, SAME}, /* more slices than warps, and the last is short */
        {SHAPE(2, 17, 31, 40), 88, 72, {5, 5}, {0, {2, 2}, {1, 1}, {1, 2}, {2, 1}}},
        {SHAPE(1, 1, 1, 8), 18, 8, {3, 3}, SAME},
    };
    check_blocks(blocks, COUNT_OF(blocks));
}

TEST(blocks_without_an_expansion)
{
    const Block blocks[] = {
        {SHAPE(2, 29, 45, 32), 0, 16, {3, 3}, SAME},
        {SHAPE(2, 21, 22, 72), 0, 136, {3, 3}, {0, {2, 2}, {1, 1}, {0, 0}, {1, 1}}},
        {SHAPE(1, 11, 37, 8), 0, 5, {4, 2}, {0, {1, 2}, {1, 1}, {6, 0}, {5, 3}}},
    };
    check_blocks(blocks, COUNT_OF(blocks));
}

TEST(blocks_without_a_projection)
{
    const Block blocks[] = {
        {SHAPE(2, 23, 35, 24), 72, 0, {5, 5}, {0, {2, 2}, {1, 1}, {2, 2}, {2, 2}}},
        {SHAPE(3, 9, 30, 80), 488, 0, {3, 3}, SAME},
        {SHAPE(1, 19, 13, 16), 34, 0, {2, 5}, {0, {2, 1}, {1, 1}, {0, 7}, {1, 0}}},
    };
    check_blocks(blocks, COUNT_OF(blocks));
}

/* A strip of 16 pixels can wrap round for the first, and not quite for the others. */
TEST(images_about_as_wide_as_a_strip)
{
    const Block blocks[] = {
        {SHAPE(2, 6, 14, 16), 32, 16, {5, 5}, {0, {1, 1}, {1, 1}, {2, 2}, {2, 2}}},
        {SHAPE(2, 6, 15, 16), 32, 16, {5, 5}, {0, {1, 1}, {1, 1}, {2, 2}, {2, 2}}},
        {SHAPE(2, 6, 15, 16), 32, 16, {5, 5}, {0, {1, 1}, {1, 1}, {2, 1}, {2, 2}}},
    };
    check_blocks(blocks, COUNT_OF(blocks));
}

/* Both ends have channels that only fill out a slice, whose zeros must not meet an infinity. */
TEST(infinities_stay_in_their_pixels)
{
    const Block block = {SHAPE(2, 12, 19, 8), 24, 16, {3, 3}, SAME};
    Program *p = begin_block("spoiled", KILN_F16, &block);
    Prim *x = widen(p, random_input(p, KILN_F16, block.images));
    x = narrowed(p, keep_where(p, is_within(p, x, -9, 2.8), x, INFINITY), KILN_F16);
    end_case(p, narrowed(p, layers(p, x, &block), KILN_F16), KILN_F16, KERNEL_DEPTHWISE_CHAIN);
    assert_cases_hold();
}

int run_depthwise_chains_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(inverted_residual_blocks),        cmocka_unit_test(blocks_without_an_expansion),
        cmocka_unit_test(blocks_without_a_projection),     cmocka_unit_test(images_about_as_wide_as_a_strip),
        cmocka_unit_test(infinities_stay_in_their_pixels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
