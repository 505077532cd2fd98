/* Holds UINT8 activations as INT8, 128 lower, which is what the products take. A quantizer's result becomes such codes
 * under a conversion back to UINT8. That conversion moves on past whatever only picks among them, until a
 * dequantization or a product cancels it. So no tensor is stored in both forms. */
#include "ops/algebra.h"
#include "ops/compose.h"
#include "passes/passes.h"

enum { SIGN_BIT = 128 };

static Prim *as_unsigned(Program *p, Prim *codes)
{
    return with_integer(p, SCALAR_XOR, prim_cast(p, codes, KILN_U8), SIGN_BIT);
}

static bool flips_sign_bit(Program *p, const Prim *prim)
{
    Scalar bits;
    return is_map(prim, SCALAR_XOR) && prim->type == KILN_U8 && prim_is_uniform(p, prim->in[1], &bits) &&
           bits.integer == SIGN_BIT;
}

/* The inverse of as_unsigned, where that costs nothing at run time. Otherwise null. */
static Prim *signed_form(Program *p, Prim *x)
{
    if (x->type != KILN_U8)
        return NULL;
    if (x->is_constant)
        return prim_cast(p, with_integer(p, SCALAR_XOR, x, SIGN_BIT), KILN_I8);
    const bool was_signed = flips_sign_bit(p, x) && is_map(x->in[0], SCALAR_CAST) && x->in[0]->in[0]->type == KILN_I8;
    return was_signed ? x->in[0]->in[0] : NULL;
}

static Prim *quantize_to_signed(Program *p, Prim *quantizer)
{
    Prim *rounded = quantizer->in[0], *zero_point = prim_number(p, rounded->type, -SIGN_BIT);
    if (is_map(rounded, SCALAR_ADD)) {
        const Prim *given = under_views(rounded->in[1]);
        const bool is_computed_code = is_exact_cast(given) && given->in[0]->type == KILN_U8;
        if (!is_computed_code && !is_zero_point(p, rounded->in[1], KILN_U8))
            return quantizer;
        zero_point = add(p, rounded->in[1], zero_point);
        rounded = rounded->in[0];
    }
    if (!is_map(rounded, SCALAR_ROUND))
        return quantizer;
    return as_unsigned(p, prim_cast_by(p, SCALAR_CAST_SATURATE, add(p, rounded, zero_point), KILN_I8));
}

/* For a view, a concatenation or a maximum. */
static Prim *pick_among_signed(Program *p, Prim *prim)
{
    Prim **in = NEW_ARRAY(p->arena, Prim *, prim->in_count);
    for (int i = 0; i < prim->in_count; i++)
        if (!(in[i] = signed_form(p, prim->in[i])))
            return prim;
    Prim *picked = prim->kind == PRIM_MAP ? prim_binary(p, SCALAR_MAX, in[0], in[1]) : prim_rebuild(p, prim, in);
    prim_add_origins(p, picked, &prim->origins);
    return as_unsigned(p, picked);
}

/* (signed codes + 128) - zero point, as one subtraction. */
static Prim *join_zero_points(Program *p, Prim *prim)
{
    const Prim *inner = prim->in[0];
    double shift;
    if (!is_map(inner, SCALAR_SUB) || !is_exact_cast(inner->in[0]) || inner->in[0]->in[0]->type != KILN_I8 ||
        !is_number(p, inner->in[1], &shift) || shift != -SIGN_BIT || !is_zero_point(p, prim->in[1], KILN_U8))
        return prim;
    return subtract(p, inner->in[0], shift_by(p, prim->in[1], shift));
}

Prim *sign_codes(Rewriter *r, Prim *prim)
{
    Program *p = r->p;
    if (is_map(prim, SCALAR_SUB) && dtype_is_float(prim->type))
        return join_zero_points(p, prim);
    if (prim->type == KILN_U8 && is_quantizer(prim) && prim->in[0]->type == KILN_F32)
        return quantize_to_signed(p, prim);
    if (prim->type == KILN_U8 && (prim->kind == PRIM_VIEW || prim->kind == PRIM_CONCAT || is_map(prim, SCALAR_MAX)))
        return pick_among_signed(p, prim);
    if (is_exact_cast(prim) && dtype_is_float(prim->type)) {
        Prim *codes = signed_form(p, prim->in[0]);
        return codes ? prim_with_number(p, SCALAR_SUB, prim_cast(p, codes, prim->type), -SIGN_BIT) : prim;
    }
    if (is_map(prim, SCALAR_CAST) && prim->type == KILN_I8 && flips_sign_bit(p, prim->in[0])) {
        Prim *codes = signed_form(p, prim->in[0]->in[0]);
        return codes ? codes : prim;
    }
    return prim;
}
