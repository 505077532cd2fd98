/* Multiplies dequantized operands as their codes, and scales the sums. */
#include "passes/passes.h"

static bool is_linear_layer(const Prim *prim)
{
    return prim->kind == PRIM_MATMUL || prim->kind == PRIM_CONV;
}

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
    Prim *sums = product_like(p, prim, prim_cast(p, a.values, type), prim_cast(p, b.values, type),
                              is_signed ? KILN_I32 : KILN_F32);
    sums = prim_cast(p, sums, KILN_F32);
    return prim_cast(p, prim_binary(p, SCALAR_MUL, sums, prim_with_number(p, SCALAR_MUL, b_scale, a_scale)),
                     prim->type);
}
