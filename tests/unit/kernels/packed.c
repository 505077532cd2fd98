/* Weights that stay packed: the kernel that reads them, their expansion, and gathers from them. */
#include <stdio.h>

#include "kernels.h"
#include "ops/compose.h"

static const char EVERYWHERE[] = "-keep-packed=everywhere";

typedef struct Format {
    DType codes;
    int block;
    bool has_zero_points, is_fp4;
    DType scales; /* if it is not the type of the weights */
} Format;

/* Over the type's whole range. */
static Prim *random_codes(Program *p, const Format *format, Shape shape, uint64_t seed)
{
    Tensor codes = tensor_create(p->arena, format->codes, &shape);
    codes.holds_fp4 = format->is_fp4;
    for (int64_t i = 0; i < shape_count(&shape); i++) {
        const uint8_t bits = (uint8_t)hash_number(i, seed);
        if (format->codes == KILN_E4M3)
            ((uint8_t *)codes.data)[i] =
                format->is_fp4 ? fp4_to_e4m3(bits) : bits - ((bits & 0x7f) == 0x7f); /* no NaN */
        else
            tensor_set(&codes, i, dtype_lowest(format->codes) + bits % (dtype_has_four_bits(format->codes) ? 16 : 256));
    }
    return prim_weight(p, &codes, seed);
}

static Prim *repeated(Program *p, Prim *by_block, int block, int depth)
{
    const int64_t rows = by_block->shape.dims[0], blocks = by_block->shape.dims[1];
    Prim *spread = prim_broadcast(p, unsqueeze(p, by_block, 2), &SHAPE(rows, blocks, block));
    return prim_slice(p, reshape_to(p, spread, SHAPE(rows, blocks * block)), 1, 0, depth, 1);
}

/* [rows, depth], as DequantizeLinear is lowered. */
static Prim *quantized_weights(Program *p, const Format *format, DType type, int rows, int depth)
{
    const DType precision = format->scales ? format->scales : type;
    const int block = format->block ? format->block : depth;
    const Shape blocks = SHAPE(rows, ceil_div(depth, block));
    Prim *values = prim_cast(p, random_codes(p, format, SHAPE(rows, depth), p->prims.count), precision);
    if (format->has_zero_points) {
        Prim *zero_points = prim_cast(p, random_codes(p, format, blocks, p->prims.count), precision);
        values = subtract(p, values, repeated(p, zero_points, block, depth));
    }
    Prim *scales = scale_by(p, random_weight(p, precision, blocks), 1.0 / 256);
    return prim_cast(p, multiply(p, values, repeated(p, scales, block, depth)), type);
}

static Program *begin_packed_case(const char *what, const char *route, Format format, DType type, int m, int n, int k)
{
    char both[128];
    snprintf(both, sizeof both, "%s %s", EVERYWHERE, route);
    return begin_case(both, "%s %s %dx%dx%d of %s in blocks of %d%s", dtype_name(type), what, m, n, k,
                      format.is_fp4 ? "fp4" : dtype_name(format.codes), format.block,
                      format.has_zero_points ? " with zero points" : "");
}

static void product(const char *route, Format format, DType type, int m, int n, int k, KernelKind kind)
{
    Program *p = begin_packed_case("product", route, format, type, m, n, k);
    Prim *weights = swap_last_axes(p, quantized_weights(p, &format, type, n, k));
    Prim *y = prim_matmul(p, random_input(p, type, SHAPE(m, k)), weights, KILN_F32);
    y = add(p, add(p, y, random_weight(p, KILN_F32, SHAPE(n))), widen(p, random_input(p, type, SHAPE(m, n))));
    expect_weights_under((int64_t)n * k * dtype_size(type));
    end_case(p, prim_cast(p, y, type), type, has_packed_family(type) ? kind : KERNEL_MATMUL);
}

