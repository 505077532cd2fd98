/* What the parts of test_kernels share. */
#pragma once

#include "../rig.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define FOR(item, ...)                                          \
    for (int item##_all[] = {__VA_ARGS__}, item##_at = 0, item; \
         item##_at < COUNT_OF(item##_all) && (item = item##_all[item##_at], 1); item##_at++)

static inline Prim *narrowed(Program *p, Prim *x, DType type)
{
    return prim_cast_by(p, dtype_size(type) == 1 ? SCALAR_CAST_SATURATE : SCALAR_CAST, x, type);
}

/* A case has one result, so the values that a kernel stores are joined. */
static inline Prim *joined(Program *p, Prim *a, Prim *b, DType type)
{
    Prim *pieces[] = {a, b};
    for (int i = 0; i < 2; i++)
        pieces[i] = prim_reshape(p, prim_cast(p, pieces[i], type), &SHAPE(shape_count(&pieces[i]->shape)));
    return prim_concat(p, pieces, 2, 0);
}

static inline Prim *standardized(Program *p, Prim *x, uint32_t axes)
{
    Prim *centred = subtract(p, x, mean_over(p, x, axes));
    Prim *variance = shift_by(p, mean_over(p, multiply(p, centred, centred), axes), 1e-3);
    return multiply(p, centred, reciprocal(p, prim_unary(p, SCALAR_SQRT, variance)));
}

/* Each returns how many of its tests failed. */
int run_products_tests(void);
int run_chains_tests(void);
int run_depthwise_chains_tests(void);
int run_decoding_tests(void);
int run_packed_tests(void);
int run_convolutions_tests(void);
int run_attention_tests(void);
int run_maps_tests(void);
int run_movement_tests(void);
int run_indexing_tests(void);
int run_recurrences_tests(void);
