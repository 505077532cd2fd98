/* Takes the constant factors before a quantizer, such as its scale and the smoothing, back through ReLUs and residuals
 * into arithmetic that is done anyway. Epilogues that store 8 bits are bound by their instructions. */
#include "passes/passes.h"

enum { LONGEST_CHAIN = 12 };

/* x as `values * factor`, where the factor is an FP32 number or varies along the last axis alone. */
typedef struct Factored {
    Prim *values, *factor;
    bool was_narrow;
} Factored;

static Factored without_factors(Rewriter *r, Factored x, bool even_if_shared)
{
    for (int length = 0; length < LONGEST_CHAIN; length++) {
        Prim *prim = x.values;
        if (!even_if_shared && use_count(r, prim) > 1)
            break;
        const bool scales = is_map(prim, SCALAR_MUL) || is_map(prim, SCALAR_DIV);
        Prim *constant = scales ? column_constant(r->p, prim->in[1]) : NULL;
        if (!constant && !is_loose_cast(prim))
            break;
        x = (Factored){prim->in[0], constant ? prim_binary(r->p, prim->attr.op, x.factor, constant) : x.factor,
                       x.was_narrow || dtype_size(prim->in[0]->type) == 2};
    }
    return x;
}

static Prim *product_of(Program *p, Factored x)
{
    double number;
    Prim *factor = is_number(p, x.factor, &number) ? prim_number(p, KILN_F32, number) : x.factor;
    return prim_binary(p, SCALAR_MUL, prim_cast(p, x.values, KILN_F32), factor);
}

/* What was dequantized is scaled once, from its codes, even if others read it too. */
static Prim *scaled_from_codes(Rewriter *r, Factored x)
{
    Factored codes = without_factors(r, x, true);
    if (!is_exact_cast(codes.values) || dtype_size(codes.values->in[0]->type) != 1)
        return product_of(r->p, x);
    codes.values = codes.values->in[0];
    return product_of(r->p, codes);
}

/* `x * factor` in FP32, or null if the factor does not reach a narrow product. */
static Prim *absorbed(Rewriter *r, Prim *given, Prim *factor, int depth)
{
    Program *p = r->p;
    const Factored x = without_factors(r, (Factored){given, factor}, false);
    Prim *prim = x.values;
    const Prim *sums = product_behind_sums(is_map(prim, SCALAR_CAST) ? prim->in[0] : prim);
    if (use_count(r, prim) > 1 || depth == LONGEST_CHAIN || prim->type == KILN_F64)
        return NULL;
    if (sums)
        return dtype_size(sums->in[0]->type) <= 2 && prim->type == KILN_F32 ? product_of(p, x) : NULL;
    double number;
    if (is_map(prim, SCALAR_MAX) && is_number(p, prim->in[1], &number) && number == 0 && is_positive(p, x.factor)) {
        Prim *inner = absorbed(r, prim->in[0], x.factor, depth + 1);
        return inner ? prim_with_number(p, SCALAR_MAX, inner, 0) : NULL;
    }
    if (!is_map(prim, SCALAR_ADD))
        return NULL;
    const bool first_is_later = prim->in[1]->is_constant || prim->in[0]->id > prim->in[1]->id;
    for (int i = 0, which = !first_is_later; i < 2; i++, which = !which) {
        Prim *inner = absorbed(r, prim->in[which], x.factor, depth + 1), *other = prim->in[!which];
        if (inner)
            return prim_binary(p, SCALAR_ADD, inner,
                               other->is_constant ? product_of(p, (Factored){other, x.factor})
                                                  : scaled_from_codes(r, (Factored){other, x.factor}));
    }
    return NULL;
}

Prim *fold_factors(Rewriter *r, Prim *prim)
{
    Program *p = r->p;
    if (!is_quantizer(prim) || r->rounds_every_step)
        return prim;
    Prim *whole = prim->in[0], *zero_point = NULL;
    if (is_map(whole, SCALAR_ADD) && is_map(whole->in[0], SCALAR_ROUND) && use_count(r, whole) == 1) {
        zero_point = whole->in[1];
        whole = whole->in[0];
    }
    const bool rounds = is_map(whole, SCALAR_ROUND);
    Prim *x = rounds ? whole->in[0] : whole, *one = prim_number(p, KILN_F32, 1);
    if (x->type != KILN_F32 || !x->shape.rank || use_count(r, whole) > 1 ||
        (!is_map(x, SCALAR_DIV) && !is_map(x, SCALAR_MUL)))
        return prim;
    Prim *folded = absorbed(r, x, one, 0);
    const Factored gathered = without_factors(r, (Factored){x, one}, false);
    if (!folded && !gathered.was_narrow)
        return prim; /* true FP32 keeps its divisions, so that a quotient which should be whole is */
    folded = folded ? folded : scaled_from_codes(r, gathered);
    whole = rounds ? prim_unary(p, SCALAR_ROUND, folded) : folded;
    return prim_cast_by(p, SCALAR_CAST_SATURATE, scale_and_shift(p, whole, NULL, zero_point), prim->type);
}
