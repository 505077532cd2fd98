/* Multiplies dequantized operands as their codes, and scales the sums. */
#include "ops/algebra.h"
#include "ops/compose.h"
#include "passes/passes.h"

static bool is_linear_layer(const Prim *prim)
{
    return prim->kind == PRIM_MATMUL || prim->kind == PRIM_CONV;
}

/* ---- Asymmetric codes in INT8, with their zero points taken out of the sums ---- */

/* Codes less their zero points, as `codes + offset`. */
typedef struct Signed {
    Prim *codes;  /* INT8, or null if they were not found */
    Prim *offset; /* an INT32 constant of the same shape */
} Signed;

static Signed as_signed(Program *p, Prim *values)
{
    if (values->kind == PRIM_VIEW) {
        const Signed inner = as_signed(p, values->in[0]);
        if (!inner.codes)
            return inner;
        return (Signed){prim_view(p, inner.codes, &values->shape, &values->attr.view),
                        prim_view(p, inner.offset, &values->shape, &values->attr.view)};
    }
    Signed x = {values, prim_fill(p, KILN_I32, &values->shape, 0)};
    if (dtype_is_float(values->type)) {
        if (!is_map(values, SCALAR_SUB))
            return (Signed){0};
        x = (Signed){values->in[0]->in[0], subtract(p, x.offset, prim_cast(p, values->in[1], KILN_I32))};
    }
    if (x.codes->type == KILN_I8)
        return x;
    return (Signed){prim_cast(p, with_integer(p, SCALAR_XOR, x.codes, 128), KILN_I8),
                    with_integer(p, SCALAR_ADD, x.offset, 128)};
}

static bool is_zero(Program *p, Prim *integers)
{
    Scalar value;
    return prim_is_uniform(p, integers, &value) && !value.integer;
}

/* A convolution's own padding would be the code 0, which no longer stands for zero. */
static Prim *pad_with_code(Program *p, Prim *image, Convolution *conv, int64_t code)
{
    for (int i = 0; i < image->shape.rank - 2; i++) {
        image = pad_axis(p, image, i + 1, conv->pads_before[i], conv->pads_after[i], prim_integer(p, KILN_I8, code));
        conv->pads_before[i] = conv->pads_after[i] = 0;
    }
    return image;
}

/* sum((a + oa) * (b + ob)) = sum(a * b) + oa * sum(b + ob) + ob * sum(a). Null where that would not pay: for computed
 * weights, for groups, and at a depth where the sums are likely to be too large for the quick INT8 kernels. */
static Prim *sums_in_int8(Program *p, const Prim *model, Prim *a_values, Prim *b_values)
{
    enum { DEEPEST = 8192 };
    const bool is_conv = model->kind == PRIM_CONV;
    const int64_t columns = from_last(&model->shape, 0), rank = b_values->shape.rank;
    if (!b_values->is_constant || (is_conv ? model->attr.conv.groups > 1 : rank > 2) ||
        shape_count(&b_values->shape) / columns > DEEPEST)
        return NULL;
    Signed a = as_signed(p, a_values);
    const Signed b = as_signed(p, b_values);
    Scalar a_offset;
    if (!a.codes || !b.codes || !prim_is_uniform(p, a.offset, &a_offset))
        return NULL;
    const int column_axis = is_conv ? 0 : 1;
    Prim *b_offset = vector_along(p, b.offset, column_axis);
    if (!b_offset)
        return NULL;
    Prim layer = *model;
    if (is_conv && a_offset.integer)
        a.codes = pad_with_code(p, a.codes, &layer.attr.conv, -a_offset.integer);
    Prim *sums = product_like(p, &layer, a.codes, b.codes, KILN_I32);
    if (a_offset.integer) {
        Prim *weights = add(p, prim_cast(p, b.codes, KILN_I32), b.offset);
        Prim *totals = sum_over(p, weights, axes_between(0, rank) & ~(1U << column_axis));
        sums = add(p, sums, with_integer(p, SCALAR_MUL, prim_reshape(p, totals, &SHAPE(columns)), a_offset.integer));
    }
    if (is_zero(p, b_offset))
        return sums;
    const Shape one_column = shape_with(b.codes->shape, column_axis, 1);
    Prim *a_totals = product_like(p, &layer, a.codes, prim_fill(p, KILN_I8, &one_column, 1), KILN_I32);
    return add(p, sums, multiply(p, a_totals, b_offset));
}

/* ---- The rule ---- */

/* Asymmetric codes, less their zero points, need nine bits. FP16 holds those exactly, and pads them with true zeros. */
Prim *narrow_products(Rewriter *r, Prim *prim)
{
    Program *p = r->p;
    if (!is_linear_layer(prim) || !dtype_is_float(prim->type))
        return prim;
    const Scaled a = unscaled(p, prim->in[0], true);
    double a_scale;
    if ((a.values->type != KILN_E4M3 && !a.are_codes) || a.values == prim->in[0] || !is_number(p, a.scale, &a_scale))
        return prim;
    const Scaled b = unscaled(p, prim->in[1], false);
    Prim *b_scale = vector_along(p, b.scale, prim->kind == PRIM_CONV ? 0 : (int)b.scale->shape.rank - 1);
    if (!b_scale || (a.are_codes ? !b.are_codes : b.values->type != KILN_E4M3))
        return prim;
    const bool is_signed = a.values->type == KILN_I8 && b.values->type == KILN_I8;
    const DType type = is_signed || !a.are_codes ? a.values->type : KILN_F16;
    Prim *sums = type == KILN_F16 && r->widens_fp16 ? sums_in_int8(p, prim, a.values, b.values) : NULL;
    if (!sums)
        sums = product_like(p, prim, prim_cast(p, a.values, type), prim_cast(p, b.values, type),
                            is_signed ? KILN_I32 : KILN_F32);
    sums = prim_cast(p, sums, KILN_F32);
    return prim_cast(p, prim_binary(p, SCALAR_MUL, sums, prim_with_number(p, SCALAR_MUL, b_scale, a_scale)),
                     prim->type);
}