static const Format FORMATS[] = {
    {KILN_I4, 32},
    {KILN_U4, 16, .has_zero_points = true},
    {KILN_I4, 48, .has_zero_points = true, .scales = KILN_F32},
    {KILN_I8, 0, .scales = KILN_F32},
    {KILN_U8, 128, .has_zero_points = true},
    {KILN_E4M3, 16, .is_fp4 = true, .scales = KILN_F32},
    {KILN_E4M3, 32},
};

TEST(packed_products_in_every_format)
{
    for (int i = 0; i < COUNT_OF(FORMATS); i++) {
        product("", FORMATS[i], KILN_F16, 1 + 2 * i, 77, 500 + i, KERNEL_PACKED_MATMUL);
        product("", FORMATS[i], KILN_BF16, 16 - i, 48, 640, KERNEL_PACKED_MATMUL);
    }
    assert_cases_hold();
}

TEST(packed_products_of_many_sizes)
{
    FOR(rows, 1, 16, 23, 70, 190)
        product("", FORMATS[rows % 2 ? 0 : 4], KILN_F16, rows, on_a_gpu(1100, 41), on_a_gpu(3000, 1000),
                KERNEL_PACKED_MATMUL);
    product("", FORMATS[1], KILN_F16, 5, 20, 9000, KERNEL_PACKED_MATMUL); /* the ring wraps */
    assert_cases_hold();
}

TEST(packed_gates)
{
    FOR(columns, 40, 37) {
        const Format *format = &FORMATS[columns % 2 ? 2 : 0];
        Program *p = begin_packed_case("gate", "", *format, KILN_F16, 3, columns, 500);
        Prim *x = random_input(p, KILN_F16, SHAPE(3, 500)), *layers[2];
        for (int i = 0; i < 2; i++)
            layers[i] =
                prim_matmul(p, x, swap_last_axes(p, quantized_weights(p, format, KILN_F16, columns, 500)), KILN_F16);
        Prim *gated = multiply(p, prim_unary(p, SCALAR_SIGMOID, layers[0]), layers[1]);
        end_case(p, prim_matmul(p, gated, random_weight(p, KILN_F16, SHAPE(columns, 8)), KILN_F16), KILN_F16,
                 has_packed_family(KILN_F16) ? KERNEL_PACKED_MATMUL : KERNEL_MATMUL);
    }
    assert_cases_hold();
}

TEST(packed_weights_that_are_expanded)
{
    for (int i = 0; i < COUNT_OF(FORMATS); i++)
        product("-tensor-cores=off", FORMATS[i], i % 2 ? KILN_F16 : KILN_F32, 3, 77, 500 + i, KERNEL_MATMUL);
    FOR(i, 0, 2, 4, 5)
        product("", FORMATS[i], i ? KILN_F16 : KILN_BF16, 300, 77, 250, KERNEL_UNPACK);
    product("", (Format){KILN_U4, 20, .has_zero_points = true}, KILN_F16, 3, 77, 250, KERNEL_MATMUL);
    assert_cases_hold();
}

TEST(packed_tables_are_gathered)
{
    for (int i = 0; i < COUNT_OF(FORMATS); i++) {
        const DType type = i % 3 ? KILN_F16 : KILN_F32;
        Program *p = begin_packed_case("gather", "", FORMATS[i], type, 12, 75, 250);
        Prim *indices = with_integer(p, SCALAR_MUL, random_input(p, KILN_I64, SHAPE(3, 4)), 9);
        expect_weights_under(75L * 250 * dtype_size(type));
        end_case(p, take(p, quantized_weights(p, &FORMATS[i], type, 75, 250), indices, 0), type, KERNEL_MAP);
    }
    assert_cases_hold();
}

int run_packed_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packed_products_in_every_format),
        cmocka_unit_test(packed_products_of_many_sizes),
        cmocka_unit_test(packed_gates),
        cmocka_unit_test(packed_weights_that_are_expanded),
        cmocka_unit_test(packed_tables_are_gathered),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
