/* A decoder's step: products of few rows, and the norms, rotations and gates around them. */
#include <math.h>

#include "kernels.h"
#include "primitives/attention.h"

static Prim *layer(Program *p, Prim *x, int columns, bool is_affine)
{
    const int64_t depth = from_last(&x->shape, 0);
    Prim *sums = prim_matmul(p, x, random_weight(p, x->type, SHAPE(depth, columns)),
                             dtype_is_float(x->type) ? KILN_F32 : KILN_I32);
    if (!is_affine)
        return sums;
    const double factor = (x->type == KILN_I8 ? 0.05 : 1) / sqrt((double)depth);
    Prim *scale = scale_by(p, random_weight(p, KILN_F32, SHAPE(columns)), factor);
    return add(p, multiply(p, prim_cast(p, sums, KILN_F32), scale), random_weight(p, KILN_F32, SHAPE(columns)));
}

static Prim *norm(Program *p, Prim *x, bool centres)
{
    const uint32_t last = 1U << (x->shape.rank - 1);
    Prim *wide = widen(p, x);
    if (centres)
        wide = subtract(p, wide, mean_over(p, wide, last));
    Prim *deviation = prim_unary(p, SCALAR_SQRT, shift_by(p, mean_over(p, multiply(p, wide, wide), last), 1e-6));
    Prim *gains = random_weight(p, KILN_F32, SHAPE(from_last(&x->shape, 0)));
    return multiply(p, multiply(p, wide, reciprocal(p, deviation)), gains);
}

static void few_rows(const char *route, DType type, int rows, int columns, int depth)
{
    Program *p = begin_case(route, "%s product %dx%dx%d", dtype_name(type), rows, columns, depth);
    Prim *y = layer(p, random_input(p, type, SHAPE(rows, depth)), columns, true);
    y = add(p, y, widen(p, random_input(p, KILN_F16, y->shape)));
    expect_gpu_family("matvec");
    end_case(p, y, KILN_F32, KERNEL_MATMUL);
}

TEST(products_of_few_rows)
{
    const char *route = "-schedule=decoding";
    FOR(type, KILN_F16, KILN_BF16, KILN_E4M3, KILN_I8, KILN_F32) {
        few_rows(route, type, 1, 77, 1100);
        few_rows(route, type, 13, 40, 333);
    }
    few_rows(route, KILN_F16, 1, 1, 1);
    few_rows(route, KILN_F16, 3, 1500, 72);
    few_rows(route, KILN_F16, 16, 24, 9001);                 /* the rows stay in memory, and the ring wraps */
    few_rows(route, KILN_F16, 9, on_a_gpu(20003, 203), 264); /* several tiles for each block */
    few_rows("-schedule=decoding -tensor-cores=ampere", KILN_F16, 2, 9, 9001);
    few_rows("-schedule=decoding -tensor-cores=ampere", KILN_I8, 1, on_a_gpu(20003, 203), 70);
    assert_cases_hold();
}

static void normed_layer(DType type, int rows, int depth, bool centres, int kernels)
{
    Program *p = begin_case("", "%s norm of %dx%d and a product", dtype_name(type), rows, depth);
    Prim *x = random_input(p, KILN_F16, SHAPE(1, rows, depth));
    Prim *y = layer(p, narrowed(p, norm(p, x, centres), type), depth, true);
    expect_gpu_kernels(kernels);
    end_case(p, prim_cast(p, add(p, y, widen(p, x)), KILN_F16), type == KILN_F32 ? KILN_F16 : KILN_BF16, KERNEL_MATMUL);
}

TEST(norms_as_prologues)
{
    normed_layer(KILN_F16, 1, 264, false, 1);
    normed_layer(KILN_F16, 11, 200, true, 1);
    normed_layer(KILN_E4M3, 3, 48, false, 1);
    normed_layer(KILN_F32, 1, 36, true, 1);
    normed_layer(KILN_F16, 1, 37, false, 2);
    normed_layer(KILN_F16, 17, 64, false, 2);
    assert_cases_hold();
}

