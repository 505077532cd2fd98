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

/* Each returns how many of its tests failed. */
int run_products_tests(void);
int run_decoding_tests(void);
int run_packed_tests(void);
int run_attention_tests(void);
int run_maps_tests(void);
int run_indexing_tests(void);
int run_recurrences_tests(void);
