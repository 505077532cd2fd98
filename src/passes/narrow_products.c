/* Multiplies dequantized operands as their codes, and scales the sums. */
#include "ops/algebra.h"
#include "ops/compose.h"
#include "ops/window.h"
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

static int64_t depth_of(const Prim *layer)
{
    const Shape *weights = &layer->in[1]->shape;
    return layer->kind == PRIM_CONV ? shape_span(weights, 1, weights->rank) : from_last(weights, 1);
}

/* On a CPU, only what its quick INT8 kernels take. On a GPU, whatever cannot overflow, but for groups whose weights
 * have zero points: those need a second convolution as large as the first, and FP32 holds their shallow sums exactly.
 */
static bool pays_in_int8(const Rewriter *r, const Prim *layer, bool weights_have_offsets)
{
    enum { DEEPEST_ON_CPU = 8192, LARGEST_TERM = UINT8_MAX * UINT8_MAX, EXACT_IN_FP32 = 1 << 24 };
    const bool is_conv = layer->kind == PRIM_CONV, has_groups = is_conv && layer->attr.conv.groups > 1;
    const int64_t depth = depth_of(layer);
    if (r->widens_fp16)
        return layer->in[1]->is_constant && !has_groups && (is_conv || layer->in[1]->shape.rank == 2) &&
               depth <= DEEPEST_ON_CPU;
    return depth <= INT32_MAX / LARGEST_TERM &&
           !(has_groups && weights_have_offsets && depth <= EXACT_IN_FP32 / LARGEST_TERM);
}

/* The sum of the weights of each column, to be broadcast over the layer's rows. */
static Prim *column_totals(Program *p, const Prim *layer, Signed b)
{
    const int64_t rank = b.codes->shape.rank;
    Prim *weights = add(p, prim_cast(p, b.codes, KILN_I32), b.offset);
    Shape shape = layer->shape;
    for (int64_t axis = layer->kind == PRIM_CONV ? 0 : rank - 2; axis < shape.rank - 1; axis++)
        shape.dims[axis] = 1;
    const uint32_t axes = layer->kind == PRIM_CONV ? axes_between(1, rank) : 1U << (rank - 2);
    return prim_reshape(p, sum_over(p, weights, axes), &shape);
}

/* The sum of the codes that each result reads. */
static Prim *row_totals(Program *p, const Prim *layer, Prim *codes)
{
    const Shape *weights = &layer->in[1]->shape;
    if (layer->kind == PRIM_CONV)
        return window_totals(p, codes, weights, &layer->attr.conv);
    const Shape one_column = shape_with(*weights, (int)weights->rank - 1, 1);
    return prim_matmul(p, codes, prim_fill(p, KILN_I8, &one_column, 1), KILN_I32);
}

/* sum((a + oa) * (b + ob)) = sum(a * b) + oa * sum(b + ob) + ob * sum(a). Null where that would not pay. */
static Prim *sums_in_int8(Rewriter *r, const Prim *model, Prim *a_values, Prim *b_values)
{
    Program *p = r->p;
    const bool is_conv = model->kind == PRIM_CONV;
    Signed a = as_signed(p, a_values);
    const Signed b = as_signed(p, b_values);
    Scalar a_offset;
    if (!a.codes || !b.codes || !prim_is_uniform(p, a.offset, &a_offset))
        return NULL;
    Prim *b_offset = vector_along(p, b.offset, is_conv ? 0 : (int)b.offset->shape.rank - 1);
    if (!b_offset || !pays_in_int8(r, model, !is_zero(p, b_offset)))
        return NULL;
    Prim layer = *model;
    if (is_conv && a_offset.integer)
        a.codes = pad_with_code(p, a.codes, &layer.attr.conv, -a_offset.integer);
    Prim *sums = product_like(p, &layer, a.codes, b.codes, KILN_I32);
    if (a_offset.integer)
        sums = add(p, sums, with_integer(p, SCALAR_MUL, column_totals(p, &layer, b), a_offset.integer));
    return is_zero(p, b_offset) ? sums : add(p, sums, multiply(p, row_totals(p, &layer, a.codes), b_offset));
}

/* ---- The rule ---- */

/* Asymmetric codes that INT8 does not take go to FP16, which holds their nine bits exactly, and pads with true zeros.
 */
Prim *narrow_products(Rewriter *r, Prim *prim)
{
    Program *p = r->p;
    if (!is_linear_layer(prim) || !dtype_is_float(prim->type))
        return prim;
    const Scaled a = unscaled(p, prim->in[0], true);
    double a_scale;
    const bool is_widened_fp8 = a.values->type == KILN_E4M3 && a.values != prim->in[0];
    if ((!is_widened_fp8 && !a.are_codes) || !is_number(p, a.scale, &a_scale))
        return prim;
    const Scaled b = unscaled(p, prim->in[1], false);
    Prim *b_scale = vector_along(p, b.scale, prim->kind == PRIM_CONV ? 0 : (int)b.scale->shape.rank - 1);
    if (!b_scale || (a.are_codes ? !b.are_codes : b.values->type != KILN_E4M3))
        return prim;
    const bool is_signed = a.values->type == KILN_I8 && b.values->type == KILN_I8;
    const DType type = is_signed || !a.are_codes ? a.values->type : KILN_F16;
    Prim *sums = type == KILN_F16 ? sums_in_int8(r, prim, a.values, b.values) : NULL;
    if (!sums)
        sums = product_like(p, prim, prim_cast(p, a.values, type), prim_cast(p, b.values, type),
                            is_signed ? KILN_I32 : KILN_F32);
    sums = prim_cast(p, sums, KILN_F32);
    return prim_cast(p, prim_binary(p, SCALAR_MUL, sums, prim_with_number(p, SCALAR_MUL, b_scale, a_scale)),
                     prim->type);
}
