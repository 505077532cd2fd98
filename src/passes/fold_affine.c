/* Gathers the constant arithmetic after a product into one scale and one bias. */
#include "passes/fold_affine.h"

#include "passes/passes.h"

static void affine_apply(Program *p, Affine *affine, ScalarOp op, Prim *constant)
{
    if (op == SCALAR_MUL || op == SCALAR_DIV)
        affine->scale = prim_binary(p, op, affine->scale ? affine->scale : prim_number(p, KILN_F32, 1), constant);
    if (affine->bias || op == SCALAR_ADD || op == SCALAR_SUB)
        affine->bias = prim_binary(p, op, affine->bias ? affine->bias : prim_number(p, KILN_F32, 0), constant);
}

/* A factor for each row, such as that of a folded norm, goes before the scale. */
static bool read_row_factor(Rewriter *r, const Prim *product, Affine *affine)
{
    if (!read_affine(r, product->in[0], false, affine) || affine->bias || dtype_size(affine->operand_type) > 1)
        return false;
    affine->sums = prim_binary(r->p, SCALAR_MUL, affine->sums, prim_cast(r->p, product->in[1], KILN_F32));
    return true;
}

bool read_affine(Rewriter *r, Prim *x, bool is_last, Affine *affine)
{
    Program *p = r->p;
    if ((!is_last && use_count(r, x) > 1) || x->is_constant || !dtype_is_float(x->type) || x->type == KILN_F64)
        return false;
    if (is_contraction(x)) {
        *affine = (Affine){x->type == KILN_F32 ? x : product_like(p, x, x->in[0], x->in[1], KILN_F32),
                           .operand_type = x->in[0]->type};
        return true;
    }
    if (is_map(x, SCALAR_CAST) && x->type == KILN_F32 && x->in[0]->type == KILN_I32 && product_behind_sums(x->in[0])) {
        *affine = (Affine){x, .operand_type = product_behind_sums(x->in[0])->in[0]->type};
        return true;
    }
    if (is_loose_cast(x))
        return read_affine(r, x->in[0], false, affine);
    const bool commutes = is_map(x, SCALAR_ADD) || is_map(x, SCALAR_MUL);
    if (!commutes && !is_map(x, SCALAR_SUB) && !is_map(x, SCALAR_DIV))
        return false;
    if (is_map(x, SCALAR_MUL) && !x->in[1]->is_constant && is_same_along_rows(x->in[1]))
        return read_row_factor(r, x, affine);
    const int which = commutes && x->in[0]->is_constant ? 0 : 1;
    Prim *constant = column_constant(p, x->in[which]);
    /* True FP32 keeps its divisions, so that a quotient which should be whole is. */
    if (!constant || !read_affine(r, x->in[1 - which], false, affine) ||
        (is_map(x, SCALAR_DIV) && dtype_size(affine->operand_type) > 2))
        return false;
    affine_apply(p, affine, x->attr.op, constant);
    return true;
}

/* A mask of rows, on a tensor that is stored for other readers, would be a pass of its own before the product. */
static Prim *with_rows_scaled_last(Rewriter *r, Prim *product)
{
    Program *p = r->p;
    const Prim *scaled = product->in[0];
    if (!is_map(scaled, SCALAR_MUL) || !is_computed_in_fp32(scaled->type) || use_count(r, scaled) > 1)
        return product;
    const int last = (int)scaled->shape.rank - 1, which = scaled->in[0]->is_constant ? 0 : 1;
    Prim *factors = scaled->in[which], *x = scaled->in[1 - which];
    if (!factors->is_constant || factors->kind != PRIM_VIEW || factors->attr.view.strides[last] ||
        !factors->attr.view.strides[last - 1] || use_count(r, x) == 1)
        return product;
    Prim *sums = product_like(p, product, x, product->in[1], KILN_F32);
    Prim *by_row = prim_cast(p, prim_slice(p, factors, last, 0, 1, 1), KILN_F32);
    return prim_cast(p, prim_binary(p, SCALAR_MUL, sums, by_row), product->type);
}

Prim *fold_affine(Rewriter *r, Prim *prim)
{
    if (prim->kind == PRIM_MATMUL && !r->rounds_every_step)
        return with_rows_scaled_last(r, prim);
    Affine affine;
    if (prim->kind != PRIM_MAP || prim->in_count != 2 || r->rounds_every_step || !read_affine(r, prim, true, &affine))
        return prim;
    return prim_cast(r->p, scale_and_shift(r->p, affine.sums, affine.scale, affine.bias), prim->type);
}