static void gate(const char *route, DType type, int rows, int columns, bool is_one_layer)
{
    Program *p =
        begin_case(route, "%s gate of %dx%d, from %d layers", dtype_name(type), rows, columns, 2 - is_one_layer);
    Prim *x = random_input(p, type, SHAPE(rows, 80));
    Prim *first = layer(p, x, columns * (1 + is_one_layer), true);
    Prim *second = is_one_layer ? prim_slice(p, first, 1, 0, columns, 1) : layer(p, x, columns, true);
    first = is_one_layer ? prim_slice(p, first, 1, columns, columns, 1) : first;
    Prim *gated = multiply(p, multiply(p, first, prim_unary(p, SCALAR_SIGMOID, first)), second);
    if (type != KILN_BF16 || has_packed_family(type)) /* Turing has no tensor cores for BF16 */
        expect_gpu_kernels(columns % 8 ? 3 : 2);      /* the next product needs aligned rows */
    end_case(p, layer(p, prim_cast(p, gated, KILN_F16), 24, true), KILN_F16, KERNEL_MATMUL);
}

TEST(gates_as_epilogues)
{
    gate("", KILN_F16, 1, 72, false);
    gate("", KILN_I8, 5, 35, true);
    gate("-schedule=persistent", KILN_F16, 150, 136, true);
    gate("-schedule=small -tile=64x64/2", KILN_BF16, 70, 37, false);
    gate("-tensor-cores=ampere", KILN_I8, 70, 40, false);
    assert_cases_hold();
}

typedef enum Spelling { ROTATED_HALF, TWO_SUMS, INTERLEAVED } Spelling;

/* x is [tokens, heads, size], and the tables are [tokens, 1, size / 2]. */
static Prim *rotate(Program *p, Prim *x, Prim *cosines, Prim *sines, Spelling spelling)
{
    const int64_t half = x->shape.dims[2] / 2, step = spelling == INTERLEAVED ? 2 : 1;
    Prim *low = prim_slice(p, x, 2, 0, half, step), *high = prim_slice(p, x, 2, step == 2 ? 1 : half, half, step);
    if (spelling == ROTATED_HALF) {
        Prim *turned = prim_concat(p, (Prim *[]){prim_unary(p, SCALAR_NEGATE, high), low}, 2, 2);
        return add(p, multiply(p, x, prim_concat(p, (Prim *[]){cosines, cosines}, 2, 2)),
                   multiply(p, turned, prim_concat(p, (Prim *[]){sines, sines}, 2, 2)));
    }
    Prim *sums[] = {subtract(p, multiply(p, low, cosines), multiply(p, high, sines)),
                    add(p, multiply(p, low, sines), multiply(p, high, cosines))};
    if (spelling == TWO_SUMS)
        return prim_concat(p, sums, 2, 2);
    for (int i = 0; i < 2; i++)
        sums[i] = prim_reshape(p, sums[i], &SHAPE(x->shape.dims[0], x->shape.dims[1], half, 1));
    return prim_reshape(p, prim_concat(p, sums, 2, 3), &x->shape);
}

TEST(head_norms_with_their_rotations)
{
    FOR(spelling, ROTATED_HALF, TWO_SUMS) {
        FOR(tokens, 1, 5) {
            Program *p = begin_case("", "%d tokens, spelling %d", tokens, spelling);
            Prim *heads = random_input(p, KILN_F16, SHAPE(tokens, 9, 48));
            Prim *cosines = random_weight(p, KILN_F16, SHAPE(tokens, 1, 24)),
                 *sines = random_weight(p, KILN_F16, SHAPE(tokens, 1, 24));
            Prim *pieces[] = {prim_slice(p, heads, 1, 0, 5, 1), prim_slice(p, heads, 1, 5, 2, 1),
                              prim_slice(p, heads, 1, 7, 2, 1)};
            for (int i = 0; i < 2; i++)
                pieces[i] = rotate(p, prim_cast(p, norm(p, pieces[i], i == 1), KILN_F16), cosines, sines, spelling);
            expect_gpu_kernels(1);
            end_case(p, prim_concat(p, pieces, 3, 1), KILN_F16, KERNEL_REDUCE);
        }
    }
    assert_cases_hold();
}

TEST(interleaved_rotations)
{
    FOR(type, KILN_F16, KILN_F32) {
        FOR(size, 48, 20, 6) {
            Program *p = begin_case("", "%s heads of %d", dtype_name(type), size);
            Prim *x = prim_slice(p, random_input(p, type, SHAPE(7, 5, size)), 1, 1, 3, 1);
            Prim *cosines = random_weight(p, type, SHAPE(7, 1, size / 2)),
                 *sines = random_weight(p, type, SHAPE(7, 1, size / 2));
            expect_gpu_kernels(1);
            end_case(p, rotate(p, x, cosines, sines, INTERLEAVED), type, KERNEL_MAP);
        }
    }
    assert_cases_hold();
}

/* As in Gemma, where a norm and a residual sum come before the norm of a layer's input. */
TEST(a_prologue_that_also_stores)
{
    FOR(rows, 1, 3) {
        Program *p = begin_case("", "%d rows", rows);
        Prim *sum = add(p, norm(p, random_input(p, KILN_F16, SHAPE(rows, 72)), false),
                        random_input(p, KILN_F32, SHAPE(rows, 72)));
        Prim *hidden = layer(p, prim_cast(p, norm(p, sum, false), KILN_F16), 40, true);
        expect_gpu_kernels(2);
        end_case(p, add(p, layer(p, prim_cast(p, hidden, KILN_F16), 72, true), sum), KILN_F16, KERNEL_MATMUL);
    }
    assert_cases_hold();
}

/* Each layer copies its cache into the workspace while the layer before may still be reading its own. */
TEST(caches_that_are_copied_early)
{
    enum { WIDTH = 64, PAST = 1030, LAYERS = 4 };
    Program *p = begin_case("", "%d layers", LAYERS);
    Prim *x = random_input(p, KILN_F16, SHAPE(1, WIDTH));
    for (int i = 0; i < LAYERS; i++) {
        Prim *q = prim_cast(p, layer(p, x, 2 * WIDTH, true), KILN_F16);
        Prim *pieces[] = {prim_cast(p, random_input(p, KILN_F32, SHAPE(PAST, WIDTH)), KILN_F16),
                          prim_slice(p, q, 1, WIDTH, WIDTH, 1)};
        Prim *cache = prim_concat(p, pieces, 2, 0);
        x = prim_attention(p, prim_slice(p, q, 1, 0, WIDTH, 1), cache, cache, (Prim *[PART_COUNT]){0},
                           (AttentionForm){0.05F});
        x = prim_cast(p, x, KILN_F16);
    }
    expect_gpu_kernels(3 * LAYERS);
    end_case(p, x, KILN_F16, KERNEL_MAP);
    assert_cases_hold();
}

typedef enum Hiding { NOTHING_HIDDEN, BIASED, PART_FULL, FIRST_ROW_EMPTY, SOME_VALUES_NAN } Hiding;

typedef struct Cache {
    int heads, group, queries, keys, depth, width;
} Cache;

static void cached_attention(const char *route, DType type, Cache c, Hiding hiding)
{
    Program *p = begin_case(route, "%s attention of %d by %d heads, %dx%d, of %d and %d, hiding %d", dtype_name(type),
                            c.heads, c.group, c.queries, c.keys, c.depth, c.width, hiding);
    const Shape scores = SHAPE(c.heads, c.group, c.queries, c.keys);
    Prim *q = prim_move_axis(p, random_input(p, type, SHAPE(c.queries, c.heads, c.group, c.depth)), 0, 2);
    Prim *k = prim_slice(p, random_input(p, type, SHAPE(c.heads, 1, c.keys + 5, c.depth)), 2, 0, c.keys, 1);
    Prim *v = random_input(p, type, SHAPE(c.heads, 1, c.keys, c.width));
    Prim *parts[PART_COUNT] = {0}, *zero = prim_number(p, KILN_F32, 0);
    if (hiding == SOME_VALUES_NAN) {
        Prim *wide = prim_cast(p, v, KILN_F32);
        v = prim_cast(p, keep_where(p, is_within(p, wide, -9, 2.8), wide, NAN), type);
    }
    if (hiding == BIASED)
        parts[PART_MASK] = random_input(p, KILN_F32, scores);
    if (hiding == PART_FULL || hiding == FIRST_ROW_EMPTY) {
        const double first = hiding == PART_FULL ? 0.2 * c.keys : -1e9, last = hiding == PART_FULL ? 0.6 * c.keys : -1;
        Prim *mask = keep_where(p, is_within(p, diagonal_numbers(p, &scores), first, last), zero, -INFINITY);
        parts[PART_MASK] = prim_broadcast(p, mask, &scores);
    }
    AttentionForm form = {(float)(1.5 / sqrt(c.depth)),
                          .zero_rows = hiding == FIRST_ROW_EMPTY ? ZERO_NAN_ROWS : ZERO_NO_ROWS};
    if (parts[PART_MASK] && hiding != BIASED)
        parts[PART_SURVEY] = prim_survey(p, parts, form, &scores);
    Prim *y = prim_attention(p, q, prim_broadcast(p, k, &SHAPE(c.heads, c.group, c.keys, c.depth)),
                             prim_broadcast(p, v, &SHAPE(c.heads, c.group, c.keys, c.width)), parts, form);
    expect_gpu_family("attention-split");
    end_case(p, prim_move_axis(p, narrowed(p, y, type), 2, 0), type, KERNEL_ATTENTION);
}

TEST(attention_with_split_keys)
{
    const char *route = "-schedule=decoding";
    cached_attention(route, KILN_F16, (Cache){2, 2, 1, 1025, 128, 128}, NOTHING_HIDDEN);
    cached_attention(route, KILN_F16, (Cache){2, 2, 1, 70, 64, 64}, SOME_VALUES_NAN);
    cached_attention(route, KILN_F16, (Cache){3, 1, 1, 1, 64, 64}, NOTHING_HIDDEN);
    cached_attention(route, KILN_F16, (Cache){1, 7, 5, 333, 72, 40}, BIASED);
    cached_attention(route, KILN_F16, (Cache){2, 3, 1, 700, 64, 64}, PART_FULL);
    cached_attention(route, KILN_F16, (Cache){1, 2, 7, 150, 8, 24}, FIRST_ROW_EMPTY);
    cached_attention(route, KILN_F16, (Cache){1, 4, 3, 97, 256, 256}, BIASED);
    cached_attention("-schedule=decoding -tensor-cores=ampere", KILN_F16, (Cache){2, 4, 2, 301, 96, 96}, PART_FULL);
    assert_cases_hold();
}

int run_decoding_tests(void)
{
    const struct CMUnitTest decoding[] = {
        cmocka_unit_test(products_of_few_rows),  cmocka_unit_test(attention_with_split_keys),
        cmocka_unit_test(norms_as_prologues),    cmocka_unit_test(a_prologue_that_also_stores),
        cmocka_unit_test(interleaved_rotations), cmocka_unit_test(caches_that_are_copied_early),
        cmocka_unit_test(gates_as_epilogues),    cmocka_unit_test(head_norms_with_their_rotations),
    };
    return cmocka_run_group_tests(decoding, NULL, NULL);
}
